"""What each living process needs of the cache. A claim counts while its user's lock is taken.

::

    USER.lock        locked for as long as the user lives: the system frees a dead one's locks
    USER.GROUP       empty: the user reads this group
    USER.open-NAME   empty: the user is writing or checking this file, or has it mapped for good
    USER.hold-ID     the names of a set of files that the user holds, one on each line
"""

import contextlib
import os
import re
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from filelock import BaseFileLock

from torchdata_kit.storage.cache.locks import file_lock, is_locked

_USER_FILE = re.compile(r"([0-9a-f]{32})\.(lock|[0-9a-f]+|(?:open|hold)-[0-9a-f.]+)")


@dataclass
class Claims:
    """The claims of all living users together."""

    groups: set[str] = field(default_factory=set)
    open_files: set[str] = field(default_factory=set)
    held_files: set[str] = field(default_factory=set)


class Lease:
    """One user's claims. They end when it is collected, or its process dies.

    Adding a claim needs the cache folder's lock. Dropping one does not.
    """

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._user = secrets.token_hex(16)
        self._lock: BaseFileLock | None = None
        self._claims: dict[str, str] = {}  # The ending of each file's name, and its text.

    def reads_group(self, group: str) -> bool:
        return group in self._claims

    def add_group(self, group: str) -> None:
        self._add(group)

    def add_open_file(self, name: str) -> None:
        self._add(f"open-{name}")

    def drop_open_file(self, name: str) -> None:
        self._drop(f"open-{name}")

    def add_hold(self, hold_id: str, names: list[str]) -> None:
        self._add(f"hold-{hold_id}", "\n".join(names))

    def drop_hold(self, hold_id: str) -> None:
        self._drop(f"hold-{hold_id}")

    def _add(self, ending: str, text: str = "") -> None:
        if self._lock is None or not self._path("lock").exists():  # Anyone may empty a cache.
            self._renew()
        if ending not in self._claims:
            self._path(ending).write_text(text)
            self._claims[ending] = text

    def _drop(self, ending: str) -> None:
        self._claims.pop(ending, None)
        with contextlib.suppress(OSError):
            self._path(ending).unlink()

    def _renew(self) -> None:
        living_claims(self._folder)  # Clears the dead away, as each epoch may start new workers.
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = None
        lock = file_lock(str(self._path("lock")))
        lock.acquire()
        for ending, text in self._claims.copy().items():
            self._path(ending).write_text(text)
            if ending not in self._claims:  # Another thread dropped it just now.
                self._drop(ending)
        self._lock = lock

    def _path(self, ending: str) -> Path:
        return self._folder / f"{self._user}.{ending}"


def living_claims(folder: str | Path) -> Claims:
    """Read the living users' claims, and delete the others. Needs the cache folder's lock."""
    endings_by_user = defaultdict(list)
    with contextlib.suppress(FileNotFoundError):
        for match in filter(None, map(_USER_FILE.fullmatch, os.listdir(folder))):
            endings_by_user[match[1]].append(match[2])
    claims = Claims()
    for user, endings in endings_by_user.items():
        if not is_locked(os.path.join(folder, f"{user}.lock")):
            for ending in {*endings, "lock"}:
                Path(folder, f"{user}.{ending}").unlink(missing_ok=True)
            continue
        for ending in endings:
            if ending.startswith("open-"):
                claims.open_files.add(ending.removeprefix("open-"))
            elif ending.startswith("hold-"):
                with contextlib.suppress(FileNotFoundError):  # It was dropped just now.
                    claims.held_files.update(Path(folder, f"{user}.{ending}").read_text().split())
            elif ending != "lock":
                claims.groups.add(ending)
    return claims
