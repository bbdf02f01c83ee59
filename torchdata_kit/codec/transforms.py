"""A user's ``transform`` and ``spans`` functions, on records of codes and text."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from torchdata_kit.batching.keys import generator
from torchdata_kit.batching.ragged_batch import Record
from torchdata_kit.batching.transforms import LongerItemError, RecordFunctions
from torchdata_kit.codec.limits import Limits
from torchdata_kit.codec.records import as_codes, as_text
from torchdata_kit.codec.spans import checked_spans
from torchdata_kit.errors import DataError

SpanFunction = Callable[[Record, np.random.Generator], Iterable[tuple[int, int]]]

SPANS = "pack.spans"
"""The column in which a user's spans reach the dataset. No column of a pack has such a name."""


@dataclass(frozen=True)
class CodecFunctions(RecordFunctions):
    """``max_text`` is the most text ids that a batch has room for, if it has a fixed width."""

    limits: Limits
    max_text: int | None = None
    spans: SpanFunction | None = None
    max_spans: int = 0

    def editable(self, record: Record) -> Record:
        arrays = {"codes": record["codes"][: self.limits.n_codebooks], "text": record["text"]}
        return {name: np.array(array, np.int64, order="C") for name, array in arrays.items()}

    def accepted(self, record: Record, stored: Record) -> Record:
        codes, text = as_codes(record.get("codes")), as_text(record.get("text"))
        if codes.shape[1] > stored["codes"].shape[1]:
            raise LongerItemError(stored["codes"].shape[1], codes.shape[1])
        if self.max_text is not None and len(text) > self.max_text:
            raise LongerItemError(len(stored["text"]), len(text))
        self.limits.check_text(text)
        return record | {"codes": self.limits.checked_codes(codes), "text": text}

    def finished(self, record: Record, key: int) -> Record:
        if self.spans is None:
            return record
        spans = self.spans(record | self.editable(record), generator(key, "spans"))
        try:
            return record | {SPANS: checked_spans(spans, record["codes"].shape[1], self.max_spans)}
        except DataError as error:
            raise DataError(f"spans= gave item {record.get('id')!r} bad spans. {error}") from None

    @property
    def added_columns(self) -> tuple[str, ...]:
        return () if self.spans is None else (SPANS,)
