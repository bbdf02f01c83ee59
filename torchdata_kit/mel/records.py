"""What the keys of a record with a mel, or with audio, mean."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from torchdata_kit.audio.waves import as_float
from torchdata_kit.corpora.item_columns import CAPTIONS, STRUCT_CAPTIONS, item_rows
from torchdata_kit.corpora.listing import Converted
from torchdata_kit.corpora.records import RecordClip, RecordLoader, RecordReader
from torchdata_kit.errors import DataError
from torchdata_kit.mel import npy
from torchdata_kit.pack.index import PackIndex
from torchdata_kit.pack.job import PackJob
from torchdata_kit.pack.shards import Arrays, checked_arrays
from torchdata_kit.tensors import Ints


def known_identities(index: PackIndex, array: str) -> Ints | None:
    """A number for each row of a pack, which is equal for the rows of one clip.

    It is ``None`` unless ``array`` is the pack's only one. Rows of one clip may differ in their
    further arrays, which only a digest of those shows.
    """
    return index.clip_numbers(array) if len(index.header.fields) == 1 else None


class MelRecords(RecordReader):
    """A clip has a ``mel``, or else ``audio`` ``[channels, N]`` and its ``sample_rate`` ``[1]``.

    Records with the same name and arrays are rows of one clip. If the caller knows which those
    are, it gives ``identities``: one number for each record, equal for those of one clip.
    """

    own_keys = ("id", "name", "split", "mel", "audio", "sample_rate")

    def __init__(self, prefers_audio: bool, identities: Ints | None = None) -> None:
        super().__init__()
        self._prefers_audio, self._identities = prefers_audio, identities

    def rows(self) -> pa.Table:
        rows = super().rows()
        if 0 < rows["split"].null_count < len(rows):
            name = rows["id"].filter(rows["split"].is_null())[0].as_py()
            raise DataError(f"Record {name!r} has no split, but others do. Give it one.")
        return item_rows(rows, rows["id"])

    def new_clips(
        self, records: Iterable[Any], job: PackJob, convert: Callable[[Arrays, str], Arrays]
    ) -> Iterator[RecordClip]:
        """Yield the records' clips, less those that the pack which is appended to has already.

        ``convert`` turns a clip's arrays into those that would be stored, to compare them.
        """

        def is_packed(id: str, record: Mapping[str, Any]) -> bool:
            def as_stored() -> Arrays | DataError:
                clip = self._clip(record, {}, f"Record {id!r}")
                return Converted(RecordLoader(), convert).load([clip])[0]

            return job.has(id, None, as_stored)

        return self.clips(records, job.raise_unless_skipping, is_packed if job.fields else None)

    def _row(
        self, record: Mapping[str, Any], columns: dict[str, Any], number: int
    ) -> tuple[Any, Any, dict[str, Any]]:
        for key in columns.keys() & {*CAPTIONS, *STRUCT_CAPTIONS}:
            columns[key] = _caption(columns[key], key, number)
        if "name" in record and "id" in record:
            columns["source_id"] = record["id"]
        return record.get("name", record.get("id", number)), record.get("split"), columns

    def _main_arrays(self, record: Mapping[str, Any], name: str) -> Mapping[str, Any]:
        audio, mel, rate = record.get("audio"), record.get("mel"), record.get("sample_rate")
        if isinstance(inner := audio, Mapping):  # As a Hugging Face dataset gives it.
            audio, rate = inner.get("array"), inner.get("sampling_rate", rate)
        if audio is not None and (mel is None or self._prefers_audio):
            channels = _channels(checked_arrays({"audio": audio}, name)["audio"])
            return {"audio": channels, "sample_rate": [_rate(rate)]}
        if mel is None:
            raise DataError(f"{name} has neither a mel nor audio.")
        mel = checked_arrays({"mel": mel}, name)["mel"]
        if mel.dtype.kind != "f":
            raise DataError(f"the mel holds {mel.dtype} values, not floats.")
        return {"mel": mel.reshape(npy.mel_shape(mel.shape))}

    def _identity(self, clip: RecordClip, number: int) -> Hashable:
        if self._identities is not None:
            return int(self._identities[number])
        shapes = {key: (array.shape, array.dtype.str) for key, array in clip.arrays.items()}
        digest = hashlib.sha256(repr((clip.name, clip.fault, shapes)).encode())
        for array in clip.arrays.values():
            digest.update(array.data)
        return digest.digest()[:16]


def _caption(value: object, key: str, number: int) -> str | None:
    if isinstance(value, (list, tuple, dict, bytes)):
        raise DataError(f"Record {number}: {key} must be text, but is a {type(value).__name__}.")
    return None if value is None or value != value else str(value)


def _channels(audio: Any) -> Any:
    """``[N]``, ``[channels, N]`` or ``[N, channels]`` as ``[channels, N]``."""
    if audio.ndim > 2:
        raise DataError(f"the audio has shape {list(audio.shape)}, but must be [channels, N].")
    audio = np.atleast_2d(as_float(audio))
    return audio if len(audio) <= audio.shape[1] else audio.T


def _rate(rate: Any) -> int:
    if not isinstance(rate, Real) or not 1 < float(rate) < 1e9 or rate % 1:
        raise DataError(f"audio needs its sample_rate in Hz, but that is {rate!r}.")
    return int(float(rate))
