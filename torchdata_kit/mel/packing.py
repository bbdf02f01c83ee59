"""Pack mels from any corpus of audio or of mel files, or from records."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from torchdata_kit.audio.waves import mono
from torchdata_kit.corpora.audio_corpus import open_corpus
from torchdata_kit.corpora.corpus import Corpus
from torchdata_kit.corpora.identify import as_manifest, identify_for_packing
from torchdata_kit.corpora.listing import SAMPLE_CLIPS, Converted
from torchdata_kit.corpora.parts import Place
from torchdata_kit.corpora.paths import PathMap
from torchdata_kit.corpora.records import RecordClip, RecordLoader, carried_metadata, carried_over
from torchdata_kit.corpora.storing import store_corpus
from torchdata_kit.errors import ConfigError, DataError, require_choice
from torchdata_kit.mel import npy
from torchdata_kit.mel.expectation import MelExpectation
from torchdata_kit.mel.files import MelFiles
from torchdata_kit.mel.recipes import MelRecipe, as_recipe, stored_recipe
from torchdata_kit.mel.records import MelRecords, known_identities
from torchdata_kit.pack.job import PackJob
from torchdata_kit.pack.reader import Pack, index_of
from torchdata_kit.pack.report import PackReport
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.storage.location import Location, PathLike, StorageOptions
from torchdata_kit.tensors import Ints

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
    append: bool = False,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> PackReport:
    """Write a pack for ``MelSpecDataset``, with each clip stored once and the recipe remembered.

    ``source`` is anything that the dataset reads, or an iterable of dicts with ``mel``, or with
    ``audio`` and ``sample_rate``. A record's other fields are a manifest's columns, or further
    arrays. ``dtype="float16"`` halves the pack, with an error of at most 0.008. A rerun after a
    kill keeps the finished shards. ``append=True`` adds what the pack at ``dest`` lacks, by default
    with that pack's recipe.
    """
    if recipe is None and isinstance(known := getattr(source, "recipe", None), MelRecipe):
        recipe = known  # A dataset knows how its mels were made.
    recipe = None if recipe is None else as_recipe(recipe)
    require_choice("dtype", dtype, ("float32", "float16"))
    folder = Location.of(dest, storage_options)
    job = PackJob(folder, on_error=on_error, overwrite=overwrite, executor=executor, append=append)
    sources, positions = identify_for_packing(source, storage_options), None
    form, first = sources[0]
    metadata: dict[str, Any] = {}
    warnings: tuple[str, ...] = ()
    pack = None if form != "pack" else source if isinstance(source, Pack) else Pack(first)
    if pack is not None:
        recipe = stored_recipe(pack.metadata, recipe, pack)
    recipe = _checked_against_pack(job, recipe, dtype)
    if pack is not None:
        index = index_of(pack)
        if "mel" not in index.header.fields:
            raise DataError(f"{pack} has no array named mel.")
        reader = MelRecords(prefers_audio=False, identities=known_identities(index, "mel"))
        metadata = carried_metadata(job, pack.metadata)
        rows, clips = _store_records(job, reader, pack, recipe, dtype)
        rows, positions = carried_over(job, index, reader, rows)
    elif form == "records":
        reader = MelRecords(prefers_audio=recipe is not None)
        rows, clips = _store_records(job, reader, source, recipe, dtype)
    else:
        manifests = [as_manifest(*each) for each in sources]
        corpus = open_corpus(
            manifests,
            path_map,
            storage_options,
            skips=on_error == "skip",
            reads_audio=recipe is not None,
        )
        rows, clips, metadata, warnings = store_corpus(job, corpus, _loader(corpus, recipe, dtype))
    bands = np.unique(job.shapes("mel", 2)[:, 0])
    if len(bands := bands[bands > 0]) > 1:  # No clip of the sample could be read.
        raise DataError(f"The mels differ in their number of bands: {bands[:5]}.")
    metadata = {"recipe": recipe._spelled_out() if recipe else None, **metadata}
    return replace(job.finish("mel", metadata, rows, clips, positions), warnings=warnings)


def _checked_against_pack(job: PackJob, recipe: MelRecipe | None, dtype: str) -> MelRecipe | None:
    """The recipe to use, once the settings are known to suit any pack that is appended to."""
    recipe = recipe or stored_recipe(job.metadata, None, job.folder)
    job.check("mel", {"recipe": recipe._spelled_out() if recipe else None})
    if job.fields and (stored := job.fields["mel"].dtype) != dtype:
        raise ConfigError(f'{job.folder} holds {stored}. To append to it, pass dtype="{stored}".')
    return recipe


@dataclass(frozen=True)
class _StoredMels(Converted[Place]):
    """The ``CorpusLoader`` of mels."""

    loader: MelFiles
    dtype: str

    def stored_bytes(self, sample: Sequence[Place]) -> int:
        sizes = [bands * frames for bands, frames in self.loader.readable_shapes(sample)]
        return int(np.mean(sizes or [1 << 16])) * np.dtype(self.dtype).itemsize


def _loader(corpus: Corpus, recipe: MelRecipe | None, dtype: str) -> _StoredMels:
    # Only without a recipe must the corpus be listed here, to learn the usual number of bands.
    files = (
        MelFiles(MelExpectation.of(recipe, []))
        if recipe
        else MelFiles.of(corpus.manifest.clips, None)
    )
    return _StoredMels(files, partial(_as_stored, files.expectation, dtype), dtype)


def _store_records(
    job: PackJob, reader: MelRecords, records: Iterable[Any], recipe: MelRecipe | None, dtype: str
) -> tuple[pa.Table, Ints]:
    any_bands = MelExpectation.of(recipe, [])
    clips = reader.new_clips(records, job, partial(_record_as_stored, any_bands, dtype))
    sample = list(islice(clips, SAMPLE_CLIPS))
    shapes = [clip.arrays["mel"].shape for clip in sample if "mel" in clip.arrays]
    convert = partial(_record_as_stored, MelExpectation.of(recipe, shapes), dtype)

    def size(clip: RecordClip) -> int:
        # A wave is about four times the size of its mel.
        shrinks = {"audio": 4, "mel": 4 // np.dtype(dtype).itemsize}
        return sum(4 * array.size // shrinks.get(key, 1) for key, array in clip.arrays.items())

    sized = ((clip, size(clip)) for clip in chain(sample, clips))
    job.store(Converted(RecordLoader(), convert), sized)
    return reader.rows().drop_columns("name"), reader.clip_numbers()


def _record_as_stored(expectation: MelExpectation, dtype: str, arrays: Arrays, name: str) -> Arrays:
    arrays = dict(arrays)
    if "mel" in arrays:
        arrays["mel"] = expectation.checked(arrays["mel"])
    else:
        rates = int(arrays.pop("sample_rate")[0]), expectation.required_recipe().sample_rate
        arrays["audio"] = mono(arrays["audio"], *rates)
    return _as_stored(expectation, dtype, arrays, name)


def _as_stored(expectation: MelExpectation, dtype: str, arrays: Arrays, name: str) -> Arrays:
    """A clip's arrays, with a mel of the pack's dtype in place of its audio."""
    stored = {key: each for key, each in expectation.with_mel(arrays).items() if key != "audio"}
    return stored | {"mel": _narrowed(stored["mel"], dtype, name)}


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
