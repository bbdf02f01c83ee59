"""Pack mels from any corpus of audio or of mel files, or from records."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from torchdata_kit.audio.waves import mono
from torchdata_kit.corpora.corpus import Corpus
from torchdata_kit.corpora.listing import SAMPLE_CLIPS, Converted
from torchdata_kit.corpora.parts import Place
from torchdata_kit.corpora.paths import PathMap
from torchdata_kit.corpora.records import RecordClip, RecordLoader
from torchdata_kit.errors import ConfigError, DataError, require_choice
from torchdata_kit.mel import npy
from torchdata_kit.mel.expectation import MelExpectation
from torchdata_kit.mel.files import MelFiles
from torchdata_kit.mel.packer_source import PackerSource
from torchdata_kit.mel.recipes import MelRecipe, as_recipe, stored_recipe
from torchdata_kit.mel.records import MelRecords, known_identities
from torchdata_kit.pack.job import PackJob
from torchdata_kit.pack.reader import Pack, index_of
from torchdata_kit.pack.report import PackReport
from torchdata_kit.pack.rows import some_of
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
    opened = PackerSource(source, path_map, storage_options)
    if opened.pack is not None:
        recipe = stored_recipe(opened.pack.metadata, recipe, opened.pack)
    recipe = recipe or stored_recipe(job.metadata, None, job.folder)
    job.check("mel", settings := {"recipe": recipe._spelled_out() if recipe else None})
    if job.fields and (own := job.fields["mel"].dtype) != dtype:
        raise ConfigError(f'{job.folder} holds {own}. To append to it, pass dtype="{own}".')

    stored = opened.store(job, _MelPacker(recipe, dtype))
    bands = np.unique(job.shapes("mel", 2)[:, 0])
    if len(bands := bands[bands > 0]) > 1:  # It can happen only if no sampled clip was readable.
        raise DataError(f"The mels differ in their number of bands: {bands[:5]}.")
    return stored.commit(job, "mel", settings)


@dataclass(frozen=True)
class _MelLoader(Converted[Place]):
    """The ``CorpusLoader`` of mels."""

    loader: MelFiles
    dtype: str

    def stored_bytes(self, sample: Sequence[Place]) -> int:
        sizes = [bands * frames for bands, frames in self.loader.readable_shapes(sample)]
        return int(np.mean(sizes or [1 << 16])) * np.dtype(self.dtype).itemsize


@dataclass(frozen=True)
class _MelPacker:
    """The ``ClipPacker`` of mels. With a recipe it makes them from audio, where there is any."""

    recipe: MelRecipe | None
    dtype: str

    @property
    def reads_audio(self) -> bool:
        return self.recipe is not None

    def corpus_loader(self, corpus: Corpus) -> _MelLoader:
        if self.recipe:
            files = MelFiles(MelExpectation.of(self.recipe, []))
        else:  # Only then must the corpus be listed here, to learn the usual number of bands.
            files = MelFiles.of(corpus.manifest.clips, None)
        return _MelLoader(files, partial(_as_stored, files.expectation, self.dtype), self.dtype)

    def store_records(self, job: PackJob, records: Iterable[Any]) -> MelRecords:
        return self._store(job, records, MelRecords(prefers_audio=self.reads_audio))

    def store_pack(self, job: PackJob, pack: Pack) -> MelRecords:
        if "mel" not in (index := index_of(pack)).header.fields:
            raise DataError(
                f"{pack} has no array named mel, only {some_of(index.header.fields)}. Make mels "
                "from the corpus of audio itself. If the pack has waves, WaveDataset(pack, "
                "recipe=...) gives their mels too."
            )
        reader = MelRecords(prefers_audio=False, identities=known_identities(index, "mel"))
        return self._store(job, pack, reader)

    def _store(self, job: PackJob, records: Iterable[Any], reader: MelRecords) -> MelRecords:
        """The first few records say how many bands to expect of all."""
        clips = reader.new_clips(records, job, self._converter([]))
        sample = list(islice(clips, SAMPLE_CLIPS))
        shapes = [clip.arrays["mel"].shape for clip in sample if "mel" in clip.arrays]
        sized = ((clip, self._stored_bytes(clip)) for clip in chain(sample, clips))
        job.store(Converted(RecordLoader(), self._converter(shapes)), sized)
        return reader

    def _converter(self, sample_shapes: list[tuple[int, ...]]) -> Callable[[Arrays, str], Arrays]:
        return partial(_record_as_stored, MelExpectation.of(self.recipe, sample_shapes), self.dtype)

    def _stored_bytes(self, clip: RecordClip) -> int:
        # A wave is about four times the size of its mel.
        shrinks = {"audio": 4, "mel": 4 // np.dtype(self.dtype).itemsize}
        return sum(4 * array.size // shrinks.get(key, 1) for key, array in clip.arrays.items())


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
