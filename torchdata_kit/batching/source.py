"""Where a dataset's items come from: one split of a pack, or of a corpus of loose files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchdata_kit.batching.columns import without_null_numbers
from torchdata_kit.batching.compiling import kernel
from torchdata_kit.batching.ragged_batch import RaggedBatch, Record, Records
from torchdata_kit.corpora.splits import no_such_split
from torchdata_kit.errors import DataError
from torchdata_kit.pack import ragged
from torchdata_kit.pack.index import OFFSET, SHARD, PackIndex
from torchdata_kit.pack.ragged import Order, Ragged
from torchdata_kit.pack.rows import rows_of_split
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.pack.store import ShardStore
from torchdata_kit.storage.cache.sharing import shared_array, shared_table
from torchdata_kit.tables.cells import values_at
from torchdata_kit.tensors import Ints, compact, narrowest_integer

Report = Callable[[int, str], None]
"""Hears of a bad item's row and the cause. It raises, unless bad items are skipped."""

_LOOSE_ROWS_PER_SHARD = 512
_WIDER = ragged.OFFSET - OFFSET  # How many more columns a `Ragged.table` has than its places.


class Source(ABC):
    """One split of one pack, corpus or manifest.

    A new kind of source subclasses ``PackSource`` or ``FileSource``. Both leave a bad item out of
    what they read, once they have reported it. An outage is raised.

    Attributes:
        main_arrays: the arrays that a kernel takes, each with the order that it expects.
        table: a row for each item of the split: ``id``, and whatever other columns it has.
        positions: each row's place in the split as it was first written. It keys the randomness.
        rows: the rows that pass the filters.
        removed: how many rows each filter removed.
        further_arrays: the other arrays, which ``columns=`` can name.
        notes: what else a dataset's ``repr`` should say.
        digest: tells this source from others, even from one with the same ids.
        store: what reads its shards, if it is a pack.
    """

    main_arrays: ClassVar[Mapping[str, Order]]
    store: ShardStore | None = None

    def __init__(self, name: str, table: pa.Table, positions: NDArray[Any] | None = None) -> None:
        self.name = self.digest = name
        self.table = without_null_numbers(table.combine_chunks())
        self.rows = np.arange(len(table), dtype=narrowest_integer(0, len(table)))
        positions = self.rows if positions is None else positions
        self.positions = positions if positions.itemsize < 8 else compact(positions)
        self.notes: list[str] = []
        self.removed: dict[str, int] = {}
        self.further_arrays: tuple[str, ...] = ()

    @property
    def column_names(self) -> list[str]:
        """All that ``columns=`` can name."""
        return [*self.table.column_names, *self.further_arrays]

    @property
    def shard_count(self) -> int:
        """How many numbers ``shards`` can give."""
        return -(-len(self.table) // _LOOSE_ROWS_PER_SHARD)

    def shards(self, rows: Ints) -> NDArray[Any]:
        """The shard of each of these rows. Of loose files, a run of rows counts as one."""
        return rows // _LOOSE_ROWS_PER_SHARD

    def describe(self, row: int) -> str:
        """The source and the id of a row, for a message."""
        return f"{self.name}, item {self.table['id'][int(row)].as_py()!r}"

    def remove(self, reason: str, unwanted: NDArray[np.bool_]) -> None:
        """Apply a filter, given as one flag for each row of the table."""
        if not unwanted.any():
            return
        is_removed = unwanted[self.rows]
        if count := int(is_removed.sum()):
            self.removed[reason] = self.removed.get(reason, 0) + count
            self.rows = self.rows[~is_removed]

    def known_bad_items(self) -> int:
        """How many of the rows that pass the filters are known to be bad, without reading any."""
        return 0

    @abstractmethod
    def frames(self, rows: Ints) -> NDArray[Any]:
        """How many frames each of these rows has, at most."""

    @abstractmethod
    def read(self, rows: Ints, columns: Sequence[str], report: Report) -> RaggedBatch:
        """The main arrays of these rows, and these columns."""

    @abstractmethod
    def records(self, rows: Ints, columns: Sequence[str], report: Report) -> Records:
        """The same as a dict for each row, which is what a user's function needs."""


class FileSource(Source):
    """Rows whose clips are files of their own. A subclass implements ``_load``."""

    def read(self, rows: Ints, columns: Sequence[str], report: Report) -> RaggedBatch:
        return RaggedBatch.of(self.records(rows, columns, report), self.main_arrays, columns)

    def records(self, rows: Ints, columns: Sequence[str], report: Report) -> Records:
        values = {name: values_at(self.table[name], rows) for name in columns}
        records = {}
        for place, arrays in enumerate(self._load(rows)):
            if isinstance(arrays, DataError):
                report(rows[place], str(arrays))
            elif arrays:
                records[place] = {name: values[name][place] for name in columns} | arrays
        return records

    @abstractmethod
    def _load(self, rows: Ints) -> Sequence[Arrays | DataError]:
        """Each row's arrays, or what is wrong with it. A row that a filter removes has none."""


class PackSource(Source):
    """Rows of a pack. A subclass implements ``_check``, and sets ``needs_scan``.

    The index has each item's shapes and extremes, so it shows which rows can be bad at all.
    ``needs_scan`` has a flag for each row, and only a batch with a flagged row is checked.
    """

    needs_scan: NDArray[np.bool_]
    store: ShardStore

    def __init__(self, name: str, table: pa.Table, index: PackIndex, store: ShardStore) -> None:
        super().__init__(name, table, index.narrow_positions)
        self.digest = index.header.index.digest
        self.store, self._fields = store, index.header.fields
        self._places = {name: index.places(name) for name in self._fields}
        self._orders = {name: field.order for name, field in self._fields.items()}
        self._stored_main = [name for name in self.main_arrays if name in self._fields]
        self.further_arrays = tuple(name for name in self._fields if name not in self.main_arrays)

    @property
    def shard_count(self) -> int:
        return len(self.store.header.shards)

    def shards(self, rows: Ints) -> NDArray[Any]:
        return np.asarray(self._places[self._stored_main[0]][rows, SHARD])

    def share(self) -> None:
        """Keep all that has a value for each row once for the machine, if the pack is large."""
        share = partial(shared_array, self.store.cache)
        self.table = shared_table(self.store.cache, self.table)
        self.positions, self.rows = share(self.positions), share(self.rows)
        self.needs_scan = share(self.needs_scan)
        self._places = {name: share(places) for name, places in self._places.items()}
        self._arrays(np.zeros(0, np.int64), self._stored_main)  # No worker need compile it.

    def known_bad_items(self) -> int:
        return int(self.needs_scan[self.rows].sum())

    def frames(self, rows: Ints) -> NDArray[Any]:
        return self.lengths(self._stored_main[0], rows)

    def lengths(self, array: str, rows: Ints) -> NDArray[Any]:
        """How long the last axis of an array is in these rows, or 0 if there is no such array."""
        if array not in self._places:
            return np.zeros_like(rows)
        return np.asarray(self._places[array][rows, -1])

    def read(self, rows: Ints, columns: Sequence[str], report: Report) -> RaggedBatch:
        batch = self._read_unchecked(rows, columns)
        if not self._may_have_bad_items(rows, batch):
            return batch
        good = []
        for place, record in batch.records().items():
            try:
                self._check(record)
                good.append(place)
            except DataError as error:
                report(rows[place], str(error))
        return batch.take(np.array(good, np.int64))

    def records(self, rows: Ints, columns: Sequence[str], report: Report) -> Records:
        return self.read(rows, columns, report).records()

    def faults(self) -> dict[int, str]:
        """What is wrong with each bad row, whether or not a filter removes it."""
        faults: dict[int, str] = {}
        for row in np.flatnonzero(self.needs_scan):
            self.read(np.array([row]), (), lambda row, cause: faults.update({int(row): cause}))
        return faults

    def _read_unchecked(self, rows: Ints, columns: Sequence[str]) -> RaggedBatch:
        names, values = self._stored_main, {}
        if columns:
            names = names + [name for name in columns if name in self.further_arrays]
        arrays = self._arrays(rows, names)
        for name in columns:
            if name in self.further_arrays:
                dtype = self._fields[name].dtype
                values[name] = [view.astype(dtype) for view in arrays.pop(name).views()]
            else:
                values[name] = values_at(self.table[name], rows)
        return RaggedBatch(_all_places(len(rows)), arrays, values)

    def _arrays(self, rows: Ints, names: Sequence[str]) -> dict[str, Ragged]:
        """These arrays of these rows. Each takes one kernel call if all its shards are mapped."""
        store, arrays, unfinished = self.store, {}, {}
        for name in names:
            places, maps = self._places[name], store.maps[name]
            table = np.empty((len(rows), places.shape[1] + _WIDER), np.int64)
            arrays[name] = Ragged(maps.buffers, table, self._orders[name])
            if not _locate(places, rows, maps.table, table) or store.verifies:
                unfinished[name] = places.take(rows, 0)
        if unfinished:
            store.complete(arrays, unfinished)
        return arrays

    def _may_have_bad_items(self, rows: Ints, batch: RaggedBatch) -> bool:
        return bool(self.needs_scan[rows].any())

    @abstractmethod
    def _check(self, record: Record) -> None:
        """Raise a ``DataError`` if an item's arrays are bad."""


@lru_cache(maxsize=256)
def _all_places(size: int) -> Ints:
    places = np.arange(size)
    places.flags.writeable = False
    return places


@kernel
def _locate(places: NDArray[Any], rows: Ints, shards: Ints, table: Ints) -> bool:
    """Write the ``Ragged.table`` of these rows of ``places``, and say whether all are mapped."""
    are_mapped = True
    for item, row in enumerate(rows):
        if not (0 <= row < len(places) and 0 <= places[row, SHARD] < len(shards)):
            raise IndexError("A row is outside its index, or names a shard that is not there.")
        for column in range(ragged.OFFSET):
            table[item, column] = shards[places[row, SHARD], column]
        for column in range(OFFSET, places.shape[1]):
            table[item, column + _WIDER] = places[row, column]
        are_mapped &= table[item, ragged.ADDRESS] != 0
    return are_mapped


def rows_in_split(splits: pa.ChunkedArray, split: str, where: object) -> Ints:
    """The rows whose ``split`` column says so. None at all is a ``DataError``."""
    if pa.types.is_dictionary(splits.type) and len(splits):
        names = pa.chunked_array([splits.chunk(0).dictionary])
        codes = np.asarray(pa.chunked_array(c.indices.fill_null(-1) for c in splits.chunks))
        return np.flatnonzero(np.isin(codes, rows_in_split(names, split, where), kind="sort"))
    if not len(rows := rows_of_split(splits, split)):
        raise no_such_split(where, split, pc.unique(splits.drop_null()).to_pylist())
    return rows
