"""Add columns and arrays to a standing pack."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.pack.arrays import CLIP_ARRAYS, Spool, with_columns
from torchdata_kit.pack.destination import GrowingDestination
from torchdata_kit.pack.index import PackIndex, array_of_column
from torchdata_kit.pack.opening import open_pack
from torchdata_kit.pack.reader import Pack, pack_location
from torchdata_kit.pack.report import PackReport, report_on
from torchdata_kit.pack.rows import RowBuffer, repeated, some_of
from torchdata_kit.pack.shards import Stored, is_array_value
from torchdata_kit.storage.location import Location, PathLike, StorageOptions
from torchdata_kit.tensors import Ints


def add_columns(
    pack: PathLike | Pack,
    rows: Any,
    *,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> PackReport:
    """Give every item of a pack further columns and arrays. No shard is written again.

    Args:
        rows: a DataFrame, or dicts in any order, with one ``id`` for each of the pack's. Arrays
            and tensors of numbers are stored as arrays, and other values as columns.
        overwrite: allows names that the pack has already, and replaces their values.
    """
    folder = pack_location(pack, storage_options)
    destination = GrowingDestination(folder)
    # Where no pack stands, opening one raises the error that says why.
    old = open_pack(folder) if destination.pack is None else destination.pack
    header, buffer = old.header, RowBuffer()
    seen: set[tuple[str, bool]] = set()  # Each name, and whether it came as an array.

    with Spool() as spool, destination.watching_rivals():
        rows_with_arrays = count = 0
        for count, record in enumerate(_records(rows), 1):
            if not isinstance(record, Mapping) or "id" not in record:
                raise DataError(f'Row {count - 1} must be a dict with an "id": {record!r:.80}.')
            arrays = {name: value for name, value in record.items() if is_array_value(value)}
            for name in record:
                if name != "id" and (name, name in arrays) not in seen:
                    _check_name(old, folder, name, name in arrays, overwrite)
                    seen.add((name, name in arrays))
            columns = {n: record[n] for n in record if n != "id" and n not in arrays}
            buffer.append(buffer.checked(record["id"], None, columns))
            if arrays:
                spool.add(arrays, f"Item {record['id']!r}")
                rows_with_arrays += 1
        if 0 < rows_with_arrays < count:
            raise DataError(f"Only {rows_with_arrays:,} of the {count:,} rows have arrays.")
        given = buffer.table()
        numbers = _row_numbers(old.table["id"], given["id"], folder)
        if not seen:
            raise DataError("The rows have nothing but an id, so there is nothing to add.")
        stored = Stored(dict(header.fields), list(header.shards))
        index = with_columns(old.table, given.drop_columns(["id", "split"]).take(numbers))
        if rows_with_arrays:
            stored, index = spool.attach(folder, stored, index, numbers)
    grown = destination.commit(header.kind, header.metadata, stored, index)
    return report_on(folder, grown, index)


def _records(rows: Any) -> Iterator[Any]:
    if isinstance(rows, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        return _frame_records(rows)
    if isinstance(rows, (str, bytes, Mapping)) or not isinstance(rows, Iterable):
        raise ConfigError(f"rows must be a DataFrame or dicts, not a {type(rows).__name__}.")
    return iter(rows)


def _frame_records(frame: Any) -> Iterator[dict[str, Any]]:
    """A DataFrame's rows, with ``None`` for a missing value. The ids may be its index."""
    if "id" not in frame.columns and frame.index.name == "id":
        frame = frame.reset_index()
    if frame.columns.has_duplicates:
        raise DataError(f"The DataFrame repeats a column's name: {some_of(frame.columns)}.")
    cells = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
    return (dict(zip(frame.columns, row, strict=True)) for row in cells)


def _check_name(
    pack: PackIndex, folder: Location, name: str, is_array: bool, overwrite: bool
) -> None:
    if not isinstance(name, str):
        raise DataError(f"A column's name must be a string, but one is {name!r}.")
    fields, kind = pack.header.fields, pack.header.kind
    # The pack's metadata says how these were made, and the split decides an item's masks.
    described: Collection[str] = () if kind == "arrays" else {*CLIP_ARRAYS, "text"} & fields.keys()
    is_storage = name.startswith("pack.") or (
        name not in fields and array_of_column(name) in fields
    )
    if name == "split" or name in described or is_storage or (is_array and name == "pack"):
        raise DataError(f"Only packing again can change {name!r} in {folder}. Use another name.")
    hidden_by = [each for each in ("ori_cap", "text") if each in pack.table.column_names]
    if name == "caption" and kind in ("mel", "wave") and hidden_by:
        raise DataError(
            f"The captions of {folder} come from its column {hidden_by[0]!r}, so a new 'caption' "
            f"would have no effect. Replace {hidden_by[0]!r}, with overwrite=True."
        )
    if name in fields or name in pack.table.column_names:
        if is_array != (name in fields):
            form = "an array" if name in fields else "a column"
            raise DataError(f"{name!r} is {form} of {folder}, and must stay one. Use another name.")
        if not overwrite:
            raise ConfigError(f"{folder} already has {name!r}. To replace it, use overwrite=True.")


def _row_numbers(ids: pa.ChunkedArray, given: pa.ChunkedArray, folder: Location) -> Ints:
    """For each of the pack's rows, which of the given rows has its id."""
    if twice := repeated(given):
        raise DataError(f"These ids are repeated: {some_of(twice)}. Give one row for each id.")
    if unknown := given.filter(pc.invert(pc.is_in(given, ids))).to_pylist():
        raise DataError(f"{folder} has no items with these ids: {some_of(unknown)}.")
    numbers = pc.index_in(ids, given)
    if missing := pc.unique(ids.filter(numbers.is_null())).to_pylist():
        raise DataError(f"These ids of {folder} have no row: {some_of(missing)}. Each needs one.")
    return np.asarray(numbers, np.int64)
