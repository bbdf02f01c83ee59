"""Local files and the page cache: map a file, read pieces of many files, or read one ahead."""

import contextlib
import errno
import os
import weakref
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchdata_kit.errors import DataError

# Linux allows a process 65,530 maps by default, and libraries and large allocations need some.
MAX_MAPS = 32_768

_NO_WAITING = getattr(os, "RWF_NOWAIT", 0)
# Linux cuts longer advice short, at the disk's read-ahead size. This is the default one.
_ADVICE_BYTES = 128 << 10
# Linux takes a longer read for the start of a scan, and reads ahead, unless it is told otherwise.
_LONG_READ_BYTES = 16 << 10
_MAX_OPEN_FILES = 64

_maps: weakref.WeakValueDictionary[int, NDArray[np.uint8]] = weakref.WeakValueDictionary()

Piece = tuple[str, int, int, int]
"""A file's path, the first byte to read there, how many to read, and where they go."""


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


def read_pieces(pieces: Sequence[Piece], into: memoryview) -> list[int]:
    """Read pieces of files, and return the positions of those that had to wait for the disk.

    The disk is asked for these bytes only, and for many pieces at once. Where the system cannot
    tell what is in memory, no piece counts as having waited.
    """
    late, can_tell = list(range(len(pieces))), bool(_NO_WAITING)
    try:
        late = _read_from_memory(pieces, into) if can_tell else late
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
            raise
        can_tell = False
    for first in range(0, len(late), _MAX_OPEN_FILES):
        _read_from_disk([pieces[number] for number in late[first : first + _MAX_OPEN_FILES]], into)
    return late if can_tell else []


def read_ahead(path: str) -> None:
    """Have the system bring a whole file into memory, in order. It skips what is there already."""
    with open(path, "rb", buffering=0) as file:
        _ask_for(file.fileno(), 0, os.fstat(file.fileno()).st_size)


def _ask_for(descriptor: int, start: int, stop: int) -> None:
    if hasattr(os, "posix_fadvise"):
        for first in range(start, stop, _ADVICE_BYTES):
            size = min(_ADVICE_BYTES, stop - first)
            os.posix_fadvise(descriptor, first, size, os.POSIX_FADV_WILLNEED)


def _read_from_memory(pieces: Sequence[Piece], into: memoryview) -> list[int]:
    """Read what the page cache has, and return the positions of the other pieces."""
    missed = []
    for number, (path, start, size, to) in enumerate(pieces):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            if size > _LONG_READ_BYTES:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            if os.preadv(descriptor, (into[to : to + size],), start, _NO_WAITING) < size:
                missed.append(number)
        except BlockingIOError:
            missed.append(number)
        finally:
            os.close(descriptor)
    return missed


def _read_from_disk(pieces: Sequence[Piece], into: memoryview) -> None:
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(piece[0], "rb", buffering=0)) for piece in pieces]
        for file, (_, start, size, _) in zip(files, pieces, strict=True):
            _ask_for(file.fileno(), start, start + size)
        for file, (path, start, size, to) in zip(files, pieces, strict=True):
            file.seek(start)
            rest = into[to : to + size]
            while len(rest) and (count := file.readinto(rest)):
                rest = rest[count:]
            if len(rest):
                raise DataError(f"{path} is cut short: it ends before byte {start + size:,}.")
