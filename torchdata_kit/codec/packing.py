"""Pack a text corpus, or records, of codec tokens."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchdata_kit.codec.limits import check_range
from torchdata_kit.codec.records import RecordReader
from torchdata_kit.codec.stored import BLANK_TEXT
from torchdata_kit.corpora.text_corpus import (
    TextCorpus,
    as_corpus,
    clip_files,
    corpus_root,
    read_manifest,
)
from torchdata_kit.corpora.token_files import ClipFiles, given_vocab
from torchdata_kit.errors import ConfigError, DataError, require_int, require_number
from torchdata_kit.pack.job import PackJob, check_apart
from torchdata_kit.pack.reader import names_a_pack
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

    if names_a_pack(source, storage_options):
        raise ConfigError("The source is already a pack. To copy or join packs, use merge_packs.")
    if isinstance(source, (str, os.PathLike, TextCorpus)):
        corpus = as_corpus(source, storage_options)
        check_apart(corpus_root(corpus), folder)
        job = PackJob(folder, on_error=on_error, overwrite=overwrite, executor=executor)
        return _pack_corpus(job, corpus, symbols, facts)
    # Records are already here, and sending them to another process costs more than writing them.
    with ThreadPoolExecutor(1) as writer:
        job = PackJob(folder, on_error=on_error, overwrite=overwrite, executor=executor or writer)
        return _pack_records(job, source, symbols, facts)


def _pack_corpus(
    job: PackJob, corpus: TextCorpus, vocab: dict[str, int] | None, facts: dict[str, Any]
) -> PackReport:
    rows = pa.concat_tables([read_manifest(corpus, split) for split in corpus.splits])
    files = clip_files(corpus, vocab)
    # An id that the manifests list several times is stored once.
    ids = pc.unique(rows["id"])
    clips = pc.index_in(rows["id"], ids).to_numpy().astype(np.int64)
    promised = np.zeros(len(ids), np.int64)
    promised[clips] = rows["frames"].to_numpy()

    loader = _CorpusLoader(files, facts.get("audio_vocab_size"))
    first = [clip for clip in loader.load(ids[:8].to_pylist()) if isinstance(clip, dict)]
    frame_bytes = 2 * max((len(clip["codes"]) for clip in first), default=4)
    sized = ((id.as_py(), int(n) * frame_bytes) for id, n in zip(ids, promised, strict=True))
    job.store(loader, sized, total=len(ids), reads=[files.codes_folder])

    frames = job.column("codes.length")[clips]
    stale = int((~np.isnan(frames) & (frames != rows["frames"].to_numpy())).sum())
    rows = rows.drop_columns("frames")
    if files.phonemes_folder and (is_blank := job.column("text.length")[clips] == 0).any():
        rows = rows.append_column(BLANK_TEXT, pa.array(is_blank))
    report = job.finish("codec", {"vocab": files.vocab, **facts}, rows, clips)
    return replace(report, stale_frame_counts=stale)


def _pack_records(
    job: PackJob, records: Iterable[Any], vocab: dict[str, int] | None, facts: dict[str, Any]
) -> PackReport:
    reader = RecordReader(vocab, facts.get("audio_vocab_size"))
    job.store(_RecordLoader(), _sized(job, reader.read(records)), total=_count(records))
    return job.finish("codec", {"vocab": reader.vocab, **facts}, reader.rows())


_Record = tuple[str, Arrays | DataError]


def _sized(job: PackJob, records: Iterator[_Record]) -> Iterator[tuple[_Record, int]]:
    for id, arrays in records:
        if isinstance(arrays, DataError):
            job.meet(arrays)
            yield (id, arrays), 0
            continue
        # Narrowed now, so that the records of pending tasks take no more memory than their shards.
        for name in ("codes", "text"):
            if arrays[name].max(initial=0) < 2**15:
                arrays[name] = arrays[name].astype(np.int16)
        yield (id, arrays), sum(array.nbytes for array in arrays.values())


def _count(records: Iterable[Any]) -> int | None:
    return len(records) if isinstance(records, Sized) else None


@dataclass(frozen=True)
class _CorpusLoader:
    clips: ClipFiles
    n_codes: int | None

    def load(self, clips: Sequence[str]) -> list[Arrays | DataError]:
        loaded: list[Arrays | DataError] = list(self.clips.load(clips))
        for number, clip in enumerate(loaded):
            if self.n_codes is not None and isinstance(clip, dict):
                what = f"{self.name(clips[number])}: the code"
                try:
                    check_range(clip["codes"], self.n_codes, what, "audio_vocab_size")
                except DataError as error:
                    loaded[number] = error
        return loaded

    def files(self, clip: str) -> list[Location]:
        return self.clips.files(clip)

    def name(self, clip: str) -> str:
        return str(self.clips.codes_file(clip))


@dataclass(frozen=True)
class _RecordLoader:
    def load(self, clips: Sequence[_Record]) -> list[Arrays | DataError]:
        return [
            arrays
            if isinstance(arrays, DataError)
            else {**arrays, **{name: arrays[name].astype(np.int64) for name in ("codes", "text")}}
            for _, arrays in clips
        ]

    def files(self, clip: _Record) -> list[Location]:
        return []

    def name(self, clip: _Record) -> str:
        return f"Record {clip[0]!r}"
