"""Read items' arrays from a pack's shards: mapped, cached, or by range."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.format import SHARD, VALUES_START, Header, ShardFile, shape_columns
from torchdata_kit.pack.shards import narrowest_integer
from torchdata_kit.storage.cache.copies import Cache, cached_file
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.mapping import map_file
from torchdata_kit.storage.reading import read_ranges
from torchdata_kit.storage.requests import concurrently

# Linux allows a process 65,530 maps by default, and a dataset may join several packs.
_MAX_MAPS = 4096


class ArrayReader:
    """Gives the arrays of index rows, as read-only views in their stored dtype and order."""

    def __init__(
        self, folder: Location, header: Header, index: pa.Table, cache: Cache | None
    ) -> None:
        self.folder, self.header = folder, header
        self._cache = None if folder.is_local else checked_cache(cache)
        self._shards = compact(index[SHARD])
        self._offsets = {name: compact(index[f"{name}.offset"]) for name in header.fields}
        self._shapes = {
            name: np.stack([compact(index[each]) for each in shape_columns(name, field)], axis=1)
            for name, field in header.fields.items()
        }
        self._crcs = {
            name: compact(index[f"{name}.crc32"]) for name in header.fields if not folder.is_local
        }
        self._maps: dict[str, dict[int, NDArray[Any]]] = {name: {} for name in header.fields}
        # If all frames of a field have one shape, its files are mapped as runs of frames. An item
        # is then a slice, which costs a quarter of what a view with a shape of its own does.
        self._frame_shapes = {
            name: shape
            for name, field in header.fields.items()
            if field.order == "F"
            and (shape := _frame_shape(self._shapes[name], self._offsets[name])) is not None
        }

    def shapes(self, name: str) -> NDArray[Any]:
        """``[rows, axes]``: each row's shape of an array, in a narrow dtype."""
        return self._shapes[name]

    def read(self, rows: NDArray[np.int64], names: Sequence[str]) -> list[list[NDArray[Any]]]:
        """For each name, the array of each row. A damaged pack is a ``DataError``."""
        shards = self._shards[rows].tolist()
        try:
            return [self._views(name, rows, shards, self._maps[name]) for name in names]
        except KeyError:
            return self._open_and_read(rows, shards, names)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maps": {name: {} for name in self._maps}}

    def _views(
        self, name: str, rows: NDArray[np.int64], shards: list[int], maps: dict[int, NDArray[Any]]
    ) -> list[NDArray[Any]]:
        if name in self._frame_shapes:
            starts = self._offsets[name][rows] // np.array([math.prod(self._frame_shapes[name])])
            stops = starts + self._shapes[name][:, -1][rows]
            places = zip(shards, starts.tolist(), stops.tolist(), strict=True)
            return [maps[shard][..., start:stop] for shard, start, stop in places]
        order: Any = self.header.fields[name].order
        offsets, shapes = self._offsets[name][rows].tolist(), self._shapes[name][rows].tolist()
        view = np.ndarray
        return [
            view(shape, values.dtype, values, offset * values.itemsize, None, order)
            for values, offset, shape in zip(
                map(maps.__getitem__, shards), offsets, shapes, strict=True
            )
        ]

    def _open_and_read(
        self, rows: NDArray[np.int64], shards: list[int], names: Sequence[str]
    ) -> list[list[NDArray[Any]]]:
        maps = {name: {shard: self._maps[name].get(shard) for shard in shards} for name in names}
        closed = [(name, shard) for name in names for shard, m in maps[name].items() if m is None]
        files = [self.header.shards[shard][name] for name, shard in closed]
        opened = concurrently(self._map, files) if self._cache else list(map(self._map, files))
        for (name, shard), values in zip(closed, opened, strict=True):
            if values is not None:
                if (shape := self._frame_shapes.get(name)) is not None:
                    whole = len(values) - len(values) % math.prod(shape)
                    values = values[:whole].reshape(*shape, -1, order="F")
                maps[name][shard] = self._maps[name][shard] = values
                if len(self._maps[name]) > _MAX_MAPS:
                    self._maps[name].pop(next(iter(self._maps[name])))

        pairs = list(zip(rows.tolist(), shards, strict=True))
        wanted = [
            (name, row) for name in names for row, shard in pairs if maps[name][shard] is None
        ]
        fetched = dict(zip(wanted, self._fetch(wanted), strict=True))
        arrays = []
        for name in names:
            mapped = {shard: values for shard, values in maps[name].items() if values is not None}
            near = [shard in mapped for shard in shards]
            views = iter(self._views(name, rows[near], [s for s in shards if s in mapped], mapped))
            arrays.append([next(views) if s in mapped else fetched[name, row] for row, s in pairs])
        return arrays

    def _map(self, file: ShardFile) -> NDArray[Any] | None:
        """The file's values, or ``None`` if it is remote and the cache has no room for it."""
        source = self.folder / file.name
        for _ in range(3):  # Someone may empty the cache just after it answers.
            try:
                local: Location | None = source
                if self._cache:
                    group = self.header.index.digest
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
            return np.frombuffer(data[VALUES_START:], _stored_dtype(file))
        raise _gone(source)

    def _fetch(self, wanted: list[tuple[str, int]]) -> list[NDArray[Any]]:
        """Items of shards that are not cached, by range requests."""
        files = [self.header.shards[self._shards[row]][name] for name, row in wanted]
        ranges = []
        for (name, row), file in zip(wanted, files, strict=True):
            width = _stored_dtype(file).itemsize
            start = VALUES_START + int(self._offsets[name][row]) * width
            count = int(self._shapes[name][row].prod(dtype=np.int64))
            ranges.append((self.folder / file.name, start, start + count * width))
        try:
            pieces = read_ranges(ranges)
        except FileNotFoundError:
            raise _gone(self.folder) from None
        arrays = []
        for (name, row), file, piece in zip(wanted, files, pieces, strict=True):
            if zlib.crc32(piece) != self._crcs[name][row]:
                raise DataError(f"{self.folder / file.name} fails its checksum. Copy it again.")
            order: Any = self.header.fields[name].order
            values = np.frombuffer(piece, _stored_dtype(file))
            arrays.append(values.reshape(self._shapes[name][row].tolist(), order=order))
        return arrays


def checked_cache(cache: object) -> Cache:
    """The ``cache=`` setting."""
    if cache is not None and not isinstance(cache, Cache):
        raise ConfigError(f"cache must be a Cache(dir, limit) or None, but is {cache!r}.")
    return Cache() if cache is None else cache


def compact(column: pa.ChunkedArray | NDArray[Any]) -> NDArray[Any]:
    """Counts in as few bytes as hold them. Widen them before doing arithmetic."""
    values = np.asarray(column)
    return values.astype(narrowest_integer(0, int(values.max(initial=0))))


def _frame_shape(shapes: NDArray[Any], offsets: NDArray[Any]) -> list[int] | None:
    """The axes before time, if all rows have the same, and start at a whole number of frames."""
    frames = shapes[:, :-1]
    if not len(frames) or not frames[0].all() or (frames != frames[0]).any():
        return None
    return None if (offsets % frames[:1].prod(1, np.int64)).any() else list(frames[0].tolist())


def _stored_dtype(file: ShardFile) -> np.dtype[Any]:
    return np.dtype(np.dtype(file.dtype).newbyteorder("<").str)


def _gone(location: Location) -> DataError:
    return DataError(f"{location}: a shard is gone. Was the pack replaced? Open it again.")
