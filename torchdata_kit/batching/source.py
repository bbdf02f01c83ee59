"""Where a dataset's items come from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.arrays import ArrayReader, compact
from torchdata_kit.pack.format import POSITION
from torchdata_kit.pack.index import item_columns
from torchdata_kit.pack.rows import rows_of_split

Rows = NDArray[np.int64]
Record = dict[str, Any]
Reading = Record | DataError | None
"""A row's arrays; or what is wrong with it; or ``None`` if it turns out to be filtered away."""


class Source(ABC):
    """One split of one pack, corpus or manifest.

    Attributes:
        table: a row per item of the split: ``id``, and whatever other columns it has.
        positions: each row's place in the split as it was first written. It keys the randomness.
        rows: the rows that pass the filters.
        removed: how many rows each filter removed.
        arrays: the further arrays that ``columns=`` can name.
    """

    def __init__(self, name: str, table: pa.Table, positions: NDArray[Any] | None = None) -> None:
        self.name = name
        self.table = table.combine_chunks()
        self.positions = compact(np.arange(len(table)) if positions is None else positions)
        self.rows = compact(np.arange(len(table)))
        self.removed: dict[str, int] = {}
        self.arrays: tuple[str, ...] = ()

    def remove(self, reason: str, unwanted: NDArray[np.bool_]) -> None:
        """Apply a filter, given as one flag for each row of the table."""
        is_removed = unwanted[self.rows]
        if count := int(is_removed.sum()):
            self.removed[reason] = self.removed.get(reason, 0) + count
            self.rows = self.rows[~is_removed]

    @abstractmethod
    def frames(self, rows: Rows) -> NDArray[Any]:
        """How many frames each of these rows has, at most."""

    @abstractmethod
    def read(self, rows: Rows, arrays: Sequence[str]) -> Sequence[Reading]:
        """A fresh dict for each row, with its main arrays and these further ones.

        The arrays may be read-only views in a narrow dtype. An outage is raised, not returned.
        """


class PackSource(Source):
    """Rows of a pack's index. Every record has the ``main`` arrays; the first counts frames.

    The index has each item's shapes and extremes. A subclass marks the rows that these make
    doubtful, and only those are ever scanned.
    """

    def __init__(
        self, name: str, index: pa.Table, reader: ArrayReader, main: Sequence[str]
    ) -> None:
        super().__init__(name, item_columns(reader.header, index), index[POSITION].to_numpy())
        self.reader = reader
        self.main = list(main)
        self.arrays = tuple(field for field in reader.header.fields if field not in main)
        self._is_doubtful: NDArray[np.bool_] | None = None

    def frames(self, rows: Rows) -> NDArray[Any]:
        return self.reader.shapes(self.main[0])[:, -1][rows]

    def read(self, rows: Rows, arrays: Sequence[str]) -> list[Reading]:
        first, *others = names = [*self.main, *arrays]
        columns = self.reader.read(rows, names)
        records: list[Any] = [{first: array} for array in columns[0]]
        for name, column in zip(others, columns[1:], strict=True):
            if name in arrays:
                column = [array.astype(self.reader.header.fields[name].dtype) for array in column]
            for record, array in zip(records, column, strict=True):
                record[name] = array
        if self._is_doubtful is not None:
            for number in np.flatnonzero(self._is_doubtful[rows]):
                try:
                    self._check(records[number])
                except DataError as error:
                    records[number] = error
        return records

    def faults(self) -> dict[int, str]:
        """What is wrong with each bad row, filtered or not."""
        rows = np.flatnonzero([] if self._is_doubtful is None else self._is_doubtful)
        readings = ((row, self.read(np.array([row]), ())[0]) for row in rows.tolist())
        return {row: str(reading) for row, reading in readings if isinstance(reading, DataError)}

    def _doubt(self, is_doubtful: NDArray[np.bool_]) -> None:
        self._is_doubtful = is_doubtful if is_doubtful.any() else None

    @abstractmethod
    def _check(self, record: Record) -> None:
        """Raise a ``DataError`` if a doubtful row's arrays are bad."""


def split_of(table: pa.Table, split: str, where: object) -> pa.Table:
    """The rows whose ``split`` column says so. None at all is a ``DataError``."""
    rows = rows_of_split(table["split"], split)
    if not len(rows):
        raise no_such_split(where, split, pc.unique(table["split"].drop_null()).to_pylist())
    return table if len(rows) == len(table) else table.take(rows)


def no_such_split(where: object, split: str, found: Sequence[str]) -> DataError:
    """The error for a split that a source does not have."""
    others = f"Its splits are: {', '.join(found)}." if found else "It has no splits."
    return DataError(f"{where} has no items in the split {split!r}. {others}")


def as_sources(source: Any) -> list[Any]:
    """The ``source`` argument as a list of sources. A list of records is one source."""
    if not isinstance(source, (list, tuple)) or (source and isinstance(source[0], Mapping)):
        return [source]
    if not source:
        raise ConfigError("source is an empty list. Give at least one source, or one record.")
    return list(source)
