"""Records, which are dicts that a user's code makes, as the rows and clips of a pack."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchdata_kit.corpora.splits import VALIDATION_FROM_TRAIN
from torchdata_kit.errors import DataError
from torchdata_kit.pack.index import PackIndex
from torchdata_kit.pack.job import PackJob
from torchdata_kit.pack.rows import RowBuffer
from torchdata_kit.pack.shards import Arrays, checked_arrays, is_array_value
from torchdata_kit.storage.location import Location
from torchdata_kit.tensors import Ints


class RecordClip(NamedTuple):
    """A copy of a record's arrays, or else what is wrong with them."""

    name: str
    arrays: Arrays
    fault: str = ""


class RecordLoader:
    """The ``Loader`` of records, whose arrays are in memory already."""

    def load(self, clips: Sequence[RecordClip]) -> list[Arrays | DataError]:
        return [DataError(clip.fault) if clip.fault else clip.arrays for clip in clips]

    def files(self, clip: RecordClip) -> Iterable[Location]:
        return ()

    def name(self, clip: RecordClip) -> str:
        return clip.name


class RecordReader(ABC):
    """Reads records once, in order. It hands their clips on, and keeps their rows.

    A subclass lists its ``own_keys``, and says what they mean in ``_row`` and ``_main_arrays``.
    A record's other arrays and tensors become further arrays, and its other values columns.
    """

    own_keys: tuple[str, ...]

    def __init__(self) -> None:
        self._rows = RowBuffer()
        self._clip_numbers: list[int] = []
        self._left_out: list[int] = []

    def clips(
        self,
        records: Iterable[Any],
        report: Callable[[str], None],
        is_packed: Callable[[str, Mapping[str, Any]], bool] | None = None,
    ) -> Iterator[RecordClip]:
        """Yield each clip once, bad ones too. ``report`` first hears of each fault.

        A record for which ``is_packed(id, record)`` holds gets neither a clip nor a row.
        """
        numbers: dict[Hashable, int] = {}
        count = 0
        for number, record in enumerate(records):
            if not isinstance(record, Mapping):
                raise DataError(f"Record {number} is a {type(record).__name__}, not a dict.")
            others = {key: value for key, value in record.items() if key not in self.own_keys}
            further = {key: others.pop(key) for key in list(others) if is_array_value(others[key])}
            row = self._rows.checked(*self._row(record, others, number))
            if is_packed and is_packed(row["id"], record):
                self._left_out.append(number)
                continue
            self._rows.append(row)
            clip = self._clip(record, further, f"Record {row['id']!r}")
            identity = self._identity(clip, number)
            self._clip_numbers.append(
                count if identity is None else numbers.setdefault(identity, count)
            )
            if self._clip_numbers[-1] == count:
                count += 1
                if clip.fault:
                    report(clip.fault)
                yield clip

    def rows(self) -> pa.Table:
        """A row for each record that was read, bad ones included."""
        return self._rows.table()

    def clip_numbers(self) -> Ints:
        """For each row, which of the clips that were yielded is its own."""
        return np.array(self._clip_numbers, np.int64)

    def record_numbers(self) -> Ints:
        """For each row, which of the records it was made of."""
        return np.delete(np.arange(len(self._clip_numbers) + len(self._left_out)), self._left_out)

    @abstractmethod
    def _row(
        self, record: Mapping[str, Any], columns: dict[str, Any], number: int
    ) -> tuple[Any, Any, dict[str, Any]]:
        """The id, the split and the columns of the record with this number."""

    @abstractmethod
    def _main_arrays(self, record: Mapping[str, Any], name: str) -> Mapping[str, Any]:
        """The arrays of the record's own keys. A ``DataError`` makes it a bad item."""

    def _identity(self, clip: RecordClip, number: int) -> Hashable:
        """A value that the records of one clip share, or ``None`` if no record shares its clip."""
        return None

    def _clip(self, record: Mapping[str, Any], further: Mapping[str, Any], name: str) -> RecordClip:
        try:
            further = further and checked_arrays(further, name)
            arrays = checked_arrays({**further, **self._main_arrays(record, name)}, name)
        except DataError as error:
            fault = str(error)
            return RecordClip(name, {}, fault if fault.startswith(name) else f"{name}: {fault}")
        # They are copied, since a generator may fill its buffers again while these wait.
        return RecordClip(name, {key: np.array(each, order="C") for key, each in arrays.items()})


def carried_metadata(job: PackJob, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """What a new pack keeps of its source pack's metadata. One that is appended to has its own."""
    if VALIDATION_FROM_TRAIN in metadata and not job.fields:
        return {VALIDATION_FROM_TRAIN: metadata[VALIDATION_FROM_TRAIN]}
    return {}


def carried_over(
    job: PackJob, pack: PackIndex, reader: RecordReader, rows: pa.Table
) -> tuple[pa.Table, Ints | None]:
    """The rows and positions of a pack that is packed again, with what its records do not show.

    Positions decide the splits and the randomness. Appended items get new ones.
    """
    numbers = reader.record_numbers()
    for name, column in pack.private_columns().items():
        rows = rows.append_column(name, column.take(numbers))
    return rows, None if job.fields else pack.positions[numbers]
