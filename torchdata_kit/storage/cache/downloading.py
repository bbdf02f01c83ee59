"""Copy a large file to the local disk, several pieces at a time, and check it."""

import os
import threading
from functools import partial
from typing import Any

from torchdata_kit.errors import DataError
from torchdata_kit.storage.checksums import checksum
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import CHUNK_BYTES, check_range, fetch_range, read_up_to
from torchdata_kit.storage.requests import concurrently, request

_ATTEMPTS = 3
_CHECKED_BYTES = 256 << 10  # So few are still in the processor's cache when they are checked.
# However many files are downloading, a process holds only this many pieces in memory.
_PIECES = 8
_slots: dict[int, threading.Semaphore] = {}  # By process, since a fork copies the taken slots.


def download(location: Location, path: str, size: int, crc32: int) -> None:
    """Write the file to ``path``, which never grows past ``size``."""
    for _ in range(_ATTEMPTS):
        # Not "wb": after a truncation, ext4 writes the whole file to disk when it is closed.
        with open(path, "ab") as file:
            if file.tell() > size:
                file.truncate(size)
        concurrently(
            lambda start: _copy_piece(location, path, start, min(start + CHUNK_BYTES, size)),
            range(0, size, CHUNK_BYTES),
        )
        if matches(path, size, crc32):
            return
    raise DataError(
        f"{location} is damaged: its checksum was wrong in {_ATTEMPTS} downloads. "
        "Copy it again from its source."
    )


def matches(path: str, size: int, crc32: int) -> bool:
    """Whether a local file has this size and CRC-32."""
    with open(path, "rb", buffering=0) as file:
        return checksum(iter(partial(file.read, _CHECKED_BYTES), b"")) == (size, crc32)


def _copy_piece(location: Location, path: str, start: int, stop: int) -> None:
    def store(data: bytes) -> Exception | None:
        """Returns its error, which `request` would take for the server's."""
        try:
            check_range(data, location, start, stop)
            with open(path, "r+b") as file:
                file.seek(start)
                file.write(data)
        except (OSError, DataError) as error:
            return error
        return None

    def attempt(filesystem: Any, remote_path: str) -> Exception | None:
        # Taken anew for each attempt, so that all the pieces wait out one outage together.
        with _slots.setdefault(os.getpid(), threading.Semaphore(_PIECES)):
            return store(fetch_range(filesystem, remote_path, start, stop))

    if location.is_local:
        failure = store(read_up_to(location, start, stop))
    else:
        failure = request(location, attempt)
    if failure is not None:
        raise failure
