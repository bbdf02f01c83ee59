"""The shard store: from the places that an index gives to buffers that hold those arrays.

A remote file is first copied into the cache. An item is then read in one of three ways:

    from a map          if its file proves to be in memory, is read in order, or is in the window
    by a plain read     otherwise, or past the process's cap on maps. Unlike a map, which reads
                        ahead, this takes no more from the disk than the item's own pages
    by a range request  if the file is remote and the cache has no room for it
"""

import contextlib
import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack import ragged
from torchdata_kit.pack.format import VALUES_START, Header, ShardFile
from torchdata_kit.pack.index import CRC32, OFFSET, SHAPE, SHARD
from torchdata_kit.pack.ragged import Buffer, MappedShards, Ragged
from torchdata_kit.storage.cache.copies import Cache, cached_file
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.mapping import can_map, map_file, read_ahead, read_pieces
from torchdata_kit.storage.reading import read_ranges
from torchdata_kit.storage.requests import concurrently

T = TypeVar("T")

Places = Mapping[str, NDArray[Any]]
"""For each array's name, some rows of ``PackIndex.places``."""

# A file is mapped once this many of its items in a row were in memory, or were read in order.
# A small one needs fewer, since less is lost if it proves to be cold after all.
_WARM_READS, _BYTES_PER_WARM_READ = 32, 32 << 10
_IN_ORDER_BYTES = 256 << 10
_SMALL_BYTES = 16 << 10
_ALIGNMENT = 8


@dataclass(slots=True)
class _LocalFile:
    """A shard's file on this machine: the pack's own, or a verified copy in the cache."""

    path: str
    dtype: np.dtype[Any]
    size: int
    warm_reads: int = 0
    last_cold_stop: int = 0
    bytes_read: float = 0

    def note_wait(self, start: int, size: int) -> None:
        """Note that the disk had to be asked for these bytes."""
        if not 0 <= start - self.last_cold_stop < _IN_ORDER_BYTES:
            self.warm_reads = -1  # This one is about to be counted.
        self.last_cold_stop = start + size
        # A disk is slow at small reads. After a quarter of the file, the rest in one go costs less.
        if size < _SMALL_BYTES and 4 * self.bytes_read > self.size:
            read_ahead(self.path)
            self.bytes_read = -math.inf  # If it does not stay in memory, once is enough.


class ShardStore:
    """Reads the arrays of one pack, and owns the maps of its files.

    With ``verify``, every array is compared with its CRC-32, as one that is fetched always is.
    """

    def __init__(
        self, folder: Location, header: Header, cache: Cache | None, verify: bool = False
    ) -> None:
        self.header, self.cache, self.is_remote = header, checked_cache(cache), not folder.is_local
        self._folder, self._verifies = folder, verify
        self._maps = {name: MappedShards(len(header.shards)) for name in header.fields}
        self._local: dict[str, dict[int, _LocalFile]] = {name: {} for name in header.fields}
        self._window: Collection[int] = ()

    def read(self, places: Places) -> dict[str, Ragged]:
        """The arrays at these places. A damaged pack is a ``DataError``."""
        try:
            arrays = {name: self._mapped(name, rows) for name, rows in places.items()}
        except KeyError:
            arrays = self._read_unmapped(places)
        for name in arrays if self._verifies else ():
            for place, view in zip(places[name].tolist(), arrays[name].views(), strict=True):
                self._verify(name, place, view.ravel(arrays[name].order).data)
        return arrays

    def maps(self, name: str) -> MappedShards | None:
        """The maps that an array may be read from without ``read``, unless it must be verified."""
        return None if self._verifies else self._maps[name]

    def enter_window(self, shards: Collection[int]) -> None:
        """Expect reads from all over these shards, and drop the maps of all others."""
        self._window = shards
        self._maps = {name: maps.only(shards) for name, maps in self._maps.items()}
        self._local = _only(shards, self._local)

    def prefetch(self, file: ShardFile, *, into_memory: bool) -> bool:
        """Bring a file to this machine, and say whether there was room. Any thread may call it."""
        path = self._local_path(file)
        if path and into_memory:
            with contextlib.suppress(FileNotFoundError):  # Its reader will say so, or get it again.
                read_ahead(path)
        return path is not None

    def __getstate__(self) -> dict[str, Any]:
        closed = {"_local": _only((), self._local), "_window": ()}
        return vars(self) | closed

    def _mapped(self, name: str, rows: NDArray[Any]) -> Ragged:
        buffers = list(map(self._maps[name].by_number.__getitem__, rows[:, SHARD].tolist()))
        return Ragged.inside(buffers, rows[:, OFFSET:], self.header.fields[name].order)

    def _read_unmapped(self, places: Places) -> dict[str, Ragged]:
        for _ in range(3):  # Someone may empty the cache just after it answers.
            rows = {name: each.tolist() for name, each in places.items()}
            try:
                self._locate(rows)
                buffers = {name: self._read_local(name, each) for name, each in rows.items()}
                break
            except FileNotFoundError:
                self._local = _only((), self._local)
        else:
            raise _gone(self._folder)
        if self.is_remote and (
            missing := [(n, at) for n in rows for at, each in enumerate(buffers[n]) if not each]
        ):
            fetched = self._fetch([(name, rows[name][at]) for name, at in missing])
            for (name, at), buffer in zip(missing, fetched, strict=True):
                buffers[name][at], rows[name][at][OFFSET] = buffer, 0
        arrays = {}
        for name, each in places.items():
            arrays[name] = Ragged.inside(
                buffers[name], each[:, OFFSET:], self.header.fields[name].order
            )
            arrays[name].table[:, ragged.OFFSET] = [row[OFFSET] for row in rows[name]]
        return arrays

    def _locate(self, rows: Mapping[str, list[list[int]]]) -> None:
        """Find these rows' files on this machine, downloading those that the cache has room for."""
        unknown = {
            (name, row[SHARD]): self.header.shards[row[SHARD]][name]
            for name, local in self._local.items()
            for row in rows.get(name, ())
            if row[SHARD] not in local
        }
        if not unknown:
            return
        files, find = list(unknown.values()), self._local_path
        paths = concurrently(find, files) if self.is_remote else map(find, files)
        for ((name, shard), file), path in zip(unknown.items(), paths, strict=True):
            if path is not None:
                local = self._local[name][shard] = _LocalFile(path, file.stored_dtype, file.size)
                if shard in self._window:
                    read_ahead(path)
                    self._map(name, shard, local)

    def _read_local(self, name: str, rows: list[list[int]]) -> list[Any]:
        """Each row's buffer, or ``None`` if its file is not on this machine.

        The rows that are not mapped share a new buffer, and their offsets are changed to suit it.
        """
        maps, files = self._maps[name].by_number, self._local[name]
        buffers = [maps.get(row[SHARD]) for row in rows]
        wanted, pieces, end = [], [], 0
        for at, row in enumerate(rows):
            if buffers[at] is None and (file := files.get(row[SHARD])):
                width = file.dtype.itemsize
                start, size = VALUES_START + row[OFFSET] * width, math.prod(row[SHAPE:]) * width
                pieces.append((file.path, start, size, end))
                wanted.append((at, file))
                file.bytes_read += size
                row[OFFSET], end = end // width, end + size + -size % _ALIGNMENT
        if not pieces:
            return buffers
        data = np.empty(end, np.uint8)
        for cold in read_pieces(pieces, data.data):
            wanted[cold][1].note_wait(*pieces[cold][1:3])
        by_dtype: dict[np.dtype[Any], Buffer] = {}
        may_map = can_map()
        for at, file in wanted:
            if (buffer := by_dtype.get(file.dtype)) is None:
                buffer = by_dtype[file.dtype] = Buffer.of(data.view(file.dtype))
            buffers[at] = buffer
            count = file.warm_reads = file.warm_reads + 1
            if may_map and (count >= _WARM_READS or count * _BYTES_PER_WARM_READ >= file.size):
                self._map(name, rows[at][SHARD], file)
        return buffers

    def _map(self, name: str, shard: int, file: _LocalFile) -> None:
        if shard not in self._maps[name].by_number and can_map():
            if len(data := map_file(file.path)) != file.size:
                raise DataError(f"{file.path} is cut short: it should have {file.size:,} bytes.")
            self._maps[name].add(shard, Buffer.of(data[VALUES_START:].view(file.dtype)))

    def _local_path(self, file: ShardFile) -> str | None:
        """Where a file is on this machine. ``None`` if it is remote, and the cache has no room."""
        source = self._folder / file.name
        if not self.is_remote:
            return source.url
        content = {"size": file.size, "crc32": file.crc32}
        try:
            group = self.header.index.digest
            copy = cached_file(self.cache, source, key=file.digest, group=group, **content)
        except FileNotFoundError:
            return None  # A range request finds out whether it is the source that is gone.
        return None if copy is None else copy.url

    def _fetch(self, wanted: list[tuple[str, list[int]]]) -> list[Buffer]:
        """A buffer for each ``(array's name, place)``, from range requests."""
        files = [self.header.shards[row[SHARD]][name] for name, row in wanted]
        ranges = []
        for (_, row), file in zip(wanted, files, strict=True):
            start = VALUES_START + row[OFFSET] * file.stored_dtype.itemsize
            size = int(np.prod(row[SHAPE:])) * file.stored_dtype.itemsize
            ranges.append((self._folder / file.name, start, start + size))
        try:
            pieces = read_ranges(ranges)
        except FileNotFoundError:
            raise _gone(self._folder) from None
        buffers = []
        for (name, row), file, piece in zip(wanted, files, pieces, strict=True):
            self._verify(name, row, piece)
            buffers.append(Buffer.of(np.frombuffer(piece, file.stored_dtype)))
        return buffers

    def _verify(self, name: str, place: list[int], data: memoryview) -> None:
        if zlib.crc32(data) != place[CRC32]:
            file = self._folder / self.header.shards[place[SHARD]][name].name
            raise DataError(f"{file} fails its checksum. Copy it again.")


class MemoryStore(ShardStore):
    """The store of a pack that is never written, whose files a ``ShardWriter`` put into a dict."""

    def __init__(self, files: dict[str, NDArray[Any]], header: Header) -> None:
        super().__init__(Location("records"), header, Cache(limit=0))
        self._files = files

    def prefetch(self, file: ShardFile, *, into_memory: bool) -> bool:
        return True

    def _read_unmapped(self, places: Places) -> dict[str, Ragged]:
        for name in places:
            for number, shard in enumerate(self.header.shards):
                self._maps[name].add(number, Buffer.of(self._files[shard[name].name]))
        return {name: self._mapped(name, rows) for name, rows in places.items()}


def checked_cache(cache: object) -> Cache:
    """The ``cache=`` setting."""
    if cache is not None and not isinstance(cache, Cache):
        raise ConfigError(f"cache must be a Cache(dir, limit) or None, but is {cache!r}.")
    return Cache() if cache is None else cache


def _only(shards: Collection[int], by_name: dict[str, dict[int, T]]) -> dict[str, dict[int, T]]:
    """New dicts, so that a thread which is in the middle of a batch can go on with the old ones."""
    return {name: {n: each[n] for n in shards if n in each} for name, each in by_name.items()}


def _gone(location: Location) -> DataError:
    return DataError(f"{location}: a shard is gone. Was the pack replaced? Open it again.")
