"""Pack waves from any corpus of audio, from records, or from another wave pack."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchdata_kit.audio.decoding import Decoded
from torchdata_kit.audio.waves import Wave, mono
from torchdata_kit.corpora.corpus import Corpus
from torchdata_kit.corpora.listing import Converted
from torchdata_kit.corpora.paths import PathMap
from torchdata_kit.corpora.records import RecordLoader
from torchdata_kit.corpora.storing import AudioLoader
from torchdata_kit.errors import DataError, require_int
from torchdata_kit.mel.packer_source import PackerSource
from torchdata_kit.mel.records import MelRecords, known_identities
from torchdata_kit.pack.job import PackJob
from torchdata_kit.pack.reader import Pack, index_of, pack_location
from torchdata_kit.pack.report import PackReport
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.pack.tasks import AudioArrays
from torchdata_kit.storage.location import Location, PathLike, StorageOptions
from torchdata_kit.wave.stored import as_wave, check_has_waves, stored_rate, to_int16


def pack_audio(
    source: Any,
    dest: PathLike,
    *,
    sample_rate: int,
    path_map: PathMap = None,
    on_error: str = "raise",
    overwrite: bool = False,
    append: bool = False,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> PackReport:
    """Write a pack for ``WaveDataset``, with each clip stored once as mono int16 at this rate.

    ``source`` is anything that the dataset reads, or an iterable of dicts with ``audio`` and
    ``sample_rate``. A record's other fields are a manifest's columns, or further arrays. Samples
    beyond full scale are clipped, and the report warns of each such clip. A rerun after a kill
    keeps the finished shards. ``append=True`` adds what the pack at ``dest`` lacks.
    """
    rate = require_int("sample_rate", sample_rate, 1)
    folder = Location.of(dest, storage_options)
    job = PackJob(folder, on_error=on_error, overwrite=overwrite, executor=executor, append=append)
    job.check("wave", settings := {"sample_rate": rate})
    stored = PackerSource(source, path_map, storage_options).store(job, _WavePacker(rate))
    return stored.commit(job, "wave", settings)


@dataclass(frozen=True)
class _WavePacker:
    """The ``ClipPacker`` of waves, which it resamples to ``rate``."""

    rate: int
    reads_audio = True

    def corpus_loader(self, corpus: Corpus) -> AudioLoader:
        return AudioLoader(self.rate, _decoded_as_stored, bytes_per_second=2 * self.rate)

    def store_records(self, job: PackJob, records: Iterable[Any]) -> MelRecords:
        return self._store(job, records, _WaveRecords(prefers_audio=True))

    def store_pack(self, job: PackJob, pack: Pack) -> MelRecords:
        index, folder = index_of(pack), pack_location(pack, None)
        check_has_waves(index.header, folder)
        own_rate = stored_rate(index.header, None, folder)
        reader = _WaveRecords(prefers_audio=True, identities=known_identities(index, "wave"))
        return self._store(job, (_as_record(item, own_rate) for item in pack), reader)

    def _store(self, job: PackJob, records: Iterable[Any], reader: MelRecords) -> MelRecords:
        convert = partial(_record_as_stored, self.rate)
        clips = reader.new_clips(records, job, convert)
        sized = ((clip, sum(array.nbytes for array in clip.arrays.values())) for clip in clips)
        job.store(Converted(RecordLoader(), convert), sized)
        return reader


class _WaveRecords(MelRecords):
    """A clip has ``audio`` and its ``sample_rate``. A ``mel`` is a further array like any other."""

    own_keys = ("id", "name", "split", "audio", "sample_rate", "wave")

    def _main_arrays(self, record: Mapping[str, Any], name: str) -> Mapping[str, Any]:
        if record.get("audio") is None or "wave" in record:
            raise DataError(f"{name} must have its samples as audio, and no key named wave.")
        return super()._main_arrays(record, name)


def _as_record(item: dict[str, Any], rate: int) -> dict[str, Any]:
    audio = as_wave(item.pop("wave"))
    return item | {"audio": audio, "sample_rate": rate}


def _record_as_stored(rate: int, arrays: Arrays, name: str) -> Arrays:
    further, warnings = dict(arrays), list[str]()
    wave = mono(further.pop("audio"), int(further.pop("sample_rate")[0]), rate)
    return AudioArrays(further | _as_stored(wave, rate, warnings), len(wave) / rate, warnings)


def _decoded_as_stored(audio: Decoded) -> Arrays:
    return _as_stored(audio.wave, audio.rate, audio.warnings)


def _as_stored(wave: Wave, rate: int, warnings: list[str]) -> Arrays:
    """A clip's array in the pack. What is suspect about it is added to ``warnings``."""
    if not len(wave):
        raise DataError(f"the audio has no samples at {rate} Hz.")
    samples, clipped = to_int16(wave)
    warnings += clipped
    return {"wave": samples}
