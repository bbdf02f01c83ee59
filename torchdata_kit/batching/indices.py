"""Dataset indices that carry their epoch from the sampler to the dataset.

A DataLoader sends its workers nothing but indices, and persistent workers never see a later
``set_epoch``. So the epoch travels inside each index, which is an ``int`` to any other dataset.
"""

from collections.abc import Iterable


class EpochIndex(int):
    """An index, with the epoch it is drawn in and which copy of the item it is in that epoch."""

    epoch: int = 0
    repeat: int = 0


def epoch_indices(
    indices: Iterable[int], epoch: int, repeats: Iterable[int] | None = None
) -> list[int]:
    """Tag a batch of indices. ``repeats`` has one number per index, and defaults to zeros."""
    tagged = list(map(EpochIndex, indices))
    for index in tagged:
        index.epoch = epoch
    if repeats is not None:
        for index, repeat in zip(tagged, repeats, strict=True):
            index.repeat = repeat
    return list(tagged)
