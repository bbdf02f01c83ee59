"""What the keys of a record ``{"id", "codes", "text", "split", ...}`` mean."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from torchdata_kit.codec.limits import check_range
from torchdata_kit.corpora.records import RecordReader
from torchdata_kit.corpora.token_files import DROPPED_SYMBOLS
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.rows import repeated, some_of
from torchdata_kit.tensors import Ints, to_numpy


class CodecRecords(RecordReader):
    """A clip has ``codes`` and ``text``. Without a ``vocab``, it numbers symbols as they come.

    It numbers them after those of ``extends``, the vocabulary of a pack that is appended to.
    """

    own_keys = ("id", "codes", "text", "split")

    def __init__(
        self,
        vocab: dict[str, int] | None = None,
        n_codes: int | None = None,
        extends: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        self.vocab = {} if vocab is None else vocab
        self._is_fixed = vocab is not None
        self._extends = extends or {}
        self._n_codes = n_codes
        self._text_form: str | None = None

    def rows(self) -> pa.Table:
        rows = super().rows()
        if ids := repeated(rows["id"]):
            raise DataError(f"These ids are repeated: {some_of(ids)}. Each record needs its own.")
        return rows

    def _row(
        self, record: Mapping[str, Any], columns: dict[str, Any], number: int
    ) -> tuple[Any, Any, dict[str, Any]]:
        if "id" not in record:
            raise DataError(
                f'Record {number} must be a dict with an "id", but has the keys {list(record)}.'
            )
        return record["id"], "train" if record.get("split") is None else record["split"], columns

    def _main_arrays(self, record: Mapping[str, Any], name: str) -> Mapping[str, Any]:
        codes = as_codes(record.get("codes"))
        if not codes.size:
            raise DataError(f"the codes are empty, of shape {list(codes.shape)}.")
        check_range(codes, self._n_codes, "the code", "audio_vocab_size")
        return {"codes": codes, "text": self._text(record.get("text"), name)}

    def _text(self, text: Any, name: str) -> Ints:
        if isinstance(text, (str, bytes)):
            raise DataError(
                "text must be a list of symbols or of ids, but is one string. Split it "
                "with list(text) or text.split(), or keep it as a column under another name."
            )
        is_listed = isinstance(text, (list, tuple, np.ndarray)) and np.ndim(text[:1]) == 1
        if is_listed and len(text) and all(isinstance(symbol, str) for symbol in text):
            self._note_form("symbols", name)
            symbols = [str(symbol) for symbol in text if symbol not in DROPPED_SYMBOLS]
            if new := [symbol for symbol in symbols if symbol not in self.vocab]:
                if self._is_fixed:
                    raise DataError(f"the symbol {new[0]!r} is not in the vocabulary.")
                self.vocab.update(extended_vocab(self.vocab or self._extends, new))
            return np.array([self.vocab[symbol] for symbol in symbols], np.int64)
        ids = as_text(text)
        check_range(ids, None, "the text id", "")
        if ids.size:
            self._note_form("ids", name)
        return ids

    def _note_form(self, form: str, name: str) -> None:
        self._text_form = self._text_form or form
        if form != self._text_form and not self._is_fixed:
            raise ConfigError(
                f"{name} has {form} as its text, but earlier records have {self._text_form}. "
                "Pass vocab= to say which id each symbol has."
            )


def extended_vocab(vocab: Mapping[str, int], symbols: Iterable[str]) -> dict[str, int]:
    """A vocabulary with those of the symbols that it lacks, numbered after its own."""
    new = dict.fromkeys(symbol for symbol in symbols if symbol not in vocab)
    first = max(vocab.values(), default=-1) + 1
    return {**vocab, **{symbol: id for id, symbol in enumerate(new, first)}}


def as_codes(codes: Any) -> Ints:
    """``[K, T]`` from an array, a tensor or a nested list, which may also be ``[1, K, T]``."""
    if codes is None:
        raise DataError("there are no codes.")
    array = _as_integers(codes, "the codes")
    if array.ndim == 3 and len(array) == 1:
        return np.asarray(array[0])
    if array.ndim != 2:
        raise DataError(f"the codes must be [codebooks, frames], not {list(array.shape)}.")
    return array


def as_text(text: Any) -> Ints:
    """Text ids as an int64 array ``[N]``. ``None`` gives an empty one."""
    array = _as_integers([] if text is None else text, "the text ids")
    if array.ndim != 1:
        raise DataError(f"the text must be one list of ids, not {list(array.shape)}.")
    return array


def _as_integers(values: Any, what: str) -> Ints:
    try:
        array = to_numpy(values)
        if array.dtype == object:  # As pandas and Arrow hand over nested lists.
            array = np.array(array.tolist())
    except ValueError:
        sizes = sorted({len(row) for row in values if hasattr(row, "__len__")})
        raise DataError(f"{what} are ragged: their rows have the lengths {sizes}.") from None
    if array.size and array.dtype.kind not in "iu":
        raise DataError(f"{what} must be integers, but are {array.dtype}.")
    return array.astype(np.int64, copy=False)
