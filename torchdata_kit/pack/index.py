"""A pack's index: put together from rows and shards, and read back with its header."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from torchdata_kit.errors import DataError
from torchdata_kit.pack.format import (
    HEADER_NAME,
    INDEX_NAME,
    POSITION,
    SHARD,
    SHARD_NAME,
    UNFINISHED,
    VALUES_START,
    File,
    Header,
    ShardFile,
    shape_columns,
    staged_index,
    storage_columns,
)
from torchdata_kit.pack.shards import Stored
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import is_file, listing, read, read_each, size


def build_index(rows: pa.Table, stored: Stored, clips: pa.Array | None = None) -> pa.Table:
    """Put beside each row where its arrays are: those of stored item ``clips[row]``, if given."""
    places = pa.concat_tables(stored.tables)
    if clips is not None:
        places = places.take(clips)
    if taken := sorted({*places.column_names, *stored.fields}.intersection(rows.column_names)):
        raise DataError(f"The column name {taken[0]!r} is taken by the pack's arrays. Rename it.")
    return pa.table([*rows.columns, *places.columns], [*rows.column_names, *places.column_names])


def item_columns(header: Header, index: pa.Table) -> pa.Table:
    """The index without the columns that only say where things are stored."""
    ours = [name for name in index.column_names if name.startswith("pack.")]
    return index.drop_columns(list({*ours, *storage_columns(header.fields)}))


def is_pack(folder: Location) -> bool:
    """Whether a folder holds a pack, finished or not."""
    if is_file(folder / HEADER_NAME):
        return True
    if any(name.startswith(("task-", "index-")) for name in listing(folder / UNFINISHED)):
        return True
    return any(map(SHARD_NAME.fullmatch, listing(folder)))


def open_pack(folder: Location) -> tuple[Header, pa.Table]:
    """A finished pack's header and index, once its version and its files' sizes are checked."""
    header = read_header(folder)
    while True:
        try:
            index = _read_index(folder, header)
            _check_sizes(folder, header)
            return header, index
        except DataError:
            # Perhaps the pack was replaced under our eyes.
            header, previous = read_header(folder), header
            if header == previous:
                raise


def read_header(folder: Location) -> Header:
    """A finished pack's header, without a look at its other files."""
    try:
        return Header.from_bytes(read(folder / HEADER_NAME), folder / HEADER_NAME)
    except FileNotFoundError as error:
        if listing(folder):
            raise DataError(
                f"{folder} has no {HEADER_NAME}, so it is an unfinished pack, or no pack at all. "
                "Run the pack job again: it keeps the shards that are done."
            ) from None
        raise FileNotFoundError(f"There is no pack at {folder} ({error})") from None


def read_index_file(folder: Location, index: File) -> bytes | None:
    """The bytes of an index, wherever a commit has got to, or ``None`` if they are lost."""
    published = folder / INDEX_NAME
    # The staged copy is deleted once it is published, which can happen between two reads.
    for location in (published, staged_index(folder, index), published):
        with contextlib.suppress(FileNotFoundError):
            if index.matches([data := read(location, limit=None)]):
                return data
    return None


def _read_index(folder: Location, header: Header) -> pa.Table:
    where = folder / INDEX_NAME
    if (data := read_index_file(folder, header.index)) is None:
        raise DataError(f"{where} is missing or fails its checksum. Copy or pack it again.")
    try:
        # Arrow's threads would each keep memory of their own.
        index = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        _check_columns(index, header)
        _check_places(index, header)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{where} is not the index of this pack: {error}.") from None
    return index


def _check_columns(index: pa.Table, header: Header) -> None:
    for name in ("id", "split", POSITION, *storage_columns(header.fields)):
        if index.column_names.count(name) != 1:
            raise ValueError(f"it needs one column {name!r}")
        kind = index[name].type
        if name in ("id", "split"):
            fits = kind == pa.string()
        else:
            fits = pa.types.is_integer(kind) or (
                name.endswith((".min", ".max")) and pa.types.is_floating(kind)
            )
        if not fits or (index[name].null_count and name != "split"):
            raise ValueError(f"its column {name!r} is {kind}, or has nulls")


def _check_places(index: pa.Table, header: Header) -> None:
    """Every array lies inside its file, so that no read needs to check that."""
    rooms = {
        name: np.array([_value_count(shard[name]) for shard in header.shards])
        for name in header.fields
    }
    for rows in index.to_batches(1 << 16):
        shards = rows[SHARD].to_numpy()
        if not len(rows) or shards.min() < 0 or shards.max() >= len(header.shards):
            raise ValueError("it names a shard that is not there")
        for name, field in header.fields.items():
            columns = [f"{name}.offset", *shape_columns(name, field)]
            numbers = np.array([rows[each].to_numpy() for each in columns], float)  # No overflow.
            if numbers.min() < 0 or (numbers[0] + numbers[1:].prod(0) > rooms[name][shards]).any():
                raise ValueError(f"it places an array {name!r} outside its shard")


def _value_count(file: ShardFile) -> int:
    count, rest = divmod(file.size - VALUES_START, np.dtype(file.dtype).itemsize)
    if rest:
        raise ValueError(f"{file.name} does not hold whole values of {file.dtype}")
    return count


def _check_sizes(folder: Location, header: Header) -> None:
    sizes: dict[str, int | DataError | None] = {}
    with contextlib.suppress(PermissionError):  # Not everyone who may read may list.
        sizes.update(listing(folder))
    files = header.files
    unlisted = [name for name in files if not sizes.get(name)]
    sizes.update(zip(unlisted, read_each([folder / name for name in unlisted], size), strict=True))
    for name, file in files.items():
        if not isinstance(found := sizes[name], int):
            raise DataError(f"{folder / name} is missing. Copy or pack it again.")
        if found != file.size:
            fault = "is cut short" if found < file.size else "is too long"
            raise DataError(
                f"{folder / name} {fault}: it has {found:,} bytes, but should have "
                f"{file.size:,}. Copy or pack it again."
            )
