"""Join items of different lengths into one batch, by padding or by tiling."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, reduce
from numbers import Real
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import default_collate

from torchdata_kit.errors import ConfigError, DataError, require_choice, require_int
from torchdata_kit.tensors import loads_safely

_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True, kw_only=True)
class LengthCollate(ABC):
    """Items ``[..., T]`` become a tensor ``[B, ..., W]``. A subclass fills the spare columns."""

    min_len: int | None = None
    max_len: int | None = None
    multiple_of: int | None = None
    axis: int = -1

    def __post_init__(self) -> None:
        require_int("axis", self.axis)
        for name, minimum in (("min_len", 0), ("max_len", 1), ("multiple_of", 1)):
            if getattr(self, name) is not None:
                require_int(name, getattr(self, name), minimum)

    def __call__(self, items: Sequence[Any]) -> torch.Tensor:
        return self._with_lengths(items)[0]

    def width(self, longest: npt.ArrayLike) -> npt.NDArray[np.int64]:
        """``W`` for a batch whose longest item has this length. Works on arrays of lengths too."""
        width = np.asarray(longest, np.int64)
        if self.max_len is not None:
            width = np.minimum(width, self.max_len)
        width = np.maximum(width, self.min_len or 0)
        return np.asarray(width + -width % (self.multiple_of or 1))

    @abstractmethod
    def _check(self, lengths: list[int], dtype: torch.dtype) -> None:
        """Refuse a batch that cannot be filled."""

    @abstractmethod
    def _place(self, row: Any, item: Any, length: int) -> None:
        """Write all of ``row`` ``[..., W]`` from a shorter item."""

    def _with_lengths(
        self, items: Sequence[Any], dtype: torch.dtype | None = None
    ) -> tuple[torch.Tensor, list[int]]:
        """The batch, and how many real columns each item has in it."""
        items = [_as_array(item, number) for number, item in enumerate(items)]
        axis = _common_axis(items, self.axis)
        lengths = [item.shape[axis] for item in items]
        width = int(self.width(max(lengths)))
        dtype = dtype or _common_dtype(items)
        self._check(lengths, dtype)

        shape = (len(items), *items[0].shape[:axis], width, *items[0].shape[axis + 1 :])
        tensors = [item for item in items if type(item) is not np.ndarray]
        if tensors:
            batch = torch.empty(shape, dtype=dtype, device=tensors[0].device)
        else:  # NumPy's freed blocks are reused, while torch's aligned ones often cost new pages.
            batch = torch.from_numpy(np.empty(shape, _numpy_dtype(dtype)))
        # NumPy slices in a tenth of torch's time, while torch widens float16 six times faster.
        rows: Any = batch if tensors else batch.numpy()
        if tensors or any(item.dtype != rows.dtype for item in items):
            rows, items = batch, list(map(_as_tensor, items))
        if axis != len(shape) - 2:
            rows, items = rows.swapaxes(axis + 1, -1), [item.swapaxes(axis, -1) for item in items]
        for number, (item, length) in enumerate(zip(items, lengths, strict=True)):
            if length >= width:
                rows[number] = item if length == width else item[..., :width]
                lengths[number] = width
            else:
                self._place(rows[number], item, length)
        return batch, lengths


@loads_safely
@dataclass(frozen=True)
class PadCollate(LengthCollate):
    """Pad items ``[..., T]`` to a tensor ``[B, ..., W]``.

    1 2 3      1 2 3
    4      ->  4 _ _

    ``W`` is the longest ``T``, capped at ``max_len``, raised to ``min_len``, then rounded up to
    ``multiple_of``. Longer items are cut at ``W``. ``axis`` is the items' time axis.
    """

    pad_value: float = 0
    _: KW_ONLY
    side: str = "right"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("side", self.side, ("right", "left"))
        if not isinstance(self.pad_value, (Real, np.bool_)):
            raise ConfigError(f"pad_value must be a number, but is {self.pad_value!r}.")
        if isinstance(self.pad_value, np.generic):
            object.__setattr__(self, "pad_value", self.pad_value.item())

    def _check(self, lengths: list[int], dtype: torch.dtype) -> None:
        value = self.pad_value
        if dtype.is_floating_point or dtype.is_complex:
            fits = not torch.finfo(dtype).max < abs(value) < np.inf
        elif dtype == torch.bool:
            fits = value in (0, 1)
        else:
            fits = torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max and value % 1 == 0
        if not fits:
            raise ConfigError(f"pad_value={value} does not fit in the items' type, {dtype}.")

    def _place(self, row: Any, item: Any, length: int) -> None:
        if self.side == "right":
            row[..., :length] = item
            row[..., length:] = self.pad_value
        else:
            start = row.shape[-1] - length
            row[..., :start] = self.pad_value
            row[..., start:] = item


@loads_safely
@dataclass(frozen=True)
class TileCollate(LengthCollate):
    """Repeat items ``[..., T]`` to fill a tensor ``[B, ..., W]``, with ``PadCollate``'s ``W``.

    1 2 3 4 5      1 2 3 4 5
    6 7        ->  6 7 6 7 6
    """

    def _check(self, lengths: list[int], dtype: torch.dtype) -> None:
        if 0 in lengths:
            raise DataError(
                f"Item {lengths.index(0)} of the batch is empty, so it cannot be tiled."
            )

    def _place(self, row: Any, item: Any, length: int) -> None:
        row[..., :length] = item
        while (more := min(length, row.shape[-1] - length)) > 0:
            row[..., length : length + more] = row[..., :more]
            length += more


@loads_safely
@dataclass(frozen=True)
class DictCollate:
    """Collate dict items: the named keys with their own collate, the others as torch does.

    A key that is padded or tiled gains ``<key>_lens``: how many of its columns are real.
    """

    collates: Mapping[str, Callable[[list[Any]], Any]]

    def __post_init__(self) -> None:
        if not isinstance(self.collates, Mapping) or not all(map(callable, self.collates.values())):
            raise ConfigError(
                'DictCollate takes a dict of collates, such as {"mel": PadCollate(-5)}, '
                f"but got {self.collates!r}."
            )

    def __call__(self, items: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        items = list(items)
        self._check_keys(items)
        batch: dict[str, Any] = {}
        for key in items[0]:
            values = [item[key] for item in items]
            collate = self.collates.get(key, default_collate)
            try:
                if isinstance(collate, LengthCollate):
                    batch[key], lengths = collate._with_lengths(values)
                    batch[f"{key}_lens"] = torch.tensor(lengths)
                else:
                    batch.setdefault(key, collate(values))
            except (DataError, RuntimeError, TypeError) as error:
                if key in self.collates and not isinstance(error, DataError):
                    raise
                advice = "" if key in self.collates else " Give this key a collate of its own."
                raise DataError(f"Key {key!r}: {str(error).rstrip('.')}.{advice}") from error
        return batch

    def _check_keys(self, items: list[Mapping[str, Any]]) -> None:
        if not items:
            raise DataError("A batch needs at least one item.")
        for number, item in enumerate(items):
            if not isinstance(item, Mapping):
                raise DataError(
                    f"Item {number} of the batch is a {type(item).__name__}, not a dict."
                )
            if item.keys() != items[0].keys():
                raise DataError(
                    f"Item {number} of the batch has the keys {list(item)}, "
                    f"but item 0 has {list(items[0])}."
                )
        if missing := [key for key in self.collates if key not in items[0]]:
            raise ConfigError(f"The items have no key {missing[0]!r}, only {list(items[0])}.")


def _as_array(item: Any, number: int) -> Any:
    """A tensor, or a plain NumPy array of numbers in this machine's byte order."""
    if (type(item) is np.ndarray and item.dtype is _FLOAT32) or isinstance(item, torch.Tensor):
        return item
    try:
        array = np.asarray(item)
    except ValueError:
        raise DataError(f"Item {number} of the batch has rows of different lengths.") from None
    if array.dtype.kind not in "biufc":
        advice = " For dict items, use DictCollate." if isinstance(item, Mapping) else ""
        raise DataError(f"Item {number} of the batch is not an array of numbers.{advice}")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def _as_tensor(item: Any) -> torch.Tensor:
    if isinstance(item, torch.Tensor):
        return item
    # torch refuses negative strides, and warns of read-only memory.
    usable = item.flags.writeable and min(item.strides) >= 0
    return torch.from_numpy(item if usable else item.copy())


def _common_axis(items: list[Any], axis: int) -> int:
    """The time axis, counted from the front, once all other axes are known to agree."""
    if not items:
        raise DataError("A batch needs at least one item.")
    first = tuple(items[0].shape)
    if not -len(first) <= axis < len(first):
        raise DataError(f"Item 0 of the batch has shape {list(first)}, which has no axis {axis}.")
    axis %= len(first)
    before, after = first[:axis], first[axis + 1 :]
    for number, item in enumerate(items):
        shape = item.shape
        if len(shape) != len(first) or shape[:axis] != before or shape[axis + 1 :] != after:
            raise DataError(
                f"Item {number} of the batch has shape {list(shape)}, but item 0 has "
                f"{list(first)}. They may differ only along axis {axis}."
            )
    return axis


def _common_dtype(items: list[Any]) -> torch.dtype:
    """A type that holds every item. An empty item has no say, since ``[]`` is float64."""
    samples = {item.dtype: item for item in items if 0 not in item.shape} or {None: items[0]}
    return reduce(torch.promote_types, (_as_tensor(item[:0]).dtype for item in samples.values()))
