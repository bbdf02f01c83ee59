"""The cache as one process sees it: ask for a file, and get a verified copy or "no room"."""

import contextlib
import logging
import os
import re
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import Any

from torchdata_kit.errors import ConfigError, DataError, require_number
from torchdata_kit.storage.cache.downloading import download, matches
from torchdata_kit.storage.cache.folder import CacheFolder
from torchdata_kit.storage.location import Location, PathLike

_logger = logging.getLogger("torchdata_kit")
# How long "no room" stays the answer: in a full cache, and on a disk that refused a write.
_FULL_SECONDS = 3
_BROKEN_SECONDS = 60
# A verified copy gets this modification time. Any write replaces it, and setting it moves the
# file's ctime, so one stat tells whether the copy is untouched, and when it was last verified.
_SEAL = 1_000_000_000


class Cache:
    """A local folder for the shards of remote packs. All ranks and workers can share one.

    Args:
        dir: by default ``torchdata_kit`` in the user's cache folder.
        limit: the most bytes to hold, where 0 turns caching off. By default it is half of the
            disk's free space, in which the cache's own files count as free.
    """

    def __init__(self, dir: PathLike | None = None, limit: float | None = None) -> None:
        folder = Location.of(_user_cache_folder() / "torchdata_kit" if dir is None else dir)
        if not folder.is_local:
            raise ConfigError(f"The cache's dir must be a local folder, but is {folder}.")
        if os.path.isfile(folder.url):
            raise ConfigError(f"The cache's dir must be a folder, but {folder} is a file.")
        if limit is not None:
            limit = min(require_number("The cache's limit, in bytes,", limit), sys.maxsize)
        self._dir = Path(folder.url)
        self._limit = None if limit is None else int(limit)
        self._is_automatic = limit is None
        self._created = time.time()
        self._users: dict[int, _User] = {}

    @property
    def dir(self) -> Path:
        """The folder, which is created when it is first needed."""
        return self._dir

    @property
    def limit(self) -> int:
        """The most bytes that the cache holds, unfinished downloads included."""
        if self._limit is None:
            disk = next(each for each in (self.dir, *self.dir.parents) if os.path.exists(each))
            room = shutil.disk_usage(disk).free
            with contextlib.suppress(OSError):
                room += sum(CacheFolder(self.dir).held().values())
            self._limit = room // 2
        return self._limit

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_users": {}}

    def __repr__(self) -> str:
        return f"Cache(dir={str(self.dir)!r}, limit={self.limit})"


def cached_file(
    cache: Cache, location: Location, *, size: int, crc32: int, key: str, group: str
) -> Location | None:
    """A verified local copy of ``location``, or ``None`` if there is no room for one.

    ``key`` is a hash of the content, and ``group`` names the files that are used together; both
    are hex. None of the group's files is evicted while this process holds on to ``cache``.
    A copy from before ``cache`` was created is read through once, by whoever asks first.
    """
    # A forked child keeps its parent's entry: dropping it could release the parent's lock.
    user = cache._users.get(os.getpid()) or cache._users.setdefault(os.getpid(), _User(cache))
    name = f"{key}.{size}"
    try:
        if user.has(group, name, size) or user.fetch(location, group, name, size, crc32):
            return Location(user.folder.copy(name))
    except OSError as error:
        if error.errno is None:  # Not from this machine's disk, but from reading `location`.
            raise
        user.refuse(0, _BROKEN_SECONDS)
        user.warn(error.strerror)
    else:
        if cache._is_automatic:  # A limit that the user chose is no surprise.
            user.warn(f"half of the free space is {cache.limit:,} bytes")
    return None


class _User:
    """What one process knows of a cache."""

    def __init__(self, cache: Cache) -> None:
        self.folder = CacheFolder(cache.dir)
        self._dir, self._limit, self._since = cache.dir, cache.limit, cache._created
        self._known: set[tuple[str, str]] = set()
        self._refused = (0, 0.0)  # Files of this size or more, until this time.
        self._warning = threading.Lock()

    def has(self, group: str, name: str, size: int) -> bool:
        """The usual case, which takes no lock."""
        if (group, name) not in self._known:
            return False
        try:
            self.folder.note_use(group, name)
            return _is_sealed(self.folder.copy(name), size, since=0)
        except FileNotFoundError:
            return False

    def fetch(self, location: Location, group: str, name: str, size: int, crc32: int) -> bool:
        copy, part = self.folder.copy(name), self.folder.part(name)
        if self._is_refused(name, size):
            return False
        if not re.fullmatch(r"[0-9a-f]+ [0-9a-f]+\.[0-9]+", f"{group} {name}"):
            raise DataError(f"{location}: {name!r} in {group!r} is not a valid hash and size.")
        with self.folder.locked(name):
            if not self._admit(group, name, size):
                return False
            if os.path.exists(copy) and not self._is_sound(copy, size, crc32):
                _logger.warning("The cached copy of %s is damaged. Fetching it again.", location)
                os.remove(copy)  # Not overwritten, since others may have it mapped.
                if not self._admit(group, name, size):
                    return False
            if not os.path.exists(copy):
                try:
                    download(location, part, size, crc32)
                    _seal(part)
                    os.replace(part, copy)
                finally:
                    with contextlib.suppress(OSError):
                        os.remove(part)
        self._known.add((group, name))
        return True

    def refuse(self, size: int, seconds: float) -> None:
        self._refused = (size, time.monotonic() + seconds)

    def warn(self, cause: str | None) -> None:
        if self._warning.acquire(blocking=False):
            message = "No room in the cache in %s (%s). Reading without it, which is slower."
            _logger.warning(message, self._dir, cause)

    def _admit(self, group: str, name: str, size: int) -> bool:
        with self.folder.locked():
            if self._is_refused(name, size):  # Another thread found that out just now.
                return False
            if self.folder.admit(group, name, size, self._limit):
                return True
            self.refuse(size, _FULL_SECONDS)
            return False

    def _is_refused(self, name: str, size: int) -> bool:
        smallest, until = self._refused
        if size <= self._limit and (size < smallest or time.monotonic() > until):
            return False
        paths = (self.folder.part(name), self.folder.copy(name))
        return self._limit == 0 or not any(map(os.path.exists, paths))

    def _is_sound(self, copy: str, size: int, crc32: int) -> bool:
        # An older seal is not trusted: a power cut or a failing disk changes no file's time.
        if _is_sealed(copy, size, self._since):
            return True
        if is_sound := matches(copy, size, crc32):
            _seal(copy)
        return is_sound


def _seal(path: str) -> None:
    os.utime(path, (time.time(), _SEAL))


def _is_sealed(path: str, size: int, since: float) -> bool:
    status = os.stat(path)
    return status.st_size == size and status.st_mtime == _SEAL and status.st_ctime >= since


def _user_cache_folder() -> Path:
    if os.path.isabs(chosen := os.environ.get("XDG_CACHE_HOME", "")):
        return Path(chosen)
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA", "~/AppData/Local"))
    return Path("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")
