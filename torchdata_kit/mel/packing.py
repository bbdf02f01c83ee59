"""Pack mels from manifests, audio files or records."""

import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from torchdata_kit.audio.clips import Clip
from torchdata_kit.corpora.item_columns import stored_clips
from torchdata_kit.corpora.manifests import PATHS, Manifest, is_frame, read_manifest
from torchdata_kit.corpora.paths import PathMap, Rows, first_occurrences, without_secrets
from torchdata_kit.errors import ConfigError, DataError, require_choice
from torchdata_kit.mel import npy
from torchdata_kit.mel.clips import SAMPLE_CLIPS, ClipReader, fitted_reader, sample_of
from torchdata_kit.mel.recipes import MelRecipe, as_recipe, stored_recipe
from torchdata_kit.mel.records import RecordClip, Records
from torchdata_kit.pack.format import POSITION
from torchdata_kit.pack.job import PackJob, check_apart
from torchdata_kit.pack.reader import Pack, names_a_pack
from torchdata_kit.pack.report import PackReport
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.storage.location import Location, PathLike, StorageOptions

_FLOAT16_ERROR = 0.008


def pack_mels(
    source: Any,
    dest: PathLike,
    *,
    recipe: MelRecipe | str | None = None,
    dtype: str = "float32",
    path_map: PathMap = None,
    on_error: str = "raise",
    overwrite: bool = False,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> PackReport:
    """Write a pack for ``MelSpecDataset``, with each clip stored once and the recipe remembered.

    ``source`` is anything that the dataset reads, or an iterable of dicts with ``mel``, or with
    ``audio`` and ``sample_rate``. A record's other fields are a manifest's columns, or further
    arrays. ``dtype="float16"`` halves the pack, with an error of at most 0.008. A rerun after a
    kill keeps the finished shards.
    """
    if recipe is None and isinstance(known := getattr(source, "recipe", None), MelRecipe):
        recipe = known  # A dataset knows how its mels were made.
    recipe = None if recipe is None else as_recipe(recipe)
    require_choice("dtype", dtype, ("float32", "float16"))
    folder = Location.of(dest, storage_options)
    job = PackJob(folder, on_error=on_error, overwrite=overwrite, executor=executor)
    sources = source if isinstance(source, (list, tuple)) and source else [source]
    positions = None
    if any(names_a_pack(each, storage_options) for each in sources):
        if len(sources) > 1:
            raise ConfigError("Packs are not joined here. Pack each source, then use merge_packs.")
        (pack,) = sources
        pack = pack if isinstance(pack, Pack) else Pack(pack, storage_options=storage_options)
        recipe = stored_recipe(pack.metadata, recipe, pack)
        if "mel.offset" not in pack.index:
            raise DataError(f"{pack} has no array named mel.")
        records = Records(pack, False, stored_clips(pack.index))
        positions = pack.index[POSITION].to_numpy()  # They decide the splits and the randomness.
        rows, clips = _store_records(job, records, recipe, dtype)
    elif all(isinstance(each, (str, os.PathLike)) or is_frame(each) for each in sources):
        for each in sources:
            if not is_frame(each):
                check_apart(Location.of(each), folder)
        manifest = read_manifest(sources, recipe is not None, path_map, on_error, storage_options)
        rows, clips = _store_files(job, manifest, recipe, dtype)
    elif isinstance(source, Mapping) or not (
        isinstance(source, Iterable) or hasattr(source, "__getitem__")
    ):
        raise ConfigError(
            "source must be a manifest, a folder, a DataFrame or an iterable of records, "
            f"but is a {type(source).__name__}."
        )
    else:
        rows, clips = _store_records(job, Records(source, recipe is not None), recipe, dtype)
    bands = np.unique(job.column("mel.dim0"))
    if len(bands := bands[bands > 0]) > 1:  # No clip of the sample could be read.
        raise DataError(f"The mels differ in their number of bands: {bands[:5].astype(int)}.")
    rows = rows.drop_columns(["name"])  # It is the id.
    for place, name in enumerate(("id", "split")):
        rows = rows.set_column(place, name, rows[name].cast(pa.string()))
    metadata = {"recipe": recipe._spelled_out() if recipe else None}
    return job.finish("mel", metadata, rows, clips, positions)


@dataclass(frozen=True)
class _FileLoader:
    reader: ClipReader
    dtype: str

    def load(self, clips: Sequence[Clip]) -> list[Arrays | DataError]:
        return list(map(self._arrays, clips, self.reader.read(clips)))

    def _arrays(self, clip: Clip, values: npy.Mel | DataError) -> Arrays | DataError:
        if isinstance(values, DataError):
            return values
        mel = self.reader.mel_of(values) if clip.is_audio else values
        return {"mel": _narrowed(mel, self.dtype, clip)}

    def files(self, clip: Clip) -> Iterable[Location]:
        return clip.places

    def name(self, clip: Clip) -> str:
        return str(clip)


@dataclass(frozen=True)
class _RecordLoader:
    reader: ClipReader
    dtype: str

    def load(self, clips: Sequence[RecordClip]) -> list[Arrays | DataError]:
        return list(map(self._arrays, clips))

    def _arrays(self, clip: RecordClip) -> Arrays | DataError:
        try:
            arrays = clip.load(self.reader)
        except DataError as error:
            return error
        return {**arrays, "mel": _narrowed(arrays["mel"], self.dtype, clip)}

    def files(self, clip: RecordClip) -> Iterable[Location]:
        return ()

    def name(self, clip: RecordClip) -> str:
        return str(clip)


def _store_files(
    job: PackJob, manifest: Manifest, recipe: MelRecipe | None, dtype: str
) -> tuple[pa.Table, Rows]:
    paths, everything = manifest.paths, np.arange(len(manifest.rows))
    firsts, numbers = first_occurrences(everything, paths.identities(everything))
    reader = fitted_reader(paths, recipe)
    # A guess from a few headers is enough to divide the work, and saves a request for each clip.
    sample = paths.clips(firsts[sample_of(len(firsts))])
    sizes = [each[0] * each[1] for each in reader.shapes(sample) if not isinstance(each, DataError)]
    size = int(np.mean(sizes or [1 << 16])) * np.dtype(dtype).itemsize
    clips = ((clip, size) for batch in paths.in_batches(firsts) for clip in batch)
    reads = [place for clip in sample for place in clip.places]
    job.store(_FileLoader(reader, dtype), clips, total=len(firsts), reads=reads)

    rows = manifest.rows
    for place, name in enumerate(rows.column_names):
        if name in PATHS:
            rows = rows.set_column(place, name, without_secrets(rows[name].combine_chunks()))
    return rows, numbers


def _store_records(
    job: PackJob, records: Records, recipe: MelRecipe | None, dtype: str
) -> tuple[pa.Table, Rows]:
    clips = iter(records)
    sample = list(islice(clips, SAMPLE_CLIPS))
    shapes = [clip.arrays["mel"].shape for clip in sample if "mel" in clip.arrays]
    reader = ClipReader(recipe, recipe.n_mels if recipe else npy.usual_bands(shapes))

    def size(clip: RecordClip) -> int:
        # A wave is about four times the size of its mel.
        shrinks = {"audio": 4, "mel": 4 // np.dtype(dtype).itemsize}
        return sum(4 * array.size // shrinks.get(key, 1) for key, array in clip.arrays.items())

    job.store(_RecordLoader(reader, dtype), ((clip, size(clip)) for clip in chain(sample, clips)))
    return records.rows(), np.array(records.clip_numbers, np.int64)


def _narrowed(mel: npy.Mel, dtype: str, where: object) -> npy.Mel:
    with np.errstate(over="ignore"):
        narrowed = mel.astype(dtype, copy=False)
    # Below 32, float16's steps are small enough.
    may_differ = narrowed.itemsize < mel.itemsize and (peak := np.abs(mel).max()) >= 32
    if may_differ and np.abs(narrowed - mel).max() > _FLOAT16_ERROR:
        raise ConfigError(
            f"{where} has values as large as {peak:g}, which float16 would change by more than "
            f'{_FLOAT16_ERROR}. Pack with dtype="float32".'
        )
    return narrowed
