"""The cache as one process sees it: ask for a file, and get a verified copy or "no room"."""

import contextlib
import hashlib
import logging
import os
import secrets
import shutil
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torchdata_kit.storage.cache.downloading import download, matches
from torchdata_kit.storage.cache.folder import CacheFolder
from torchdata_kit.storage.checksums import checksum
from torchdata_kit.storage.location import Location

Pieces = Sequence[bytes | memoryview]

_logger = logging.getLogger("torchdata_kit")
# How long "no room" stays the answer: in a full cache, and on a disk that refused a write.
_FULL_SECONDS = 3
_BROKEN_SECONDS = 60
# A verified copy gets this modification time. Any write replaces it, and setting it moves the
# file's ctime, so one stat tells whether the copy is untouched, and when it was last verified.
_VERIFIED_MTIME = 1_000_000_000


@dataclass
class Settings:
    """What a ``Cache`` was made with."""

    dir: Path
    limit: int | None  # An automatic one is worked out when it is first needed.
    is_limit_automatic: bool
    created: float = field(default_factory=time.time)

    def resolve_limit(self) -> int:
        if self.limit is None:
            disk = next(each for each in (self.dir, *self.dir.parents) if os.path.exists(each))
            room = shutil.disk_usage(disk).free
            with contextlib.suppress(OSError):
                room += sum(CacheFolder(self.dir).file_sizes().values())
            self.limit = room // 2
        return self.limit


class CacheFile(NamedTuple):
    """A file that the cache has, or is asked for."""

    group: str
    name: str
    size: int
    crc32: int


class _Refusal(NamedTuple):
    """Until this time, new files of this size or more get no room, unless they are exempt."""

    size: int = 0
    until: float = 0
    exempt: frozenset[str] = frozenset()


class CacheClient:
    """One process's use of a cache. Its threads share it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._limit = settings.resolve_limit()
        self._folder = CacheFolder(settings.dir)
        self._verified: set[str] = set()
        self.derived_sizes: dict[str, int] = {}  # Of the files that `derive` has given.
        self._refusal = _Refusal()
        self._has_warned = threading.Lock()

    def fetch(self, location: Location, file: CacheFile) -> Location | None:
        """A verified copy, downloaded if need be."""
        if self._is_ready(file):
            return Location(self._folder.copy_path(file.name))
        write = partial(download, location, size=file.size, crc32=file.crc32)
        with self._surviving_disk_trouble():
            if self._store(file, write, location):
                return Location(self._folder.copy_path(file.name))
        return None

    def derive(self, key: str, make: Callable[[], Pieces]) -> Location | None:
        """The file that ``make`` gives, which is not called if the cache has it or has no room.

        It is the only file of a group of its own, and its name is the group and its CRC-32. So the
        group's mark tells other processes its size and checksum, even if it got no room.
        """
        if self._limit == 0:
            return None
        group = hashlib.sha256(f"derived {key}".encode()).hexdigest()[:32]
        with self._surviving_disk_trouble(), self._folder.locked(f"derived-{group}"):
            for name, size in self._folder.files_of(group).items():
                file = CacheFile(group, name, size, int(name[len(group) :][:8], 16))
                with self._folder.file_locked(name):
                    if not self._admit(file):
                        return None
                    if self._is_sound(file):
                        self.derived_sizes[name] = size
                        return Location(self._folder.copy_path(name))
                    self._forget(file)

            size, crc32 = checksum(pieces := make())
            file = CacheFile(group, f"{group}{crc32:08x}.{size}", size, crc32)
            if self._store(file, partial(_write_pieces, pieces), key, stays_open=True):
                self.derived_sizes[file.name] = size
                return Location(self._folder.copy_path(file.name))
            with self._folder.locked():
                self._folder.add_mark(group, file.name)
        return None

    @contextlib.contextmanager
    def hold(self, names: list[str]) -> Iterator[None]:
        """Keep these files from eviction until the block ends."""
        hold_id = secrets.token_hex(8)
        # It also runs at exit, before the modules that it needs are torn down.
        release = weakref.finalize(self, self._release, hold_id, os.getpid())
        if self._limit > 0:
            with self._surviving_disk_trouble(), self._folder.locked():
                self._folder.lease.add_hold(hold_id, names)
                self._refusal = _Refusal()
        try:
            yield
        finally:
            release()

    def _release(self, hold_id: str, process: int) -> None:
        if os.getpid() == process:  # A forked child leaves its parent's blocks too.
            self._folder.lease.drop_hold(hold_id)
            self._refusal = _Refusal()

    def _is_ready(self, file: CacheFile) -> bool:
        """The usual case, which takes no lock."""
        if not self._folder.lease.reads_group(file.group):
            return False
        try:
            self._folder.note_use(file.group, file.name)
            return self._is_verified(file)
        except OSError:
            return False

    def _store(
        self,
        file: CacheFile,
        write: Callable[[str], None],
        origin: object,
        stays_open: bool = False,
    ) -> bool:
        """See that a sound copy is there, if there is room. ``write(path)`` makes one."""
        if self._is_refused(file):
            self._warn_if_limit_is_automatic()
            return False
        copy, unfinished = self._folder.copy_path(file.name), self._folder.partial_path(file.name)
        with self._folder.file_locked(file.name):
            if not self._admit(file):
                return False
            try:
                if not self._is_sound(file):
                    if os.path.exists(copy):
                        _logger.warning("The cached copy of %s is damaged. Replacing it.", origin)
                        Path(unfinished).touch()  # Keeps its room.
                        os.remove(copy)  # Not overwritten, since others may have it mapped.
                    write(unfinished)
                    self._mark_verified(file, unfinished)
                    os.replace(unfinished, copy)
            except BaseException:
                self._folder.lease.drop_open_file(file.name)
                if not os.path.exists(copy):
                    with contextlib.suppress(OSError):
                        self._forget(file)
                raise
            if not stays_open:
                self._folder.lease.drop_open_file(file.name)
        return True

    def _admit(self, file: CacheFile) -> bool:
        """Get room for a file, and claim it as open. Needs the file's lock."""
        with self._folder.locked():
            if not self._is_refused(file):  # Another thread may have found that out just now.
                if self._folder.admit(file.group, file.name, file.size, self._limit):
                    self._folder.lease.add_open_file(file.name)
                    return True
                # A held file may get room where another got none.
                held = frozenset(self._folder.claims().held_files)
                exempt = frozenset() if file.name in held else held
                self._refusal = _Refusal(file.size, time.monotonic() + _FULL_SECONDS, exempt)
        self._warn_if_limit_is_automatic()
        return False

    def _forget(self, file: CacheFile) -> None:
        self._folder.lease.drop_open_file(file.name)
        with self._folder.locked():
            self._folder.forget(file.group, file.name)

    def _is_refused(self, file: CacheFile) -> bool:
        """Whether the answer is known to be "no room", without taking a lock."""
        if self._limit == 0:
            return True
        size, until, exempt = self._refusal
        is_recent = file.size >= size and time.monotonic() <= until and file.name not in exempt
        return (is_recent or file.size > self._limit) and not self._folder.has_file(file.name)

    def _is_sound(self, file: CacheFile) -> bool:
        """Whether a copy with the right bytes is there. It is read through if need be."""
        copy = self._folder.copy_path(file.name)
        if self._is_verified(file):
            return True
        if is_sound := os.path.exists(copy) and matches(copy, file.size, file.crc32):
            self._mark_verified(file, copy)
        return is_sound

    def _is_verified(self, file: CacheFile) -> bool:
        try:
            status = os.stat(self._folder.copy_path(file.name))
        except FileNotFoundError:
            return False
        # An earlier run's check is not trusted: a power cut or a failing disk changes no time.
        in_this_run = status.st_ctime >= self._settings.created or file.name in self._verified
        return in_this_run and (status.st_size, status.st_mtime) == (file.size, _VERIFIED_MTIME)

    def _mark_verified(self, file: CacheFile, path: str) -> None:
        os.utime(path, (time.time(), _VERIFIED_MTIME))
        self._verified.add(file.name)  # The disk's clock may be behind ours.

    @contextlib.contextmanager
    def _surviving_disk_trouble(self) -> Iterator[None]:
        """Leave the block with a warning if the cache's disk is full or cannot be written."""
        try:
            yield
        except OSError as error:
            if error.errno is None:  # Not from this machine's disk, but from reading a source.
                raise
            self._refusal = _Refusal(0, time.monotonic() + _BROKEN_SECONDS)
            self._warn(error.strerror)

    def _warn_if_limit_is_automatic(self) -> None:
        if self._settings.is_limit_automatic:  # A limit that the user chose is no surprise.
            self._warn(f"half of the free space is {self._limit:,} bytes")

    def _warn(self, cause: str | None) -> None:
        if self._has_warned.acquire(blocking=False):
            message = "No room in the cache in %s (%s). Reading without it, which is slower."
            _logger.warning(message, self._settings.dir, cause)


def _write_pieces(pieces: Pieces, path: str) -> None:
    with open(path, "wb") as file:
        file.writelines(pieces)
