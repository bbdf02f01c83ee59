"""One epoch for all ranks: which items fill each batch, and which batches share a step.

A plan is a pure function of its arguments, so ranks agree without communicating, and a saved state
need only name it. Its randomness is PCG64's raw output, which NumPy keeps the same across versions,
unlike that of ``Generator`` methods.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from torchdata_kit.sampling.items import Floats, Ints, Pool, edges_of, spread
from torchdata_kit.sampling.settings import Settings
from torchdata_kit.sampling.shapes import Shapes


@dataclass(frozen=True)
class Plan:
    """Batches, and the order in which they are dealt to the ranks."""

    pool: Pool
    settings: Settings
    slots: Ints  # [items] positions in the pool, batch after batch
    edges: Ints  # [batches + 1] where each batch starts in slots
    longest: Floats  # [batches]
    order: Ints  # [batches] a step is num_replicas of these; only the last step can be short

    @property
    def sizes(self) -> Ints:
        """``[batches]``: the items in each."""
        return np.diff(self.edges)

    def steps(self, rank: int = 0) -> int:
        """The steps that a rank takes. Rank 0 has the most."""
        return self.settings.steps(len(self.order), rank)

    def dealt(self, step: int, rank: int) -> tuple[int, int]:
        """A rank's batch in a step, and how many ranks before it have the same batch.

        Ranks that a short last step does not reach go round its batches again.
        """
        first = step * self.settings.num_replicas
        duplicate, place = divmod(rank, len(self.order) - first)
        return self.order.item(first + place), duplicate

    def contents(self, batch: int, duplicate: int = 0) -> tuple[list[int], int]:
        """A batch's dataset indices, and which copy of those items it holds."""
        slots = self.slots[self.edges.item(batch) : self.edges.item(batch + 1)]
        run_edges, copies = self._runs
        copy = copies[bisect_right(run_edges, slots.item(0)) - 1]
        if duplicate:
            copy += duplicate * (max(copies) + 1)
        return self.pool.indices.take(slots).tolist(), copy

    def rest(self, steps: int) -> Pool:
        """What is left after some steps. After the last, nothing is, even with ``drop_last``."""
        taken = np.zeros(len(self.order), bool)
        taken[self.order[: steps * self.settings.num_replicas]] = True
        left = np.full(len(self.pool.indices), steps < self.steps())
        left[self.slots[np.repeat(taken, self.sizes)]] = False
        return self.pool.where(left)

    @cached_property
    def _runs(self) -> tuple[list[int], list[int]]:
        """The pool's edges and copies as lists, which are faster to search for one batch."""
        return self.pool.edges.tolist(), self.pool.copies.tolist()


def deal(
    pool: Pool, shapes: Shapes, settings: Settings, rotation: int, random: np.random.PCG64
) -> Plan:
    """Fill the shapes from a pool. ``rotation`` moves what ``drop_last`` leaves out."""
    shuffler = random if settings.shuffle else None
    if settings.drop_last:
        slots = _fill_full_steps(pool, shapes, settings.num_replicas, rotation, shuffler)
    else:
        slots = _permutation(shapes.bins[:, 1], shuffler)
    edges = edges_of(shapes.sizes)
    longest = pool.lengths[np.maximum.reduceat(slots, edges[:-1])]

    if settings.drop_last:  # Its shapes already come a step at a time.
        order = np.arange(len(longest))
    else:
        ties = _permutation([len(longest)], shuffler)
        order = ties[np.argsort((shapes.sizes * longest)[ties], kind="stable")]
    order = _order_steps(order, settings.num_replicas, shuffler)
    return Plan(pool, settings, slots, edges, longest, order)


def _permutation(sizes: Ints | list[int], random: np.random.PCG64 | None) -> Ints:
    """Positions ``0..sum(sizes)``, shuffled inside consecutive bins of these sizes.

    One sort does it, of keys whose bits are ``bin | noise | place in the bin``. No two keys are
    equal, so the result does not depend on the sorting algorithm.
    """
    edges = edges_of(sizes)
    if random is None or edges[-1] == 0:
        return np.arange(edges[-1])
    bin_bits, place_bits = len(sizes).bit_length(), int(np.max(sizes)).bit_length()
    keys: Ints = random.random_raw(edges[-1]).view(np.int64)
    keys &= (1 << 63 - bin_bits) - (1 << place_bits)
    keys += np.repeat((np.arange(len(sizes)) << 63 - bin_bits) - edges[:-1], sizes)
    keys += np.arange(edges[-1])
    keys.sort()
    keys &= (1 << place_bits) - 1
    keys += np.repeat(edges[:-1], sizes)
    return keys


def _fill_full_steps(
    pool: Pool, shapes: Shapes, ranks: int, rotation: int, random: np.random.PCG64 | None
) -> Ints:
    """Give each step its anchor, and fill the other places from an even selection of each run.

    Leaving items out only moves shorter ones into a bin, so the budget still holds.
    """
    end, count, size, tight = shapes.bins.T
    anchored = np.where(tight > 0, count // (size * ranks), 0)  # [bins] steps with an anchor
    home = np.repeat(np.arange(len(end)), anchored)  # [anchors] the bin of each
    nth = np.arange(len(home)) - edges_of(anchored)[home]
    anchors = end[home] - 1 - (rotation + nth) % tight[home]

    free = np.delete(np.arange(len(pool.indices)), anchors)
    spares = (np.diff(pool.edges) - shapes.kept).tolist()
    runs = pairwise(free.searchsorted(pool.edges).tolist())
    left_out = [
        a + spread(b - a, spare, rotation) for (a, b), spare in zip(runs, spares, strict=True)
    ]
    free = np.delete(free, np.concatenate(left_out))[_permutation(count - anchored, random)]
    step_ends = edges_of(count - anchored)[home] + (nth + 1) * (size[home] * ranks - 1)
    return np.insert(free, step_ends, anchors)


def _order_steps(batches: Ints, ranks: int, random: np.random.PCG64 | None) -> Ints:
    """Form steps from neighbours, and shuffle them, or else put them in the pool's order.

    A short step comes last. So it is the only one that repeats items, however often the epoch is
    planned again before it.
    """
    full, short = divmod(len(batches), ranks)
    cut = ranks * (full if random is None else int(random.random_raw()) % (full + 1))
    steps = np.delete(batches, slice(cut, cut + short)).reshape(full, ranks)
    steps.sort(axis=1)
    step_order = np.argsort(steps[:, 0]) if random is None else _permutation([full], random)
    return np.append(steps[step_order], np.sort(batches[cut : cut + short]))
