"""Digests that tell a loader whether a saved state belongs to its dataset."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa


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


def text_digest(column: pa.ChunkedArray) -> str:
    """A digest of a column of text, whatever its chunks are, without a Python object for a row."""
    texts = column.cast(pa.large_string()).combine_chunks()
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    return digest(
        [np.diff(edges).astype("<i8").data, memoryview(data or b"")[edges[0] : edges[-1]]]
    )
