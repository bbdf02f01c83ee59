"""Tell whether a pack already has a row, by its id and its clip.

A clip that was made from audio is known by a key: a digest of its file's bytes and of its segment.
So a corpus may move, and two files of one name are never confused. Other clips, and all those of a
pack without keys, are known by the shape and the checksum of their stored array.
"""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchdata_kit.errors import DataError
from torchdata_kit.pack.index import CRC32, SHAPE, SHARD, PackIndex
from torchdata_kit.storage.checksums import crc32

CLIP_KEY = "pack.clip"
"""The index column that holds the keys."""

_as_python = methodcaller("as_py")


def content_key(pieces: Iterable[bytes | memoryview]) -> str:
    """The key of a whole file, from its bytes."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()[:16]


def segment_key(
    file_key: str, offset: float, duration: float, channels: tuple[int, ...] | None = None
) -> str:
    """The key of a part of the file that has ``file_key``. Times count to the microsecond."""
    return content_key([f"{file_key} {offset:.6f} {duration:.6f} {channels}".encode()])


class KnownClips:
    """The ids and clips of a pack."""

    def __init__(self, index: PackIndex, array: str, where: object) -> None:
        """``array`` names the one that is the clip, such as ``"codes"``."""
        table, order = index.table, pc.sort_indices(index.table["id"])
        keys = table[CLIP_KEY] if CLIP_KEY in table.column_names else pa.nulls(len(table))
        self.array = array
        self._ids, self._keys = table["id"].take(order), keys.take(order)
        self._places = index.places(array)[order.to_numpy()]
        self._dtypes = [shard[array].stored_dtype for shard in index.header.shards]
        self._order, self._where = index.header.fields[array].order, str(where)

    def has_ids(self, ids: pa.ChunkedArray) -> NDArray[np.bool_]:
        """For each id, whether any row has it. If none does, there is no need to work out a key."""
        return np.asarray(pc.is_in(ids.cast(self._ids.type), self._ids), bool)

    def has(self, id: str, key: str | None, load: Callable[[], NDArray[Any]]) -> bool:
        """Whether a row has this id and this clip. The id with another clip is a ``DataError``.

        ``load`` gives the clip's array as it would be stored. It is called only for a known id,
        and only if there is no ``key`` or the pack's row has none. If it raises a ``DataError``,
        the pack does not have the clip, which is left to be reported as a bad item.
        """
        if not (rows := self._rows(id)):
            return False
        keys = {row: self._keys[row].as_py() for row in rows}
        if key is not None and key in keys.values():
            return True
        if without_key := [row for row in rows if key is None or keys[row] is None]:
            try:
                array = load()
            except DataError:
                return False
            if any(self._holds(row, array) for row in without_key):
                return True
        raise DataError(
            f"{self._where} already has the id {id!r}, but with another file, segment or content. "
            "Give the new clip an id of its own, or pack everything again with overwrite=True."
        )

    def _rows(self, id: str) -> range:
        first = bisect_left(self._ids, id, key=_as_python)
        return range(first, bisect_right(self._ids, id, first, key=_as_python))

    def _holds(self, row: int, array: NDArray[Any]) -> bool:
        place = self._places[row].tolist()
        stored = array.astype(self._dtypes[place[SHARD]])
        is_alike = list(array.shape) == place[SHAPE:] and np.array_equal(stored, array)
        return is_alike and crc32(stored.tobytes(self._order)) == place[CRC32]
