"""Tables that hold their audio in cells of ``struct<bytes, path>``, as Hugging Face writes them."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from torchdata_kit.audio.clips import Clip
from torchdata_kit.corpora import fields
from torchdata_kit.corpora.parts import Contained, ReadSettings, Rows
from torchdata_kit.corpora.paths import moved, places_of, without_secrets
from torchdata_kit.errors import DataError
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import MAX_ITEM_BYTES
from torchdata_kit.tables.columns import TEXT, as_text, bare_name
from torchdata_kit.tables.reading import Table


def cell_columns(schema: pa.Schema) -> list[str]:
    """The columns whose cells are files. Besides the audio, there may be pictures."""
    structs = [column for column in schema if pa.types.is_struct(column.type)]
    return [column.name for column in structs if {e.name for e in column.type} >= {"bytes", "path"}]


def audio_column(schema: pa.Schema, settings: ReadSettings, where: object) -> str | None:
    """The column of cells that is the audio, or ``None`` if the table is a manifest of paths."""
    names = cell_columns(schema)
    if chosen := settings.fields.get("audio"):
        return next((name for name in names if bare_name(name) == bare_name(chosen)), None)
    if {*fields.PATHS} & {*schema.names} and ("audio" not in names or not settings.reads_audio):
        return None
    if "audio" in {*schema.names} - {*names} and _holds_data(kind := schema.field("audio").type):
        raise DataError(
            f"{where}: the column 'audio' is {kind!s:.100}, but must hold paths, or files as "
            "struct<bytes, path>. Give samples to the packer as records."
        )
    if len(names) > 1 and "audio" not in names:
        raise DataError(
            f"{where} has files in the columns {names}. Say which is the audio, as in "
            f"{fields.advice({'audio': names[0]})}."
        )
    return "audio" if "audio" in names else next(iter(names), None)


def cell_clip(
    cell: dict[str, Any] | None, name: Location, folder: Location, settings: ReadSettings
) -> Clip | DataError:
    """The clip that a cell holds, or else the file that it names. ``name`` is for messages."""
    data, path = (cell["bytes"], cell["path"]) if cell else (None, None)
    if isinstance(data, bytes) and len(data) > MAX_ITEM_BYTES:
        return DataError(f"{name}: the audio is over the limit of 1 GiB.")
    if isinstance(data, bytes) and data:
        return Clip((name,), True, data=data)
    if not isinstance(path, str) or not path:
        return DataError(f"{name}: the audio cell is empty.")
    path = moved(pa.array([path], TEXT), settings.path_map)[0].as_py()
    return Clip(places_of(path, (settings.audio_root or folder,)), True)


def cell_rows(
    columns: pa.Table,
    paths: Any,
    numbers: Iterable[int],
    where: str,
    settings: ReadSettings,
    clips: Contained | None = None,
) -> Rows:
    """Rows from a table's other columns, the paths in its cells, and the rows' numbers in it."""
    names = without_secrets(as_text(paths).combine_chunks())
    if "audio_path" not in columns.column_names:  # A table without any column has no rows.
        columns = pa.table([*columns.columns, names], [*columns.column_names, "audio_path"])
    table = fields.with_meanings(fields.typed(Table(columns, where), settings), settings)
    return Rows(table, clips, where, pa.array(map(str, numbers), TEXT), names)


def _holds_data(kind: pa.DataType) -> bool:
    return bool(pa.types.is_nested(kind) or kind in (pa.binary(), pa.large_binary()))
