"""Records with a mel or with audio, as the rows and clips of a pack."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchdata_kit.audio.waves import as_float, mono
from torchdata_kit.corpora.item_columns import CAPTIONS, STRUCT_CAPTIONS, item_rows
from torchdata_kit.corpora.paths import Rows
from torchdata_kit.errors import DataError
from torchdata_kit.mel import npy
from torchdata_kit.mel.clips import ClipReader
from torchdata_kit.pack.rows import RowBuffer
from torchdata_kit.pack.shards import Arrays, checked_arrays
from torchdata_kit.tensors import is_tensor

_NOT_COLUMNS = ("id", "name", "split", "mel", "audio", "sample_rate")


class RecordClip(NamedTuple):
    """A copy of a record's arrays: ``mel``, or ``audio`` ``[channels, N]``, and any others."""

    name: str
    arrays: Arrays
    sample_rate: int = 0
    fault: str = ""

    def __str__(self) -> str:
        return f"Record {self.name!r}"

    def load(self, reader: ClipReader) -> Arrays:
        """The arrays to store."""
        if self.fault:
            raise DataError(self.fault)
        arrays = dict(self.arrays)
        try:
            if "mel" in arrays:
                return {**arrays, "mel": reader.checked(arrays["mel"])}
            wave = mono(arrays.pop("audio"), self.sample_rate, reader.required_recipe().sample_rate)
            return {**arrays, "mel": reader.mel_of(wave)}
        except DataError as error:
            raise DataError(f"{self}: {error}") from None


class Records:
    """Yields each clip once, and gathers the rows as it goes.

    ``identities``, where they are known, are equal for the records of one clip.
    """

    def __init__(
        self, records: Iterable[Any], has_recipe: bool, identities: Rows | None = None
    ) -> None:
        self.clip_numbers: list[int] = []
        self._records, self._has_recipe, self._identities = records, has_recipe, identities
        self._rows = RowBuffer()

    def __iter__(self) -> Iterator[RecordClip]:
        numbers: dict[object, int] = {}
        for position, record in enumerate(self._records):
            if not isinstance(record, Mapping):
                raise DataError(f"Record {position} is a {type(record).__name__}, not a dict.")
            others = {key: value for key, value in record.items() if key not in _NOT_COLUMNS}
            arrays = {key: others.pop(key) for key in list(others) if _is_array(others[key])}
            for key in others.keys() & {*CAPTIONS, *STRUCT_CAPTIONS}:
                others[key] = _caption(others[key], key, position)
            if "name" in record and "id" in record:
                others["source_id"] = record["id"]
            name = record.get("name", record.get("id", position))
            row = self._rows.checked(name, record.get("split"), others)
            self._rows.append(row)

            clip, count = self._clip(row["id"], record, arrays), len(numbers)
            identity = _digest(clip) if self._identities is None else self._identities[position]
            self.clip_numbers.append(numbers.setdefault(identity, count))
            if len(numbers) > count:
                yield clip

    def rows(self) -> pa.Table:
        """The rows of all records, once their clips have been taken."""
        rows = self._rows.table()
        if 0 < rows["split"].null_count < len(rows):
            name = rows["id"].filter(rows["split"].is_null())[0].as_py()
            raise DataError(f"Record {name!r} has no split, but others do. Give it one.")
        return item_rows(rows, rows["id"])

    def _clip(self, name: str, record: Mapping[str, Any], arrays: dict[str, Any]) -> RecordClip:
        where = RecordClip(name, {})
        audio, mel, rate = record.get("audio"), record.get("mel"), record.get("sample_rate")
        if isinstance(inner := audio, Mapping):  # As a Hugging Face dataset gives it.
            audio, rate = inner.get("array"), inner.get("sampling_rate", rate)
        if mel is not None and not self._has_recipe:
            audio = None
        if audio is None and mel is None:
            return where._replace(fault=f"{where} has neither a mel nor audio.")
        main = {"mel": mel} if audio is None else {"audio": audio}
        try:
            checked = checked_arrays({**arrays, **main}, where)
        except DataError as error:
            return where._replace(fault=str(error))
        # Copies, as a generator may fill the same buffer again.
        arrays = {key: np.array(array, order="C") for key, array in checked.items()}
        try:
            if audio is None:
                return RecordClip(name, {**arrays, "mel": _matrix(arrays["mel"])})
            return RecordClip(name, {**arrays, "audio": _channels(arrays["audio"])}, _rate(rate))
        except DataError as error:
            return where._replace(fault=f"{where}: {error}")


def _is_array(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "biuf"
    return is_tensor(value) and value.ndim > 0


def _caption(value: object, key: str, position: int) -> str | None:
    if isinstance(value, (list, tuple, dict, bytes)):
        raise DataError(f"Record {position}: {key} must be text, but is a {type(value).__name__}.")
    return None if value is None or value != value else str(value)


def _matrix(mel: npy.Mel) -> npy.Mel:
    if mel.dtype.kind != "f":
        raise DataError(f"the mel holds {mel.dtype} values, not floats.")
    return mel.reshape(npy.mel_shape(mel.shape))


def _channels(audio: Any) -> Any:
    """``[N]``, ``[channels, N]`` or ``[N, channels]`` as ``[channels, N]``."""
    if audio.ndim > 2:
        raise DataError(f"the audio has shape {list(audio.shape)}, but must be [channels, N].")
    audio = np.atleast_2d(as_float(audio))
    return audio if len(audio) <= audio.shape[1] else np.ascontiguousarray(audio.T)


def _rate(rate: Any) -> int:
    if not isinstance(rate, Real) or not 1 < float(rate) < 1e9 or rate % 1:
        raise DataError(f"audio needs its sample_rate in Hz, but that is {rate!r}.")
    return int(float(rate))


def _digest(clip: RecordClip) -> bytes:
    """Records with the same name and the same arrays are rows of one clip."""
    shapes = {key: (array.shape, array.dtype.str) for key, array in clip.arrays.items()}
    digest = hashlib.sha256(repr((clip.name, clip.sample_rate, clip.fault, shapes)).encode())
    for array in clip.arrays.values():
        digest.update(array.data)
    return digest.digest()[:16]
