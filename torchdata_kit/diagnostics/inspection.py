"""Read every item of a corpus, a manifest or a pack, and note what is found."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchdata_kit.audio.clips import Clip
from torchdata_kit.codec.config import CodecConfig, limits_of
from torchdata_kit.codec.limits import Limits
from torchdata_kit.codec.sources import PackedCodes, broken_promise
from torchdata_kit.corpora.item_columns import stored_clips
from torchdata_kit.corpora.manifests import Manifest
from torchdata_kit.corpora.paths import first_occurrences
from torchdata_kit.corpora.text_corpus import TextCorpus, clip_files, read_manifest
from torchdata_kit.corpora.token_files import ClipFiles
from torchdata_kit.errors import DataError
from torchdata_kit.jobs import progress_bar, run_tasks
from torchdata_kit.mel.clips import ClipReader, fitted_reader
from torchdata_kit.mel.recipes import MelRecipe
from torchdata_kit.mel.sources import Opener
from torchdata_kit.pack.arrays import ArrayReader
from torchdata_kit.pack.format import Header
from torchdata_kit.storage.cache import Cache
from torchdata_kit.storage.location import Location

Ints = NDArray[np.int64]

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


def inspect_corpus(corpus: TextCorpus, config: CodecConfig, executor: Executor | None) -> Findings:
    """Parse each clip's files once, however many manifests list it."""
    rows = pa.concat_tables([read_manifest(corpus, split) for split in corpus.splits])
    files, limits, ids = clip_files(corpus), limits_of(config), pc.unique(rows["id"])
    limits.check_vocab(files.vocab, corpus)
    frames, faults = _measure(
        partial(_measure_codes, files, limits),
        lambda first, stop: ids[first:stop].to_pylist(),
        pc.index_in(rows["id"], ids).to_numpy(),
        executor,
        [files.codes_folder],
    )
    promised = rows["frames"].to_numpy()
    for row in np.flatnonzero(frames > promised).tolist():
        where = f"{files.codes_file(rows['id'][row].as_py())}: "
        faults[row] = str(broken_promise(where, frames[row], promised[row]))
    stale = int(((frames > 0) & (frames != promised)).sum())
    return Findings(rows, frames, faults, config.encodec_sr, stale_frame_counts=stale)


def inspect_manifest(
    manifest: Manifest, recipe: MelRecipe | None, executor: Executor | None
) -> Findings:
    """Decode each clip once, however many rows name it."""
    paths, every_row = manifest.paths, np.arange(len(manifest.rows))
    firsts, clips = first_occurrences(every_row, paths.identities(every_row))
    frames, faults = _measure(
        partial(_measure_mels, fitted_reader(paths, recipe)),
        lambda first, stop: paths.clips(firsts[first:stop]),
        clips,
        executor,
        [place for clip in paths.clips(firsts[:1]) for place in clip.places],
    )
    return Findings(manifest.rows, frames, faults, recipe.frame_rate if recipe else None, clips)


def inspect_codec_pack(
    folder: Location, header: Header, index: pa.Table, config: CodecConfig
) -> Findings:
    """The index says which items can be bad, so only those are read."""
    source = PackedCodes(str(folder), index, ArrayReader(folder, header, index, _off()), config)
    limits_of(config).check_vocab(source.vocab, folder)
    return Findings(index, _frames(index, "codes"), source.faults(), config.encodec_sr)


def inspect_mel_pack(folder: Location, index: pa.Table, recipe: MelRecipe | None) -> Findings:
    """The index says which items can be bad, so only those are read."""
    source: Any = Opener(None, 0, recipe, None, "raise", _off(), None).open(folder)
    rate = source.recipe.frame_rate if source.recipe else None
    return Findings(index, _frames(index, "mel"), source.faults(), rate, stored_clips(index))


def inspect_other_pack(header: Header, index: pa.Table) -> Findings:
    """Nothing is known of what its arrays should hold. The first one counts the frames."""
    return Findings(index, _frames(index, next(iter(header.fields))), {})


def _off() -> Cache:
    return Cache(limit=0)


def _frames(index: pa.Table, array: str) -> Ints:
    return np.asarray(index[f"{array}.length"], np.int64)


def _measure(
    task: Callable[[Any], list[int | str]],
    clips_between: Callable[[int, int], Sequence[Any]],
    clip_of_row: Ints,
    executor: Executor | None,
    touches: Sequence[Location],
) -> tuple[Ints, dict[int, str]]:
    """Each row's frames, which are 0 for a bad one, and the bad ones' causes."""
    count = int(clip_of_row.max(initial=-1)) + 1
    firsts = range(0, count, _CLIPS_IN_A_TASK)
    inputs = (clips_between(first, first + _CLIPS_IN_A_TASK) for first in firsts)
    frames, causes = np.zeros(count, np.int64), {}
    with progress_bar("Checking", count, "clip") as bar:
        for first, results in zip(firsts, run_tasks(task, inputs, executor, touches), strict=True):
            for clip, result in enumerate(results, first):
                if isinstance(result, str):
                    causes[clip] = result
                else:
                    frames[clip] = result
            bar.update(len(results))
    bad_rows = np.flatnonzero(np.isin(clip_of_row, list(causes))).tolist()
    return frames[clip_of_row], {row: causes[clip_of_row[row]] for row in bad_rows}


def _measure_codes(files: ClipFiles, limits: Limits, ids: Sequence[str]) -> list[int | str]:
    results: list[int | str] = []
    for id, clip in zip(ids, files.load(ids), strict=True):
        try:
            if isinstance(clip, DataError):
                raise clip
            results.append(
                limits.checked_codes(clip["codes"], f"{files.codes_file(id)}: ").shape[1]
            )
        except DataError as error:
            results.append(str(error))
    return results


def _measure_mels(reader: ClipReader, clips: Sequence[Clip]) -> list[int | str]:
    results: list[int | str] = []
    for clip, values in zip(clips, reader.read(clips), strict=True):
        if isinstance(values, DataError):
            results.append(str(values))
        else:
            length = values.shape[-1]
            results.append(reader.required_recipe().frames(length) if clip.is_audio else length)
    return results
