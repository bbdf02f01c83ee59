"""What a manifest's columns mean: each item's name, captions and split."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from torchdata_kit.pack.format import split_name
from torchdata_kit.tables.columns import TEXT, as_text

CAPTIONS = ("ori_cap", "text", "caption")
STRUCT_CAPTIONS = ("struct_caption", "caption")
TEXTS = ("caption", "struct_caption", "name")
"""The strings of an item."""


def item_rows(rows: pa.Table, names: pa.ChunkedArray) -> pa.Table:
    """A table with ``id``, ``split`` and the item's three strings, then the other columns.

    ``names`` are the items' ids. Doing this to its own result changes nothing.
    """
    caption = first_filled(rows, CAPTIONS)
    struct = first_filled(rows.append_column("", caption), (*STRUCT_CAPTIONS, ""))
    splits = pa.nulls(len(rows), TEXT)
    if "split" in rows.column_names:
        written = as_text(rows["split"]).combine_chunks().dictionary_encode()
        usual = [split_name(name) or None for name in written.dictionary.to_pylist()]
        splits = pa.array(usual, TEXT).take(written.indices)
    names = as_text(names)
    own = {
        "id": names,
        "split": splits,
        "name": names,
        "caption": caption,
        "struct_caption": struct,
    }
    return pa.table({**own, **{name: rows[name] for name in rows.column_names if name not in own}})


def durations_of(table: pa.Table, rows: npt.NDArray[Any]) -> npt.NDArray[np.float64]:
    """These rows' ``duration`` in seconds: NaN where it is absent, or is no positive number."""
    column = table["duration"] if "duration" in table.column_names else pa.nulls(len(table))
    if not (pa.types.is_floating(column.type) or pa.types.is_integer(column.type)):
        return np.full(len(rows), np.nan)
    seconds = np.asarray(column, np.float64)[rows]
    return np.where((seconds > 0) & (seconds < np.inf), seconds, np.nan)


def first_filled(rows: pa.Table, names: Sequence[str]) -> pa.ChunkedArray:
    """For each row, the first of these columns that it has some text in, or ``""``."""
    columns = [as_text(rows[name]) for name in names if name in rows.column_names]
    result = columns[0] if columns else as_text(pa.chunked_array([pa.nulls(len(rows), TEXT)]))
    for column in columns[1:]:
        if pc.any(is_empty := pc.equal(result, "")).as_py():
            result = pc.if_else(is_empty, column, result)
    return result
