"""Digests that tell a loader whether a saved state belongs to its dataset."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple


class Fingerprints(NamedTuple):
    """Four digests of a dataset, each of 32 hexadecimal digits.

    Attributes:
        ids: differs when an index names another item. A pack and the files that it was made from
            agree on it, wherever they are stored.
        source_order: differs when the sources are others, or come in another order.
        source_set: differs when the sources are others, whatever their order. With
            ``source_order`` it shows that two sources with the same ids have changed places.
        settings: differs when the seed, or a setting that changes masks or crops, does.
    """

    ids: str
    source_order: str
    source_set: str
    settings: str


def digest(pieces: Iterable[object]) -> str:
    """A digest of buffers, and of the printed form of anything else."""
    hasher = hashlib.sha256()
    for piece in pieces:
        hasher.update(piece if isinstance(piece, memoryview) else f"{piece!r}\n".encode())
    return hasher.hexdigest()[:32]
