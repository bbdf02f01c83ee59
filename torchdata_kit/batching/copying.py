"""Kernels that read ragged arrays. They are the only code that follows a raw address.

``item`` is always one row of a ``Ragged.table``. Each read is checked against the size of the
item's buffer, so a wrong offset or shape gives an ``IndexError``, and never other memory.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

from torchdata_kit.batching.compiling import kernel
from torchdata_kit.pack.ragged import ADDRESS, OFFSET, SHAPE, SIZE, TYPE
from torchdata_kit.tensors import Ints

Floats = NDArray[np.float32]

# The positions in `ragged.TYPES`. They are spelled here because numba compiles them in.
BOOL, UINT8, INT8, UINT16, INT16, UINT32, INT32, UINT64, INT64, FLOAT16, FLOAT32, FLOAT64 = range(
    12
)
PAD_RIGHT, PAD_LEFT, TILE = range(3)


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(typing_context: Any, address: Any) -> Any:
    """An integer as a pointer."""
    pointer = numba.types.voidptr

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(address), generate


@kernel
def _values(item: Ints, first: int, step: int, count: int, dtype: Any) -> Any:
    """The item's buffer from its value ``first`` on, if that holds ``count`` steps."""
    start = float(item[OFFSET]) + first  # As a float, no sum or product can wrap around.
    end = start + float(count - 1) * step + 1 if count > 0 else start
    if start < 0 or step < 0 or (end > item[SIZE] and count > 0):
        raise IndexError("An array lies outside its buffer.")
    return numba.carray(_pointer(item[ADDRESS]), item[SIZE], dtype)[int(start) : int(end)]


@kernel
def _copy_every(values: Any, step: int, shift: int, out: Ints) -> None:
    for place in range(len(out)):
        out[place] = values[np.uint64(place * step)] + shift  # Unsigned: no test for index < 0.


@kernel
def copy_integers(item: Ints, first: int, step: int, shift: int, out: Ints) -> None:
    """Fill ``out`` with the item's values ``first``, ``first + step``, ..., each plus ``shift``."""
    kind, count = item[TYPE], len(out)
    if kind == INT16:
        _copy_every(_values(item, first, step, count, np.int16), step, shift, out)
    elif kind <= UINT8:
        _copy_every(_values(item, first, step, count, np.uint8), step, shift, out)
    elif kind == INT8:
        _copy_every(_values(item, first, step, count, np.int8), step, shift, out)
    elif kind == UINT16:
        _copy_every(_values(item, first, step, count, np.uint16), step, shift, out)
    elif kind == INT32:
        _copy_every(_values(item, first, step, count, np.int32), step, shift, out)
    elif kind == UINT32:
        _copy_every(_values(item, first, step, count, np.uint32), step, shift, out)
    elif kind <= INT64:
        _copy_every(_values(item, first, step, count, np.int64), step, shift, out)
    else:
        raise TypeError("An array of integers holds floats.")


@kernel
def _largest(values: Any) -> Any:
    largest = values.dtype.type(0)
    for place in range(len(values)):
        largest = max(largest, values[place])
    return np.uint64(largest)


@kernel
def is_below(item: Ints, limit: int) -> bool:
    """Whether all of an item's integers are at least 0 and less than ``limit``."""
    kind, count = item[TYPE], item[SHAPE:].prod()
    # Read as unsigned, a negative value is larger than any positive one of its type.
    if kind <= INT8:
        largest, bits = _largest(_values(item, 0, 1, count, np.uint8)), 8
    elif kind <= INT16:
        largest, bits = _largest(_values(item, 0, 1, count, np.uint16)), 16
    elif kind <= INT32:
        largest, bits = _largest(_values(item, 0, 1, count, np.uint32)), 32
    elif kind <= INT64:
        largest, bits = _largest(_values(item, 0, 1, count, np.uint64)), 64
    else:
        raise TypeError("An array of integers holds floats.")
    is_negative = kind in (INT8, INT16, INT32, INT64) and largest >> np.uint64(bits - 1) != 0
    return bool(count == 0 or (largest < np.uint64(limit) and not is_negative))


@kernel
def pad_integers(items: Ints, pad: int, min_width: int) -> tuple[Ints, Ints]:
    """Items ``[N]`` become a matrix ``[B, N]`` that is padded on the right, and their lengths."""
    lengths = items[:, -1].copy()
    padded = np.empty((len(items), max(lengths.max(), min_width)), np.int64)
    for number, length in enumerate(lengths):
        copy_integers(items[number], 0, 1, 0, padded[number, :length])
        padded[number, length:] = pad
    return padded, lengths


@kernel
def _widen_float16(bits: Any, out: Floats) -> None:
    """numba has no float16, so its sign, exponent and fraction are moved by hand, exactly."""
    for place in range(len(out)):
        half = np.int32(bits[place])
        magnitude = np.int32(half & 0x7FFF)
        single = np.int32((magnitude << 13) + (112 << 23))  # The exponents' biases differ by 112.
        if magnitude >= 0x7C00:  # It is infinite, or not a number.
            single = np.int32(single + (112 << 23))
        if magnitude < 0x0400:  # It is subnormal.
            single = np.float32(np.float32(magnitude) * np.float32(2.0**-24)).view(np.int32)
        out[place] = np.int32(single | (half & 0x8000) << 16).view(np.float32)


@kernel
def _copy_all(values: Any, out: Floats) -> None:
    for place in range(len(out)):
        out[place] = values[place]


@kernel
def copy_floats(item: Ints, first: int, out: Floats) -> None:
    """Fill ``out`` with the item's values from ``first`` on."""
    if item[TYPE] == FLOAT32:
        _copy_all(_values(item, first, 1, len(out), np.float32), out)
    elif item[TYPE] == FLOAT16:
        _widen_float16(_values(item, first, 1, len(out), np.uint16), out)
    elif item[TYPE] == FLOAT64:
        _copy_all(_values(item, first, 1, len(out), np.float64), out)
    else:
        raise TypeError("An array of floats holds integers.")


@kernel
def pad_floats(
    items: Ints, starts: Ints, lengths: Ints, fill: int, pad: float, out: Floats
) -> None:
    """Write ``item[:, start : start + length]`` of each item ``[rows, T]`` into ``[B, rows, W]``.

    ``fill`` says what happens to the rest of a row::

        PAD_RIGHT  1 2 _ _ _      PAD_LEFT  _ _ _ 1 2      TILE  1 2 1 2 1
    """
    size, rows, width = out.shape
    for number in range(size):
        item, length = items[number], lengths[number]
        if not 0 < length <= width or item[SHAPE] != rows:
            raise IndexError("An item does not fit its batch.")
        begin = width - length if fill == PAD_LEFT else 0
        for row in range(rows):
            line = out[number, row]
            copy_floats(item, row * item[-1] + starts[number], line[begin : begin + length])
            if fill == TILE:
                for repeat in range(length, width, length):
                    _copy_all(line, line[repeat : repeat + length])
            else:
                line[:begin] = pad
                line[begin + length :] = pad
