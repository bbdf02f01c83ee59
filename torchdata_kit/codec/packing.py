"""Pack codec tokens from a text corpus, from records, or from audio."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from torchdata_kit.codec.audio_packing import pack_encoded
from torchdata_kit.codec.encoders import Encoder, checked_encoder
from torchdata_kit.codec.limits import check_range
from torchdata_kit.codec.records import CodecRecords, as_codes, extended_vocab
from torchdata_kit.codec.stored import BLANK_TEXT, check_is_codec
from torchdata_kit.corpora.audio_corpus import AudioCorpus, open_corpus
from torchdata_kit.corpora.identify import as_sources, identify
from torchdata_kit.corpora.listing import Converted, Listing, in_batches
from torchdata_kit.corpora.paths import PathMap
from torchdata_kit.corpora.records import RecordClip, RecordLoader, carried_over
from torchdata_kit.corpora.text_corpus import (
    ClipIds,
    TextCorpus,
    as_corpus,
    clip_files,
    corpus_root,
    list_corpus,
)
from torchdata_kit.corpora.token_files import given_vocab
from torchdata_kit.errors import ConfigError, DataError, require_int, require_number
from torchdata_kit.jobs import local_threads
from torchdata_kit.pack.job import PackJob, check_apart
from torchdata_kit.pack.reader import Pack, index_of
from torchdata_kit.pack.report import PackReport
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.pack.tasks import Loader
from torchdata_kit.storage.location import Location, PathLike, StorageOptions

_SOURCE_TYPES = (str, os.PathLike, AudioCorpus, TextCorpus, Pack)


def pack_codec(
    source: Any,
    dest: PathLike,
    *,
    encoder: Encoder | None = None,
    tokenizer: Any = None,
    vocab: Mapping[str, int] | PathLike | None = None,
    audio_vocab_size: int | None = None,
    encodec_sr: float | None = None,
    path_map: PathMap = None,
    on_error: str = "raise",
    overwrite: bool = False,
    append: bool = False,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> PackReport:
    """Write every item and every codebook of ``source`` into a pack at ``dest``.

    Args:
        source: a text corpus, an open ``Pack``, or records ``{"id", "codes", "text", "split"}``. A
            record's other arrays and tensors are stored as arrays, and its other values as columns.
            With an ``encoder``, any corpus of audio.
        encoder: turns audio into codes, such as a ``PretrainedCodec``.
        tokenizer: turns the audio's texts into ids: a Hub name, a folder, or a function from a text
            to ids or symbols. By default the symbols are its characters.
        vocab: a mapping or a ``vocab.txt`` that fixes the symbols' ids.
        audio_vocab_size, encodec_sr: stored, so that a config that disagrees is refused.
        path_map: moves prefixes of the audio's paths: ``{"/old": "/new"}``.
        on_error: ``"skip"`` leaves bad items out, and lists them in the report.
        append: adds the items that the pack at ``dest`` lacks.
        executor: where the work runs. By default, on this machine's cores.
    """
    settings: dict[str, Any] = {}
    if audio_vocab_size is not None:
        settings["audio_vocab_size"] = require_int("audio_vocab_size", audio_vocab_size, 1)
    if encodec_sr is not None:
        settings["encodec_sr"] = require_number("encodec_sr", encodec_sr, 1e-3, 1e6)
    symbols = given_vocab(vocab, storage_options)
    folder = Location.of(dest, storage_options)
    new_job = partial(PackJob, folder, on_error=on_error, overwrite=overwrite, append=append)

    if encoder is not None:
        encoder, sources = checked_encoder(encoder), _audio_sources(source, storage_options)
        # Threads share one model, and unlike forked processes they can use CUDA.
        with local_threads() as threads:
            job = new_job(executor=executor or threads)
            audio = open_corpus(sources, path_map, storage_options, skips=on_error == "skip")
            return pack_encoded(job, audio, encoder, tokenizer, symbols, settings)
    if tokenizer is not None or path_map:
        raise ConfigError("tokenizer= and path_map= are for a corpus of audio. Pass encoder= too.")

    if isinstance(source, (list, tuple)) and source and isinstance(source[0], _SOURCE_TYPES):
        raise ConfigError(
            "A list of sources must be of audio. Pass encoder= to turn it into codes. If they "
            "have codes already, pack each of them with append=True, or use merge_packs."
        )
    form, found = identify(source, storage_options)
    if form == "pack" and not isinstance(source, Pack):
        raise ConfigError("The source is already a pack. To copy or join packs, use merge_packs.")
    if form in ("text corpus", "manifest"):
        corpus = _text_corpus(found, form == "manifest", storage_options)
        check_apart(corpus_root(corpus), folder)
        return _pack_corpus(new_job(executor=executor), corpus, symbols, settings)
    # Records are already here, and sending them to another process costs more than writing them.
    with ThreadPoolExecutor(1) as writer:
        return _pack_records(new_job(executor=executor or writer), source, symbols, settings)


def _audio_sources(source: Any, options: StorageOptions) -> list[Any]:
    """The sources as ``open_corpus`` takes them, if each can be a corpus of audio."""
    identified = [identify(each, options) for each in as_sources(source)]
    if others := [form for form, _ in identified if form != "manifest"]:
        what = "records" if others[0] == "records" else f"a {others[0]}"
        raise ConfigError(
            f"An encoder needs a corpus of audio, such as a folder, a manifest or a DataFrame, but "
            f"the source is {what}. If it holds waves or mels, give the sound files that it was "
            "made from. If it has codes already, leave encoder= out."
        )
    return [found for _, found in identified]


def _text_corpus(source: Any, may_be_audio: bool, options: StorageOptions) -> TextCorpus:
    """The source as a text corpus. If it is none, the error suggests an encoder."""
    advice = "If it is a corpus of audio, pass encoder= to turn it into codes."
    if not isinstance(source, (Location, TextCorpus)):
        raise ConfigError(f"This {type(source).__name__} is no corpus of tokens. {advice}")
    corpus = as_corpus(source, options)
    if may_be_audio:
        try:
            corpus.splits  # noqa: B018
        except (DataError, FileNotFoundError) as error:
            raise type(error)(f"{error} {advice}") from None
    return corpus


def _codebook_size(job: PackJob, settings: Mapping[str, Any]) -> int | None:
    """The size of a codebook, if it was given or the pack that is appended to has it."""
    return {**job.metadata, **settings}.get("audio_vocab_size")


def _pack_corpus(
    job: PackJob, corpus: TextCorpus, vocab: dict[str, int] | None, settings: dict[str, Any]
) -> PackReport:
    if vocab is None and job.metadata.get("vocab"):
        own = sorted(corpus.vocab, key=corpus.vocab.__getitem__)
        vocab = extended_vocab(job.metadata["vocab"], own)
    listing, files = list_corpus(corpus, corpus.splits), clip_files(corpus, vocab)
    job.check("codec", metadata := {"vocab": files.vocab, **settings})
    loader = Converted(files, partial(_in_range, _codebook_size(job, settings)))
    listing = _without_packed_rows(job, listing, loader) if job.fields else listing
    firsts, clips = listing.distinct()  # An id that the manifests list twice is stored once.
    promised = listing.rows["frames"].to_numpy()

    sample = [clip for clip in loader.load(listing.clips.at(firsts[:8])) if isinstance(clip, dict)]
    frame_bytes = 2 * max((len(clip["codes"]) for clip in sample), default=4)
    ids = chain.from_iterable(in_batches(listing.clips, firsts))
    sized = zip(ids, map(int, promised[firsts] * frame_bytes), strict=True)
    job.store(loader, sized, total=len(firsts), reads=[files.codes_folder])

    frames, rows = job.shapes("codes", 2)[clips, 1], listing.rows.drop_columns("frames")
    if files.phonemes_folder and (is_blank := job.shapes("text", 1)[clips, 0] == 0).any():
        rows = rows.append_column(BLANK_TEXT, pa.array(is_blank))
    report = job.finish("codec", metadata, rows, clips)
    return replace(report, stale_frame_counts=int(((frames >= 0) & (frames != promised)).sum()))


def _without_packed_rows(
    job: PackJob, listing: Listing[ClipIds], loader: Loader[str]
) -> Listing[ClipIds]:
    """The listing, less the rows that the pack which is appended to has already."""
    ids, every_row = listing.rows["id"], np.arange(len(listing.rows))
    known = job.rows_with_known_ids(ids, every_row)
    is_packed = job.has_each(
        ids.take(known),
        [None] * len(known),
        lambda some: loader.load(listing.clips.at(known[some])),
    )
    rows = listing.rows.take(np.delete(every_row, known[is_packed])).combine_chunks()
    return Listing(listing.where, rows, ClipIds(rows["id"]))


def _pack_records(
    job: PackJob, records: Iterable[Any], vocab: dict[str, int] | None, settings: dict[str, Any]
) -> PackReport:
    if isinstance(records, Pack):
        check_is_codec(index_of(records).header, records)
        settings = records.metadata | settings
        own = settings.pop("vocab", {})
        if own and vocab is not None and not own.items() <= vocab.items():
            raise ConfigError(f"The texts of {records} are ids already, so vocab must keep theirs.")
        vocab = own or None if vocab is None else vocab
    job.check("codec", {"vocab": vocab or {}, **settings})
    reader = CodecRecords(vocab, _codebook_size(job, settings), job.metadata.get("vocab"))

    def is_packed(id: str, record: Mapping[str, Any]) -> bool:
        return job.has(id, None, lambda: {"codes": as_codes(record.get("codes"))})

    total = len(records) if isinstance(records, Sized) else None
    clips = _as_int16(
        reader.clips(records, job.raise_unless_skipping, is_packed if job.fields else None)
    )
    job.store(Converted(RecordLoader(), _as_int64), clips, total=total)
    rows, positions = reader.rows(), None
    if isinstance(records, Pack):
        rows, positions = carried_over(job, index_of(records), reader, rows)
    return job.finish("codec", {"vocab": reader.vocab, **settings}, rows, positions=positions)


def _in_range(n_codes: int | None, arrays: Arrays, name: str) -> Arrays:
    if n_codes is not None:
        check_range(arrays["codes"], n_codes, "the code", "audio_vocab_size")
    return arrays


def _as_int16(clips: Iterable[RecordClip]) -> Iterator[tuple[RecordClip, int]]:
    """Each clip and its size, narrowed so that waiting tasks take no more memory than shards."""
    for clip in clips:
        for name in clip.arrays.keys() & {"codes", "text"}:
            if clip.arrays[name].max(initial=0) < 2**15:
                clip.arrays[name] = clip.arrays[name].astype(np.int16)
        yield clip, sum(array.nbytes for array in clip.arrays.values())


def _as_int64(arrays: Arrays, name: str) -> Arrays:
    """Undo ``_as_int16`` in the task, so that the pack records int64 whatever the values are."""
    return {**arrays, **{key: arrays[key].astype(np.int64) for key in ("codes", "text")}}
