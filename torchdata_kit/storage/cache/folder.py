"""The cache on disk: what it holds, who uses it, and what goes when room is needed.

::

    shards-v1/
      files/KEY.SIZE         a copy; while it downloads, KEY.SIZE.part
      groups/GROUP/KEY.SIZE  empty: the group has this file, and last asked for it at this time
      users/USER.lock        empty: locked for as long as the user lives
      users/USER.GROUP       empty: the user reads this group
      locks/                 empty files: one for the folder, and some for downloads

No total is stored that a kill could leave wrong. A name says how much room its file may take,
from before its first byte is written, and the system frees the locks of a dead process.
"""

import contextlib
import os
import re
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

# Only names of these forms are ever counted or deleted.
_COPY = re.compile(r"([0-9a-f]+\.([0-9]+))(?:\.part)?")
_USER = re.compile(r"([0-9a-f]{32})\.(lock|[0-9a-f]+)")
_GROUP = re.compile(r"[0-9a-f]+")
# Deleting a lock file is racy, so downloads share a fixed set of them.
_DOWNLOAD_LOCKS = 1024


class CacheFolder:
    """One user's handle on the folder. The groups it has joined are safe until it is dropped."""

    def __init__(self, dir: Path) -> None:
        self._root = os.path.join(dir, "shards-v1")
        self._user = secrets.token_hex(16)
        self._lease: BaseFileLock | None = None

    def copy(self, name: str) -> str:
        return f"{self._root}{os.sep}files{os.sep}{name}"

    def part(self, name: str) -> str:
        return f"{self.copy(name)}.part"

    def held(self) -> dict[str, int]:
        """The bytes that each file takes, or will take when its download ends."""
        return {match[1]: int(match[2]) for match in self._list(_COPY, "files")}

    def note_use(self, group: str, name: str) -> None:
        os.utime(self._path("groups", group, name))

    @contextlib.contextmanager
    def locked(self, name: str | None = None) -> Iterator[None]:
        """Be alone in changing one file's bytes or, without a name, the set of files."""
        lock = "folder" if name is None else zlib.crc32(name.encode()) % _DOWNLOAD_LOCKS
        os.makedirs(self._path("locks"), exist_ok=True)
        with FileLock(self._path("locks", f"{lock}.lock")).acquire(poll_interval=0.005):
            yield

    def admit(self, group: str, name: str, size: int, limit: int) -> bool:
        """Keep the file's room, or find it some, if there is any. Needs both locks."""
        self._join(group)
        is_new = not any(map(os.path.exists, (self.copy(name), self.part(name))))
        if is_new and not self._make_room(limit - size):
            return False
        _touch(self._path("groups", group, name))
        if is_new:
            _touch(self.part(name))
        return True

    def _join(self, group: str) -> None:
        lease = self._path("users", f"{self._user}.lock")
        if self._lease is None or not os.path.exists(lease):  # Anyone may empty a cache.
            self._groups_in_use()  # Clears the dead away, as each epoch may start new workers.
            os.makedirs(self._path("users"), exist_ok=True)
            self._lease = None
            lock = FileLock(lease, thread_local=False)
            lock.acquire()
            self._lease = lock
        _touch(self._path("users", f"{self._user}.{group}"))

    def _groups_in_use(self) -> set[str]:
        entries = self._list(_USER, "users")
        alive = {user for user in {entry[1] for entry in entries} if self._is_alive(user)}
        for entry in entries:
            if entry[1] not in alive:
                _remove(self._path("users", entry[0]))
        return {entry[2] for entry in entries if entry[1] in alive}

    def _is_alive(self, user: str) -> bool:
        lease = self._path("users", f"{user}.lock")
        try:
            with FileLock(lease, timeout=0):
                pass
        except Timeout:
            return True
        _remove(lease)
        return False

    def _make_room(self, most: int) -> bool:
        """Evict down to ``most`` bytes, or evict nothing if that cannot be done."""
        held = self.held()
        total = sum(held.values())
        if total <= most:
            return True
        in_use = self._groups_in_use()
        kept: set[str] = set()
        marks: dict[str, list[str]] = {name: [] for name in held}
        for group in (match[0] for match in self._list(_GROUP, "groups")):
            names = held.keys() & {match[0] for match in self._list(_COPY, "groups", group)}
            if group in in_use:
                kept |= names
            else:
                for name in names:
                    marks[name].append(self._path("groups", group, name))
        if sum(held[name] for name in kept) > most:
            return False

        def last_use(name: str) -> int:
            return max((os.stat(mark).st_mtime_ns for mark in marks[name]), default=0)

        for name in sorted(held.keys() - kept, key=last_use):
            if total <= most:
                break
            for path in (self.copy(name), self.part(name), *marks[name]):
                _remove(path)
            for mark in marks[name]:
                with contextlib.suppress(OSError):  # A group ends with its last file.
                    os.rmdir(os.path.dirname(mark))
            total -= held[name]
        return True

    def _path(self, *parts: str) -> str:
        return os.sep.join((self._root, *parts))

    def _list(self, form: re.Pattern[str], *parts: str) -> list[re.Match[str]]:
        try:
            return list(filter(None, map(form.fullmatch, os.listdir(self._path(*parts)))))
        except (FileNotFoundError, NotADirectoryError):
            return []


def _touch(path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    Path(path).touch()


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(path)
