"""Local files and the page cache: map a file, read pieces of many files, or read one ahead."""

import contextlib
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
MAX_MAPS = 49_152

_NO_WAITING = getattr(os, "RWF_NOWAIT", 0)
# Linux cuts longer advice short, at the disk's read-ahead size. This is the default one.
_ADVICE_BYTES = 128 << 10
# Linux takes a longer read for the start of a scan, and reads ahead, unless it is told otherwise.
_LONG_READ_BYTES = 16 << 10
_MAX_OPEN_FILES = 64

_maps: weakref.WeakValueDictionary[int, NDArray[np.uint8]] = weakref.WeakValueDictionary()

Piece = tuple[str, int, NDArray[Any]]
"""A file's path, the first byte to read there, and a flat array to fill."""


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


def read_pieces(pieces: Sequence[Piece]) -> Sequence[int]:
    """Read pieces of files, and return the positions of those that had to wait for the disk.

    The disk is asked for these bytes only, and for many pieces at once. Where the system cannot
    tell what is in memory, no piece counts as having waited.
    """
    late = _read_from_memory(pieces) if _NO_WAITING else None
    if late == []:
        return late
    unread = pieces if late is None else [pieces[number] for number in late]
    # A miss has started the disk on its piece, and a quick disk has delivered most of them by now.
    if late and (missing := _read_from_memory(unread)) is not None:
        unread = [unread[number] for number in missing]
    for first in range(0, len(unread), _MAX_OPEN_FILES):
        _read_from_disk(unread[first : first + _MAX_OPEN_FILES])
    return late or []


def read_ahead(path: str) -> None:
    """Have the system bring a whole file into memory, in order. It skips what is there already."""
    with open(path, "rb", buffering=0) as file:
        _ask_for(file.fileno(), 0, os.fstat(file.fileno()).st_size)


def _ask_for(descriptor: int, start: int, stop: int) -> None:
    if hasattr(os, "posix_fadvise"):
        for first in range(start, stop, _ADVICE_BYTES):
            size = min(_ADVICE_BYTES, stop - first)
            os.posix_fadvise(descriptor, first, size, os.POSIX_FADV_WILLNEED)


def _read_from_memory(pieces: Sequence[Piece]) -> list[int] | None:
    """Read what the page cache has, and return the positions of the other pieces.

    The answer is ``None`` on a filesystem that cannot tell.
    """
    missed = []
    for number, (path, start, values) in enumerate(pieces):
        descriptor, size = os.open(path, os.O_RDONLY), values.nbytes
        try:
            if size > _LONG_READ_BYTES:
                os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            if os.preadv(descriptor, (values.data,), start, _NO_WAITING) < size:
                missed.append(number)
        except BlockingIOError:
            missed.append(number)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL, errno.ENOSYS):
                raise
            return None
        finally:
            os.close(descriptor)
    return missed


def _read_from_disk(pieces: Sequence[Piece]) -> None:
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(path, "rb", buffering=0)) for path, _, _ in pieces]
        for file, (_, start, values) in zip(files, pieces, strict=True):
            _ask_for(file.fileno(), start, start + values.nbytes)
        for file, (path, start, values) in zip(files, pieces, strict=True):
            file.seek(start)
            rest = values.view(np.uint8).data
            while len(rest) and (count := file.readinto(rest)):
                rest = rest[count:]
            if len(rest):
                end = start + values.nbytes
                raise DataError(f"{path} is cut short: it ends before byte {end:,}.")
