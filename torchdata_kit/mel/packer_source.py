"""What ``pack_mels`` and ``pack_audio`` share: their source may be a pack, records or corpora."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from torchdata_kit.corpora.audio_corpus import open_corpus
from torchdata_kit.corpora.corpus import Corpus
from torchdata_kit.corpora.identify import as_manifest, identify_for_packing
from torchdata_kit.corpora.paths import PathMap
from torchdata_kit.corpora.records import carried_metadata, carried_over
from torchdata_kit.corpora.storing import CorpusLoader, store_corpus
from torchdata_kit.corpora.suspicions import clip_warnings
from torchdata_kit.mel.records import MelRecords
from torchdata_kit.pack.job import PackJob
from torchdata_kit.pack.reader import Pack, index_of
from torchdata_kit.pack.report import PackReport
from torchdata_kit.storage.location import StorageOptions
from torchdata_kit.tensors import Ints


class ClipPacker(Protocol):
    """Turns clips into the arrays of one kind of pack. It has a method for each form of source."""

    @property
    def reads_audio(self) -> bool:
        """Whether a corpus's clips are its sound files. Otherwise they are its ``.npy`` files."""

    def corpus_loader(self, corpus: Corpus) -> CorpusLoader:
        """The loader with which workers turn this corpus's clips into arrays."""

    def store_records(self, job: PackJob, records: Iterable[Any]) -> MelRecords:
        """Store the records' clips through the job, and return the reader that has their rows."""

    def store_pack(self, job: PackJob, pack: Pack) -> MelRecords:
        """Do the same for the items of a pack, or refuse a pack of another kind."""


class StoredSource(NamedTuple):
    """The rows of a source whose clips a job has stored. Row ``i`` has the clip ``clips[i]``.

    ``metadata`` and ``positions`` are what the new pack takes over from the source.
    """

    rows: pa.Table
    clips: Ints
    metadata: Mapping[str, Any]
    warnings: tuple[str, ...]
    positions: Ints | None = None

    def commit(self, job: PackJob, kind: str, settings: Mapping[str, Any]) -> PackReport:
        """Publish the pack, which records the ``settings`` that its clips were made with."""
        metadata = {**settings, **self.metadata}
        report = job.finish(kind, metadata, self.rows, self.clips, self.positions)
        return replace(report, warnings=self.warnings)


class PackerSource:
    """A packer's ``source`` argument. ``pack`` is the open pack, if the source is one."""

    def __init__(self, source: Any, path_map: PathMap, options: StorageOptions) -> None:
        self._path_map, self._options = path_map, options
        self._sources = identify_for_packing(source, options)
        form, first = self._sources[0]
        self._records = source if form == "records" else None
        self.pack: Pack | None = None
        if form == "pack":
            self.pack = source if isinstance(source, Pack) else Pack(first)

    def store(self, job: PackJob, packer: ClipPacker) -> StoredSource:
        """Store each of its clips once, through a job that has stored nothing yet."""
        if self.pack is not None:
            reader = packer.store_pack(job, self.pack)
            stored = _stored_records(job, reader)
            rows, positions = carried_over(job, index_of(self.pack), reader, stored.rows)
            metadata = carried_metadata(job, self.pack.metadata)
            return stored._replace(rows=rows, metadata=metadata, positions=positions)
        if self._records is not None:
            return _stored_records(job, packer.store_records(job, self._records))
        corpus = open_corpus(
            [as_manifest(*each) for each in self._sources],
            self._path_map,
            self._options,
            skips=job.skips_bad_items,
            reads_audio=packer.reads_audio,
        )
        return StoredSource(*store_corpus(job, corpus, packer.corpus_loader(corpus)))


def _stored_records(job: PackJob, reader: MelRecords) -> StoredSource:
    rows, clips = reader.rows().drop_columns("name"), reader.clip_numbers()
    warnings = clip_warnings(rows, clips, job.seconds(), job.warnings)
    return StoredSource(rows, clips, {}, tuple(warnings))
