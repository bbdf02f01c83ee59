"""Randomness as a pure function of an item's key, drawn for a whole batch at once.

    key = hash(seed, position in the source's split) ^ hash(epoch, repeat)

The ``n``-th random number of an item is a hash of ``key + n`` (SplitMix64), so it depends on
nothing else: not on workers, ranks or batch-mates, and not on a generator's state.
"""

import hashlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]

_STEP = np.array(0x9E3779B97F4A7C15, np.uint64)
_ROUNDS = [
    (np.array(shift, np.uint64), np.array(factor, np.uint64))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
]
_SPARE_BITS = np.array(64 - 53, np.uint64)


def item_keys(seed: int, positions: NDArray[Any]) -> Keys:
    """The part of each item's key that never changes."""
    return _mix(positions.astype(np.uint64) * _STEP + np.uint64(_hash("seed", seed)))


def epoch_keys(indices: Sequence[Any], follows_epoch: bool) -> Keys:
    """The part of each key that its index brings. A plain ``int`` draws from torch's generator."""
    if not follows_epoch:
        repeats = [index.repeat if hasattr(index, "epoch") else 0 for index in indices]
        return np.array([_hash(0, repeat) for repeat in repeats], np.uint64)
    try:
        return np.array([_hash(index.epoch, index.repeat) for index in indices], np.uint64)
    except AttributeError:
        import torch

        drawn = torch.empty(len(indices), dtype=torch.int64, device="cpu").random_().tolist()
        pairs = zip(indices, drawn, strict=True)
        keys = [_hash(i.epoch, i.repeat) if hasattr(i, "epoch") else key for i, key in pairs]
        return np.array(keys, np.uint64)


def uniforms(keys: Keys, count: int) -> NDArray[np.float64]:
    """``[count, len(keys)]`` numbers in ``[0, 1)``. A larger count only adds rows."""
    bits = _mix(keys + _counters(count))
    bits >>= _SPARE_BITS
    return np.multiply(bits.view(np.int64), 2.0**-53, dtype=np.float64)


def generator(key: int, purpose: str) -> np.random.Generator:
    """An item's own generator, for a user's function. Each purpose gets another stream."""
    return np.random.Generator(np.random.PCG64([int(key), _hash(purpose)]))


@lru_cache(maxsize=4096)
def _hash(*parts: object) -> int:
    text = " ".join(map(str, parts))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


@lru_cache
def _counters(count: int) -> Keys:
    return np.arange(1, count + 1, dtype=np.uint64)[:, None] * _STEP


def _mix(bits: Keys) -> Keys:
    """Scramble in place."""
    for shift, factor in _ROUNDS:
        bits ^= bits >> shift
        bits *= factor
    return bits
