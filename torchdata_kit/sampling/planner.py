"""The plan of any epoch, or of what is left of one that began under other settings."""

from typing import NamedTuple

import numpy as np

from torchdata_kit.errors import ConfigError
from torchdata_kit.sampling.drafts import DraftDealer
from torchdata_kit.sampling.fixed import FixedDealer
from torchdata_kit.sampling.items import Items, Pool
from torchdata_kit.sampling.plan import Plan
from torchdata_kit.sampling.settings import Settings


class Segment(NamedTuple):
    """A part of an epoch that is over: so many steps under these settings."""

    settings: Settings
    steps: int


class Planner:
    """Checks that the items suit the settings, and makes plans, keeping the latest."""

    def __init__(self, items: Items, settings: Settings, seed: int) -> None:
        self.items, self.settings, self.seed = items, settings, seed
        _require_fit(items, settings)
        self._dealer = self._new_dealer(settings)
        self._batches = self._dealer.batches
        self._latest: dict[tuple[int, tuple[Segment, ...]], Plan] = {}

    def steps(self, rank: int = 0) -> int:
        """A rank's steps in any whole epoch. Rank 0 has the most."""
        return self.settings.steps(self._batches, rank)

    def plan(self, epoch: int, segments: tuple[Segment, ...] = ()) -> Plan:
        """The plan, under the current settings, for what ``segments`` leave of an epoch."""
        key = epoch, segments
        if (plan := self._latest.get(key)) is None:
            # Prefetching windows looks into the next epoch, which must not push out this one.
            kept = list(self._latest.items())[-1:] if self.settings.window else []
            self._latest = dict(kept)
            pool = self.items.pool(self.seed + epoch)
            for number, segment in enumerate(segments):
                pool = self._deal(pool, segment.settings, epoch, number).rest(segment.steps)
            plan = self._deal(pool, self.settings, epoch, len(segments))
            self._latest = dict([*kept, (key, plan)])
        return plan

    def _deal(self, pool: Pool, settings: Settings, epoch: int, number: int) -> Plan:
        """Plan an epoch's segment of this number. Only the first has the whole epoch's pool."""
        dealer = self._dealer
        if settings != self.settings:
            _require_fit(self.items, settings)
            dealer = self._new_dealer(settings)
        return dealer.deal_rest(pool, epoch, number) if number else dealer.deal_epoch(pool, epoch)

    def _new_dealer(self, settings: Settings) -> FixedDealer | DraftDealer:
        if settings.row_length or settings.window or len(self.items.once.axes) == 2:
            return DraftDealer(self.items, settings, self.seed)
        return FixedDealer(self.items, settings, self.seed)


def _require_fit(items: Items, settings: Settings) -> None:
    """Refuse items that no batch could hold."""
    if settings.max_tokens is None:
        return
    name = "row_length" if settings.row_length else "max_tokens"
    if not items.measured:
        raise ConfigError(f"{name} needs the items' lengths: pass lengths=dataset.lengths.")
    pool = items.once
    if not all(items.quotas):
        pool = pool.where(np.repeat(np.array(items.quotas) > 0, np.diff(pool.edges)))
    lengths = pool.lengths
    if settings.row_length and len(pool.axes) == 2:
        raise ConfigError(
            "row_length packs one stream of tokens, but lengths has two axes. Pass each item's "
            "whole length, or leave out row_length."
        )
    if settings.row_length and lengths.dtype.kind == "f" and np.any(lengths % 1):
        raise ConfigError("row_length needs lengths in whole tokens: pass lengths=dataset.lengths.")
    worst, limit = lengths.argmax(), settings.row_length or settings.max_tokens
    if lengths.item(worst) > limit:
        raise ConfigError(
            f"Item {pool.indices[worst]} has length {lengths.item(worst):.12g}, over "
            f"{name}={limit:.12g}. Raise {name} to that, or leave the longer items out with "
            "main_indices or dataset.select."
        )
