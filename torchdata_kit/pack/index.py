"""A pack's index: put together from rows and shards, and read back with its header."""

import pyarrow as pa
import pyarrow.parquet as pq

from torchdata_kit.errors import DataError
from torchdata_kit.pack.format import (
    HEADER_NAME,
    INDEX_NAME,
    POSITION,
    SHARD_NAME,
    UNFINISHED,
    Header,
    staged_index,
    storage_columns,
)
from torchdata_kit.pack.shards import Stored
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import is_file, listing, read, size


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
    data = _read_header(folder)
    while True:
        header = Header.from_bytes(data, folder / HEADER_NAME)
        try:
            index = _read_index(folder, header)
            _check_sizes(folder, header)
            return header, index
        except DataError:
            # Perhaps the pack was replaced under our eyes.
            data, previous = _read_header(folder), data
            if data == previous:
                raise


def _read_header(folder: Location) -> bytes:
    try:
        return read(folder / HEADER_NAME)
    except FileNotFoundError as error:
        if listing(folder):
            raise DataError(
                f"{folder} has no {HEADER_NAME}, so it is an unfinished pack, or no pack at all. "
                "Run the pack job again: it keeps the shards that are done."
            ) from None
        raise FileNotFoundError(f"There is no pack at {folder} ({error})") from None


def _read_index(folder: Location, header: Header) -> pa.Table:
    published = folder / INDEX_NAME
    # The staged copy is deleted once it is published, which can happen between two reads.
    for location in (published, staged_index(folder, header.index), published):
        try:
            data = read(location, limit=None)
        except FileNotFoundError:
            continue
        if header.index.matches([data]):
            break
    else:
        raise DataError(f"{published} is missing or fails its checksum. Copy or pack it again.")
    try:
        # Arrow's threads would each keep memory of their own.
        index = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
        index.select(["id", "split", POSITION, *storage_columns(header.fields)])
    except (pa.ArrowException, KeyError, OSError) as error:
        raise DataError(f"{published} is not the index of this pack: {error}") from None
    return index


def _check_sizes(folder: Location, header: Header) -> None:
    sizes = listing(folder)
    for name, file in header.files.items():
        try:
            found = sizes.get(name) or size(folder / name)  # Not every store can list.
        except FileNotFoundError:
            raise DataError(f"{folder / name} is missing. Copy or pack it again.") from None
        if found != file.size:
            fault = "is cut short" if found < file.size else "is too long"
            raise DataError(
                f"{folder / name} {fault}: it has {found:,} bytes, but should have "
                f"{file.size:,}. Copy or pack it again."
            )
