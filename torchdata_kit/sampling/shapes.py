"""How many items each batch takes. This depends on lengths alone, so every epoch has equal steps.

Each run is cut into bins of similar lengths, from its longest item down. A bin holds whole batches,
sized for its longest item, so that an epoch may shuffle a bin freely and stay within the budget.

    lengths   3 3 4 4 4 | 6 6 6 6 | 9 9 9      max_tokens = 12
    sizes     2   3     | 2   2   | 1 1 1
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from torchdata_kit.sampling.items import Floats, Ints, Lengths, Pool, edges_of
from torchdata_kit.sampling.settings import Settings
from torchdata_kit.sampling.shuffling import Random, permutation

# A bin spans 2% of length. Where items are sparse it widens, up to 10%, to hold MIX batches.
# Without lengths, it holds NEIGHBOURS batches. Wider bins change more batch-mates, and pad more.
# Saved states replay their plans, so a change to these needs a new state version.
NARROW, WIDE, MIX, NEIGHBOURS = 1.02, 1.10, 8, 4


class Bin(NamedTuple):
    """``items`` of a pool that lie just below position ``end``, in batches of ``size``.

    With ``drop_last``, a step must hold as many items as its longest allows. So each step of the
    bin gets an anchor: one of the bin's ``tight`` longest items, which allow no larger batch.
    ``tight`` is 0 where no anchors are needed.
    """

    end: int
    items: int
    size: int
    tight: int = 0


@dataclass(frozen=True)
class Shapes:
    """The batches of a pool, in its order."""

    sizes: Ints  # [batches] items in each batch
    bins: Ints  # [bins, 4] a Bin in each row
    kept: Ints  # [runs] items that each run gives: all of them, unless drop_last


def cut(pool: Pool, settings: Settings, measured: bool) -> Shapes:
    """Cut a pool into batches. Without ``measured`` lengths, only their order counts."""
    lengths = pool.lengths.astype(np.float64, copy=False)
    runs = [
        _bins(lengths, start, end, settings, measured)
        for start, end in pairwise(pool.edges.tolist())
    ]
    bins = np.concatenate(runs)
    _, count, size, _ = bins.T
    sizes = sizes_in_bins(count, size)
    if settings.even_steps:
        sizes = halve(sizes, lengths, -len(sizes) % settings.num_replicas)
    return Shapes(sizes, bins, np.array([run[:, 1].sum() for run in runs]))


def bucket_one_axis(
    lengths: Lengths, settings: Settings, measured: bool, random: Random | None
) -> tuple[Ints, Ints]:
    """Batches from ascending lengths: ``[items]`` positions, and ``[batches]`` sizes."""
    settings = replace(settings, drop_last=False)
    bins = _bins(lengths.astype(np.float64), 0, len(lengths), settings, measured)
    return permutation(bins[:, 1], random), sizes_in_bins(bins[:, 1], bins[:, 2])


def sizes_in_bins(counts: Ints, sizes: Ints) -> Ints:
    """The size of each batch, for bins of ``counts`` items in batches of up to ``sizes``."""
    batches = -(-counts // sizes)
    each = np.repeat(sizes, batches)
    each[batches.cumsum() - 1] -= batches * sizes - counts
    return each


def _bins(lengths: Floats, start: int, end: int, settings: Settings, measured: bool) -> Ints:
    if measured:
        return _bins_by_length(lengths, start, end, settings)
    return _bins_by_order(start, end, settings)


def _bins_by_order(start: int, end: int, settings: Settings) -> Ints:
    size = settings.capacity(1)
    if settings.drop_last:
        start += (end - start) % (size * settings.num_replicas)
    edges = np.append(np.arange(start, end, NEIGHBOURS * size), end)
    return np.stack(np.broadcast_arrays(edges[1:], np.diff(edges), size, 0), axis=1)


def _bins_by_length(lengths: Floats, start: int, end: int, settings: Settings) -> Ints:
    bins = []
    while end > start:
        run = lengths[start:end]
        longest = float(run[-1])
        size = settings.capacity(longest)
        near, far = (len(run) - run.searchsorted([longest / NARROW, longest / WIDE])).tolist()
        unit = size * settings.num_replicas if settings.drop_last else size
        units = -(-max(near, min(far, MIX * size)) // unit)
        tight = 0
        if settings.drop_last:
            units = min(units, len(run) // unit)
            if units == 0:
                break
            if loose := _count_allowing_more(run, size, settings):
                units = min(units, len(run) - loose)
                tight = min(units * unit, len(run) - loose)
        bins.append(Bin(end, min(units * unit, len(run)), size, tight))
        end -= bins[-1].items
    return np.array(bins[::-1], np.int64).reshape(-1, 4)


def _count_allowing_more(lengths: Floats, size: int, settings: Settings) -> int:
    """How many of these ascending lengths would allow a batch of more than ``size``."""
    return bisect_left(lengths, True, key=lambda length: settings.capacity(length) <= size)


def halve(sizes: Ints, lengths: Lengths, extra: int) -> Ints:
    """Halve the costliest batches until there are ``extra`` more, or only single items."""
    while extra and sizes.max(initial=0) > 1:
        costs = sizes * lengths[edges_of(sizes)[1:] - 1]
        costliest = np.argsort(-costs, kind="stable")
        halved = np.sort(costliest[sizes[costliest] > 1][:extra])
        halves = sizes[halved] // 2
        sizes[halved] -= halves
        sizes = np.insert(sizes, halved + 1, halves)
        extra -= len(halved)
    return sizes
