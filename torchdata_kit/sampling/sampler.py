"""The batch sampler."""

from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import ArrayLike
from torch.utils.data import Sampler

from torchdata_kit.errors import require_int
from torchdata_kit.sampling.items import Items
from torchdata_kit.sampling.planner import Planner
from torchdata_kit.sampling.progress import Progress
from torchdata_kit.sampling.settings import Settings
from torchdata_kit.sampling.summary import SamplerSummary, summarize
from torchdata_kit.sampling.world import find_world


class DDPIndexBatchSampler(Sampler[list[int]]):
    """Batches of items of similar length."""

    def __init__(
        self,
        main_indices: ArrayLike | None = None,
        batch_size: int | None = None,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        lengths: ArrayLike | None = None,
        max_tokens: float | None = None,
        even_steps: bool = True,
        groups: ArrayLike | None = None,
        group_weights: Mapping[Any, float] | None = None,
    ) -> None:
        num_replicas, rank = find_world(num_replicas, rank)
        settings = Settings(batch_size, max_tokens, num_replicas, shuffle, drop_last, even_steps)
        items = Items(main_indices, lengths, groups, group_weights)
        self._planner = Planner(items, settings, require_int("seed", seed))
        self._progress = Progress(self._planner, rank)

    def set_epoch(self, epoch: int, start_step: int = 0) -> None:
        self._progress.select(
            require_int("epoch", epoch, 0), require_int("start_step", start_step, 0)
        )

    def __len__(self) -> int:
        return self._planner.plan(0).steps_of(self._progress.rank)

    def __iter__(self) -> Iterator[list[int]]:
        current = self._progress.begin()
        for batch in current:
            current.count()
            yield batch

    def summary(self) -> SamplerSummary:
        return summarize(
            self._planner.plan(self._progress.start.epoch), self._planner.items.measured
        )
