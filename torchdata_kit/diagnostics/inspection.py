"""Read every item of a corpus, a manifest or a pack, and note what is found."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchdata_kit.audio.decoding import Decoded
from torchdata_kit.batching.clip_sources import OpenSettings
from torchdata_kit.batching.source import PackSource, Source
from torchdata_kit.codec.config import CodecConfig, limits_of
from torchdata_kit.codec.limits import Limits
from torchdata_kit.codec.sources import PackedCodes, broken_promise
from torchdata_kit.corpora.listing import Converted, Listing, in_batches
from torchdata_kit.corpora.manifests import Manifest
from torchdata_kit.corpora.storing import AudioLoader
from torchdata_kit.corpora.suspicions import clip_warnings
from torchdata_kit.corpora.text_corpus import TextCorpus, clip_files, list_corpus
from torchdata_kit.errors import DataError
from torchdata_kit.jobs import progress_bar, run_tasks
from torchdata_kit.mel.files import MelFiles
from torchdata_kit.mel.recipes import MelRecipe
from torchdata_kit.mel.sources import MelOpener
from torchdata_kit.pack.index import PackIndex
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.pack.store import ShardStore
from torchdata_kit.pack.tasks import AudioArrays, Loader
from torchdata_kit.storage.cache import Cache
from torchdata_kit.storage.location import Location
from torchdata_kit.tensors import Ints
from torchdata_kit.wave.sources import WaveOpener

_CLIPS_IN_A_TASK = 64


@dataclass(frozen=True)
class Findings:
    """``rows`` has ``id`` and ``split``. ``faults`` has the cause of each bad row.

    ``clips`` numbers each row's clip where several rows may name one, and is ``None`` where the id
    is all that identifies a clip.
    """

    rows: pa.Table
    frames: Ints
    faults: dict[int, str]
    frame_rate: float | None = None
    clips: Ints | None = None
    stale_frame_counts: int = 0
    warnings: Sequence[str] = ()


def inspect_corpus(corpus: TextCorpus, config: CodecConfig, executor: Executor | None) -> Findings:
    """Parse each clip's files once, however many manifests list it."""
    listing, files, limits = (
        list_corpus(corpus, corpus.splits),
        clip_files(corpus),
        limits_of(config),
    )
    limits.check_vocab(files.vocab, corpus)
    found = _inspect(listing, Converted(files, partial(_checked_codes, limits)), None, executor)
    frames, promised = found.frames, listing.rows["frames"].to_numpy()
    for row in np.flatnonzero(frames > promised).tolist():
        name = files.name(listing.rows["id"][row].as_py())
        found.faults[row] = f"{name}: {broken_promise(frames[row], promised[row])}"
    stale = int(((frames > 0) & (frames != promised)).sum())
    return replace(found, frame_rate=config.encodec_sr, clips=None, stale_frame_counts=stale)


def inspect_manifest(
    manifest: Manifest, recipe: MelRecipe | None, executor: Executor | None
) -> Findings:
    """Decode each clip once, however many rows name it."""
    found = _inspect(manifest, MelFiles.of(manifest.clips, recipe), recipe, executor)
    return replace(found, frame_rate=recipe.frame_rate if recipe else None)


def inspect_audio(manifest: Manifest, rate: int, executor: Executor | None) -> Findings:
    """Like ``inspect_manifest``, with samples at this rate as the frames."""
    loader = AudioLoader(rate, _as_arrays, 4 * rate)
    return replace(_inspect(manifest, loader, None, executor), frame_rate=rate)


def inspect_codec_pack(folder: Location, index: PackIndex, config: CodecConfig) -> Findings:
    """The index says which items can be bad, so only those are read."""
    store = ShardStore(folder, index.header, Cache(limit=0))
    source = PackedCodes(str(folder), index, store, config)
    limits_of(config).check_vocab(source.vocab, folder)
    return Findings(index.table, index.lengths("codes"), source.faults(), config.encodec_sr)


def inspect_mel_pack(folder: Location, index: PackIndex, recipe: MelRecipe | None) -> Findings:
    """The index says which items can be bad, so only those are read."""
    source = MelOpener(OpenSettings(cache=Cache(limit=0)), recipe).open_pack(folder, index)
    return _inspect_pack(source, index, "mel", source.recipe.frame_rate if source.recipe else None)


def inspect_wave_pack(folder: Location, index: PackIndex, recipe: MelRecipe | None) -> Findings:
    """Its frames are samples. It must have the recipe's rate, if one is given."""
    rate = recipe.sample_rate if recipe else None
    source = WaveOpener(OpenSettings(cache=Cache(limit=0)), rate).open_pack(folder, index)
    return _inspect_pack(source, index, "wave", source.sample_rate)


def inspect_other_pack(index: PackIndex) -> Findings:
    """Nothing is known of what its arrays should hold. The first one counts the frames."""
    return Findings(index.table, index.lengths(next(iter(index.header.fields))), {})


def _inspect_pack(source: Source, index: PackIndex, array: str, rate: float | None) -> Findings:
    assert isinstance(source, PackSource)
    clips = index.clip_numbers(array)
    return Findings(index.table, index.lengths(array), source.faults(), rate, clips)


def _inspect(
    listing: Listing[Any], loader: Loader[Any], recipe: MelRecipe | None, executor: Executor | None
) -> Findings:
    """Load every clip of a listing. A bad row has 0 frames."""
    firsts, clips = listing.distinct()
    touches = [file for clip in listing.clips.at(firsts[:1]) for file in loader.files(clip)]
    tasks = in_batches(listing.clips, firsts, _CLIPS_IN_A_TASK)
    frames, causes = np.zeros(len(firsts), np.int64), {}
    seconds, found = np.full(len(firsts), np.nan), {}
    with progress_bar("Checking", len(firsts), "clip") as bar:
        results = run_tasks(partial(_measure, loader, recipe), tasks, executor, touches)
        for clip, result in enumerate(each for task in results for each in task):
            if isinstance(result, str):
                causes[clip] = result
            else:
                frames[clip], seconds[clip] = result.frames, result.seconds
                if result.warnings:
                    found[clip] = result.warnings
            bar.update()
    bad_rows = np.flatnonzero(np.isin(clips, list(causes))).tolist()
    faults = {row: causes[clips[row]] for row in bad_rows}
    warnings = clip_warnings(listing.rows, clips, seconds, found)
    return Findings(listing.rows, frames[clips], faults, clips=clips, warnings=warnings)


class _Measured(NamedTuple):
    frames: int
    seconds: float = np.nan
    warnings: Sequence[str] = ()


def _measure(
    loader: Loader[Any], recipe: MelRecipe | None, clips: Sequence[Any]
) -> list[_Measured | str]:
    """Each clip's length, or what is wrong with it. Audio is decoded, but no mel is made."""

    def measured(arrays: Arrays) -> _Measured:
        length = next(iter(arrays.values())).shape[-1]
        if isinstance(arrays, AudioArrays):
            return _Measured(
                recipe.frames(length) if recipe else length, arrays.seconds, arrays.warnings
            )
        return _Measured(int(length))

    return [
        str(each) if isinstance(each, DataError) else measured(each) for each in loader.load(clips)
    ]


def _as_arrays(audio: Decoded) -> Arrays:
    return {"wave": audio.wave}


def _checked_codes(limits: Limits, arrays: Arrays, name: str) -> Arrays:
    return {"codes": limits.checked_codes(arrays["codes"])}
