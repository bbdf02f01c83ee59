"""The base of both datasets: from indices to records, and from records to one built batch."""

import copy
import logging
import operator
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from torch.utils.data import Dataset

from torchdata_kit.batching.batch import BatchCollate, BuiltBatch, Item
from torchdata_kit.batching.columns import (
    Strings,
    collate_columns,
    item_value,
    without_null_numbers,
)
from torchdata_kit.batching.fingerprints import Fingerprints, digest
from torchdata_kit.batching.keys import Keys, epoch_keys, generator
from torchdata_kit.batching.neighbours import ByLength
from torchdata_kit.batching.selection import Selection, chosen_items
from torchdata_kit.batching.source import Reading, Record, Rows, Source
from torchdata_kit.batching.transforms import LongerItemError, Transform, check_function
from torchdata_kit.errors import ConfigError, DataError, require_choice, require_int, with_advice
from torchdata_kit.pack.format import split_name
from torchdata_kit.tables.cells import values_at

if TYPE_CHECKING:
    import pandas as pd

Self = TypeVar("Self", bound="BatchedDataset")

_logger = logging.getLogger("torchdata_kit")
_MAX_FAILURES = 100
_EVALUATION = re.compile("valid|val(?![a-z])|test|dev|eval", re.IGNORECASE)


class BatchedDataset(Dataset[Item], ABC):
    """A map-style dataset that builds whole batches.

    A subclass calls ``__init__`` with the shared settings, opens its sources, hands them to
    ``_use``, and sets ``collate``. Its ``cached_property`` values are dropped by ``select``.
    """

    collate: BatchCollate

    def __init__(
        self,
        split: str | None,
        columns: Sequence[str],
        transform: Transform | None,
        seed: int,
        on_error: str,
    ) -> None:
        if split is not None and not isinstance(split, str):
            raise ConfigError(f'split must be a name such as "train", but is {split!r}.')
        check_function("transform", transform, "record")
        self._split = split and split_name(split)
        self._is_training = not _EVALUATION.match(self._split or "")
        names = [columns] if isinstance(columns, str) else () if columns is None else columns
        self._columns = list(dict.fromkeys(names))
        self._transform = transform
        self._needs_all_columns = transform is not None
        self._seed = require_int("seed", seed)
        self._skips = require_choice("on_error", on_error, ("raise", "skip")) == "skip"
        self._logged: set[str] = set()

    def __init_subclass__(cls) -> None:
        # DataLoader prefers __getitems__, and would silently bypass a user's own __getitem__.
        if "__getitem__" in vars(cls) and "__getitems__" not in vars(cls):
            cls.__getitems__ = None  # type: ignore[assignment]

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The most columns that each item can need in a batch."""
        return read_only(self._widths(self.frames))

    @cached_property
    def frames(self) -> NDArray[np.int64]:
        """Each item's stored number of frames."""
        return read_only(self._selection.gather(lambda source, rows: source.frames(rows)))

    @property
    def groups(self) -> NDArray[np.int64]:
        """Each item's position in the list of sources."""
        return read_only(self._selection.groups)

    @cached_property
    def ids(self) -> Sequence[str]:
        """Each item's id."""
        return Strings(self._selection.table(["id"])["id"])

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per item, with all its columns."""
        return self._selection.table().to_pandas()

    def ordered_indices(self) -> NDArray[np.int64]:
        """Indices, shortest item first."""
        return np.argsort(self.frames, kind="stable")

    def select(self: Self, mask_or_indices: Any) -> Self:
        """A dataset of these items only. Each gives what it gives here."""
        selected = copy.copy(self)
        selected._selection = self._selection.take(chosen_items(mask_or_indices, len(self)))
        return selected

    def __len__(self) -> int:
        return len(self._selection)

    def __getitem__(self, index: int) -> Item:
        return self._batch([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Item]:
        return self._batch(indices)

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))

    def __getstate__(self) -> dict[str, Any]:
        cached = [
            n for n in vars(self) if isinstance(getattr(type(self), n, None), cached_property)
        ]
        return {**{k: v for k, v in vars(self).items() if k not in cached}, "_logged": set()}

    def __repr__(self) -> str:
        sources = self._selection.sources
        names = sources[0].name if len(sources) == 1 else f"{len(sources)} sources"
        facts = [f"{len(self):,} items"]
        if (seconds := self._seconds()) is not None:
            facts.append(f"{seconds / 3600:,.2f} hours")
        removed = sum((Counter(source.removed) for source in sources), Counter[str]())
        filters = ", ".join(f"{count:,} {why}" for why, count in removed.items()) or "none"
        split = f", {self._split}" if self._split else ""
        return f"{type(self).__name__}({names}{split}: {', '.join(facts)}; removed: {filters})"

    @abstractmethod
    def _widths(self, frames: NDArray[np.int64]) -> NDArray[np.int64]:
        """The most columns that items of these frame counts can need."""

    @abstractmethod
    def _seconds(self) -> float | None:
        """How long all items last together, if that is known."""

    @abstractmethod
    def _editable(self, record: Record) -> Record:
        """Writable copies of a record's main arrays, in the dtypes that users are promised."""

    @abstractmethod
    def _accept(self, record: Record, stored: Record) -> Record:
        """Check and normalise what a transform made of ``stored``, or raise a ``DataError``."""

    @abstractmethod
    def _build(
        self, records: list[Record], keys: Keys
    ) -> tuple[dict[str, Any], Callable[[], list[Item]]]:
        """The batch that ``collate`` would give, and a function that makes its items."""

    def _use(self, sources: Sequence[Source]) -> None:
        """Take the filtered sources."""
        for source in sources:
            source.table = without_null_numbers(source.table)
            known = [*source.table.column_names, *source.arrays]
            if missing := [name for name in self._columns if name not in known]:
                raise ConfigError(f"{source.name} has no column {missing[0]!r}, only {known}.")
        self._selection = Selection.of(sources, self._seed)
        pa.default_memory_pool().release_unused()

    def _batch(self, indices: Sequence[int]) -> BuiltBatch:
        if len(indices) and isinstance(indices[0], list):
            raise ConfigError("An index is a list. Pass a batch sampler as batch_sampler=.")
        items = np.fromiter(map(operator.index, indices), np.int64, len(indices))
        if not len(items):
            raise ConfigError("A batch needs at least one index.")
        turns = epoch_keys(indices, self._is_training)
        records, keys = self._load(items, turns)
        if not records:
            records, keys = self._stand_in(int(items[0]), turns[:1])
        return self._assemble(records, keys)

    def _assemble(self, records: list[Record], keys: Keys) -> BuiltBatch:
        tensors, make_items = self._build(records, keys)
        names = [name for name in self._columns if name not in self.collate._keys]
        if not names:
            return BuiltBatch.of(tensors, self.collate, len(records), make_items)

        def with_columns() -> list[Item]:
            return [
                {**item, **{name: item_value(record[name]) for name in names}}
                for item, record in zip(make_items(), records, strict=True)
            ]

        tensors.update(collate_columns(records, names))
        return BuiltBatch.of(tensors, self.collate, len(records), with_columns)

    def _load(self, items: Rows, turns: Keys) -> tuple[list[Record], Keys]:
        """The records of the items that can be used, and their keys."""
        keys = self._selection.keys[items] ^ turns
        readings = self._selection.read(items, self._read)
        if self._transform is not None:
            readings = list(map(self._transformed, items, readings, keys))
        records = [reading for reading in readings if type(reading) is dict]
        if len(records) == len(readings):
            return records, keys
        for item, reading in zip(items, readings, strict=True):
            if isinstance(reading, DataError):
                self._report(f"{self._selection.describe(item)}: {reading}")
        return records, keys[[type(reading) is dict for reading in readings]]

    def _read(self, source: Source, rows: Rows) -> Sequence[Reading]:
        if not self._columns and not self._needs_all_columns:
            return source.read(rows, ())
        names = self._columns
        if self._needs_all_columns:
            names = [*source.table.column_names, *source.arrays]
        readings = source.read(rows, [name for name in names if name in source.arrays])
        for name in (name for name in names if name not in source.arrays):
            for reading, value in zip(readings, values_at(source.table[name], rows), strict=True):
                if type(reading) is dict:
                    reading.setdefault(name, value)
        return readings

    def _transformed(self, item: int, stored: Reading, key: int) -> Reading:
        if self._transform is None or not isinstance(stored, dict):
            return stored
        record = self._transform({**stored, **self._editable(stored)}, generator(key, "transform"))
        if not isinstance(record, Mapping):
            raise ConfigError(f"transform must return the record, but returned {record!r:.80}.")
        try:
            return {
                **{name: stored[name] for name in self._columns},
                **self._accept(dict(record), stored),
            }
        except LongerItemError as error:
            raise DataError(f"{self._selection.describe(item)}: {error}") from None
        except DataError as error:
            return DataError(f"after the transform, {error}")

    def _report(self, fault: str) -> None:
        if not self._skips:
            raise with_advice(fault)
        if fault not in self._logged:
            self._logged.add(fault)
            _logger.warning("Skipped a bad item. %s", fault)

    def _stand_in(self, item: int, turn: Keys) -> tuple[list[Record], Keys]:
        """The nearest usable item by length: an empty batch would hang the other ranks."""
        for candidate in self._by_length.nearest(item % len(self), _MAX_FAILURES - 1):
            records, keys = self._load(np.array([candidate]), turn)
            if records:
                return records, keys
        raise DataError(
            f"{self._selection.describe(item)} cannot be used, and neither can the items nearest "
            f"to it in length: {min(len(self), _MAX_FAILURES)} failures in a row. Check the "
            "filters, and list the bad items with `torchdata-kit check`."
        )

    @cached_property
    def _by_length(self) -> ByLength:
        return ByLength(self.lengths)


def read_only(values: NDArray[Any]) -> NDArray[Any]:
    """A view that a user cannot change by accident."""
    view = values.view()
    view.flags.writeable = False
    return view


def fingerprints_of(dataset: BatchedDataset) -> Fingerprints:
    """What a loader's state remembers of its dataset."""
    sources = [source.name for source in dataset._selection.sources]
    settings = [dataset._seed, getattr(dataset, "config", None)]
    return Fingerprints(*map(digest, (dataset.ids, sources, sorted(sources), settings)))
