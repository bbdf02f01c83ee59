"""The codec dataset's sources: a pack, a text corpus, or records in memory."""

import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchdata_kit.batching.source import (
    PackSource,
    Reading,
    Record,
    Rows,
    Source,
    no_such_split,
    split_of,
)
from torchdata_kit.codec.config import CodecConfig, limits_of
from torchdata_kit.codec.records import RecordReader
from torchdata_kit.codec.stored import BLANK_TEXT, check_is_codec
from torchdata_kit.corpora.text_corpus import (
    TextCorpus,
    as_corpus,
    clip_files,
    corpus_root,
    read_manifest,
)
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.arrays import ArrayReader, compact
from torchdata_kit.pack.format import POSITION, File, Header
from torchdata_kit.pack.index import build_index, is_pack, open_pack
from torchdata_kit.pack.memory import HeldArrays
from torchdata_kit.pack.reader import Pack, pack_location
from torchdata_kit.pack.rows import split_positions
from torchdata_kit.pack.shards import ShardWriter
from torchdata_kit.storage.cache import Cache
from torchdata_kit.storage.location import Location, StorageOptions
from torchdata_kit.tables.cells import values_at

Report = Callable[[str], None]
"""Raises or logs a bad item's fault, as ``on_error`` says."""

_NO_TEXT = np.empty(0, np.int16)


class CodecSource(Source):
    """Its records have ``codes`` ``[n_codebooks, T]`` and ``text``, both fit for the config."""

    vocab: dict[str, int]

    @abstractmethod
    def text_lengths(self, rows: Rows, report: Report) -> NDArray[Any]:
        """How many ids each of these rows' texts has."""


def open_source(
    source: Any,
    split: str,
    config: CodecConfig,
    report: Report,
    cache: Cache | None,
    options: StorageOptions,
) -> CodecSource:
    """One split of a source, filtered."""
    if isinstance(source, (str, os.PathLike, Location, Pack)):
        source = pack_location(source, options)
        if is_pack(source):
            header, index = open_pack(source)
            check_is_codec(header, source)
            index = split_of(index, split, source)
            return PackedCodes(
                str(source), index, ArrayReader(source, header, index, cache), config
            )
    elif not isinstance(source, TextCorpus):
        return _hold(source, split, config, report)
    return _Corpus(as_corpus(source, options), split, config)


class PackedCodes(PackSource, CodecSource):
    """Rows of a codec pack."""

    def __init__(self, name: str, index: pa.Table, reader: ArrayReader, config: CodecConfig):
        header, limits = reader.header, limits_of(config)
        self._limits, self._has_text = limits, "text" in header.fields
        super().__init__(name, index, reader, ("codes", "text")[: 1 + self._has_text])
        for setting in ("audio_vocab_size", "encodec_sr"):
            if (stored := header.metadata.get(setting)) not in (None, getattr(config, setting)):
                raise ConfigError(
                    f"{name} was packed with {setting}={stored:g}, but the config says "
                    f"{getattr(config, setting)}. Pass CodecConfig({setting}={stored:g})."
                )
        self.vocab = dict(header.metadata.get("vocab", {}))

        def column(name: str) -> NDArray[Any]:
            return np.asarray(index[name]) if name in index.column_names else np.zeros(len(index))

        frames, text_lengths = column("codes.length"), column("text.length")
        if "frames" not in self.table.column_names:
            self.table = self.table.append_column("frames", pa.array(frames))
        has_text = (text_lengths > 0) | (column(BLANK_TEXT) == 1)
        for reason, unwanted in limits.audio_filters(frames).items():
            self.remove(reason, unwanted)
        for reason, unwanted in limits.text_filters(text_lengths).items():
            self.remove(reason, unwanted & has_text)

        is_doubtful = (column("codes.dim0") < limits.n_codebooks) | (frames == 0)
        for field, size in (("codes", limits.n_codes), ("text", limits.n_text_ids)):
            is_doubtful |= (column(f"{field}.min") < 0) | (column(f"{field}.max") >= size)
        self._doubt(is_doubtful)
        self._has_spare_rows = bool((column("codes.dim0") > limits.n_codebooks).any())

    def text_lengths(self, rows: Rows, report: Report) -> NDArray[Any]:
        return self.reader.shapes("text")[rows, 0] if self._has_text else np.zeros_like(rows)

    def read(self, rows: Rows, arrays: Sequence[str]) -> list[Reading]:
        records: list[Any] = super().read(rows, arrays)
        if self._has_spare_rows or not self._has_text:
            for record in records:
                if type(record) is dict:
                    record["codes"] = record["codes"][: self._limits.n_codebooks]
                    record.setdefault("text", _NO_TEXT)
        return records

    def _check(self, record: Record) -> None:
        self._limits.checked_codes(record["codes"])
        self._limits.check_text(record.get("text", _NO_TEXT))


def _hold(records: Iterable[Any], split: str, config: CodecConfig, report: Report) -> PackedCodes:
    """Records as a pack in memory, so that they too cost no Python objects."""
    files: dict[str, NDArray[Any]] = {}
    reader, writer, is_good = RecordReader(), ShardWriter(files), []
    for id, arrays in reader.read(records):
        is_good.append(not isinstance(arrays, DataError))
        if isinstance(arrays, DataError):
            report(str(arrays))
        else:
            writer.add(arrays, f"Record {id!r}")
    if not any(is_good):
        raise DataError("The source has no good records. A generator can be read only once.")
    rows, stored = reader.rows(), writer.finish()
    rows = rows.append_column(POSITION, pa.array(split_positions(rows["split"])))
    index = split_of(build_index(rows.filter(is_good), stored), split, "The list of records")
    header = Header("codec", {"vocab": reader.vocab}, stored.fields, File.of(), (*stored.shards,))
    return PackedCodes("records", index, HeldArrays(files, header, index), config)


class _Corpus(CodecSource):
    def __init__(self, corpus: TextCorpus, split: str, config: CodecConfig) -> None:
        root = corpus_root(corpus)
        if split not in corpus.splits:
            raise no_such_split(root, split, corpus.splits)
        super().__init__(str(root), read_manifest(corpus, split))
        self._limits, self._files = limits_of(config), clip_files(corpus)
        self._frames = compact(self.table["frames"])
        self.vocab = self._files.vocab
        for reason, unwanted in self._limits.audio_filters(self._frames).items():
            self.remove(reason, unwanted)

    def frames(self, rows: Rows) -> NDArray[Any]:
        return self._frames[rows]

    def text_lengths(self, rows: Rows, report: Report) -> NDArray[Any]:
        lengths = np.zeros(len(rows), np.int64)
        for first in range(0, len(rows), 1024):
            texts = self._files.texts(self._ids(rows[first : first + 1024]))
            for number, text in enumerate(texts, first):
                if isinstance(text, DataError):
                    report(str(text))
                else:
                    lengths[number] = len(text)
        return lengths

    def read(self, rows: Rows, arrays: Sequence[str]) -> list[Reading]:
        ids = self._ids(rows)
        readings: list[Reading] = []
        for id, clip, promised in zip(ids, self._files.load(ids), self._frames[rows], strict=True):
            try:
                readings.append(
                    clip if isinstance(clip, DataError) else self._fit(id, clip, promised)
                )
            except DataError as error:
                readings.append(error)
        return readings

    def _ids(self, rows: Rows) -> list[str]:
        return values_at(self.table["id"], rows)

    def _fit(self, id: str, clip: Record, promised: int) -> Record | None:
        where = f"{self._files.codes_file(id)}: "
        frames = clip["codes"].shape[1]
        filters = self._limits.audio_filters(min(frames, promised))
        if self._files.phonemes_folder:
            filters.update(self._limits.text_filters(len(clip["text"])))
        if any(filters.values()):
            return None
        if frames > promised:
            raise broken_promise(where, frames, promised)
        return {**clip, "codes": self._limits.checked_codes(clip["codes"], where)}


def broken_promise(where: str, frames: int, promised: int) -> DataError:
    """The fault of a clip that would break a token budget which was planned from the manifest."""
    return DataError(
        f"{where}there are {frames} frames, but the manifest says {promised}. Correct the "
        "manifest, or pack the corpus, which trusts the files."
    )
