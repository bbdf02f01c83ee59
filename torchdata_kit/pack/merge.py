"""Join the packs of separate jobs, copying their shards as they are."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.jobs import check_executor, progress_bar, run_tasks
from torchdata_kit.pack.destination import Destination
from torchdata_kit.pack.format import ShardFile
from torchdata_kit.pack.index import PackIndex, with_positions
from torchdata_kit.pack.opening import open_pack
from torchdata_kit.pack.reader import Pack, pack_location
from torchdata_kit.pack.report import PackReport, report_on
from torchdata_kit.pack.rows import repeated, rows_of_split, some_of
from torchdata_kit.pack.shards import Stored
from torchdata_kit.storage.location import Location, PathLike, StorageOptions
from torchdata_kit.storage.publishing import publish
from torchdata_kit.storage.reading import read_chunks
from torchdata_kit.storage.requests import concurrently
from torchdata_kit.tables.columns import concatenate


def merge_packs(
    sources: Iterable[PathLike | Pack],
    dest: PathLike,
    *,
    overwrite: bool = False,
    executor: Executor | None = None,
    storage_options: StorageOptions = None,
) -> PackReport:
    """Write one pack with the items of all ``sources``, in their order.

    Every shard is checked against its CRC as it is copied, and the sources are left as they are.
    """
    check_executor(executor)
    if isinstance(sources, (str, os.PathLike, Pack)):
        raise ConfigError("sources must be a list of packs, but is a single one.")
    folders = [pack_location(source, storage_options) for source in sources]
    if not folders:
        raise ConfigError("sources is empty: there are no packs to merge.")
    destination = Destination(Location.of(dest, storage_options), overwrite)
    indexes = concurrently(open_pack, folders)
    headers = [index.header for index in indexes]

    stored, expected = Stored(), _traits(indexes[0])
    for folder, index, rows in zip(folders, indexes, _renumbered(indexes), strict=True):
        _check_alike(folder, _traits(index), folders[0], expected)
        stored.extend(Stored(dict(index.header.fields), list(index.header.shards), [rows]), folder)
    _check_rows(folders, [index.table for index in indexes])
    rows = concatenate(stored.tables, mixed_as_text=False)

    copies = {
        name: (folder, file)
        for folder, header in zip(folders, headers, strict=True)
        for name, file in header.files.items()
    }
    copy = partial(_copy, destination.folder)
    results = run_tasks(copy, copies.values(), executor, [destination.folder, *folders])
    kept = set()
    with (
        destination.watching_rivals(),
        progress_bar("Merging", len(copies), "file") as bar,
        contextlib.closing(results),
    ):
        for name, was_there in zip(copies, results, strict=True):
            kept.update([name] * was_there)
            bar.update()
    merged = destination.commit(headers[0].kind, headers[0].metadata, stored, rows)
    kept_shards = sum(kept.issuperset(f.name for f in shard.values()) for shard in merged.shards)
    return replace(report_on(destination.folder, merged, rows), kept_shards=kept_shards)


def _renumbered(indexes: Sequence[PackIndex]) -> Iterator[pa.Table]:
    """Let each split's positions run on from one pack to the next, so that masks differ."""
    counts: dict[str | None, int] = {}
    for index in indexes:
        positions, splits = index.positions.copy(), index.table["split"]
        for split in pc.unique(splits).to_pylist():
            rows = rows_of_split(splits, split)
            positions[rows] += counts.get(split, 0)
            counts[split] = int(positions[rows].max()) + 1
        yield with_positions(index.table, positions)


def _traits(index: PackIndex) -> dict[str, Any]:
    """What packs must share. The widths of integers may differ, as they do between shards."""
    header = index.header
    fields = {
        name: f"{field.dtype if field.order == 'C' else 'integers'} with {field.ndim} axes"
        for name, field in header.fields.items()
    }
    traits = {"kind": header.kind, "fields": fields, **header.metadata}
    main = header.fields.get(header.kind)
    if main and main.ndim == 2:  # A pack that is named for its matrix has one size of frame.
        traits["number of bands"] = int(index.shapes(header.kind)[0, 0])
    return traits


def _check_alike(
    folder: Location, ours: dict[str, Any], first_folder: Location, theirs: dict[str, Any]
) -> None:
    for key in {**ours, **theirs}:
        if ours.get(key) != theirs.get(key):
            raise DataError(
                f"{folder} and {first_folder} differ in their {key}: "
                f"{_difference(ours.get(key), theirs.get(key))}. Pack them with the same {key}."
            )


def _difference(one: Any, other: Any) -> str:
    if not isinstance(one, Mapping) or not isinstance(other, Mapping):
        return f"{one!r:.200} against {other!r:.200}"
    keys = [key for key in {**one, **other} if one.get(key) != other.get(key)]
    shown = [f"{key!r} is {one.get(key)!r} against {other.get(key)!r}" for key in keys[:3]]
    return "; ".join(shown + ["..."] * (len(keys) > 3))


def _check_rows(folders: Sequence[Location], indexes: Sequence[pa.Table]) -> None:
    # Inside one pack, rows that share a clip may share an id.
    ids = [pc.unique(index["id"]) for index in indexes]
    if shared := repeated(pa.chunked_array(ids)):
        homes = [
            str(f) for f, own in zip(folders, ids, strict=True) if own.index(shared[0]).as_py() >= 0
        ]
        raise DataError(
            f"These ids are repeated: {some_of(shared)}. The first is in {' and '.join(homes)}."
        )
    unsplit = [index["split"].null_count > 0 for index in indexes]
    if any(unsplit) and not all(unsplit):
        raise DataError(
            f"{folders[unsplit.index(False)]} has splits, but {folders[unsplit.index(True)]} has "
            "none, so its items would be in no split. Pack both with a split column, or neither."
        )


def _copy(dest: Location, source: tuple[Location, ShardFile]) -> bool:
    """Copy a shard file, unless it is already there. Returns whether it was."""
    folder, file = source
    if file.is_at(dest / file.name):
        return True
    with publish(dest / file.name) as copy:

        def chunks() -> Iterator[bytes]:
            for chunk in read_chunks(folder / file.name):
                copy.write(chunk)
                yield chunk

        if not file.matches(chunks()):
            raise DataError(f"{folder / file.name} fails its checksum. Copy or pack it again.")
    return False
