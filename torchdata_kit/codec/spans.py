"""Which frames are masked: the rule for random spans, and the check of a user's own."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.errors import DataError
from torchdata_kit.tensors import Ints, to_numpy


class SpanRule(NamedTuple):
    """The limits within which ``draw_spans`` draws. Lengths and gaps are in frames."""

    max_spans: int
    min_length: int
    max_length: int
    max_portion: float
    min_gap: int
    reaches_end: bool

    @property
    def draws(self) -> int:
        """How many random numbers an item needs."""
        return 2 + 2 * self.max_spans


def count_thresholds(max_spans: int, poisson_rate: float | None) -> NDArray[np.float64]:
    """The chance of at most 0, 1, ... ``max_spans - 1`` spans. Without a rate, it is uniform."""
    counts, rate = np.arange(max_spans), poisson_rate
    if rate is None:
        return counts / max(max_spans, 1)
    logs = [n * math.log(rate or 1e-300) - rate - math.lgamma(n + 1) for n in counts.tolist()]
    return np.where(counts > 0, np.cumsum(np.exp(logs)), 0.0)


def checked_spans(spans: Any, frames: int, most: int) -> Ints:
    """The spans as ``[n, 2]``, if they are in order and inside the clip."""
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
