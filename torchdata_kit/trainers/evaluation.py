"""Work out one loss from ranks whose batches differ in size and in number."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import gather_object  # type: ignore[import-untyped]
from transformers import Trainer
from transformers.trainer_pt_utils import find_batch_size

from torchdata_kit.lm.rows import NO_LOSS
from torchdata_kit.sampling.sampler import DDPIndexBatchSampler


class LossTally:
    """One rank's evaluation losses, each weighted by the number of tokens that it is a mean of.

    ``shifts_labels`` says that the model predicts each label from the position before it, so
    that a row's first label has no loss. A batch without ``labels`` is weighted by its rows.
    """

    def __init__(self, sampler: DDPIndexBatchSampler, shifts_labels: bool) -> None:
        summary = sampler.summary()
        self.items = summary.items - summary.repeated
        # To even out the last step, the highest ranks each repeat one item of a lower rank.
        ends_with_repeat = sampler.rank >= sampler.num_replicas - summary.repeated
        self._batches_left = len(sampler) - ends_with_repeat
        self._first_label = int(shifts_labels)
        self._total, self._weight = 0.0, 0

    def add(self, loss: torch.Tensor | None, batch: Mapping[str, Any]) -> None:
        """Count the next batch's mean loss, unless that batch is a repeat."""
        self._batches_left -= 1
        if loss is None or self._batches_left < 0:
            return
        if "labels" in batch:
            weight = int((batch["labels"][..., self._first_label :] != NO_LOSS).sum())
        else:
            weight = find_batch_size(batch) or 1  # type: ignore[no-untyped-call]
        if weight:  # The mean over no tokens is NaN.
            self._total += loss.item() * weight
            self._weight += weight

    def mean_over_ranks(self) -> float | None:
        """The mean loss of all ranks, or ``None`` if no batch had one. Every rank must call it."""
        totals, weights = zip(*gather_object([(self._total, self._weight)]), strict=True)
        return sum(totals) / sum(weights) if any(weights) else None


@contextlib.contextmanager
def ranks_apart(trainer: Trainer) -> Iterator[None]:
    """Stop a step from counting tokens on all ranks, which would wait for ranks that are done."""
    before = trainer.args.average_tokens_across_devices
    trainer.args.average_tokens_across_devices = False
    try:
        yield
    finally:
        trainer.args.average_tokens_across_devices = before
