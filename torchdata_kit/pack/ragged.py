"""Arrays of different sizes, described so that compiled code can read them where they lie."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchdata_kit.tensors import Ints

Order = Literal["C", "F"]

ADDRESS, SIZE, TYPE, OFFSET, SHAPE = range(5)
"""The columns of ``Ragged.table``. The shape takes all that are left."""

TYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float16",
    "float32",
    "float64",
]
"""``TYPE`` is a position in this list."""

_TYPE_NUMBERS = {np.dtype(name): number for number, name in enumerate(TYPES)}


class Buffer(bytes):
    """Keeps a flat array alive. Its own bytes are that array's address, size and type.

    So a batch's buffers become a table for compiled code in one ``b"".join``.
    """

    values: NDArray[Any]

    @classmethod
    def of(cls, values: NDArray[Any]) -> "Buffer":
        """The buffer of an array, which is copied only if it is not flat, aligned and native."""
        flags = values.flags
        if not (
            values.ndim == 1 and flags.c_contiguous and flags.aligned and values.dtype.isnative
        ):
            values = np.require(values, values.dtype.newbyteorder("="), ["C", "A"]).reshape(-1)
        address = pa.py_buffer(values).address
        buffer = cls(struct.pack("3q", address, values.size, _TYPE_NUMBERS[values.dtype]))
        buffer.values = values
        return buffer

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer.of, (self.values,)  # An address means nothing in another process.


class Ragged(NamedTuple):
    """One array for each item of a batch. Item ``i`` lies in ``buffers[i]``.

    ``table`` has a row for each item: the ``ADDRESS``, ``SIZE`` and ``TYPE`` of its buffer, the
    ``OFFSET`` of its first value there, and its shape. A kernel takes that table, and whoever calls
    it holds on to this object meanwhile. In the order ``"F"``, time is the slowest axis.
    """

    buffers: Sequence[Buffer]
    table: Ints
    order: Order

    @staticmethod
    def inside(buffers: Sequence[Buffer], places: NDArray[Any], order: Order) -> "Ragged":
        """From each item's buffer, and a row of ``places`` with its offset and its shape."""
        descriptions = np.ndarray((len(buffers), OFFSET), np.int64, b"".join(buffers))
        return Ragged(buffers, np.concatenate([descriptions, places], 1), order)

    @staticmethod
    def of(arrays: Sequence[NDArray[Any]], order: Order) -> "Ragged":
        """From at least one array. All have the same number of axes."""
        buffers = [Buffer.of(array.ravel(order)) for array in arrays]
        return Ragged.inside(buffers, np.array([(0, *a.shape) for a in arrays], np.int64), order)

    @staticmethod
    def join(parts: Sequence["Ragged"]) -> "Ragged":
        """The items of all parts, one part after another."""
        buffers = [buffer for part in parts for buffer in part.buffers]
        return Ragged(buffers, np.concatenate([part.table for part in parts]), parts[0].order)

    @property
    def lengths(self) -> Ints:
        """How long each item's last axis is."""
        return self.table[:, -1].copy()

    def take(self, items: Ints) -> "Ragged":
        """These items, in this order."""
        buffers = list(map(self.buffers.__getitem__, items.tolist()))
        return Ragged(buffers, self.table.take(items, 0), self.order)

    def views(self) -> Iterable[NDArray[Any]]:
        """Each item as a NumPy view of its buffer, in the stored dtype. Do not write to it."""
        for buffer, (offset, *shape) in zip(
            self.buffers, self.table[:, OFFSET:].tolist(), strict=True
        ):
            values = buffer.values
            yield np.ndarray(
                shape, values.dtype, values, offset * values.itemsize, None, self.order
            )
