"""A few rows of an Arrow column as Python values, quickly enough for every batch."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_OFFSETS: dict[int, np.dtype[Any]] = {
    pa.string().id: np.dtype(np.int32),
    pa.large_string().id: np.dtype(np.int64),
}
_NUMBERS = {
    pa.from_numpy_dtype(code).id: np.dtype(code)
    for code in ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")
}


def values_at(column: "pa.Array | pa.ChunkedArray", rows: NDArray[np.int64]) -> list[Any]:
    """``column.take(rows).to_pylist()``, without Arrow's cost per call for text and numbers."""
    if type(column) is pa.ChunkedArray and column.num_chunks == 1:
        column = column.chunk(0)
    if type(column) is not pa.ChunkedArray and not column.null_count and len(column):
        kind = column.type.id
        if kind in _NUMBERS:
            return list(_buffer(column, _NUMBERS[kind], len(column))[rows].tolist())
        if kind in _OFFSETS:
            edges = _buffer(column, _OFFSETS[kind], len(column) + 1)
            data = memoryview(column.buffers()[2] or b"")
            spans = zip(edges[rows].tolist(), edges[1:][rows].tolist(), strict=True)
            return [str(data[start:stop], "utf-8") for start, stop in spans]
    return list(column.take(rows).to_pylist())


def _buffer(column: pa.Array, dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    return np.frombuffer(column.buffers()[1], dtype, count, dtype.itemsize * column.offset)
