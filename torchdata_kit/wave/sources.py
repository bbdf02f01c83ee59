"""The wave dataset's sources: one split of a pack, or of a corpus of sound files."""

from dataclasses import dataclass

import numpy as np

from torchdata_kit.audio import decoding
from torchdata_kit.audio.clips import Clip
from torchdata_kit.audio.waves import LOUDEST, check_samples, check_size
from torchdata_kit.batching.clip_sources import ManifestSource, Opener, OpenSettings
from torchdata_kit.batching.ragged_batch import Record
from torchdata_kit.batching.source import PackSource, Source
from torchdata_kit.corpora.item_columns import item_rows
from torchdata_kit.corpora.manifests import Manifest
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.index import PackIndex
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.pack.store import ShardStore
from torchdata_kit.storage.location import Location
from torchdata_kit.tensors import Ints
from torchdata_kit.wave.stored import as_wave, check_has_waves, stored_rate


class WaveSource(Source):
    """Its items have a ``wave`` ``[N]`` at ``sample_rate``: finite floats, or 16-bit samples."""

    main_arrays = {"wave": "C"}  # noqa: RUF012
    sample_rate: int


@dataclass(frozen=True)
class WaveFiles:
    """The ``ClipFiles`` that decode sound files to mono at this rate."""

    rate: int

    def steps(self, clip: Clip, place: Location) -> int:
        length = decoding.measure(clip, place)
        check_size(max(length.samples, samples := length.at(self.rate)))
        return max(samples, 1)

    def whole(self, clip: Clip, place: Location) -> Arrays:
        wave = decoding.decode(clip, place, self.rate).wave
        if not len(wave):
            raise DataError(f"the audio has no samples at {self.rate} Hz.")
        return {"wave": wave}

    def crop(self, clip: Clip, place: Location, start: int, length: int) -> Arrays | None:
        wave = decoding.decode_crop(clip, place, self.rate, start, start + length)
        return {"wave": wave} if len(wave) == length else None  # A damaged file may end sooner.


class ManifestWaves(ManifestSource, WaveSource):
    """Rows that name sound files."""

    def __init__(
        self, manifest: Manifest, rows: Ints, positions: Ints, sample_rate: int, on_error: str
    ) -> None:
        super().__init__(manifest, rows, positions, on_error)
        self.sample_rate = sample_rate

    @property
    def _files(self) -> WaveFiles:
        return WaveFiles(self.sample_rate)


class PackedWaves(PackSource, WaveSource):
    """Rows of a wave pack."""

    def __init__(self, name: str, index: PackIndex, store: ShardStore, sample_rate: int) -> None:
        columns = index.item_columns()
        super().__init__(name, item_rows(columns, columns["id"]), index, store)
        self.sample_rate = sample_rate
        self.needs_scan = index.lengths("wave") == 0
        if index.header.fields["wave"].dtype != "int16":
            self.needs_scan |= ~(np.abs(index.extremes("wave")).max(0) <= LOUDEST)

    def _check(self, record: Record) -> None:
        check_samples(as_wave(record["wave"]))


class WaveOpener(Opener[WaveSource]):
    """Opens wave packs, and corpora of audio if it has a rate to decode them at."""

    array = "wave"

    def __init__(self, settings: OpenSettings, sample_rate: int | None) -> None:
        super().__init__(settings)
        self._sample_rate = sample_rate

    def _check_pack(self, folder: Location, index: PackIndex) -> None:
        check_has_waves(index.header, folder)

    def _from_pack(
        self, folder: Location, index: PackIndex, rows: Ints, store: ShardStore
    ) -> PackedWaves:
        rate = stored_rate(index.header, self._sample_rate, folder)
        return PackedWaves(str(folder), index.take(rows), store, rate)

    def _from_manifest(self, manifest: Manifest, rows: Ints, positions: Ints) -> ManifestWaves:
        if self._sample_rate is None:
            raise ConfigError(
                f"{manifest.where} is no pack, so it needs a rate to be decoded at. Pass "
                "sample_rate, such as 22050, or a recipe."
            )
        return ManifestWaves(manifest, rows, positions, self._sample_rate, self.settings.on_error)
