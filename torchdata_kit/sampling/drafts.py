"""Plans whose batches are drawn anew in each epoch: packed rows, and two axes.

A draft is one random way to put a pool in batches, and drafts differ a little in their number of
batches. All epochs still take the same number of steps:

1. A few trial drafts, and a margin, fix that number.
2. An epoch draws drafts until one fits it. If none does, it takes the first trial's. That one was
   drawn for the longest items that any epoch can have, so it always fits.
3. A few batches are halved, or with ``drop_last`` left out, to make the number exact.

Saved states replay their plans, so a change to this arithmetic needs a new state version.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from torchdata_kit.errors import ConfigError
from torchdata_kit.sampling.fixed import order_steps
from torchdata_kit.sampling.items import Ints, Items, Pool, edges_of
from torchdata_kit.sampling.plan import Plan
from torchdata_kit.sampling.rows import pack_rows
from torchdata_kit.sampling.settings import Settings
from torchdata_kit.sampling.shapes import halve
from torchdata_kit.sampling.shuffling import Random, permutation, stream
from torchdata_kit.sampling.two_axes import bucket_two_axes

# From MANY items on, drafts are so alike that one trial is enough. Otherwise there are TRIALS.
MANY, TRIALS, ATTEMPTS, MARGIN = 1_000_000, 3, 8, 0.002


@dataclass(frozen=True)
class Draft:
    """Batches that are not yet in steps."""

    slots: Ints  # [items] positions in the pool, batch after batch
    sizes: Ints  # [batches]

    def trimmed(self, sizes: Ints) -> "Draft":
        """Only so many items of each batch. A batch with none is left out."""
        places = np.arange(len(self.slots)) - np.repeat(edges_of(self.sizes)[:-1], self.sizes)
        return Draft(self.slots[places < np.repeat(sizes, self.sizes)], sizes[sizes > 0])


class DraftDealer:
    """Makes plans from drafts."""

    def __init__(self, items: Items, settings: Settings, seed: int) -> None:
        self._items, self._settings, self._seed = items, settings, seed

    @cached_property
    def batches(self) -> int:
        """The batches of all ranks in any whole epoch."""
        items, settings = self._items, self._settings
        first = self._first_trial()
        demands = [self._demand(first)]
        if sum(items.quotas) < MANY or not items.unweighted:
            for trial in range(1, TRIALS):
                draft = self._draft(items.pool(trial), stream(self._seed, trial))
                demands.append(self._demand(draft))
        margin = int(MARGIN * max(demands)) if settings.shuffle or settings.drop_last else 0
        if len(demands) > 1:
            margin = min(margin, max(demands) - min(demands))
        demand = min(demands) - margin if settings.drop_last else max(demands) + margin
        batches = self._whole_steps(demand, sum(items.quotas))
        if settings.drop_last:
            self._require_a_step(first, batches)
        return batches

    def deal_epoch(self, pool: Pool, epoch: int) -> Plan:
        """The plan of a whole epoch, with exactly ``batches`` batches."""
        random = stream(self._seed, epoch, 0)
        for _ in range(ATTEMPTS):
            draft = self._draft(pool, random)
            spare = self.batches - self._whole_steps(self._demand(draft), len(pool.indices))
            if spare <= 0 if self._settings.drop_last else spare >= 0:
                return self._finish(pool, draft, self.batches, random)
        return self._finish(pool, self._first_trial(), self.batches, random)

    def deal_rest(self, pool: Pool, epoch: int, segment: int) -> Plan:
        """The plan of what earlier segments have left of an epoch."""
        random = stream(self._seed, epoch, segment)
        draft = self._draft(pool, random)
        batches = self._whole_steps(self._demand(draft), len(pool.indices))
        return self._finish(pool, draft, batches, random)

    def _first_trial(self) -> Draft:
        return self._draft(self._items.longest_pool(), stream(self._seed, 0))

    def _draft(self, pool: Pool, random: Random) -> Draft:
        # Without shuffling, drop_last would leave out the same items for ever.
        shuffler = random if self._settings.shuffle or self._settings.drop_last else None
        slots, sizes = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for start, end in pairwise(pool.edges.tolist()):
            if start < end:
                run = self._batch_run(pool, np.arange(start, end), shuffler)
                slots.append(run[0])
                sizes.append(run[1])
        return Draft(np.concatenate(slots), np.concatenate(sizes))

    def _batch_run(self, pool: Pool, run: Ints, random: Random | None) -> tuple[Ints, Ints]:
        """Put some positions of one run in batches: their new order, and the batches' sizes."""
        settings = self._settings
        axes = [axis[run] for axis in pool.axes]
        if settings.drop_last and not settings.row_length:
            size = max(settings.capacity(sum(axis.max().item() for axis in axes)), 1)
            kept = np.sort(permutation([len(run)], random)[len(run) % size :])
            if not len(kept):
                return kept, kept
            run, axes = run[kept], [axis[kept] for axis in axes]
        if settings.row_length:
            order, sizes = pack_rows(axes[0].astype(np.int64), settings, random)
        else:
            order, sizes = bucket_two_axes(axes[0], axes[1], settings, random)
        return run[order], sizes

    def _demand(self, draft: Draft) -> int:
        """How many batches the steps must hold for a draft, or with ``drop_last`` may hold."""
        return len(draft.sizes)

    def _whole_steps(self, demand: int, items: int) -> int:
        """The batches of whole steps for a demand. There are never more batches than items."""
        if self._settings.drop_last:
            return demand - demand % self._settings.num_replicas
        return min(demand + -demand % self._settings.num_replicas, items)

    def _finish(self, pool: Pool, draft: Draft, batches: int, random: Random) -> Plan:
        """Bring a draft to a number of batches, and put those of similar cost in one step."""
        settings = self._settings
        if settings.drop_last:
            kept = permutation([len(draft.sizes)], random) < batches
            draft = draft.trimmed(draft.sizes * kept)
        else:
            sizes = halve(draft.sizes, pool.lengths[draft.slots], batches - len(draft.sizes))
            draft = replace(draft, sizes=sizes)
        plan = Plan(pool, settings, draft.slots, edges_of(draft.sizes), np.arange(batches))
        shuffler = random if settings.shuffle else None
        order = order_steps(np.lexsort(_likeness(plan)), settings.num_replicas, shuffler)
        if settings.drop_last and not settings.row_length:  # All ranks get equally many items.
            sizes = np.empty_like(draft.sizes)
            steps = order.reshape(-1, settings.num_replicas)
            sizes[steps] = draft.sizes[steps].min(axis=1, keepdims=True)
            draft = draft.trimmed(sizes)
        return Plan(pool, settings, draft.slots, edges_of(draft.sizes), order)

    def _require_a_step(self, trial: Draft, batches: int) -> None:
        pool = self._items.longest_pool()
        runs = pool.edges.searchsorted(trial.slots[edges_of(trial.sizes)[:-1]], "right") - 1
        advice = "Use smaller batches, fewer ranks or drop_last=False."
        for label, run in self._items.first_runs(pool):
            if label is not None and run not in runs:
                raise ConfigError(f"With drop_last=True, group {label!r} fills no batch. {advice}")
        if not batches:
            raise ConfigError(f"With drop_last=True, the items do not fill one step. {advice}")


def _likeness(plan: Plan) -> list[np.ndarray]:
    """Keys for ``lexsort``, in whose order neighbouring batches suit one step."""
    settings = plan.settings
    if settings.row_length:  # Attention costs the square of each item's length.
        squares = plan.pool.lengths[plan.slots].astype(np.int64) ** 2
        return [np.add.reduceat(squares, plan.edges[:-1]), plan.costs]
    if settings.drop_last:
        return [plan.longest, -plan.sizes]
    return [plan.costs if settings.shuffle else plan.longest]
