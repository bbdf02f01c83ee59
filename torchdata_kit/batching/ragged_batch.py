"""A batch as a source reads it, before it is cropped, masked or padded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from torchdata_kit.pack.ragged import Order, Ragged
from torchdata_kit.tensors import Ints

Record = dict[str, Any]
Records = dict[int, Record]
"""The items that can be used, each under its place in the batch that was asked for."""


@dataclass(slots=True)
class RaggedBatch:
    """The items that can be used, column by column.

    Attributes:
        places: each item's place in the batch that was asked for. Bad items leave gaps.
        arrays: the arrays that a kernel makes the batch from, such as ``codes`` and ``text``.
        columns: a list of values for every other column or array that is wanted.
    """

    places: Ints
    arrays: dict[str, Ragged]
    columns: dict[str, list[Any]]

    @staticmethod
    def of(records: Records, arrays: Mapping[str, Order], columns: Sequence[str]) -> "RaggedBatch":
        """These arrays and columns of some records."""
        listed = list(records.values())
        return RaggedBatch(
            np.fromiter(records, np.int64, len(listed)),
            {n: Ragged.of([r[n] for r in listed], order) for n, order in arrays.items() if listed},
            {name: [record[name] for record in listed] for name in columns},
        )

    @staticmethod
    def merge(parts: Sequence["RaggedBatch"]) -> "RaggedBatch":
        """The items of all parts, in the order of their places."""
        parts = [part for part in parts if len(part)] or parts[:1]
        joined = RaggedBatch(
            np.concatenate([part.places for part in parts]),
            {name: Ragged.join([part.arrays[name] for part in parts]) for name in parts[0].arrays},
            {
                name: list(chain(*[part.columns[name] for part in parts]))
                for name in parts[0].columns
            },
        )
        return joined.take(joined.places.argsort())

    def __len__(self) -> int:
        return len(self.places)

    def take(self, items: Ints) -> "RaggedBatch":
        """These items, in this order."""
        listed = items.tolist()
        return RaggedBatch(
            self.places[items],
            {name: each.take(items) for name, each in self.arrays.items()},
            {name: [values[item] for item in listed] for name, values in self.columns.items()},
        )

    def records(self) -> Records:
        """A dict for each item, for a user's function. Its arrays are views of storage."""
        values = {**self.columns, **{name: each.views() for name, each in self.arrays.items()}}
        rows = (dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True))
        return dict(zip(self.places.tolist(), rows, strict=True))
