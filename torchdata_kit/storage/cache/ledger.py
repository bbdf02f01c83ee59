"""An index of the cache's files, so that finding room does not take a listing of them all.

The folder is the truth, and this SQLite database can be made again from it. A transaction that a
kill cut short is rolled back by the next one. Callers hold the folder's lock, so SQLite takes none.
"""

import contextlib
import errno
import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from torchdata_kit.storage.location import process_lock

_SCHEMA = """
BEGIN;
CREATE TABLE files (name TEXT PRIMARY KEY, size INT, last_use INT, in_use INT) WITHOUT ROWID;
CREATE INDEX eviction_order ON files (in_use, last_use, name);
CREATE TABLE members (name TEXT, group_id TEXT, PRIMARY KEY (name, group_id)) WITHOUT ROWID;
CREATE INDEX members_of_group ON members (group_id);
CREATE TABLE groups_in_use (group_id TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE summary (total INT, counted_at REAL);
INSERT INTO summary VALUES (0, 0);
CREATE TRIGGER added AFTER INSERT ON files BEGIN
    UPDATE summary SET total = total + new.size;
END;
CREATE TRIGGER removed AFTER DELETE ON files BEGIN
    UPDATE summary SET total = total - old.size;
    DELETE FROM members WHERE name = old.name;
END;
PRAGMA user_version = 1;
COMMIT;
"""
_WORK_OUT_USE = """
UPDATE files SET in_use = EXISTS (
    SELECT 1 FROM members JOIN groups_in_use USING (group_id) WHERE members.name = files.name
)
"""


class DamagedLedgerError(OSError):
    """The database could not be read, as after a power cut, and has been deleted."""


class Entry(NamedTuple):
    """One file. Entries sort in the order of eviction."""

    in_use: bool  # Whether one of its groups is in use.
    last_use: int  # In nanoseconds. It may have been used since.
    name: str
    size: int


class Ledger:
    """The ledger during one transaction, which ``open_ledger`` begins."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute = database.execute

    @property
    def total(self) -> int:
        """The bytes of all files."""
        return int(self._execute("SELECT total FROM summary").fetchone()[0])

    @property
    def counted_at(self) -> float:
        """When it was last compared with the folder."""
        return float(self._execute("SELECT counted_at FROM summary").fetchone()[0])

    def note_count(self, now: float) -> None:
        """Record that it has just been compared with the folder."""
        self._execute(
            "UPDATE summary SET counted_at = ?, total = (SELECT TOTAL(size) FROM files)", [now]
        )

    def __contains__(self, name: str) -> bool:
        return bool(self._column("SELECT name FROM files WHERE name = ?", name))

    def names(self) -> set[str]:
        return self._column("SELECT name FROM files")

    def groups_of(self, name: str) -> set[str]:
        return self._column("SELECT group_id FROM members WHERE name = ?", name)

    def groups_in_use(self) -> set[str]:
        return self._column("SELECT group_id FROM groups_in_use")

    def add(self, name: str, size: int, last_use: int, groups: Iterable[str]) -> None:
        """Count a file, unless it is counted already, and make it a member of these groups."""
        self._execute("INSERT OR IGNORE INTO files VALUES (?, ?, ?, 0)", [name, size, last_use])
        for group in groups:
            self._execute("INSERT OR IGNORE INTO members VALUES (?, ?)", [name, group])
        self._execute(f"{_WORK_OUT_USE} WHERE name = ?", [name])

    def remove(self, name: str) -> None:
        self._execute("DELETE FROM files WHERE name = ?", [name])

    def set_last_use(self, name: str, last_use: int) -> None:
        self._execute("UPDATE files SET last_use = ? WHERE name = ?", [last_use, name])

    def set_groups_in_use(self, groups: set[str]) -> None:
        """Only a group that starts or stops being used costs time: a step for each of its files."""
        for group in groups ^ self.groups_in_use():
            if group in groups:
                self._execute("INSERT INTO groups_in_use VALUES (?)", [group])
            else:
                self._execute("DELETE FROM groups_in_use WHERE group_id = ?", [group])
            members = "SELECT name FROM members WHERE group_id = ?"
            self._execute(f"{_WORK_OUT_USE} WHERE name IN ({members})", [group])

    def in_eviction_order(self) -> Iterator[Entry]:
        """Files of idle groups and then the others, each oldest first.

        A file that is given a later last use on the way comes again, in its new place.
        """
        query = """
            SELECT in_use, last_use, name, size FROM files
            WHERE (in_use, last_use, name) > (?, ?, ?) ORDER BY in_use, last_use, name LIMIT 1
        """
        row = (-1, 0, "")
        while row := self._execute(query, row[:3]).fetchone():
            yield Entry(*row)

    def _column(self, query: str, *values: str) -> set[str]:
        return {row[0] for row in self._execute(query, values)}


@contextlib.contextmanager
def open_ledger(path: str) -> Iterator[Ledger]:
    """One transaction, committed if the block ends without an error. Trouble is an ``OSError``."""
    url = f"{Path(path).as_uri()}?nolock=1"
    try:
        # A connection must not cross a fork, so none outlasts this lock, for which a fork waits.
        with process_lock, contextlib.closing(sqlite3.connect(url, uri=True)) as database:
            database.execute("PRAGMA synchronous = OFF")  # A kill loses nothing even so.
            if not database.execute("PRAGMA user_version").fetchone()[0]:
                database.executescript(_SCHEMA)
            yield Ledger(database)
            database.commit()
    except sqlite3.OperationalError as error:  # Such as a full or read-only disk.
        raise OSError(errno.EIO, str(error)) from error
    except sqlite3.DatabaseError as error:
        os.remove(path)
        raise DamagedLedgerError(errno.EIO, str(error)) from error
