"""The one reader of manifests: delimited text, JSON Lines, Parquet and DataFrames."""

import contextlib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import pyarrow.parquet

from torchdata_kit.errors import DataError
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import read_chunks
from torchdata_kit.tables import columns, delimited
from torchdata_kit.tables.lines import Indices, Lines
from torchdata_kit.tables.text import MAX_ROW_BYTES, parse_json

_FORMATS = "Save it as tab- or comma-separated text, JSON Lines or Parquet"
_JSON_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Table:
    """A manifest's rows, and where each came from."""

    arrow: pa.Table
    where: str
    lines: Indices | None = None

    def place(self, row: int) -> str:
        """The file and line of a row, for a message."""
        if self.lines is None:
            return f"{self.where}, row {row}"
        return f"{self.where}, line {self.lines[row] + 1}"


def read_table(
    source: Location | Any,
    *,
    keys: Collection[str] = (),
    text: Collection[str] = (),
    numbers: Collection[str] = (),
    headerless: str | None = None,
) -> Table:
    """Read a file, whatever its extension, or a ``pandas.DataFrame``.

    The header is the first line that names one of the columns ``keys``. These and the columns
    ``text`` come as strings, never null, and ``numbers`` as float64. Any other column of a text
    file comes as numbers or booleans only if all its values plainly are.

    If there is no such line and ``headerless`` is a delimiter, the file is split at that, with no
    quoting, into string columns "0", "1", ...
    """
    if isinstance(source, Location):
        table, row_format = _from_file(source, keys, headerless)
    else:
        table, row_format = _from_frame(source), None
    if row_format and not row_format.first_line:
        return table

    header = f"{table.where}, line {row_format.first_line}" if row_format else table.where
    names = columns.clean_names(table.arrow.column_names, [*keys, *text, *numbers], header)
    if keys and set(keys).isdisjoint(names):
        raise _no_key(table.where, keys, f"its columns are {names[:30]}")
    decimal_comma = row_format is not None and row_format.delimiter == ";"
    typed = {}
    for name, column in zip(names, table.arrow.columns, strict=True):
        if name in keys or name in text:
            column = column if row_format else columns.trimmed(columns.as_text(column))
        elif name in numbers:
            column = columns.as_numbers(column, decimal_comma, partial(_cell, table, name))
        elif row_format:
            column = columns.as_written(column, decimal_comma)
        typed[name] = column
    return Table(pa.table(typed), table.where, table.lines)


def _from_file(
    file: Location, keys: Collection[str], headerless: str | None
) -> tuple[Table, delimited.RowFormat | None]:
    """The rows and, if they are delimited text and so all trimmed strings, their row format."""
    chunks = read_chunks(file)
    first = next(chunks, b"")
    if first.startswith(b"PAR1"):
        return _from_parquet(b"".join([first, *chunks]), str(file)), None
    if first.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise DataError(f"{file} is a workbook or an archive. {_FORMATS}.")
    lines = Lines.of(chain([first], chunks), str(file))
    if re.match(rb'\s*\{\s*"', lines.data):
        return _from_json_lines(lines), None

    row_format = delimited.find_header(lines, keys)
    if (
        not row_format
        and headerless
        and (not keys or headerless.encode() in lines.data[:MAX_ROW_BYTES])
    ):
        row_format = delimited.without_header(lines, headerless)
    if row_format:
        return _from_delimited(lines, row_format), row_format
    found = lines.data[:200].decode(errors="ignore").strip().partition("\n")[0]
    cause = f"it starts with {found!r}. {_FORMATS}" if found else "it is empty"
    raise _no_key(lines.where, keys, cause)


def _cell(table: Table, name: str, row: int) -> str:
    return f"{table.place(row)}: {name}"


def _no_key(where: str, keys: Collection[str], found: str) -> DataError:
    return DataError(f"{where} needs a column named {' or '.join(keys)}, but {found}.")


def _from_delimited(lines: Lines, row_format: delimited.RowFormat) -> Table:
    values, homes = delimited.split(lines, row_format)
    names, kept = [], []
    for number, (name, column) in enumerate(zip(row_format.names, values, strict=True)):
        if name:
            names.append(name)
            kept.append(column)
        # The first column has no name where pandas saved its index.
        elif number and (row := pc.index(pc.equal(column, ""), False).as_py()) >= 0:
            raise DataError(
                f"{lines.place(homes[row])}: field {number + 1} is {column[row].as_py()[:50]!r}, "
                "but that column has no name in the header."
            )
    return Table(pa.table(kept, names), lines.where, homes)


def _from_frame(frame: Any) -> Table:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    values = [columns.from_values(column) for _, column in frame.items()]
    return Table(pa.table(values, list(map(str, frame.columns))), "the DataFrame")


def _from_parquet(data: bytes, where: str) -> Table:
    try:
        table = pyarrow.parquet.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        table.validate(full=True)
        index = [name for name in table.column_names if name.startswith("__index_level_")]
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{where} is not a readable Parquet file: {error}") from None
    return Table(table.drop_columns(index), where)


def _from_json_lines(lines: Lines) -> Table:
    homes = lines.filled()
    table = _json_rows(lines, homes[:_JSON_SAMPLE_ROWS].tolist())
    # Arrow 15 takes a line such as `null` for a row.
    if len(table) < len(homes) and lines.all_start_with("{", homes):
        # With the first rows' types, Arrow neither takes a caption for a date nor nests deeper.
        with contextlib.suppress(pa.ArrowException):
            table = pyarrow.json.read_json(
                pa.BufferReader(lines.data),
                pyarrow.json.ReadOptions(use_threads=False, block_size=lines.block_size()),
                pyarrow.json.ParseOptions(table.schema, unexpected_field_behavior="error"),
            )
    if len(table) != len(homes):
        table = _json_rows(lines, homes.tolist())
    return Table(table, lines.where, homes)


def _json_rows(lines: Lines, homes: Sequence[int]) -> pa.Table:
    rows = [parse_json(lines[index], lines.place(index)) for index in homes]
    names: dict[str, Any] = {}
    for index, row in zip(homes, rows, strict=True):
        if not isinstance(row, dict):
            raise DataError(f"{lines.place(index)}: each line must be one JSON object.")
        names.update(row)
        if len(names) > delimited.MAX_COLUMNS:
            raise DataError(f"{lines.place(index)}: over {delimited.MAX_COLUMNS:,} columns.")
    try:
        return pa.table(
            {name: columns.from_values([row.get(name) for row in rows]) for name in names}
        )
    except UnicodeError:
        index = next(index for index in homes if "\\ud" in lines[index].lower())
        raise DataError(f"{lines.place(index)} or later: an escape is half a character.") from None
