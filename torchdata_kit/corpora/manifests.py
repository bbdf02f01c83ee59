"""Every source of loose files, as one table of rows and the paths of their clips."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchdata_kit.audio.decoding import SOUND_NAME
from torchdata_kit.corpora.item_columns import CAPTIONS, STRUCT_CAPTIONS, first_filled, item_rows
from torchdata_kit.corpora.listing import Listing
from torchdata_kit.corpora.paths import ClipPaths, PathMap, checked_path_map, moved, stems
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.storage.location import Location, StorageOptions, is_plain_name
from torchdata_kit.storage.reading import is_file, listing
from torchdata_kit.storage.requests import concurrently
from torchdata_kit.tables.columns import TEXT, concatenate
from torchdata_kit.tables.reading import Table, read_table

PATHS = ("mel_path", "audio_path")

_DEEPEST_FOLDER = 20


Manifest = Listing[ClipPaths]
"""Its rows are as ``item_rows`` gives them."""


@dataclass(frozen=True)
class _Part:
    """One file's rows, and the folders in which their relative paths are tried.

    The paths of a part that ``is_listing`` were found by listing a folder, so none is moved.
    """

    table: Table
    bases: tuple[Location, ...]
    is_listing: bool = False


def read_manifest(
    sources: Sequence[Any],
    has_recipe: bool,
    path_map: PathMap,
    on_error: str,
    options: StorageOptions,
) -> Manifest:
    """The rows of these sources, one after another. Each is a ``Location`` or a DataFrame."""
    prefixes = checked_path_map(path_map)
    if not sources:
        raise ConfigError("Give at least one manifest, or folder of manifests.")
    parts = [part for source in sources for part in _parts(source, has_recipe, options)]
    tables, paths, is_audio = [], [], []
    for part in parts:
        path, uses_audio = _paths(part.table, has_recipe, on_error)
        tables.append(_rows(part.table, path))
        paths.append(path if part.is_listing else moved(path, prefixes))
        is_audio.append(uses_audio)
    _check_splits([part.table for part in parts], [table["split"] for table in tables])
    rows, audio = concatenate(tables), np.concatenate(is_audio)

    segments = None
    if "offset" in rows.column_names and audio.any():
        durations = rows["duration"] if "duration" in rows.column_names else np.zeros(len(rows))
        segments = np.stack([rows["offset"], np.where(np.asarray(durations) > 0, durations, 0)], 1)
        segments[~audio | np.isnan(segments[:, 0])] = np.nan
    homes = np.repeat(np.arange(len(parts), dtype=np.int32), list(map(len, tables)))
    bases = [part.bases for part in parts]
    names = [str(each) if isinstance(each, Location) else "the DataFrame" for each in sources]
    clip_paths = ClipPaths(
        pa.concat_arrays(paths) if len(paths) > 1 else paths[0], bases, homes, audio, segments
    )
    return Listing(", ".join(names), rows, clip_paths)


def _parts(location: Any, has_recipe: bool, options: StorageOptions) -> list[_Part]:
    working = Location.of(".", options)
    if not isinstance(location, Location):
        return [_Part(_read(location), (working,))]
    if is_file(location):
        if location.name.endswith(".npy") or SOUND_NAME.fullmatch(location.name):
            raise ConfigError(f"{location} is one clip. Give a manifest, or a folder of audio.")
        return [_read_file(location, working)]
    entries = _visible(location)
    files = [name for name, size in entries.items() if size is not None]
    names = [name for name in files if name.lower().endswith(".tsv")]
    if names := names or [name for name in files if name == "metadata.csv"]:
        return concurrently(lambda name: _read_file(location / name, working), names)
    if sounds := list(_sound_files(location, entries, 0)):
        if not has_recipe:
            raise _needs_recipe(f"{location} holds audio files and no *.tsv manifest")
        names = [name.rpartition(".")[0] for name in sounds]
        table = pa.table({"name": pa.array(names, TEXT), "audio_path": _here(sounds)})
        return [_Part(Table(table, str(location)), (location,), is_listing=True)]
    raise FileNotFoundError(
        f"There is no pack or manifest at {location}, and no folder of *.tsv or audio files."
    )


def _read(source: Any) -> Table:
    text = ("name", "split", *CAPTIONS, *STRUCT_CAPTIONS)
    table = read_table(
        source, keys=PATHS, text=text, numbers=("duration", "offset"), headerless="|"
    )
    # Now, or a column that goes by two names, such as name and id, would be copied twice. The
    # system's allocator gets back the pages that the text just gave up, which is the cheapest.
    return replace(table, arrow=table.arrow.combine_chunks(pa.system_memory_pool()))


def _read_file(location: Location, working: Location) -> _Part:
    table, folder = _read(location), location.parent
    if set(PATHS).isdisjoint(table.arrow.column_names):
        return _Part(_lj_speech(table, folder / "wavs"), (folder,), is_listing=True)
    return _Part(table, (folder,) if folder == working else (folder, working))


def _lj_speech(table: Table, wavs: Location) -> Table:
    """``id|...|caption`` with no header, whose audio is ``wavs/<id>.*``. Empty fields are none."""
    ids = table.arrow.column(0)
    files = {name.rpartition(".")[0]: name for name in _visible(wavs) if SOUND_NAME.fullmatch(name)}
    if not files or table.arrow.num_columns < 2:
        raise DataError(
            f"{table.where} needs a column named mel_path or audio_path. It is not LJSpeech's "
            f"metadata.csv either, which has id|caption on each line and its audio in {wavs}."
        )
    names = ids.to_pylist()
    if names and {*files, *files.values()}.isdisjoint(names):
        raise DataError(
            f"{table.place(0)}: neither {names[0][:50]!r} nor any other id names audio in {wavs}. "
            "LJSpeech's metadata.csv has id|caption on each line, without quotes."
        )
    paths = []
    for row, id in enumerate(names):
        if not is_plain_name(id):
            raise DataError(f"{table.place(row)}: the id {id!r} names no file inside {wavs}.")
        paths.append("wavs/" + files.get(id, id if SOUND_NAME.fullmatch(id) else f"{id}.wav"))
    text = first_filled(table.arrow, table.arrow.column_names[:0:-1])
    columns = {"name": ids, "text": text, "audio_path": pa.array(paths, TEXT)}
    return Table(pa.table(columns), table.where, table.lines)


def _sound_files(folder: Location, entries: dict[str, int | None], depth: int) -> Iterator[str]:
    if depth > _DEEPEST_FOLDER:
        raise DataError(f"{folder} is over {_DEEPEST_FOLDER} folders deep. Is a link circular?")
    for name, size in entries.items():
        if size is None:
            below = _sound_files(folder / name, _visible(folder / name), depth + 1)
            yield from (f"{name}/{each}" for each in below)
        elif SOUND_NAME.fullmatch(name):
            if any("\ud800" <= character <= "\udfff" for character in name):
                raise DataError(f"{folder}: the name {name!r} is not valid UTF-8. Rename the file.")
            yield name


def _visible(folder: Location) -> dict[str, int | None]:
    return {name: size for name, size in listing(folder).items() if not name.startswith(".")}


def _here(names: list[str]) -> pa.Array:
    return pa.array([f"./{name}" if name[0] == "~" else name for name in names], TEXT)


def _needs_recipe(cause: str) -> ConfigError:
    return ConfigError(f'{cause}, so it needs a recipe for its mels, such as recipe="hifigan".')


def _paths(table: Table, has_recipe: bool, on_error: str) -> tuple[pa.Array, Any]:
    """Each row's path, and whether that is its audio."""
    if not has_recipe and "mel_path" not in table.arrow.column_names:
        raise _needs_recipe(f"{table.where} names audio files and has no mel_path")
    names = PATHS[::-1] if has_recipe else PATHS[:1]
    chunks = first_filled(table.arrow, names)
    paths = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    if on_error == "raise" and (row := pc.index(paths, "").as_py()) >= 0:
        raise DataError(
            f"{table.place(row)}: the row has no {' or '.join(names)}. Fill it in, or pass "
            'on_error="skip".'
        )
    audio = first_filled(table.arrow, PATHS[1:] if has_recipe else ())
    return paths, pc.not_equal(audio, "").to_numpy()


def _rows(table: Table, paths: pa.Array) -> pa.Table:
    rows = table.arrow
    names = first_filled(rows, ["name"])
    if pc.index(names, "").as_py() >= 0:
        names = pc.if_else(pc.equal(names, ""), stems(paths), names)
    if "id" in rows.column_names and "source_id" not in rows.column_names:
        rows = rows.append_column("source_id", rows["id"])  # The item's id is its name.
    return item_rows(rows, names)


def _check_splits(tables: Sequence[Table], splits: Sequence[pa.ChunkedArray]) -> None:
    """A row without a split, among rows that have one, would silently be in none."""
    if all(each.null_count == len(each) for each in splits):
        return
    for table, each in zip(tables, splits, strict=True):
        if each.null_count:
            place = table.place(pc.index(each.is_null(), True).as_py())
            raise DataError(f"{place}: the row has no split, but others do. Fill it in.")
