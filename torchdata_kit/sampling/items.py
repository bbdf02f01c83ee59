"""What an epoch holds: the sampler's inputs, checked, sorted by length and weighted."""

import hashlib
import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchdata_kit.errors import ConfigError, require_number

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Lengths = NDArray[Any]  # of integers or floats


@dataclass(frozen=True)
class Pool:
    """Items to put in batches, in runs. A run is one copy of one group, shortest item first.

    A batch never crosses a run, so it mixes no labels and holds no item twice.
    """

    indices: Ints  # [items] dataset indices
    axes: tuple[Lengths, ...]  # [items] on each of one or two axes. Runs ascend on the first
    edges: Ints  # [runs + 1] where each run starts, and the last ends
    copies: Ints  # [runs] which copy of its group each run is

    @property
    def lengths(self) -> Lengths:
        """``[items]``: each one's length, on all axes together."""
        if len(self.axes) == 1:
            return self.axes[0]
        return np.add(*self.axes, dtype=np.float64)

    def at(self, positions: Ints, edges: Ints, copies: Ints) -> "Pool":
        """The items at some positions, in new runs."""
        axes = tuple(axis[positions] for axis in self.axes)
        return Pool(self.indices[positions], axes, edges, copies)

    def where(self, keep: NDArray[np.bool_]) -> "Pool":
        """The items that a mask keeps. Runs stay, even if empty."""
        kept = np.flatnonzero(keep)
        return self.at(kept, np.searchsorted(kept, self.edges), self.copies)


@dataclass(frozen=True)
class Shards:
    """Which shard each dataset index is stored in."""

    numbers: Ints  # [shards] the distinct numbers that were given, ascending
    codes: Ints  # [dataset size] positions in `numbers`

    @cached_property
    def fingerprint(self) -> str:
        """Differs when an item has other shard-mates, or the shards another order."""
        return _digest([(self.codes, "<i4")])


def compact(positions: Ints) -> Ints:
    """Integers from 0 up, in half the memory if they fit it. For storing, not for arithmetic."""
    return positions.astype(np.int32 if positions.max(initial=0) < 2**31 else np.int64, copy=False)


def edges_of(sizes: ArrayLike) -> Ints:
    """Where consecutive pieces start, and the last ends: ``[2, 3] -> [0, 2, 5]``."""
    return np.concatenate([[0], np.cumsum(sizes, dtype=np.int64)])


def spread(size: int, count: int, rotation: int) -> Ints:
    """``count`` evenly spaced positions below ``size``. Each rotation moves them on by one.

    rotation 0   x . x . .      Over any run of rotations, two positions are
    rotation 1   . x . x .      taken equally often, to within one.
    rotation 2   . . x . x
    """
    if count in (0, size):
        return np.arange(count)
    return (np.arange(count) * size + rotation * count % size) // count


class Items:
    """The selected items of a dataset, and how many each group gives to an epoch."""

    def __init__(
        self,
        main_indices: ArrayLike | None,
        lengths: ArrayLike | None,
        groups: ArrayLike | None,
        group_weights: Mapping[Any, float] | None,
        shards: ArrayLike | None,
    ) -> None:
        all_lengths = None if lengths is None else _length_columns(lengths)
        self.measured = all_lengths is not None
        self.dataset_size = None if all_lengths is None else len(all_lengths)
        indices, axes = _shortest_first(main_indices, all_lengths)

        self.labels: list[Any] = [None]
        sizes = [len(indices)]
        if groups is not None:
            self.labels, codes = _label_codes(groups, indices, self.dataset_size)
            by_group = stable_order(codes)
            indices, axes = indices[by_group], tuple(axis[by_group] for axis in axes)
            sizes = np.bincount(codes, minlength=len(self.labels)).tolist()
        elif group_weights is not None:
            raise ConfigError("group_weights needs groups: pass a label for each dataset index.")
        self.shards = None if shards is None else _shards(shards, indices, self.dataset_size)
        self.once = Pool(compact(indices), axes, edges_of(sizes), np.zeros(len(sizes), np.int64))
        self.quotas = _quotas(self.labels, sizes, {} if group_weights is None else group_weights)
        self.unweighted = self.quotas == sizes and all(sizes)

    def pool(self, rotation: int) -> Pool:
        """One epoch's items. A weight's fractional part takes other items as it rotates."""
        return self._weighted(lambda axis, count: axis[spread(len(axis), count, rotation)])

    def longest_pool(self) -> Pool:
        """A pool with, at each position, the longest length that any epoch can have there."""
        return self._weighted(_longest_of_spread)

    def first_runs(self, pool: Pool) -> Iterator[tuple[Any, int]]:
        """The label of each group in an epoch's pool, with the run of its first copy."""
        labels = [label for label, quota in zip(self.labels, self.quotas, strict=True) if quota]
        return zip(labels, np.flatnonzero(pool.copies == 0).tolist(), strict=True)

    @cached_property
    def fingerprint(self) -> str:
        """Differs when the items, their lengths, their groups or the weights do."""
        numbers = [(values, "<i8") for values in (self.once.indices, self.once.edges, self.quotas)]
        numbers += [(axis, "<f8") for axis in self.once.axes if self.measured]
        return _digest(numbers)

    def _weighted(self, fraction: Callable[[NDArray[Any], int], NDArray[Any]]) -> Pool:
        """Whole copies of each group, and then what ``fraction`` makes of so many more items."""
        if self.unweighted:
            return self.once
        runs: list[list[NDArray[Any]]] = []  # each with its indices and its axes
        copies: list[int] = []
        for (start, end), quota in zip(
            pairwise(self.once.edges.tolist()), self.quotas, strict=True
        ):
            group = [values[start:end] for values in (self.once.indices, *self.once.axes)]
            whole, part = divmod(quota, max(end - start, 1))
            runs += [group] * whole
            if part:
                runs.append([fraction(values, part) for values in group])
            copies += range(whole + bool(part))
        indices, *axes = map(np.concatenate, zip(*runs, strict=True))
        edges = edges_of([len(run[0]) for run in runs])
        return Pool(indices, tuple(axes), edges, np.array(copies))


def _digest(arrays: Iterable[tuple[ArrayLike, str]]) -> str:
    """A digest of arrays, each in a given type. Saved states hold it, so it must never change."""
    hasher = hashlib.sha256()
    for values, dtype in arrays:
        hasher.update(np.ascontiguousarray(values, dtype).data)
    return hasher.hexdigest()[:32]


def _longest_of_spread(values: NDArray[Any], count: int) -> NDArray[Any]:
    """For each position that ``spread`` gives, the largest value that any rotation finds there."""
    bounds = np.arange(count + 1) * len(values)
    first, last = bounds[:-1] // count, (bounds[1:] - 1) // count
    largest: NDArray[Any] = np.maximum(np.maximum.reduceat(values, first), values[last])
    return largest


def _length_columns(lengths: ArrayLike) -> NDArray[Any]:
    """``[items, axes]`` from a length, or a pair of them, for each item."""
    array = _vector("lengths", lengths, "iuf", "numbers, or of pairs of them", pairs=True)
    return array.reshape(len(array), -1)


def _vector(
    name: str, values: ArrayLike, kinds: str, expected: str, pairs: bool = False
) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{name} must be a flat sequence of {expected}: {error}") from error
    if array.size == 0:
        raise ConfigError(f"{name} is empty: there are no items. Check the dataset's filters.")
    is_flat = array.ndim == 1 or (pairs and array.shape[1:] == (2,))
    if not is_flat or array.dtype.kind not in kinds:
        raise ConfigError(
            f"{name} must be a flat sequence of {expected}, but is a {type(values).__name__} "
            f"of shape {array.shape} and type {array.dtype}."
        )
    return array


def stable_order(values: NDArray[Any]) -> Ints:
    """A stable argsort of values from 0 up. NumPy's radix sort of 16-bit keys is far faster."""
    if values.dtype.kind in "iu" and values.max(initial=0) < 2**16:
        values = values.astype(np.uint16)
    return np.argsort(values, kind="stable")


def _shortest_first(
    main_indices: ArrayLike | None, lengths: NDArray[Any] | None
) -> tuple[Ints, tuple[Lengths, ...]]:
    indices = None if main_indices is None else _distinct_indices(main_indices)
    if lengths is None:
        if indices is None:
            raise ConfigError("Pass lengths=dataset.lengths, or main_indices, shortest item first.")
        # Only the order is known. These stand-ins keep it, and rank a half batch below a full one.
        return indices, (1 + np.arange(len(indices)) / len(indices),)
    if indices is not None:
        _require_entries("lengths", len(lengths), indices)
        lengths = lengths[indices]
    # One of two axes may be empty, as an item's text can be.
    totals = lengths[:, 0] if lengths.shape[1] == 1 else np.maximum(*lengths.T)
    if not (lengths.min() >= 0 and 0 < totals.min() <= totals.max() < math.inf):
        bad = np.flatnonzero(~(np.isfinite(totals) & (totals > 0) & (lengths >= 0).all(axis=1)))
        raise ConfigError(
            f"lengths must be positive and finite, but item "
            f"{bad[0] if indices is None else indices[bad[0]]} has {lengths[bad[0]].squeeze()} "
            f"({len(bad)} such in all). Correct them, or leave them out with main_indices."
        )
    axes = [_narrow(axis) for axis in lengths.T]
    order = stable_order(axes[0])
    return order if indices is None else indices[order], tuple(axis[order] for axis in axes)


def _narrow(values: NDArray[Any]) -> NDArray[Any]:
    """Values from 0 up, in the smallest of a few types that holds them exactly."""
    if values.dtype.kind == "f":
        return values.astype(np.float32 if values.itemsize <= 4 else np.float64, copy=False)
    largest = values.max(initial=0)
    dtype = np.int16 if largest < 2**15 else np.int32 if largest < 2**31 else np.float64
    return values.astype(dtype, copy=False)


def _distinct_indices(main_indices: ArrayLike) -> Ints:
    indices = _vector("main_indices", main_indices, "iu", "integers").astype(np.int64)
    ascending = np.sort(indices)
    if ascending[0] < 0:
        raise ConfigError(f"main_indices holds {ascending[0]}, but indices start at 0.")
    repeated = ascending[1:][ascending[1:] == ascending[:-1]]
    if len(repeated):
        raise ConfigError(
            f"main_indices holds {repeated[0]} more than once. If these are lengths, pass them as "
            "lengths=. To see some items more often, use groups and group_weights."
        )
    return indices


def _require_entries(name: str, count: int, indices: Ints, dataset_size: int | None = None) -> None:
    if dataset_size not in (None, count):
        raise ConfigError(
            f"{name} has {count} entries, but lengths has {dataset_size}. "
            "Pass one of each per dataset index."
        )
    if indices.max() >= count:
        raise ConfigError(
            f"main_indices holds {indices.max()}, but {name} has only {count} entries. "
            f"Pass {name} for the whole dataset, one per index."
        )


def _shards(shards: ArrayLike, indices: Ints, dataset_size: int | None) -> Shards:
    shards = _vector("shards", shards, "iu", "integers")
    _require_entries("shards", len(shards), indices, dataset_size)
    numbers = np.unique(shards)
    return Shards(numbers, _narrow(numbers.searchsorted(shards)))


def _label_codes(
    groups: ArrayLike, indices: Ints, dataset_size: int | None
) -> tuple[list[Any], Ints]:
    """The sorted labels, and the position among them of each selected item's label."""
    groups = _vector("groups", groups, "biufUSO", "labels")
    _require_entries("groups", len(groups), indices, dataset_size)
    advice = "Give every item a label, all strings or all numbers."
    try:
        labels, codes = np.unique(groups, return_inverse=True)
    except TypeError as error:
        raise ConfigError(f"The labels in groups cannot be sorted ({error}). {advice}") from error
    if np.any(labels != labels):
        raise ConfigError(f"groups holds NaN. {advice}")
    return labels.tolist(), codes[indices]


def _quotas(labels: list[Any], sizes: list[int], weights: Mapping[Any, float]) -> list[int]:
    if not hasattr(weights, "items"):  # A pandas Series will do.
        raise ConfigError(f"group_weights must map labels to weights, but is {weights!r}.")
    known = set(labels)
    for label, weight in weights.items():
        if label not in known:
            raise ConfigError(
                f"group_weights names {label!r}, which is not in groups. "
                f"Use its labels: {reprlib.repr(labels)}."
            )
        if require_number(f"group_weights[{label!r}]", weight) == math.inf:
            raise ConfigError(f"group_weights[{label!r}] must be finite.")
    quotas = [
        round(float(weights.get(label, 1)) * size)
        for label, size in zip(labels, sizes, strict=True)
    ]
    if not any(quotas):
        raise ConfigError("group_weights leaves no items in an epoch. Raise a weight.")
    return quotas
