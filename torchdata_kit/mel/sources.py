"""The mel dataset's sources: one split of a pack, or of a manifest's loose files."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from torchdata_kit.batching.clip_sources import ManifestSource, Opener, OpenSettings
from torchdata_kit.batching.ragged_batch import RaggedBatch, Record
from torchdata_kit.batching.source import PackSource, Report, Source
from torchdata_kit.corpora.item_columns import item_rows
from torchdata_kit.corpora.listing import sample_of
from torchdata_kit.corpora.manifests import Manifest
from torchdata_kit.errors import DataError
from torchdata_kit.mel import npy
from torchdata_kit.mel.expectation import MelExpectation
from torchdata_kit.mel.files import MelFiles
from torchdata_kit.mel.recipes import MelRecipe, stored_recipe
from torchdata_kit.pack.index import PackIndex
from torchdata_kit.pack.store import ShardStore
from torchdata_kit.storage.location import Location
from torchdata_kit.tensors import Ints


class MelSource(Source):
    """Its items have a finite ``mel``. As records, those of sound files have ``audio`` instead."""

    main_arrays = {"mel": "C"}  # noqa: RUF012
    recipe: MelRecipe | None

    @property
    @abstractmethod
    def bands(self) -> int | None:
        """How many bands its good items have, if any could be read."""


class ManifestMels(ManifestSource, MelSource):
    """Rows that name ``.npy`` files or sound files."""

    def __init__(
        self,
        manifest: Manifest,
        rows: Ints,
        positions: Ints,
        recipe: MelRecipe | None,
        on_error: str,
    ) -> None:
        super().__init__(manifest, rows, positions, on_error)
        self.recipe = recipe

    @property
    def bands(self) -> int | None:
        return self._files.expectation.bands

    def read(self, rows: Ints, columns: Sequence[str], report: Report) -> RaggedBatch:
        records, with_mel = self.records(rows, columns, report), self._files.expectation.with_mel
        return RaggedBatch.of(
            {p: with_mel(r) for p, r in records.items()}, self.main_arrays, columns
        )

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


class MelOpener(Opener[MelSource]):
    """Opens mel packs, and corpora of ``.npy`` files or, with a recipe, of audio."""

    array = "mel"

    def __init__(self, settings: OpenSettings, recipe: MelRecipe | None) -> None:
        super().__init__(settings)
        self._recipe, self.reads_audio = recipe, recipe is not None

    def _check_pack(self, folder: Location, index: PackIndex) -> None:
        fields = index.header.fields
        if "wave" in fields and "mel" not in fields:
            raise DataError(
                f"{folder} holds waves, not mels. WaveDataset(pack, recipe=...) gives their mels "
                "too. For MelSpecDataset, pack the same audio with pack_mels."
            )
        field = fields.get("mel")
        if field is None or field.ndim != 2 or np.dtype(field.dtype).kind != "f":
            raise DataError(
                f"{folder} is not a mel pack: it has the arrays {sorted(fields)}, but needs "
                "one named mel, of floats [n_mels, T]."
            )

    def _from_pack(
        self, folder: Location, index: PackIndex, rows: Ints, store: ShardStore
    ) -> PackedMels:
        recipe = stored_recipe(index.header.metadata, self._recipe, folder)
        sample = index.take(sample_of(len(index))).shapes("mel").tolist()
        return PackedMels(str(folder), index.take(rows), store, MelExpectation.of(recipe, sample))

    def _from_manifest(self, manifest: Manifest, rows: Ints, positions: Ints) -> ManifestMels:
        return ManifestMels(manifest, rows, positions, self._recipe, self.settings.on_error)
