"""The plan of any epoch, or of what is left of one that began under other settings."""

from typing import NamedTuple

import numpy as np

from torchdata_kit.errors import ConfigError
from torchdata_kit.sampling.items import Items, Pool
from torchdata_kit.sampling.plan import Plan, deal
from torchdata_kit.sampling.settings import Settings
from torchdata_kit.sampling.shapes import Shapes, cut


class Segment(NamedTuple):
    """A part of an epoch that is over: so many steps under these settings."""

    settings: Settings
    steps: int


class Planner:
    """Checks that the items suit the settings, and makes plans, keeping the latest."""

    def __init__(self, items: Items, settings: Settings, seed: int) -> None:
        self.items, self.settings, self.seed = items, settings, seed
        self._shapes = self._epoch_shapes(settings)
        self._latest: tuple[tuple[int, tuple[Segment, ...]], Plan] | None = None

    def steps(self, rank: int = 0) -> int:
        """A rank's steps in any whole epoch. Rank 0 has the most."""
        return self.settings.steps(len(self._shapes.sizes), rank)

    def plan(self, epoch: int, segments: tuple[Segment, ...] = ()) -> Plan:
        """The plan, under the current settings, for what ``segments`` leave of an epoch."""
        if self._latest is None or self._latest[0] != (epoch, segments):
            pool = self.items.pool(self.seed + epoch)
            for number, segment in enumerate(segments):
                pool = self._deal(pool, segment.settings, epoch, number).rest(segment.steps)
            self._latest = (epoch, segments), self._deal(pool, self.settings, epoch, len(segments))
        return self._latest[1]

    def _deal(self, pool: Pool, settings: Settings, epoch: int, number: int) -> Plan:
        """Plan an epoch's segment of this number. Only the first has the whole epoch's pool."""
        if number > 0:
            self._require_fit(pool, settings)
            shapes = cut(pool, settings, self.items.measured)
        else:
            shapes = self._shapes if settings == self.settings else self._epoch_shapes(settings)
        random = self._random(epoch, number)
        # drop_last rotates, as fractional weights do. In unison, they could always lose an item.
        rotation = self.seed + epoch if self.items.unweighted else int(random.random_raw())
        return deal(pool, shapes, settings, rotation % 2**62, random)

    def _random(self, *key: int) -> np.random.PCG64:
        return np.random.PCG64(np.random.SeedSequence(self.seed % 2**64, spawn_key=key))

    def _epoch_shapes(self, settings: Settings) -> Shapes:
        pool = self.items.longest_pool()
        self._require_fit(pool, settings)
        shapes = cut(pool, settings, self.items.measured)
        # A further copy that is too small for a step is only left out. The first must fill one.
        labels = [label for label, n in zip(self.items.labels, self.items.quotas, strict=True) if n]
        for label, run in zip(labels, np.flatnonzero(pool.copies == 0), strict=True):
            if shapes.kept[run] == 0:
                start, end = pool.edges[run : run + 2]
                raise ConfigError(
                    f"With drop_last=True, a step needs {settings.num_replicas} x "
                    f"{settings.capacity(pool.lengths[end - 1])} items, but "
                    f"{'the dataset' if label is None else f'group {label!r}'} has {end - start}. "
                    "Use smaller batches, fewer ranks or drop_last=False."
                )
        return shapes

    def _require_fit(self, pool: Pool, settings: Settings) -> None:
        if settings.max_tokens is None:
            return
        if not self.items.measured:
            raise ConfigError("max_tokens needs the items' lengths: pass lengths=dataset.lengths.")
        if pool.lengths.max(initial=0) > settings.max_tokens:
            worst = pool.lengths.argmax()
            raise ConfigError(
                f"Item {pool.indices[worst]} has length {pool.lengths[worst]:.12g}, over "
                f"max_tokens={settings.max_tokens:.12g}. Raise max_tokens to that, or leave the "
                "longer items out with main_indices or dataset.select."
            )
