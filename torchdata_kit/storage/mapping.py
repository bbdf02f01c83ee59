"""Local files and the page cache: map a file, read pieces of many files, or read one ahead."""

import errno
import os
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchdata_kit.errors import DataError

# Linux allows a process 65,530 maps by default, and libraries and large allocations need some.
MAX_MAPS = 32_768

_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_NO_WAITING = getattr(os, "RWF_NOWAIT", 0)
# Linux cuts longer advice short, at the disk's read-ahead size. This is the default one.
_ADVICE_BYTES = 128 << 10
_MAX_OPEN_FILES = 64

_maps: weakref.WeakValueDictionary[int, NDArray[np.uint8]] = weakref.WeakValueDictionary()

Piece = tuple[str, int, NDArray[Any]]
"""A file's path, a position in it, and a flat array for the bytes from there on."""


def map_file(path: str) -> NDArray[np.uint8]:
    """The file's bytes, read-only. The map lasts as long as any view of it.

    It holds no file descriptor, as Python's ``mmap`` would.
    """
    with pa.memory_map(path) as file:
        data = np.frombuffer(memoryview(file.read_buffer()).toreadonly(), np.uint8)
    _maps[id(data)] = data
    return data


def can_map() -> bool:
    """Whether this process, with all its packs together, is under its cap on maps."""
    return len(_maps) < MAX_MAPS


def read_pieces(pieces: Sequence[Piece]) -> list[int]:
    """Fill each piece's array, and return the positions of those that had to wait for the disk.

    The disk is asked for these bytes only, and for many pieces at once. Where the system cannot
    tell what is in memory, every piece counts as having been there.
    """
    waited, waiting = [], []
    try:
        for number, (path, start, values) in enumerate(pieces):
            descriptor = os.open(path, _READ_FLAGS)
            waiting.append((descriptor, number))
            try:
                if _NO_WAITING:
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
                    if os.preadv(descriptor, (values,), start, _NO_WAITING) == values.nbytes:
                        os.close(waiting.pop()[0])
                        continue
                    waited.append(number)
            except BlockingIOError:
                waited.append(number)
            except OSError as error:
                if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
                    raise
            _ask_for(descriptor, start, start + values.nbytes)
            if len(waiting) == _MAX_OPEN_FILES:
                _finish(waiting, pieces)
        _finish(waiting, pieces)
    finally:
        for descriptor, _ in waiting:
            os.close(descriptor)
    return waited


def read_ahead(path: str) -> None:
    """Have the system bring a whole file into memory, in order. It skips what is there already."""
    with open(path, "rb", buffering=0) as file:
        _ask_for(file.fileno(), 0, os.fstat(file.fileno()).st_size)


def _ask_for(descriptor: int, start: int, stop: int) -> None:
    if hasattr(os, "posix_fadvise"):
        for first in range(start, stop, _ADVICE_BYTES):
            size = min(_ADVICE_BYTES, stop - first)
            os.posix_fadvise(descriptor, first, size, os.POSIX_FADV_WILLNEED)


def _finish(waiting: list[tuple[int, int]], pieces: Sequence[Piece]) -> None:
    """Read the piece of each ``(descriptor, number)``, however long that takes, and close it."""
    while waiting:
        descriptor, number = waiting.pop()
        path, start, values = pieces[number]
        with open(descriptor, "rb", buffering=0) as file:
            file.seek(start)
            rest = values.view(np.uint8).data
            while len(rest) and (count := file.readinto(rest)):
                rest = rest[count:]
        if len(rest):
            raise DataError(f"{path} is cut short: it ends before byte {start + values.nbytes:,}.")
