"""File lists, as in LJSpeech, VITS and Piper: ``path or id|text|speaker``, with no header."""

import contextlib
from collections.abc import Sequence

import pyarrow as pa

from torchdata_kit.audio.decoding import SOUND_NAME
from torchdata_kit.corpora import fields
from torchdata_kit.corpora.item_columns import first_filled
from torchdata_kit.corpora.parts import Files, ReadSettings, Rows
from torchdata_kit.corpora.paths import moved, search_folders
from torchdata_kit.corpora.walking import visible
from torchdata_kit.errors import DataError
from torchdata_kit.storage.location import Location, is_plain_name
from torchdata_kit.storage.reading import is_file
from torchdata_kit.tables.columns import TEXT, as_numbers, as_written
from torchdata_kit.tables.delimited import without_header
from torchdata_kit.tables.lines import Lines
from torchdata_kit.tables.reading import MissingColumnError, Table, read_table

_AUDIO_FOLDERS = ("wavs/", "wav/", "clips/", "")


def read_file_list(lines: Lines, folder: Location, settings: ReadSettings) -> Rows:
    """Read the rows of a list that lies in ``folder``."""
    table = read_table(lines, headerless=_delimiter(lines, len(settings.header)))
    header = settings.header or ("audio",)
    if settings.header and len(header) != table.arrow.num_columns:
        raise DataError(
            f"{table.where} has {table.arrow.num_columns} fields on each line, but fields= names "
            f"{len(header)}."
        )
    written = table.arrow.column(header.index("audio")).combine_chunks()
    files = _files(table, written, folder, settings)
    columns = _named_columns(table, header) if settings.header else _guessed_columns(table)
    named = Table(pa.table({**columns, "audio_path": files.paths}), table.where, table.lines)
    has_folders = any("/" in entry for entry in fields.sample_texts(written))
    names = None if has_folders else written
    table = fields.with_meanings(named, settings)
    return Rows(table, files, str(folder), names=names, keeps_names=True)


def _delimiter(lines: Lines, n_fields: int) -> str:
    """The mark between a list's fields, which is a pipe unless ``fields`` names them."""
    if not n_fields:
        return "|"
    widths = {mark: len(without_header(lines, mark).names) for mark in "|\t;,"}
    marks = [mark for mark, width in widths.items() if width > 1] or ["|"]
    if marks == [";", ","] and widths[","] == n_fields != widths[";"]:  # Sentences have both.
        return ","
    return marks[0]


def _named_columns(table: Table, header: Sequence[str]) -> dict[str, pa.ChunkedArray]:
    if "offset" in header:
        raise DataError(f"{table.where}: segments need a header line, with offset and duration.")
    columns = {}
    for name, column in zip(header, table.arrow.columns, strict=True):
        if name == "duration":
            columns[name] = as_numbers(column, False, table.place)
        elif name != "audio":
            is_text = name in ("text", "name", "split")
            columns[name] = column if is_text else as_written(column, False)
    return columns


def _guessed_columns(table: Table) -> dict[str, pa.ChunkedArray]:
    """``text`` is the last field of prose that a row has filled. The first label is ``speaker``."""
    samples = {
        name: fields.sample_texts(table.arrow[name]) for name in table.arrow.column_names[1:]
    }
    texts = _text_fields({name: sample for name, sample in samples.items() if sample}, table)
    labels = [name for name, sample in samples.items() if sample and name not in texts]
    # A field that is empty in the sample may still have the text of some other row.
    columns = {"text": first_filled(table.arrow, [n for n in samples if n not in labels][::-1])}
    for number, name in enumerate(labels):
        label = f"field_{int(name) + 1}" if number else "speaker"
        columns[label] = as_written(table.arrow[name], False)
    return columns


def _text_fields(samples: dict[str, list[str]], table: Table) -> list[str]:
    variety = {name: len({*sample}) / len(sample) for name, sample in samples.items()}
    if prose := [name for name, sample in samples.items() if fields.reads_as_prose(sample)]:
        # A speaker such as "old man" reads as prose too, but repeats, and the text does not.
        return [name for name in prose if 2 * variety[name] > max(map(variety.__getitem__, prose))]
    # A list of ids is LJSpeech's, whose last field is the text unless it repeats as a speaker does.
    has_ids = not fields.names_sounds(fields.sample_texts(table.arrow.column(0)))
    # In "a.wav|7|", the number may as well be the speaker of a clip without a text.
    if not samples or (len(samples) == 1 and (has_ids or table.arrow.num_columns == 2)):
        return list(samples)
    words = [name for name in samples if not all(map(fields.is_number_or_id, samples[name]))]
    if len(words) == 1 or (words and has_ids and variety[words[-1]] >= variety[words[0]]):
        return words
    first_row = [column[0].as_py() for column in table.arrow.columns]
    raise DataError(
        f"{table.where}: no field reads as sentences, so it is unclear which is the text. Name "
        f"them in their order, as in {fields.advice(fields.likely_header(first_row, 0))}."
    )


def _files(table: Table, written: pa.Array, folder: Location, settings: ReadSettings) -> Files:
    """An entry is a path, or the id of a file in a folder such as ``wavs``."""
    root, sample = settings.audio_root or folder, fields.sample_texts(written)
    ids = written.to_pylist()
    if fields.names_sounds(sample):
        with contextlib.suppress(PermissionError):  # Paths can be read without any listing.
            if files := _files_by_id(table, ids, root, "wavs/"):
                return files
        paths = moved(written, settings.path_map)
        return Files(paths, search_folders(paths, folder, settings.audio_root, looks_up=True))
    for prefix in _AUDIO_FOLDERS:
        if files := _files_by_id(table, ids, root, prefix):
            return files
    first = (ids or [""])[0][:50]
    raise MissingColumnError(
        f"{table.place(0) if ids else table.where}: neither {first!r} nor any other id names audio "
        f"in {root / 'wavs'}. A list has id|text on each line, and a manifest "
        "needs a column named mel_path or audio_path. Pass AudioCorpus(source, audio_root=...) for "
        f"another folder, or {fields.advice({'audio': first})} if that line is a header."
    )


def _files_by_id(table: Table, ids: list[str], root: Location, prefix: str) -> Files | None:
    """The files ``<prefix><id>.*`` under ``root``, or ``None`` if no id has one."""
    folder = root / prefix[:-1] if prefix else root
    sounds = {
        name.rpartition(".")[0]: name for name in visible(folder) if SOUND_NAME.fullmatch(name)
    }
    nested = (folder / f"{id}.wav" for id in ids[:3] if "/" in id and is_plain_name(id))
    if {*sounds, *sounds.values()}.isdisjoint(ids) and not any(map(is_file, nested)):
        return None
    for row, id in enumerate(ids):
        if not is_plain_name(id):
            raise DataError(f"{table.place(row)}: the id {id!r} names no file inside {folder}.")
    names = [sounds.get(id, id if SOUND_NAME.fullmatch(id) else f"{id}.wav") for id in ids]
    return Files(pa.array([prefix + name for name in names], TEXT), (root,))
