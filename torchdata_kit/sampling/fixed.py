"""Plans for one axis of lengths, whose batches have the same shapes in every epoch.

An epoch only chooses which items fill the shapes, and which batches share a step. States of
version 1 replay these plans, so their arithmetic must never change.
"""

from functools import cached_property
from itertools import pairwise

import numpy as np

from torchdata_kit.errors import ConfigError
from torchdata_kit.sampling.items import Ints, Items, Pool, edges_of, spread
from torchdata_kit.sampling.plan import Plan
from torchdata_kit.sampling.settings import Settings
from torchdata_kit.sampling.shapes import Shapes, cut
from torchdata_kit.sampling.shuffling import Random, permutation, stream


class FixedDealer:
    """Makes plans by filling shapes."""

    def __init__(self, items: Items, settings: Settings, seed: int) -> None:
        self._items, self._settings, self._seed = items, settings, seed

    @property
    def batches(self) -> int:
        """The batches of all ranks in any whole epoch."""
        return len(self._epoch_shapes.sizes)

    def deal_epoch(self, pool: Pool, epoch: int) -> Plan:
        """The plan of a whole epoch, with exactly ``batches`` batches."""
        return self._deal(pool, self._epoch_shapes, epoch, 0)

    def deal_rest(self, pool: Pool, epoch: int, segment: int) -> Plan:
        """The plan of what earlier segments have left of an epoch."""
        return self._deal(pool, cut(pool, self._settings, self._items.measured), epoch, segment)

    def _deal(self, pool: Pool, shapes: Shapes, epoch: int, segment: int) -> Plan:
        random = stream(self._seed, epoch, segment)
        # drop_last rotates, as fractional weights do. In unison, they could always lose an item.
        rotation = self._seed + epoch if self._items.unweighted else int(random.random_raw())
        return _fill(pool, shapes, self._settings, rotation % 2**62, random)

    @cached_property
    def _epoch_shapes(self) -> Shapes:
        pool, settings = self._items.longest_pool(), self._settings
        shapes = cut(pool, settings, self._items.measured)
        # A further copy that is too small for a step is only left out. The first must fill one.
        for label, run in self._items.first_runs(pool):
            if shapes.kept[run] == 0:
                start, end = pool.edges[run : run + 2]
                raise ConfigError(
                    f"With drop_last=True, a step needs {settings.num_replicas} x "
                    f"{settings.capacity(pool.lengths.item(end - 1))} items, but "
                    f"{'the dataset' if label is None else f'group {label!r}'} has {end - start}. "
                    "Use smaller batches, fewer ranks or drop_last=False."
                )
        return shapes


def _fill(pool: Pool, shapes: Shapes, settings: Settings, rotation: int, random: Random) -> Plan:
    """Fill the shapes from a pool. ``rotation`` moves what ``drop_last`` leaves out."""
    shuffler = random if settings.shuffle else None
    if settings.drop_last:
        slots = _fill_full_steps(pool, shapes, settings.num_replicas, rotation, shuffler)
    else:
        slots = permutation(shapes.bins[:, 1], shuffler)
    edges = edges_of(shapes.sizes)
    longest = pool.lengths[np.maximum.reduceat(slots, edges[:-1])]

    if settings.drop_last:  # Its shapes already come a step at a time.
        order = np.arange(len(longest))
    else:
        ties = permutation([len(longest)], shuffler)
        order = ties[np.argsort((shapes.sizes * longest)[ties], kind="stable")]
    order = _order_steps(order, settings.num_replicas, shuffler)
    return Plan(pool, settings, slots, edges, order)


def _fill_full_steps(
    pool: Pool, shapes: Shapes, ranks: int, rotation: int, random: Random | None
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
    free = np.delete(free, np.concatenate(left_out))[permutation(count - anchored, random)]
    step_ends = edges_of(count - anchored)[home] + (nth + 1) * (size[home] * ranks - 1)
    return np.insert(free, step_ends, anchors)


def _order_steps(batches: Ints, ranks: int, random: Random | None) -> Ints:
    """Form steps from neighbours, and shuffle them, or else put them in the pool's order.

    A short step comes last. So it is the only one that repeats items, however often the epoch is
    planned again before it.
    """
    full, short = divmod(len(batches), ranks)
    cut = ranks * (full if random is None else int(random.random_raw()) % (full + 1))
    steps = np.delete(batches, slice(cut, cut + short)).reshape(full, ranks)
    steps.sort(axis=1)
    step_order = np.argsort(steps[:, 0]) if random is None else permutation([full], random)
    return np.append(steps[step_order], np.sort(batches[cut : cut + short]))
