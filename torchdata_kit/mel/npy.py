"""Read and check mels, without ``np.load``, whose header parser costs more than the read."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from torchdata_kit.errors import DataError
from torchdata_kit.storage.reading import MAX_ITEM_BYTES

Mel = npt.NDArray[Any]

HEADER_BYTES = 4096
"""Every header that is accepted ends within this many bytes."""

_ENTRY = re.compile(rb"""['"](descr|fortran_order|shape)['"]\s*:\s*(\([^)]*\)|[^,}\s]+)""")
_SHAPE = re.compile(rb"\(\s*(\d{1,18}L?\s*(,\s*|(?=\))))*\)")
_MOST_BANDS = 512


class Header(NamedTuple):
    """What a file holds, and the bytes that its values take up."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    order: Any
    start: int
    stop: int


def parse_header(data: bytes) -> Header:
    """The header at the start of a file's bytes."""
    if data.startswith(b"\x93NUMPY\x01"):
        return _parse_header(data[: min(10 + int.from_bytes(data[8:10], "little"), HEADER_BYTES)])
    if data.startswith((b"\x93NUMPY\x02", b"\x93NUMPY\x03")):
        return _parse_header(data[: min(12 + int.from_bytes(data[8:12], "little"), HEADER_BYTES)])
    if not data:
        raise DataError("the file is empty. Make it again.")
    raise DataError("this is not a .npy file. Save the mel with np.save.")


def parse_mel(data: bytes) -> Mel:
    """A read-only view of a file's array."""
    shape, dtype, order, start, stop = parse_header(data)
    if len(data) != stop:
        fault = "is cut short" if len(data) < stop else "is too long"
        raise DataError(f"the file {fault}: it has {len(data):,} bytes, but should have {stop:,}.")
    return np.ndarray(shape, dtype, data, start, None, order)


def mel_shape(shape: Sequence[int]) -> tuple[int, int]:
    """``(n_mels, T)``. A batch axis of one, which models' own code leaves in front, is dropped."""
    if len(shape) != 2 and (len(shape) != 3 or shape[0] != 1):
        raise DataError(f"the array has shape {list(shape)}, but a mel is [n_mels, T].")
    if 0 in shape:
        raise DataError(f"the mel has shape {list(shape)}, so it has no frames.")
    return shape[-2], shape[-1]


def check_bands(shape: tuple[int, ...], bands: int | None, whose: str) -> None:
    """Refuse a mel whose number of bands is not that of ``whose``."""
    if bands is None or shape[0] == bands:
        return
    if shape[1] == bands:
        raise DataError(
            f"the mel has shape {list(shape)}, so it is transposed. Save it as [{bands}, T]."
        )
    raise DataError(f"the mel has {shape[0]} bands, but {whose} {bands}.")


def checked_values(mel: Mel) -> Mel:
    """The mel as float16 or float32, if all its values are finite."""
    if mel.dtype.char not in "ef" or not mel.dtype.isnative:
        with np.errstate(over="ignore", invalid="ignore"):
            mel = mel.astype(np.float32)
    if not np.isfinite(mel).all():
        band, frame = np.argwhere(~np.isfinite(mel))[0]
        value = "NaN" if np.isnan(mel[band, frame]) else "infinity"
        raise DataError(f"the mel holds {value}, at band {band} of frame {frame}. Make it again.")
    return mel


def usual_bands(shapes: Sequence[Sequence[int]]) -> int | None:
    """The number of bands that a sample of mels has, even if some or all are transposed."""
    votes = Counter(2 * [shape[0] for shape in shapes] + [shape[1] for shape in shapes])
    likely = [size for size in votes if size <= _MOST_BANDS and 2 * votes[size] > len(shapes)]
    return max(likely or votes, key=votes.__getitem__, default=None)


@lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> Header:
    entries = dict(_ENTRY.findall(header))
    order = {b"False": "C", b"True": "F"}.get(entries.get(b"fortran_order", b""))
    is_whole = header.endswith(b"\n") and len(header) < HEADER_BYTES and b"descr" in entries
    if not (is_whole and order and _SHAPE.fullmatch(entries.get(b"shape", b""))):
        raise DataError("the file's header is cut short or damaged. Make it again.")
    kind = entries[b"descr"].strip(b"'\"").decode("latin-1")
    if not re.fullmatch(r"[<>=]?f[248]", kind):
        found = (
            "pickled objects, which are never loaded" if "O" in kind else f"{kind[:20]!r} values"
        )
        raise DataError(f"the file holds {found}. Save the mel as floats.")
    dtype = np.dtype(kind)
    shape = mel_shape(list(map(int, re.findall(rb"\d+", entries[b"shape"]))))
    if (size := shape[0] * shape[1] * dtype.itemsize) > MAX_ITEM_BYTES:
        raise DataError(f"the mel has {size:,} bytes, over the limit of 1 GiB for one item.")
    return Header(shape, dtype, order, len(header), len(header) + size)
