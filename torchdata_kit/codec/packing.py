"""Pack a text corpus, or records, of codec tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from torchdata_kit.codec.limits import check_range
from torchdata_kit.codec.records import CodecRecords
from torchdata_kit.codec.stored import BLANK_TEXT
from torchdata_kit.corpora.identify import identify
from torchdata_kit.corpora.listing import Converted, in_batches
from torchdata_kit.corpora.records import RecordClip, RecordLoader
from torchdata_kit.corpora.text_corpus import (
    TextCorpus,
    as_corpus,
    clip_files,
    corpus_root,
    list_corpus,
)
from torchdata_kit.corpora.token_files import given_vocab
from torchdata_kit.errors import ConfigError, require_int, require_number
from torchdata_kit.pack.job import PackJob, check_apart
from torchdata_kit.pack.report import PackReport
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.storage.location import Location, PathLike, StorageOptions


def pack_codec(
    source: PathLike | TextCorpus | Iterable[Mapping[str, Any]],
    dest: PathLike,
    *,
    vocab: Mapping[str, int] | PathLike | None = None,
    audio_vocab_size: int | None = None,
    encodec_sr: float | None = None,
    on_error: str = "raise",
    overwrite: bool = False,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> PackReport:
    """Write every item and every codebook of ``source`` into a pack at ``dest``.

    Args:
        source: a corpus, or records ``{"id", "codes", "text", "split"}``. A record's other arrays
            and tensors are stored as arrays, and its other values as columns.
        vocab: a mapping or a ``vocab.txt`` that fixes the symbols' ids.
        audio_vocab_size, encodec_sr: stored, so that a config that disagrees is refused.
        on_error: ``"skip"`` leaves bad items out, and lists them in the report.
        executor: where the work runs. By default, on this machine's cores.
    """
    facts: dict[str, Any] = {}
    if audio_vocab_size is not None:
        facts["audio_vocab_size"] = require_int("audio_vocab_size", audio_vocab_size, 1)
    if encodec_sr is not None:
        facts["encodec_sr"] = require_number("encodec_sr", encodec_sr, 1e-3, 1e6)
    symbols = given_vocab(vocab, storage_options)
    folder = Location.of(dest, storage_options)

    form, found = identify(source, storage_options)
    if form == "pack":
        raise ConfigError("The source is already a pack. To copy or join packs, use merge_packs.")
    if form != "records":
        corpus = as_corpus(found, storage_options)
        check_apart(corpus_root(corpus), folder)
        job = PackJob(folder, on_error=on_error, overwrite=overwrite, executor=executor)
        return _pack_corpus(job, corpus, symbols, facts)
    # Records are already here, and sending them to another process costs more than writing them.
    with ThreadPoolExecutor(1) as writer:
        job = PackJob(folder, on_error=on_error, overwrite=overwrite, executor=executor or writer)
        return _pack_records(job, found, symbols, facts)


def _pack_corpus(
    job: PackJob, corpus: TextCorpus, vocab: dict[str, int] | None, facts: dict[str, Any]
) -> PackReport:
    listing, files = list_corpus(corpus, corpus.splits), clip_files(corpus, vocab)
    firsts, clips = listing.distinct()  # An id that the manifests list twice is stored once.
    promised = listing.rows["frames"].to_numpy()

    loader = Converted(files, partial(_in_range, facts.get("audio_vocab_size")))
    sample = [clip for clip in loader.load(listing.clips.at(firsts[:8])) if isinstance(clip, dict)]
    frame_bytes = 2 * max((len(clip["codes"]) for clip in sample), default=4)
    ids = chain.from_iterable(in_batches(listing.clips, firsts))
    sized = zip(ids, map(int, promised[firsts] * frame_bytes), strict=True)
    job.store(loader, sized, total=len(firsts), reads=[files.codes_folder])

    frames, rows = job.shapes("codes", 2)[clips, 1], listing.rows.drop_columns("frames")
    if files.phonemes_folder and (is_blank := job.shapes("text", 1)[clips, 0] == 0).any():
        rows = rows.append_column(BLANK_TEXT, pa.array(is_blank))
    report = job.finish("codec", {"vocab": files.vocab, **facts}, rows, clips)
    return replace(report, stale_frame_counts=int(((frames >= 0) & (frames != promised)).sum()))


def _pack_records(
    job: PackJob, records: Iterable[Any], vocab: dict[str, int] | None, facts: dict[str, Any]
) -> PackReport:
    reader = CodecRecords(vocab, facts.get("audio_vocab_size"))
    total = len(records) if isinstance(records, Sized) else None
    clips = _narrowed(reader.clips(records, job.report))
    job.store(Converted(RecordLoader(), _widened), clips, total=total)
    return job.finish("codec", {"vocab": reader.vocab, **facts}, reader.rows())


def _in_range(n_codes: int | None, arrays: Arrays, name: str) -> Arrays:
    if n_codes is not None:
        check_range(arrays["codes"], n_codes, "the code", "audio_vocab_size")
    return arrays


def _narrowed(clips: Iterable[RecordClip]) -> Iterator[tuple[RecordClip, int]]:
    """Each clip and its size, narrowed so that waiting tasks take no more memory than shards."""
    for clip in clips:
        for name in clip.arrays.keys() & {"codes", "text"}:
            if clip.arrays[name].max(initial=0) < 2**15:
                clip.arrays[name] = clip.arrays[name].astype(np.int16)
        yield clip, sum(array.nbytes for array in clip.arrays.values())


def _widened(arrays: Arrays, name: str) -> Arrays:
    return {**arrays, **{key: arrays[key].astype(np.int64) for key in ("codes", "text")}}
