"""Dataset indices that carry their epoch from the sampler to the dataset.

A DataLoader sends its workers nothing but indices, and persistent workers never see a later
``set_epoch``. So the epoch travels inside each index, which is an ``int`` to any other dataset.

The training process makes and pickles every index, so both must be cheap. The epoch is therefore
an attribute of an index's class, and a batch is pickled as plain numbers with one epoch.
"""

import struct
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, SupportsIndex


class EpochIndex(int):
    """An index, with the epoch it is drawn in and which copy of the item it is in that epoch."""

    epoch: int = 0
    repeat: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _epoch_index, (int(self), self.epoch, self.repeat)


class _IndexBatch(list[int]):
    """A list that pickles quickly while all its indices have the same epoch and repeat."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        first = self[0] if self else None
        if isinstance(first, EpochIndex) and len(set(map(type, self))) == 1:
            return _unpack_batch, (struct.pack(f"<{len(self)}q", *self), first.epoch, first.repeat)
        return list, (list(self),)


def index_batch(indices: Iterable[int], epoch: int, repeat: int = 0) -> list[int]:
    """Tag a batch of indices with one epoch and one repeat number."""
    return _IndexBatch(map(_index_class(epoch, repeat), indices))


def epoch_indices(
    indices: Iterable[int], epoch: int, repeats: Iterable[int] | None = None
) -> list[int]:
    """Tag a batch of indices. ``repeats`` has one number per index, and defaults to zeros."""
    if repeats is None:
        return index_batch(indices, epoch)
    pairs = zip(indices, repeats, strict=True)
    return [_epoch_index(index, epoch, repeat) for index, repeat in pairs]


def _unpack_batch(numbers: bytes, epoch: int, repeat: int) -> list[int]:
    return index_batch(struct.unpack(f"<{len(numbers) // 8}q", numbers), epoch, repeat)


def _epoch_index(index: int, epoch: int, repeat: int) -> EpochIndex:
    return _index_class(epoch, repeat)(index)


@lru_cache(maxsize=1024)
def _index_class(epoch: int, repeat: int) -> type[EpochIndex]:
    return type("EpochIndex", (EpochIndex,), {"epoch": epoch, "repeat": repeat})
