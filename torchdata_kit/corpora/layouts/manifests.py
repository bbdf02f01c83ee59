"""Manifests: a table with a row for each item, and a column of paths."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from torchdata_kit.corpora import fields
from torchdata_kit.corpora.fields import OTHER_PATHS, PATHS
from torchdata_kit.corpora.item_columns import first_filled
from torchdata_kit.corpora.layouts.cuts import is_cuts, read_cuts
from torchdata_kit.corpora.layouts.file_lists import read_file_list
from torchdata_kit.corpora.listing import sample_of
from torchdata_kit.corpora.parts import Files, ReadSettings, Rows
from torchdata_kit.corpora.paths import moved, search_folders, stems, without_secrets
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.storage.location import Location
from torchdata_kit.tables.lines import Lines
from torchdata_kit.tables.reading import MissingColumnError, Table, open_table


@dataclass(frozen=True)
class ManifestFile:
    """A file of rows. Its content tells whether it is a manifest, a file list or Lhotse's cuts."""

    file: Location
    settings: ReadSettings

    def read(self) -> Rows:
        content, folder, settings = open_table(self.file), self.file.parent, self.settings
        if isinstance(content, Lines) and is_cuts(content):
            rows = read_cuts(content, folder, settings)
        elif isinstance(content, Lines) and settings.header:
            rows = read_file_list(content, folder, settings)
        elif isinstance(content, Table) and {"supervisions", "type"} <= {
            *content.arrow.column_names
        }:
            raise DataError(f"{self.file} has Lhotse's cuts, which are read only as JSON Lines.")
        else:
            table = read_columns(content, settings, headerless="|")
            if isinstance(content, Lines) and not table.has_header:
                rows = read_file_list(content, folder, settings)
            else:
                del content  # Its memory is used again when the columns are joined.
                rows = manifest_rows(table, folder, settings)
        return replace(rows, files=[self.file])


def read_columns(source: Any, settings: ReadSettings, headerless: str | None = None) -> Table:
    """A table that has a column of paths, or else an error that shows how to name one."""
    chosen = settings.fields.get("audio")
    keys, others = ((), (chosen,)) if chosen else (PATHS, OTHER_PATHS)
    try:
        return fields.typed(source, settings, keys=keys, other_keys=others, headerless=headerless)
    except MissingColumnError as error:
        if not error.first_row:
            raise
        row, example = error.first_row, fields.advice({"audio": "its column"})
        if places := [n for n, name in enumerate(row) if fields.names_sounds([name])]:
            example = fields.advice(fields.likely_header(list(row), places[0]))  # It is no header.
        elif sounds := [name for name, text in row.items() if fields.names_sounds([text])]:
            example = fields.advice({"audio": sounds[0]})
        raise MissingColumnError(f"{error} To say where the audio is, pass {example}.") from None


def manifest_rows(table: Table, folder: Location, settings: ReadSettings) -> Rows:
    """The rows of a table whose relative paths start from ``folder``."""
    # Now, or a column that goes by two names, such as name and id, would be copied twice. The
    # system's allocator gets back the pages that the text just gave up, which is the cheapest.
    table = replace(table, arrow=table.arrow.combine_chunks(pa.system_memory_pool()))
    table, audio = fields.with_meanings(table, settings), _audio_column(table, settings)
    written, is_audio = _paths(table, audio, settings)
    paths = moved(written, settings.path_map)
    if is_new := audio != "audio_path":  # SpeechBrain marks where the corpus's folder goes.
        paths = pc.replace_substring_regex(paths, r"^(\{data_\w+\}|\$data_\w+)/", "")
        place = table.arrow.column_names.index(audio)  # The packer may not know it as a path.
        shown = without_secrets(table.arrow[audio].combine_chunks())
        table = replace(table, arrow=table.arrow.set_column(place, audio, shown))
    sounds = np.flatnonzero(is_audio)
    bases = search_folders(paths.take(sounds[sample_of(len(sounds))]), folder, settings.audio_root)
    segments = _segments(table.arrow, is_audio)
    return Rows(
        table,
        Files(paths, bases, is_audio, segments),
        str(folder),
        names=_names(table.arrow, written, is_new),
        keeps_names=not is_new,
        warnings=_unused_time_warnings(table, paths) if segments is None else (),
    )


def needs_recipe(cause: str) -> ConfigError:
    """The error for audio that is given where only stored mels can be used."""
    return ConfigError(f'{cause}, so it needs a recipe for its mels, such as recipe="hifigan".')


def _audio_column(table: Table, settings: ReadSettings) -> str:
    if "audio" in settings.fields:
        return fields.column_named(table, settings.fields["audio"])
    if {*PATHS} & {*table.arrow.column_names}:
        return "audio_path"
    known = [name for name in OTHER_PATHS if name in table.arrow.column_names]
    sounds = (name for name in known if fields.names_sounds(fields.sample_texts(table.arrow[name])))
    return next(sounds, known[0])


def _names(rows: pa.Table, paths: pa.Array, is_new: bool) -> pa.Array | None:
    """WeNet's ``key``, or the files' stems in a manifest that the first release could read."""
    if is_new:
        return first_filled(rows, ["key"]).combine_chunks() if "key" in rows.column_names else None
    return stems(paths) if pc.index(first_filled(rows, ["name"]), "").as_py() >= 0 else None


def _paths(table: Table, audio: str, settings: ReadSettings) -> tuple[pa.Array, Any]:
    """Each row's path, and whether that is its audio."""
    if not settings.reads_audio and "mel_path" not in table.arrow.column_names:
        raise needs_recipe(f"{table.where} names audio files and has no mel_path")
    sounds: Sequence[str] = [audio] if settings.reads_audio else []
    names = [*sounds, "mel_path"]
    chunks = first_filled(table.arrow, names)
    paths = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    if not settings.skips and (row := pc.index(paths, "").as_py()) >= 0:
        raise DataError(
            f"{table.place(row)}: the row has no {' or '.join(names)}. Fill it in, or pass "
            'on_error="skip".'
        )
    return paths, pc.not_equal(first_filled(table.arrow, sounds), "").to_numpy()


def _segments(rows: pa.Table, is_audio: Any) -> npt.NDArray[np.float64] | None:
    """Where some row has an offset, an empty one is 0, and an empty duration means "to the end"."""
    if "offset" not in rows.column_names or not is_audio.any():
        return None
    offsets = np.asarray(rows["offset"])
    if np.isnan(offsets).all():
        return None
    durations = (
        np.asarray(rows["duration"]) if "duration" in rows.column_names else offsets * np.nan
    )
    offsets = np.where(np.isnan(offsets) & (durations > 0), 0, offsets)
    segments = np.stack([offsets, np.where(np.isnan(durations), np.inf, durations.clip(0))], 1)
    segments[~is_audio | np.isnan(offsets)] = np.nan
    return segments


def _unused_time_warnings(table: Table, paths: pa.Array) -> list[str]:
    """A column ``start`` is in samples for SpeechBrain and in seconds for WeNet, so is not used."""
    if "start" not in table.arrow.column_names or len(pc.unique(paths)) == len(paths):
        return []
    return [
        f"{table.where}: rows share a file and have a column 'start', but each gets the whole "
        "file. For segments, give the columns offset and duration, in seconds."
    ]
