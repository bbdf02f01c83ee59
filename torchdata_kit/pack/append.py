"""Add items to a standing pack, writing only their shards and the index."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.arrays import with_arrays
from torchdata_kit.pack.destination import GrowingDestination
from torchdata_kit.pack.format import Field
from torchdata_kit.pack.index import PackIndex
from torchdata_kit.pack.joining import (
    first_difference,
    join,
    joined_metadata,
    settings,
    shared_properties,
)
from torchdata_kit.pack.known_clips import KnownClips
from torchdata_kit.pack.report import PackReport, report_on
from torchdata_kit.pack.rows import some_of
from torchdata_kit.pack.shards import Stored
from torchdata_kit.storage.location import Location
from torchdata_kit.tensors import Ints

_logger = logging.getLogger("torchdata_kit")

# New items that do not name one of these were not made with it. They inherit any other setting.
_NOT_INHERITED = ("encoder", "tokenizer", "recipe")


class Appender:
    """What a packer writes to in place of a ``Destination``, when it appends.

    1. Open it before any work, and take the settings that were not given from ``metadata``.
    2. ``check`` the settings of the new items.
    3. Leave out the rows that ``known_clips`` has, and write the others' shards into ``folder``.
    4. ``commit`` these as if they were a pack of their own.

    Where no pack stands, the new items become one.
    """

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self._destination = GrowingDestination(folder)
        self._pack = self._destination.pack

    @property
    def metadata(self) -> Mapping[str, Any]:
        """The standing pack's metadata. New symbols are numbered after those of its ``vocab``."""
        return {} if self._pack is None else self._pack.header.metadata

    @property
    def fields(self) -> Mapping[str, Field]:
        """The standing pack's arrays."""
        return {} if self._pack is None else self._pack.header.fields

    def check(self, kind: str, metadata: Mapping[str, Any]) -> None:
        """Refuse items of another kind, encoder, tokenizer, recipe or other setting."""
        if self._pack is not None:
            theirs = settings(self._pack.header.kind, self.metadata)
            self._check_alike(settings(kind, self._completed(metadata)), theirs, ConfigError)
            self._extended_vocab(metadata.get("vocab", {}))

    def known_clips(self, array: str | None = None) -> KnownClips | None:
        """The ids and clips of the pack, or ``None`` if there is no pack yet.

        ``array`` names the array that is the clip. By default it is the one of the pack's kind.
        """
        if self._pack is None:
            return None
        kind = self._pack.header.kind
        return KnownClips(self._pack, array or ("codes" if kind == "codec" else kind), self.folder)

    def watching_rivals(self) -> AbstractContextManager[None]:
        """See ``Destination.watching_rivals``."""
        return self._destination.watching_rivals()

    def commit(
        self, kind: str, metadata: Mapping[str, Any], stored: Stored, index: pa.Table
    ) -> PackReport:
        """Add the new items, of which there may be none, and report on the whole pack.

        ``index`` has only their rows. Its positions start at 0, and so do its shard numbers.
        """
        self.check(kind, metadata)
        if not len(index):
            if self._pack is None:
                raise DataError(f"No pack was written at {self.folder}: the source has no items.")
            self._destination.keep(self._pack.header)
            return report_on(self.folder, self._pack.header, self._pack.table, was_grown=True)
        if (old := self._pack) is not None:
            stored, index = self._with_missing_arrays(old, stored, index)
            shards = tuple(stored.shards)
            own = self._completed(metadata)
            header = replace(old.header, metadata=own, fields=stored.fields, shards=shards)
            new = PackIndex(header, index)
            self._check_alike(shared_properties(new), shared_properties(old), DataError)
            stored, index = join([self.folder, "the source"], [old, new])
            self._check_texts(old, new, metadata.get("vocab"))
            vocab = self._extended_vocab(metadata.get("vocab", {}))
            metadata = joined_metadata([self.metadata, own]) | ({"vocab": vocab} if vocab else {})
        header = self._destination.commit(kind, metadata, stored, index)
        return report_on(self.folder, header, index, was_grown=old is not None)

    def _completed(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """The new items' metadata, with what they inherit from the pack."""
        return {**self.metadata, **dict.fromkeys(_NOT_INHERITED), **metadata}

    def _check_alike(
        self, ours: Mapping[str, Any], theirs: Mapping[str, Any], error: type[Exception]
    ) -> None:
        if difference := first_difference({**ours, "vocab": None}, {**theirs, "vocab": None}):
            key, how = difference
            raise error(
                f"The new items and {self.folder} differ in their {key}: {how}. Append with the "
                f"pack's {key}, or write a pack of their own."
            )

    def _extended_vocab(self, new: Mapping[str, int]) -> dict[str, int]:
        """The pack's vocabulary with the new items' symbols, if no symbol or id changes meaning."""
        vocab = dict(self.metadata.get("vocab", {}))
        symbols = {id: symbol for symbol, id in self.metadata.get("vocab", {}).items()}
        for symbol, id in new.items():
            is_new = symbol not in vocab
            if vocab.setdefault(symbol, id) != id or (is_new and id in symbols):
                theirs = f"that id to {symbols[id]!r}" if is_new else f"it the id {vocab[symbol]}"
                raise DataError(
                    f"The new items give {symbol!r} the id {id}, but {self.folder} gives {theirs}. "
                    'Pass a vocab= that extends Pack(dest).metadata["vocab"].'
                )
        return vocab

    def _check_texts(self, old: PackIndex, new: PackIndex, new_vocab: object) -> None:
        """Ids that came without a vocabulary must not be read as the symbols of the other side."""
        has_texts = old.lengths("text").any() and new.lengths("text").any()
        if has_texts and bool(self.metadata.get("vocab")) != bool(new_vocab):
            forms = ("symbols", "ids") if new_vocab else ("ids", "symbols")
            raise DataError(
                f"The new items' texts are {forms[0]}, but those of {self.folder} were {forms[1]}. "
                f"Give the new texts as {forms[1]}."
            )

    def _with_missing_arrays(
        self, old: PackIndex, stored: Stored, index: pa.Table
    ) -> tuple[Stored, pa.Table]:
        """Give the new rows an empty array for each one that only the pack has."""
        fields = {n: field for n, field in old.header.fields.items() if n not in stored.fields}
        if not fields:
            return stored, index
        _logger.warning(
            "The new items lack these arrays of %s, which stay empty for them: %s. "
            "Fill them with add_columns(pack, rows, overwrite=True), with a row for each new item.",
            *(self.folder, some_of(fields)),
        )
        empty = {n: np.empty(_empty_shape(old.shapes(n)), f.dtype) for n, f in fields.items()}
        return with_arrays(self.folder, stored, index, [empty], np.zeros(len(index), np.int64))


def _empty_shape(shapes: Ints) -> tuple[int, ...]:
    """The shape of an empty array that can be padded into a batch with arrays of these shapes.

    It is 0 on the axes where they differ, such as the first of ``[tokens, 512]``. If they are all
    alike, it is 0 on the last axis.
    """
    differs = (shapes != shapes[0]).any(0)
    differs[-1] |= not differs.any()
    return tuple(np.where(differs, 0, shapes[0]).tolist())
