"""The mel dataset's sources: one split of a pack, or of a manifest's loose files."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.batching.ragged_batch import RaggedBatch, Record
from torchdata_kit.batching.source import FileSource, PackSource, Report, Source
from torchdata_kit.corpora.audio_corpus import open_manifest
from torchdata_kit.corpora.identify import as_manifest, identify
from torchdata_kit.corpora.item_columns import item_rows
from torchdata_kit.corpora.listing import in_batches, sample_of
from torchdata_kit.corpora.manifests import Manifest
from torchdata_kit.corpora.paths import PathMap
from torchdata_kit.corpora.splits import LEAK, pack_split_rows
from torchdata_kit.errors import DataError, with_advice
from torchdata_kit.mel import npy
from torchdata_kit.mel.expectation import MelExpectation
from torchdata_kit.mel.files import MelFiles
from torchdata_kit.mel.recipes import MelRecipe, stored_recipe
from torchdata_kit.pack.format import Header
from torchdata_kit.pack.index import PackIndex, take_rows
from torchdata_kit.pack.opening import open_pack
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.pack.store import ShardStore
from torchdata_kit.storage.cache import Cache
from torchdata_kit.storage.location import Location, StorageOptions
from torchdata_kit.tensors import Ints, compact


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
    verify: bool = False

    def open(self, source: Any) -> "MelSource":
        """One split of a source."""
        if isinstance(source, MelSource):
            return source
        form, source = identify(source, self.options)
        if form == "pack":
            return self.open_pack(source, open_pack(source))
        manifest = open_manifest(
            as_manifest(form, source),
            self.path_map,
            self.options,
            skips=self.on_error == "skip",
            reads_audio=self.recipe is not None,
        )
        rows, positions, leaks = manifest.split_rows(self.split, self.valid_size)
        opened = ManifestMels(manifest, rows, positions, self.recipe, self.on_error)
        opened.remove(LEAK, leaks)
        return opened

    def open_pack(self, folder: Location, index: PackIndex) -> "PackedMels":
        """One split of a pack whose index has been read."""
        _check_is_mel(index.header, folder)
        recipe = stored_recipe(index.header.metadata, self.recipe, folder)
        rows, positions, leaks = pack_split_rows(index, "mel", self.split, self.valid_size, folder)
        sample = index.take(sample_of(len(index))).shapes("mel").tolist()
        store = ShardStore(folder, index.header, self.cache, self.verify)
        opened = PackedMels(str(folder), index.take(rows), store, MelExpectation.of(recipe, sample))
        opened.positions = compact(positions)
        opened.remove(LEAK, leaks)
        return opened


class MelSource(Source):
    """Its items have a finite ``mel``. As records, those of sound files have ``audio`` instead."""

    main_arrays = {"mel": "C"}  # noqa: RUF012
    recipe: MelRecipe | None

    @property
    @abstractmethod
    def bands(self) -> int | None:
        """How many bands its good items have, if any could be read."""


class ManifestMels(FileSource, MelSource):
    """Rows of a manifest. No clip is touched until it is needed."""

    def __init__(
        self,
        manifest: Manifest,
        rows: Ints,
        positions: Ints,
        recipe: MelRecipe | None,
        on_error: str,
    ) -> None:
        super().__init__(manifest.where, take_rows(manifest.rows, rows), positions)
        self.recipe = recipe
        self._clips, self._path_rows = manifest.clips, compact(rows)
        self._skips = on_error == "skip"
        self._frames = np.zeros(len(rows), np.int32)

    @property
    def bands(self) -> int | None:
        return self._files.expectation.bands

    def frames(self, rows: Ints) -> NDArray[Any]:
        unread = rows[self._frames[rows] == 0]
        firsts, numbers = self._clips.distinct(self._path_rows[unread])
        frames: list[int] = []
        for clips in in_batches(self._clips, firsts):
            for shape in self._files.shapes(clips):
                if isinstance(shape, DataError) and not self._skips:
                    row = unread[np.argmax(numbers == len(frames))]
                    raise with_advice(f"{self.describe(row)}: {shape}")
                # A bad item takes no room, as it will be left out of its batch.
                frames.append(1 if isinstance(shape, DataError) else shape[1])
        self._frames[unread] = np.array(frames, np.int32)[numbers]
        return self._frames[rows]

    def read(self, rows: Ints, columns: Sequence[str], report: Report) -> RaggedBatch:
        records, with_mel = self.records(rows, columns, report), self._files.expectation.with_mel
        return RaggedBatch.of(
            {p: with_mel(r) for p, r in records.items()}, self.main_arrays, columns
        )

    def _load(self, rows: Ints) -> Sequence[Arrays | DataError]:
        return self._files.load(self._clips.at(self._path_rows[rows]))

    @cached_property
    def _files(self) -> MelFiles:
        return MelFiles.of(self._clips, self.recipe)


class PackedMels(PackSource, MelSource):
    """Rows of a mel pack."""

    def __init__(
        self, name: str, index: PackIndex, store: ShardStore, expectation: MelExpectation
    ) -> None:
        columns = index.item_columns()
        super().__init__(name, item_rows(columns, columns["id"]), index, store)
        self.recipe, self._expectation = expectation.recipe, expectation
        bands, frames = index.shapes("mel").T
        is_finite = np.abs(index.extremes("mel")).max(0) <= np.finfo(np.float32).max
        self.needs_scan = ~((bands == expectation.bands) & (frames > 0) & is_finite)

    @property
    def bands(self) -> int | None:
        return self._expectation.bands

    def _check(self, record: Record) -> None:
        npy.mel_shape(record["mel"].shape)
        self._expectation.checked(record["mel"])


def _check_is_mel(header: Header, where: object) -> None:
    field = header.fields.get("mel")
    if field is None or field.ndim != 2 or np.dtype(field.dtype).kind != "f":
        raise DataError(
            f"{where} is not a mel pack: it has the arrays {sorted(header.fields)}, but needs "
            "one named mel, of floats [n_mels, T]."
        )
