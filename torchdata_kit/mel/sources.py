"""The mel dataset's sources: one split of a pack, or of a manifest's loose files."""

import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchdata_kit.batching.source import PackSource, Reading, Record, Rows, Source, no_such_split
from torchdata_kit.corpora.item_columns import TEXTS, item_rows, stored_clips
from torchdata_kit.corpora.manifests import Manifest, read_manifest
from torchdata_kit.corpora.paths import PathMap
from torchdata_kit.errors import DataError, with_advice
from torchdata_kit.mel import npy
from torchdata_kit.mel.clips import ClipReader, fitted_reader, sample_of
from torchdata_kit.mel.recipes import MelRecipe, stored_recipe
from torchdata_kit.pack.arrays import ArrayReader, compact
from torchdata_kit.pack.format import POSITION, Header, shape_columns
from torchdata_kit.pack.index import is_pack, open_pack
from torchdata_kit.pack.reader import Pack, pack_location
from torchdata_kit.pack.rows import rows_of_split, split_positions
from torchdata_kit.storage.cache import Cache
from torchdata_kit.storage.location import Location, StorageOptions
from torchdata_kit.tables.cells import values_at

_LEAK = "whose clip is in validation"


@dataclass(frozen=True)
class Opener:
    """The dataset's settings that decide how a source is opened."""

    split: str | None
    valid_size: int
    recipe: MelRecipe | None
    path_map: PathMap
    on_error: str
    cache: Cache | None
    options: StorageOptions

    def open(self, source: Any) -> "MelSource":
        """One split of a source."""
        if isinstance(source, MelSource):
            return source
        if isinstance(source, (str, os.PathLike, Location, Pack)):
            source = pack_location(source, self.options)
            if is_pack(source):
                return self._open_pack(source)
        settings = self.path_map, self.on_error, self.options
        manifest = read_manifest([source], self.recipe is not None, *settings)
        splits = manifest.rows["split"]
        rows, positions, leaks = self._split_rows(
            manifest.where, splits, split_positions(splits), manifest.paths.sharing_a_clip_with
        )
        opened = FileSource(manifest, rows, positions, self.recipe, self.on_error)
        opened.remove(_LEAK, leaks)
        return opened

    def _open_pack(self, folder: Location) -> "MelSource":
        header, index = open_pack(folder)
        _check_is_mel(header, folder)
        recipe = stored_recipe(header.metadata, self.recipe, folder)

        def sharing_a_clip_with(rows: Rows) -> Rows:
            clips = stored_clips(index)
            return np.flatnonzero(np.isin(clips, clips[rows]))

        rows, positions, leaks = self._split_rows(
            str(folder), index["split"], index[POSITION].to_numpy(), sharing_a_clip_with
        )
        sample = index.select(shape_columns("mel", header.fields["mel"])).take(
            sample_of(len(index))
        )
        shapes = np.stack(sample.columns, 1).tolist()
        bands = recipe.n_mels if recipe else npy.usual_bands(shapes)
        index = _take(index, rows)
        arrays = ArrayReader(folder, header, index, self.cache)
        opened = _Packed(str(folder), index, arrays, ClipReader(recipe, bands))
        opened.positions = compact(positions)
        opened.remove(_LEAK, leaks)
        return opened

    def _split_rows(
        self,
        where: str,
        splits: pa.ChunkedArray,
        positions: Rows,
        sharing_a_clip_with: Callable[[Rows], Rows],
    ) -> tuple[Rows, Rows, NDArray[np.bool_]]:
        """The split's rows, their positions in it, and which of them are also in validation."""
        leaks, size = np.zeros(len(splits), bool), self.valid_size
        if self.split is None or not len(splits):
            return np.arange(len(splits)), positions, leaks
        if splits.null_count < len(splits):
            if not len(rows := rows_of_split(splits, self.split)):
                raise no_such_split(where, self.split, pc.unique(splits.drop_null()).to_pylist())
            return rows, positions[rows], leaks[rows]
        if self.split not in ("train", "validation"):
            raise DataError(
                f"{where} has no split column, so it has no split {self.split!r}. Pass "
                'split=None for every row, or "train" or "validation".'
            )

        held_out, rest = np.flatnonzero(positions < size), np.flatnonzero(positions >= size)
        if self.split == "validation":
            if not len(held_out):
                raise DataError(f"{where} has no validation items. Pass a larger valid_size.")
            if positions.max() + 1 >= size:
                return held_out, positions[held_out], leaks[held_out]
        else:
            leaks[sharing_a_clip_with(held_out) if len(held_out) and len(rest) else []] = True
            if not leaks[rest].all():
                return rest, positions[rest] - size, leaks[rest]
        raise DataError(
            f"{where} has {len(splits):,} rows, and validation takes the first {size:,} and their "
            "clips, which leaves none to train on. Pass a smaller valid_size, such as "
            f"{min(len(splits), size) // 10}, or split=None for every row."
        )


class MelSource(Source):
    """Its records have the three texts, and a finite ``mel`` or else ``audio``."""

    recipe: MelRecipe | None

    @property
    @abstractmethod
    def bands(self) -> int | None:
        """How many bands its good items have, if any could be read."""

    def _with_texts(self, readings: list[Any], rows: Rows) -> list[Reading]:
        for name in TEXTS:
            texts = values_at(self.table[name], rows)
            for reading, text in zip(readings, texts, strict=True):
                if type(reading) is dict:
                    reading[name] = text
        return readings


class FileSource(MelSource):
    """Rows of a manifest. No clip is touched until it is needed."""

    def __init__(
        self,
        manifest: Manifest,
        rows: Rows,
        positions: Rows,
        recipe: MelRecipe | None,
        on_error: str,
    ) -> None:
        super().__init__(manifest.where, _take(manifest.rows, rows), positions)
        self.recipe = recipe
        self._paths, self._path_rows = manifest.paths, compact(rows)
        self._skips = on_error == "skip"
        self._frames = np.zeros(len(rows), np.int32)

    @property
    def bands(self) -> int | None:
        return self._reader.bands

    def frames(self, rows: Rows) -> NDArray[Any]:
        unread = rows[self._frames[rows] == 0]
        firsts, numbers = self._paths.distinct(self._path_rows[unread])
        frames: list[int] = []
        for clips in self._paths.in_batches(firsts):
            for shape in self._reader.shapes(clips):
                if isinstance(shape, DataError) and not self._skips:
                    id = self.table["id"][unread[np.argmax(numbers == len(frames))]].as_py()
                    raise with_advice(f"{self.name}, item {id!r}: {shape}")
                # A bad item takes no room, as it will be left out of its batch.
                frames.append(1 if isinstance(shape, DataError) else shape[1])
        self._frames[unread] = np.array(frames, np.int32)[numbers]
        return self._frames[rows]

    def read(self, rows: Rows, arrays: Sequence[str]) -> list[Reading]:
        clips = self._paths.clips(self._path_rows[rows])
        readings: list[Any] = self._reader.read(clips)
        for number, (clip, values) in enumerate(zip(clips, readings, strict=True)):
            if not isinstance(values, DataError):
                readings[number] = {"audio" if clip.is_audio else "mel": values}
        return self._with_texts(readings, rows)

    @cached_property
    def _reader(self) -> ClipReader:
        return fitted_reader(self._paths, self.recipe)


class _Packed(PackSource, MelSource):
    def __init__(self, name: str, index: pa.Table, arrays: ArrayReader, checker: ClipReader):
        super().__init__(name, index, arrays, ["mel"])
        self.table = item_rows(self.table, self.table["id"])
        self.recipe, self._checker = checker.recipe, checker
        bands, frames = arrays.shapes("mel").T
        peaks = np.maximum(np.abs(index["mel.min"]), np.abs(index["mel.max"]))
        is_good = (bands == checker.bands) & (frames > 0) & (peaks <= np.finfo(np.float32).max)
        self._doubt(~is_good)

    @property
    def bands(self) -> int | None:
        return self._checker.bands

    def read(self, rows: Rows, arrays: Sequence[str]) -> list[Reading]:
        return self._with_texts(super().read(rows, arrays), rows)

    def _check(self, record: Record) -> None:
        npy.mel_shape(record["mel"].shape)
        self._checker.checked(record["mel"])


def _check_is_mel(header: Header, where: object) -> None:
    field = header.fields.get("mel")
    if field is None or field.ndim != 2 or np.dtype(field.dtype).kind != "f":
        raise DataError(
            f"{where} is not a mel pack: it has the arrays {sorted(header.fields)}, but needs "
            "one named mel, of floats [n_mels, T]."
        )


def _take(table: pa.Table, rows: Rows) -> pa.Table:
    """Ascending rows, without a copy if they are most of the table, in one run."""
    if 2 * len(rows) > len(table) and rows[-1] - rows[0] == len(rows) - 1:
        return table.slice(rows[0], len(rows))
    return table.take(rows)
