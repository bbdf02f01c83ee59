"""The codec dataset's sources: a pack, a text corpus, or records in memory."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchdata_kit.batching.bad_items import ErrorPolicy
from torchdata_kit.batching.compiling import kernel
from torchdata_kit.batching.copying import is_below
from torchdata_kit.batching.ragged_batch import RaggedBatch, Record
from torchdata_kit.batching.ranks import warn_on_first_rank
from torchdata_kit.batching.source import FileSource, PackSource, Source, rows_in_split
from torchdata_kit.codec.config import CodecConfig, limits_of
from torchdata_kit.codec.limits import Limits
from torchdata_kit.codec.records import CodecRecords
from torchdata_kit.codec.stored import check_is_codec, rows_with_text
from torchdata_kit.corpora.identify import identify
from torchdata_kit.corpora.listing import in_batches
from torchdata_kit.corpora.splits import no_such_split
from torchdata_kit.corpora.text_corpus import (
    TextCorpus,
    as_corpus,
    clip_files,
    corpus_root,
    list_corpus,
)
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.format import File, Header
from torchdata_kit.pack.index import PackIndex, build_index
from torchdata_kit.pack.opening import open_pack
from torchdata_kit.pack.ragged import SHAPE, Ragged
from torchdata_kit.pack.rows import split_positions
from torchdata_kit.pack.shards import Arrays, ShardWriter
from torchdata_kit.pack.store import MemoryStore, ShardStore, checked_cache
from torchdata_kit.storage.cache import Cache
from torchdata_kit.storage.location import Location, StorageOptions
from torchdata_kit.tensors import Ints, compact

_NO_TEXT = Ragged.of([np.empty(0, np.int16)], "F")


class CodecSource(Source):
    """Its items have ``codes`` ``[n_codebooks or more, T]`` and ``text``, fit for the config.

    ``metadata`` is what it records of how it was made, if it is a pack.
    """

    main_arrays = {"codes": "F", "text": "F"}  # noqa: RUF012
    vocab: dict[str, int]
    metadata: Mapping[str, Any] = {}

    @abstractmethod
    def text_lengths(self, rows: Ints, errors: ErrorPolicy) -> NDArray[Any]:
        """How many ids each of these rows' texts has."""


def open_source(
    source: Any,
    split: str,
    config: CodecConfig,
    errors: ErrorPolicy,
    cache: Cache | None,
    options: StorageOptions,
    verify: bool = False,
) -> CodecSource:
    """One split of a source, filtered."""
    form, source = identify(source, options)
    store: ShardStore
    if form == "pack":
        index, name = open_pack(source, checked_cache(cache)), str(source)
        check_is_codec(index.header, source)
        store = ShardStore(source, index.header, cache, verify)
    elif form == "text corpus" or isinstance(source, Location):
        return _CorpusCodes(as_corpus(source, options), split, config)
    else:
        (index, store), name = _pack_in_memory(source, errors), "records"
    rows = rows_in_split(index.splits, split, name)
    return PackedCodes(name, index.take(rows), store, config)


def shared_vocab(sources: Sequence[CodecSource], limits: Limits) -> dict[str, int]:
    """The vocabulary of all sources together, if they agree on it and the config has room.

    Ids can also differ in meaning without a vocabulary to show it, which gives a warning.
    """
    vocab: dict[str, int] = {}
    symbols: dict[int, str] = {}
    for source in sources:
        limits.check_vocab(source.vocab, source.name)
        for symbol, id in source.vocab.items():
            if vocab.setdefault(symbol, id) != id or symbols.setdefault(id, symbol) != symbol:
                raise DataError(
                    f"The sources' vocabularies differ: {source.name} gives {symbol!r} the id "
                    f"{id}, unlike an earlier source. Pack them all with the same vocab=."
                )
    for maker, ids in (("encoder", "codes"), ("tokenizer", "text ids")):
        _warn_if_made_differently(sources, maker, ids)
    return vocab


def _warn_if_made_differently(sources: Sequence[CodecSource], maker: str, ids: str) -> None:
    known = [source for source in sources if maker in source.metadata]
    if others := [each for each in known if each.metadata[maker] != known[0].metadata[maker]]:
        warn_on_first_rank(
            f"{known[0].name} was made with the {maker} {known[0].metadata[maker]!r}, but "
            f"{others[0].name} with {others[0].metadata[maker]!r}, so equal {ids} may mean "
            f"different things. If they do, pack both with one {maker}."
        )


class PackedCodes(PackSource, CodecSource):
    """Rows of a codec pack. Each batch is scanned, so no damage can give a code out of range."""

    def __init__(self, name: str, index: PackIndex, store: ShardStore, config: CodecConfig) -> None:
        metadata, limits = index.header.metadata, limits_of(config)
        for setting in ("audio_vocab_size", "encodec_sr"):
            if (stored := metadata.get(setting)) not in (None, getattr(config, setting)):
                raise ConfigError(
                    f"{name} was packed with {setting}={stored:g}, but the config says "
                    f"{getattr(config, setting)}. Use CodecConfig.from_pack(pack), or pass "
                    f"CodecConfig({setting}={stored:g})."
                )
        table, (codebooks, frames) = index.item_columns(), index.sizes("codes")
        if "frames" not in table.column_names:
            table = table.append_column("frames", pa.array(frames.astype(np.int64)))
        super().__init__(name, table, index, store)
        self.metadata, self.vocab, self._limits = metadata, dict(metadata.get("vocab", {})), limits
        self._bounds = limits.n_codebooks, limits.n_codes, limits.n_text_ids

        for reason, unwanted in limits.audio_filters(frames).items():
            self.remove(reason, unwanted)
        for reason, unwanted in limits.text_filters(index.lengths("text")).items():
            self.remove(reason, unwanted & rows_with_text(index))
        if (most := int(codebooks.max())) > limits.n_codebooks:
            self.notes.append(f"{limits.n_codebooks} of {most} codebooks")

        def is_outside(array: str, size: int) -> NDArray[np.bool_]:
            least, greatest = index.extremes(array)
            return (least < 0) | (greatest >= size)

        is_bad = (codebooks < limits.n_codebooks) | (frames == 0)
        is_bad |= is_outside("text", limits.n_text_ids)
        self.needs_scan = is_bad | is_outside("codes", limits.n_codes)
        # With spare codebooks, the code that is out of range may be in one of those.
        is_bad |= self.needs_scan & (codebooks == limits.n_codebooks)
        self._known_bad_items = int(is_bad[self.rows].sum()) if is_bad.any() else 0

    def known_bad_items(self) -> int:
        return self._known_bad_items

    def text_lengths(self, rows: Ints, errors: ErrorPolicy) -> NDArray[Any]:
        return self.lengths("text", rows)

    def _read_unchecked(self, rows: Ints, columns: Sequence[str]) -> RaggedBatch:
        batch = super()._read_unchecked(rows, columns)
        if "text" not in batch.arrays:
            batch.arrays["text"] = _NO_TEXT.take(np.zeros_like(rows))
        return batch

    def _may_have_bad_items(self, rows: Ints, batch: RaggedBatch) -> bool:
        return not all_fit(batch.arrays["codes"].table, batch.arrays["text"].table, *self._bounds)

    def _check(self, record: Record) -> None:
        self._limits.checked_codes(record["codes"])
        self._limits.check_text(record["text"])


@kernel
def all_fit(clips: Ints, texts: Ints, n_codebooks: int, n_codes: int, n_text_ids: int) -> bool:
    """Whether every item has enough codebooks and frames, and only ids that are in range."""
    for item in range(len(clips)):
        if clips[item, SHAPE] < n_codebooks or clips[item, -1] == 0:
            return False
        if not is_below(clips[item], n_codes) or not is_below(texts[item], n_text_ids):
            return False
    return True


def _pack_in_memory(records: Iterable[Any], errors: ErrorPolicy) -> tuple[PackIndex, MemoryStore]:
    """Records as a pack that is never written, so that they too cost no Python objects."""
    files: dict[str, NDArray[Any]] = {}
    reader, writer, is_good = CodecRecords(), ShardWriter(files), []
    for clip in reader.clips(records, errors.report):
        is_good.append(not clip.fault)
        if not clip.fault:
            writer.add(clip.arrays, clip.name)
    if not any(is_good):
        raise DataError("The source has no good records. A generator can be read only once.")
    rows, stored = reader.rows(), writer.finish()
    table = build_index(
        rows.filter(is_good), split_positions(rows["split"])[is_good], stored.table()
    )
    content = File.of(" ".join(files).encode())
    header = Header("codec", {"vocab": reader.vocab}, stored.fields, content, tuple(stored.shards))
    return PackIndex(header, table), MemoryStore(files, header)


class _CorpusCodes(FileSource, CodecSource):
    """Rows of a text corpus. Its filters of text can apply only once an item's files are read."""

    def __init__(self, corpus: TextCorpus, split: str, config: CodecConfig) -> None:
        if split not in corpus.splits:
            raise no_such_split(corpus_root(corpus), split, corpus.splits)
        listing = list_corpus(corpus, [split])
        super().__init__(listing.where, listing.rows)
        self._limits, self._clips, self._files = (
            limits_of(config),
            listing.clips,
            clip_files(corpus),
        )
        self._frames = compact(self.table["frames"])
        self.vocab = self._files.vocab
        for reason, unwanted in self._limits.audio_filters(self._frames).items():
            self.remove(reason, unwanted)

    def frames(self, rows: Ints) -> NDArray[Any]:
        return self._frames[rows]

    def text_lengths(self, rows: Ints, errors: ErrorPolicy) -> NDArray[Any]:
        lengths = []
        for ids in in_batches(self._clips, rows):
            for text in self._files.texts(ids):
                if isinstance(text, DataError):
                    errors.report(str(text))
                lengths.append(0 if isinstance(text, DataError) else len(text))
        return np.array(lengths, np.int64)

    def _load(self, rows: Ints) -> list[Arrays | DataError]:
        ids = self._clips.at(rows)
        return list(
            map(self._checked_clip, ids, self._files.load(ids), self._frames[rows].tolist())
        )

    def _checked_clip(self, id: str, clip: Arrays | DataError, promised: int) -> Arrays | DataError:
        """The clip, its fault, or ``{}`` if it is filtered. ``promised`` is its listed length."""
        if isinstance(clip, DataError):
            return clip
        frames = clip["codes"].shape[1]
        filters = self._limits.audio_filters(min(frames, promised))
        if self._files.phonemes_folder:
            filters.update(self._limits.text_filters(len(clip["text"])))
        if any(filters.values()):
            return {}
        try:
            if frames > promised:
                raise DataError(broken_promise(frames, promised))
            return clip | {"codes": self._limits.checked_codes(clip["codes"])}
        except DataError as error:
            return DataError(f"{self._files.name(id)}: {error}")


def broken_promise(frames: int, promised: int) -> str:
    """The fault of a clip that would break a token budget which was planned from the manifest."""
    return (
        f"there are {frames} frames, but the manifest says {promised}. Correct the manifest, or "
        "pack the corpus, which trusts the files."
    )
