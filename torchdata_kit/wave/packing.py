"""Pack waves from any corpus of audio, from records, or from another wave pack."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from torchdata_kit.audio.decoding import Decoded
from torchdata_kit.audio.waves import Wave, mono
from torchdata_kit.corpora.audio_corpus import open_corpus
from torchdata_kit.corpora.identify import as_manifest, identify_for_packing
from torchdata_kit.corpora.listing import Converted
from torchdata_kit.corpora.paths import PathMap
from torchdata_kit.corpora.records import RecordLoader, carried_metadata, carried_over
from torchdata_kit.corpora.storing import AudioLoader, store_corpus
from torchdata_kit.corpora.suspicions import clip_warnings
from torchdata_kit.errors import DataError, require_int
from torchdata_kit.mel.records import MelRecords, known_identities
from torchdata_kit.pack.job import PackJob
from torchdata_kit.pack.reader import Pack, index_of
from torchdata_kit.pack.report import PackReport
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.pack.tasks import AudioArrays
from torchdata_kit.storage.location import Location, PathLike, StorageOptions
from torchdata_kit.tensors import Ints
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
    job.check("wave", {"sample_rate": rate})
    sources, positions = identify_for_packing(source, storage_options), None
    form, first = sources[0]
    metadata: dict[str, Any] = {}
    if form == "pack":
        pack = source if isinstance(source, Pack) else Pack(first)
        index = index_of(pack)
        check_has_waves(index.header, first)
        own_rate = stored_rate(index.header, None, first)
        metadata = carried_metadata(job, pack.metadata)
        records = (_as_record(item, own_rate) for item in pack)
        reader = _WaveRecords(True, known_identities(index, "wave"))
        rows, clips, warnings = _store_records(job, reader, records, rate)
        rows, positions = carried_over(job, index, reader, rows)
    elif form == "records":
        rows, clips, warnings = _store_records(job, _WaveRecords(True), source, rate)
    else:
        manifests = [as_manifest(*each) for each in sources]
        corpus = open_corpus(manifests, path_map, storage_options, skips=on_error == "skip")
        loader = AudioLoader(rate, _decoded_as_stored, 2 * rate)
        rows, clips, metadata, warnings = store_corpus(job, corpus, loader)
    metadata = {"sample_rate": rate, **metadata}
    return replace(job.finish("wave", metadata, rows, clips, positions), warnings=warnings)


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


def _store_records(
    job: PackJob, reader: _WaveRecords, records: Iterable[Any], rate: int
) -> tuple[pa.Table, Ints, tuple[str, ...]]:
    convert = partial(_record_as_stored, rate)
    clips = reader.new_clips(records, job, convert)
    sized = ((clip, sum(array.nbytes for array in clip.arrays.values())) for clip in clips)
    job.store(Converted(RecordLoader(), convert), sized)
    rows, numbers = reader.rows().drop_columns("name"), reader.clip_numbers()
    return rows, numbers, tuple(clip_warnings(rows, numbers, job.seconds(), job.warnings))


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
