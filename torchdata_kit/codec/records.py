"""Records ``{"id", "codes", "text", "split", ...}``, checked and turned into rows and arrays."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from torchdata_kit.codec.limits import check_range
from torchdata_kit.corpora.token_files import DROPPED_SYMBOLS
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.rows import RowBuffer, repeated, some_of
from torchdata_kit.pack.shards import Arrays, checked_arrays
from torchdata_kit.tensors import is_tensor, to_numpy

_OWN_KEYS = ("id", "codes", "text", "split")


class RecordReader:
    """Reads records once, in order. Without a vocabulary, it numbers symbols as it meets them."""

    def __init__(self, vocab: dict[str, int] | None = None, n_codes: int | None = None) -> None:
        self.vocab = {} if vocab is None else vocab
        self._is_fixed = vocab is not None
        self._n_codes = n_codes
        self._rows = RowBuffer()
        self._text_form: str | None = None

    def read(self, records: Iterable[Any]) -> Iterator[tuple[str, Arrays | DataError]]:
        """Each record's id, and its arrays or what is wrong with them."""
        if isinstance(records, Mapping) or not (
            isinstance(records, Iterable) or hasattr(records, "__getitem__")
        ):
            raise ConfigError(
                "source must be a pack, a corpus or an iterable of records, "
                f"but is a {type(records).__name__}."
            )
        for number, record in enumerate(records):
            if not isinstance(record, Mapping) or "id" not in record:
                found = f"the keys {list(record)}" if isinstance(record, Mapping) else type(record)
                raise DataError(f'Record {number} must be a dict with an "id", but has {found}.')
            extras = {key: value for key, value in record.items() if key not in _OWN_KEYS}
            arrays = {key: value for key, value in extras.items() if _is_array(value)}
            columns = {key: value for key, value in extras.items() if key not in arrays}
            split = record.get("split")
            row = self._rows.checked(record["id"], "train" if split is None else split, columns)
            self._rows.append(row)
            where = f"Record {row['id']!r}"
            try:
                yield row["id"], self._arrays(record, arrays, where)
            except DataError as error:
                yield row["id"], error

    def rows(self) -> pa.Table:
        """A row for each record that was read, bad ones included."""
        rows = self._rows.table()
        if ids := repeated(rows["id"]):
            raise DataError(f"These ids are repeated: {some_of(ids)}. Each record needs its own.")
        return rows

    def _arrays(self, record: Mapping[str, Any], further: Mapping[str, Any], where: str) -> Arrays:
        codes = as_codes(record.get("codes"), f"{where}: ")
        if not codes.size:
            raise DataError(f"{where}: the codes are empty, of shape {list(codes.shape)}.")
        check_range(codes, self._n_codes, f"{where}: the code", "audio_vocab_size")
        arrays = checked_arrays({**further, "codes": codes}, where)
        # Copies, since a generator may reuse its buffers while these wait for their shard.
        arrays = {name: array.copy() for name, array in arrays.items()}
        return {**arrays, "text": self._text(record.get("text"), where)}

    def _text(self, text: Any, where: str) -> NDArray[np.int64]:
        if isinstance(text, (str, bytes)):
            raise DataError(
                f"{where}: text must be a list of symbols or of ids, but is one string. Split it "
                "with list(text) or text.split(), or keep it as a column under another name."
            )
        is_listed = isinstance(text, (list, tuple, np.ndarray)) and np.ndim(text[:1]) == 1
        if is_listed and len(text) and all(isinstance(symbol, str) for symbol in text):
            self._note_form("symbols", where)
            symbols = [str(symbol) for symbol in text if symbol not in DROPPED_SYMBOLS]
            for symbol in symbols:
                if self._is_fixed and symbol not in self.vocab:
                    raise DataError(f"{where}: the symbol {symbol!r} is not in the vocabulary.")
                self.vocab.setdefault(symbol, len(self.vocab))
            return np.array([self.vocab[symbol] for symbol in symbols], np.int64)
        ids = as_text(text, f"{where}: ")
        check_range(ids, None, f"{where}: the text id", "")
        if ids.size:
            self._note_form("ids", where)
        return ids.copy()

    def _note_form(self, form: str, where: str) -> None:
        self._text_form = self._text_form or form
        if form != self._text_form and not self._is_fixed:
            raise ConfigError(
                f"{where} has {form} as its text, but earlier records have {self._text_form}. "
                "Pass vocab= to say which id each symbol has."
            )


def as_codes(codes: Any, where: str = "") -> NDArray[np.int64]:
    """``[K, T]`` from an array, a tensor or a nested list, which may also be ``[1, K, T]``."""
    if codes is None:
        raise DataError(f"{where}there are no codes.")
    array = _as_integers(codes, f"{where}the codes")
    if array.ndim == 3 and len(array) == 1:
        return np.asarray(array[0])
    if array.ndim != 2:
        raise DataError(f"{where}the codes must be [codebooks, frames], not {list(array.shape)}.")
    return array


def as_text(text: Any, where: str = "") -> NDArray[np.int64]:
    """``[N]`` from ids, or from ``None``."""
    array = _as_integers([] if text is None else text, f"{where}the text ids")
    if array.ndim != 1:
        raise DataError(f"{where}the text must be one list of ids, not {list(array.shape)}.")
    return array


def _as_integers(values: Any, what: str) -> NDArray[np.int64]:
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


def _is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biuf"
    return is_tensor(value) and value.ndim > 0
