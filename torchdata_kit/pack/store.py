"""The shard store: from the places that an index gives to buffers that hold those arrays.

A local file is memory-mapped. A remote one is copied into the cache and mapped from there. If the
cache has no room for it, each item is fetched by a range request.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.format import VALUES_START, Header, ShardFile
from torchdata_kit.pack.index import CRC32, OFFSET, SHAPE, SHARD
from torchdata_kit.pack.ragged import Buffer, Ragged
from torchdata_kit.storage.cache.copies import Cache, cached_file
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.mapping import map_file
from torchdata_kit.storage.reading import read_ranges
from torchdata_kit.storage.requests import concurrently

Places = Mapping[str, NDArray[Any]]
"""For each array's name, some rows of ``PackIndex.places``."""

# Linux allows a process 65,530 maps by default, and a dataset may join several packs.
_MAX_MAPS = 4096


class ShardStore:
    """Reads the arrays of one pack, and owns the maps of its files.

    With ``verify``, every array is compared with its CRC-32, as one that is fetched always is.
    To keep shards somewhere else, a subclass overrides ``_open``.
    """

    def __init__(
        self, folder: Location, header: Header, cache: Cache | None, verify: bool = False
    ) -> None:
        self._folder, self._header, self._verifies = folder, header, verify
        self._cache = None if folder.is_local else checked_cache(cache)
        self._maps: dict[str, dict[int, Buffer]] = {name: {} for name in header.fields}

    def read(self, places: Places) -> dict[str, Ragged]:
        """The arrays at these places. A damaged pack is a ``DataError``."""
        try:
            arrays = {name: self._mapped(name, rows) for name, rows in places.items()}
        except KeyError:
            arrays = self._open_and_read(places)
        for name in arrays if self._verifies else ():
            for place, view in zip(places[name].tolist(), arrays[name].views(), strict=True):
                self._verify(name, place, view.ravel(arrays[name].order).data)
        return arrays

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maps": {name: {} for name in self._maps}}

    def _mapped(self, name: str, rows: NDArray[Any]) -> Ragged:
        buffers = list(map(self._maps[name].__getitem__, rows[:, SHARD].tolist()))
        return Ragged.inside(buffers, rows[:, OFFSET:], self._header.fields[name].order)

    def _open_and_read(self, places: Places) -> dict[str, Ragged]:
        rows = {name: each.tolist() for name, each in places.items()}
        maps = self._map_shards({(name, row[SHARD]) for name in rows for row in rows[name]})
        unmapped = [(n, row) for n in rows for row in rows[n] if (n, row[SHARD]) not in maps]
        fetched, arrays = iter(self._fetch(unmapped)), {}
        for name, each in places.items():
            buffers = [maps.get((name, row[SHARD])) or next(fetched) for row in rows[name]]
            inside = each[:, OFFSET:].copy()
            inside[[(name, row[SHARD]) not in maps for row in rows[name]], 0] = 0
            arrays[name] = Ragged.inside(buffers, inside, self._header.fields[name].order)
        return arrays

    def _map_shards(self, wanted: set[tuple[str, int]]) -> dict[tuple[str, int], Buffer]:
        """The buffer of each ``(array's name, shard)``, but for those that must be fetched."""
        maps = {(name, shard): self._maps[name].get(shard) for name, shard in sorted(wanted)}
        closed = [key for key, buffer in maps.items() if buffer is None]
        files = [self._header.shards[shard][name] for name, shard in closed]
        opened = concurrently(self._open, files) if self._cache else list(map(self._open, files))
        for (name, shard), values in zip(closed, opened, strict=True):
            if values is not None:
                maps[name, shard] = self._maps[name][shard] = Buffer.of(values)
                if len(self._maps[name]) > _MAX_MAPS:
                    self._maps[name].pop(next(iter(self._maps[name])))
        return {key: buffer for key, buffer in maps.items() if buffer is not None}

    def _open(self, file: ShardFile) -> NDArray[Any] | None:
        """The file's values, or ``None`` if it is remote and the cache has no room for it."""
        source = self._folder / file.name
        for _ in range(3):  # Someone may empty the cache just after it answers.
            try:
                local: Location | None = source
                if self._cache:
                    group = self._header.index.digest
                    content = {"size": file.size, "crc32": file.crc32}
                    local = cached_file(
                        self._cache, source, key=file.digest, group=group, **content
                    )
                if local is None:
                    return None
                data = map_file(local)
            except FileNotFoundError:
                continue
            if len(data) != file.size:
                raise DataError(f"{local} is cut short: it should have {file.size:,} bytes.")
            return np.frombuffer(data[VALUES_START:], file.stored_dtype)
        raise _gone(source)

    def _fetch(self, wanted: list[tuple[str, list[int]]]) -> list[Buffer]:
        """A buffer for each ``(array's name, place)``, from range requests."""
        files = [self._header.shards[row[SHARD]][name] for name, row in wanted]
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
            file = self._folder / self._header.shards[place[SHARD]][name].name
            raise DataError(f"{file} fails its checksum. Copy it again.")


class MemoryStore(ShardStore):
    """The store of a pack that is never written, whose files a ``ShardWriter`` put into a dict."""

    def __init__(self, files: dict[str, NDArray[Any]], header: Header) -> None:
        super().__init__(Location("records"), header, None)
        self._files = files

    def _open(self, file: ShardFile) -> NDArray[Any]:
        return self._files[file.name]


def checked_cache(cache: object) -> Cache:
    """The ``cache=`` setting."""
    if cache is not None and not isinstance(cache, Cache):
        raise ConfigError(f"cache must be a Cache(dir, limit) or None, but is {cache!r}.")
    return Cache() if cache is None else cache


def _gone(location: Location) -> DataError:
    return DataError(f"{location}: a shard is gone. Was the pack replaced? Open it again.")
