"""Large arrays and tables that a machine keeps once, as files in the cache that processes map.

What is small, or finds no room in the cache, stays in the memory of its own process.
"""

import os
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchdata_kit.storage.cache.client import Pieces
from torchdata_kit.storage.cache.copies import Cache, derived_file
from torchdata_kit.storage.checksums import checksum
from torchdata_kit.storage.mapping import map_file

MANY_ROWS = 2_000_000
"""With fewer rows, a copy in each process costs too little to be worth a file."""

_Reference = tuple[str, int, int]  # A file's path, and where a buffer starts and stops in it.
_maps: weakref.WeakValueDictionary[str, NDArray[np.uint8]] = weakref.WeakValueDictionary()


def shared_array(cache: Cache | None, values: NDArray[Any]) -> NDArray[Any]:
    """An equal array, which may be read-only."""
    if cache is None or len(values) < MANY_ROWS or not values.flags.c_contiguous:
        return values
    if _reference(pa.py_buffer(values)):
        return values
    data = _mapped_copy(cache, [values.data.cast("B")])
    return values if data is None else data.view(values.dtype).reshape(values.shape)


def shared_table(cache: Cache | None, table: pa.Table) -> pa.Table:
    """An equal table. Columns that are shared already stay where they are."""
    if cache is None or len(table) < MANY_ROWS:
        return table
    for place, column in enumerate(table.columns):
        buffers = (buffer for chunk in column.chunks for buffer in chunk.buffers())
        if all(map(_reference, filter(None, buffers))):
            continue
        if (data := _mapped_copy(cache, _arrow_file(pa.table({"": column})))) is not None:
            table = table.set_column(place, table.field(place), _table_in(data)[0])
    return table


def derived_table(cache: Cache, key: str, make: Callable[[], pa.Table]) -> pa.Table:
    """The table that ``make`` returns, made once for the machine. ``key`` is as for a file."""
    made: list[pa.Table] = []

    def pieces() -> Pieces:
        made.append(make())
        return _arrow_file(made[0])

    if (data := _mapped(cache, key, pieces)) is not None:
        return _table_in(data)
    return made[0] if made else make()


class ByReference:
    """Unpickles as its value. The pickle names the value's shared buffers, and does not copy them.

    So it is good only on this machine, and while this process keeps its cache.
    """

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        references: list[_Reference] = []

        def is_copied(buffer: pickle.PickleBuffer) -> bool:
            reference = _reference(pa.py_buffer(buffer.raw()))
            if reference is None or not os.path.exists(reference[0]):  # Anyone may empty a cache.
                return True
            references.append(reference)
            return False

        pickled = pickle.dumps(self._value, 5, buffer_callback=is_copied)
        return _from_references, (pickled, references)


def _from_references(pickled: bytes, references: list[_Reference]) -> Any:
    buffers = [_map(path)[start:stop] for path, start, stop in references]
    return pickle.loads(pickled, buffers=buffers)  # The parent process has just made it.


def _mapped(cache: Cache, key: str, make: Callable[[], Pieces]) -> NDArray[np.uint8] | None:
    try:
        file = derived_file(cache, key, make)
        return None if file is None else _map(file.url)
    except FileNotFoundError:  # Someone emptied the cache just after it answered.
        return None


def _mapped_copy(cache: Cache, pieces: Pieces) -> NDArray[np.uint8] | None:
    """These bytes from a file. A checksum and a comparison are much quicker than a real hash."""
    size, crc32 = checksum(pieces)
    if (data := _mapped(cache, f"{size} bytes with the CRC-32 {crc32}", lambda: pieces)) is None:
        return None
    stored, start = pa.py_buffer(data), 0
    for piece in map(pa.py_buffer, pieces):
        if not piece.equals(stored.slice(start, piece.size)):
            return None
        start += piece.size
    return data


def _map(path: str) -> NDArray[np.uint8]:
    data = _maps.get(path)
    return _maps.setdefault(path, map_file(path)) if data is None else data


def _reference(buffer: pa.Buffer) -> _Reference | None:
    for path, data in list(_maps.items()):
        start = buffer.address - pa.py_buffer(data).address
        if 0 <= start <= len(data) - buffer.size:
            return path, start, start + buffer.size
    return None


class _PieceSink:
    """Stands in for a file, and keeps Arrow's buffers without copying them."""

    closed = False

    def __init__(self) -> None:
        self.pieces: list[bytes | memoryview] = []

    def write(self, piece: Any) -> None:
        self.pieces.append(memoryview(piece))


def _arrow_file(table: pa.Table) -> list[bytes | memoryview]:
    with pa.ipc.new_stream(sink := _PieceSink(), table.schema) as writer:
        writer.write_table(table)
    return sink.pieces


def _table_in(data: NDArray[np.uint8]) -> pa.Table:
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()
