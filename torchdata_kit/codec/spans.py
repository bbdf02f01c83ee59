"""Which frames are masked: spans for a whole batch, from random numbers or from the user."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.errors import DataError
from torchdata_kit.tensors import to_numpy

Ints = NDArray[np.int64]


class Spans(NamedTuple):
    """``starts`` and ``ends`` are ``[slots, B]``. Slots past an item's count hold ``(T, T)``."""

    starts: Ints
    ends: Ints
    counts: Ints

    @staticmethod
    def of(lists: Sequence[Any], frames: Sequence[int], slots: int) -> "Spans":
        """From one list of ``(start, end)`` for each clip. A bad list is a ``DataError``."""
        bounds = np.tile(np.array(frames, np.int64), (2, slots, 1))
        counts = np.zeros(len(frames), np.int64)
        for item, (spans, length) in enumerate(zip(lists, frames, strict=True)):
            pairs = checked_spans(spans, length, slots)
            bounds[:, : len(pairs), item], counts[item] = pairs.T, len(pairs)
        return Spans(bounds[0], bounds[1], counts)

    def of_item(self, item: int) -> list[tuple[int, int]]:
        slots = range(self.counts[item])
        return [(int(self.starts[slot, item]), int(self.ends[slot, item])) for slot in slots]


def checked_spans(spans: Any, frames: int, most: int) -> Ints:
    """``[n, 2]``: spans that are in order and inside the clip."""
    try:
        pairs = to_numpy(spans if hasattr(spans, "shape") else list(spans))
        is_pairs = pairs.ndim == 2 and pairs.shape[1] == 2 and pairs.dtype.kind in "iu"
        if not is_pairs and pairs.size:
            raise ValueError
    except (TypeError, ValueError):
        raise DataError(
            f"Spans must be (start, end) pairs of frames, not {spans!r:.200}."
        ) from None
    pairs = pairs.astype(np.int64).reshape(-1, 2)
    if len(pairs) > most:
        raise DataError(f"There are {len(pairs)} spans, but the layout has mask tokens for {most}.")
    if (np.diff(pairs.ravel(), prepend=0, append=frames) < 0).any():
        raise DataError(
            f"The spans {list(map(tuple, pairs.tolist()))} must be in order, must not overlap, "
            f"and must lie inside the clip's {frames} frames."
        )
    return pairs


@dataclass(frozen=True)
class SpanRule:
    """The distribution of spans. ``poisson_rate=None`` makes their count uniform."""

    max_spans: int
    poisson_rate: float | None
    min_length: int
    max_length: int
    max_portion: float
    min_gap: int
    reaches_end: bool

    @property
    def draws(self) -> int:
        """How many random numbers an item needs."""
        return 2 + 2 * self.max_spans

    def most_spans(self, frames: Ints) -> Ints:
        """The largest count that ``draw`` can give a clip of each length."""
        spacing = max(self.min_gap + self.min_length, 1)
        fitting = (frames - self.min_length - 1) // spacing + 1
        limit = self._count_limit(frames - self.min_length, self._maskable(frames))
        return np.minimum(np.minimum(limit, np.maximum(fitting, 0)), self.max_spans)

    def draw(self, frames: Ints, random: NDArray[np.float64]) -> Spans:
        """Spans for clips of these lengths, from ``[draws, B]`` numbers in ``[0, 1)``."""
        slots, most = self._slots, self.max_spans
        if not most:
            no_slots = np.empty((0, len(frames)), np.int64)
            return Spans(no_slots, no_slots, np.zeros_like(frames))
        choices, maskable = frames - self.min_length, self._maskable(frames)
        counts = self._count_thresholds.searchsorted(random[0], "right")
        np.minimum(counts, self._count_limit(choices, maskable), out=counts)

        # Distinct starts, by Floyd's sampling: a start that is taken gives way to its slot's top.
        tops = slots + (choices - counts)
        starts = (random[2 : 2 + most] * (tops + 1)).astype(np.int64)
        for slot in range(1, most):
            np.copyto(starts[slot], tops[slot], where=(starts[:slot] == starts[slot]).any(0))
        np.copyto(starts, frames, where=slots >= counts)
        starts.sort(0)
        is_close = starts[1:] - starts[:-1] < self.min_gap + self.min_length
        np.copyto(starts[1:], frames, where=is_close)
        starts.sort(0)
        counts = (starts < frames).sum(0)

        is_last = slots == counts - 1
        cap = np.minimum(maskable // np.maximum(counts, 1), self.max_length)
        room = frames - starts
        np.subtract(starts[1:] - self.min_gap, starts[:-1], out=room[:-1], where=slots[1:] < counts)
        spare = np.minimum(room, cap) - (self.min_length - 1)
        ends = starts + (random[2 + most : 2 + 2 * most] * spare).astype(np.int64)
        ends += self.min_length
        np.minimum(ends, frames, out=ends)
        if self.reaches_end:
            is_last &= random[1] < 0.5
            np.maximum(starts, frames - cap, out=starts, where=is_last)
            np.copyto(ends, frames, where=is_last)
        return Spans(starts, ends, counts)

    def _maskable(self, frames: Ints) -> Ints:
        return (frames * self.max_portion).astype(np.int64)

    def _count_limit(self, choices: Ints, maskable: Ints) -> Ints:
        """No more spans than there are starts, or than can each have the least length."""
        limit = np.minimum(choices, maskable // self.min_length) if self.min_length else choices
        return np.maximum(limit, 0)

    @cached_property
    def _slots(self) -> Ints:
        return np.arange(self.max_spans)[:, None]

    @cached_property
    def _count_thresholds(self) -> NDArray[np.float64]:
        """The chance of at most 0, 1, ... ``max_spans - 1`` spans."""
        counts, rate = np.arange(self.max_spans), self.poisson_rate
        if rate is None:
            return counts / self.max_spans
        logs = [n * math.log(rate or 1e-300) - rate - math.lgamma(n + 1) for n in counts.tolist()]
        return np.where(counts > 0, np.cumsum(np.exp(logs)), 0.0)
