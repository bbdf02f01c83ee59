"""Items' ids, splits and columns, gathered into Arrow tables."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from torchdata_kit.errors import DataError
from torchdata_kit.pack.format import split_name
from torchdata_kit.tensors import is_tensor, to_numpy

_CHUNK_ROWS = 4096


class RowBuffer:
    """Takes rows one at a time, and keeps them as Arrow. A column that a row lacks is null."""

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._waiting: list[dict[str, Any]] = []
        self._types: dict[str, pa.DataType] = {}
        self._seen: set[tuple[str, type]] = set()

    def checked(self, id: object, split: object, columns: Mapping[str, Any]) -> dict[str, Any]:
        """A row that ``append`` will take. A column that cannot be stored is refused now."""
        row: dict[str, Any] = {"id": item_id(id), "split": None}
        if split is not None:
            if not isinstance(split, str) or not split.strip():
                raise DataError(f"Item {id!r}: split must be a name, but is {split!r}.")
            row["split"] = split_name(split.strip())
        for name, value in columns.items():
            if is_tensor(value) or isinstance(value, (np.ndarray, np.generic)):
                value = to_numpy(value).tolist()
            row[name] = value
            is_nested = isinstance(value, (list, tuple, dict, set))
            if is_nested or (name, type(value)) not in self._seen:
                scalar = self._checked_value(name, value, id)
                # A copy, as the caller may go on to change a list.
                row[name] = scalar.as_py() if is_nested else value
        return row

    def append(self, row: dict[str, Any]) -> None:
        self._waiting.append(row)
        if len(self._waiting) >= _CHUNK_ROWS:
            self._flush()

    def table(self) -> pa.Table:
        """All rows: ``id``, ``split``, then the other columns."""
        self._flush()
        return join_tables(self._tables)

    def _checked_value(self, name: str, value: object, id: object) -> pa.Scalar:
        try:
            if not isinstance(name, str):
                raise TypeError("its name is not a string")
            if name.startswith("pack."):
                raise ValueError("names that start with 'pack.' are reserved")
            scalar = pa.scalar(value)
            types = (self._types.get(name, pa.null()), scalar.type)
            schemas = [pa.schema([(name, each)]) for each in types]
            self._types[name] = pa.unify_schemas(schemas, promote_options="permissive").types[0]
        except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
            raise DataError(
                f"Item {id!r}: the column {name!r} cannot hold this {type(value).__name__} "
                f"({error}). Give it values of one plain type, or leave it out."
            ) from None
        self._seen.add((name, type(value)))
        return scalar

    def _flush(self) -> None:
        rows, self._waiting = self._waiting, []
        columns = {}
        for name, kind in {"id": pa.string(), "split": pa.string(), **self._types}.items():
            try:
                columns[name] = pa.array([row.get(name) for row in rows], kind)
            except (pa.ArrowException, OverflowError, UnicodeError) as error:
                items = f"{rows[0]['id']!r} to {rows[-1]['id']!r}"
                raise DataError(
                    f"Items {items}: the column {name!r} has a bad value: {error}."
                ) from None
        self._tables.append(pa.table(columns))


def item_id(id: object) -> str:
    """An id as the string that is stored."""
    if isinstance(id, bool) or not isinstance(id, (str, Integral)) or id == "":
        raise DataError(f"An item's id must be a string or an integer, but one is {id!r}.")
    return str(id)


def join_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """One table under another. Missing columns become null, and integers may become floats."""
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"A column has values of different types: {error}.") from None


def split_positions(splits: pa.ChunkedArray) -> NDArray[np.int64]:
    """For each row, how many rows of its split come before it."""
    positions = np.empty(len(splits), np.int64)
    for split in pc.unique(splits).to_pylist():
        rows = rows_of_split(splits, split)
        positions[rows] = np.arange(len(rows))
    return positions


def rows_of_split(splits: pa.ChunkedArray, split: str | None) -> NDArray[np.int64]:
    """The numbers of the rows in a split. ``None`` gives the rows that are in none."""
    chosen = splits.is_null() if split is None else pc.equal(splits, split).fill_null(False)
    return np.flatnonzero(chosen.to_numpy())


def repeated(values: pa.ChunkedArray) -> list[Any]:
    """The values that occur more than once."""
    counts = pc.value_counts(values)
    return list(counts.field("values").filter(pc.greater(counts.field("counts"), 1)).to_pylist())


def some_of(names: Iterable[object], most: int = 5) -> str:
    """``'a', 'b' and 7 more``, for a message."""
    listed = list(names)
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(map(repr, listed[:most])) + more
