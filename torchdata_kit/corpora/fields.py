"""Which of a corpus's columns is the audio and which is the text."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from torchdata_kit.audio.decoding import SOUND_NAME
from torchdata_kit.corpora.item_columns import CAPTIONS, STRUCT_CAPTIONS, first_filled
from torchdata_kit.corpora.listing import sample_of
from torchdata_kit.corpora.parts import ReadSettings
from torchdata_kit.errors import DataError
from torchdata_kit.tables.columns import as_numbers, as_text, bare_name
from torchdata_kit.tables.reading import Table, read_table

PATHS = ("mel_path", "audio_path")
OTHER_PATHS = ("audio_filepath", "audio_file", "file_name", "path", "wav", "audio")
OTHER_TEXTS = ("sentence", "transcription", "transcript", "txt", "text_normalized", "description")
MEANINGS = ("audio", "text", "name", "speaker", "split", "offset", "duration")
"""What ``fields=`` can point at."""

_NUMBERS = ("duration", "offset")
_SAMPLE_ROWS = 200
# Two words, a word that ends a sentence, or a run of a script that is written without spaces.
_PROSE = re.compile(r"[^\W\d_]\S*\s+\S|[^\W\d_][.?!。？！]\W*$|[\u0e00-\u0eff\u3040-\u9fff]{4}")  # noqa: RUF001
_NUMBER_OR_ID = re.compile(r"\S*[\d_]\S*")
_PERSON = re.compile(r"[A-Z][a-z]+( [A-Z][a-z]+){1,2}|\w+ \d+")


def typed(source: Any, settings: ReadSettings, **options: Any) -> Table:
    """``read_table``, with the types that a corpus's known columns have."""
    chosen = [name for meaning, name in settings.fields.items() if meaning not in _NUMBERS]
    text = (*chosen, "name", "split", *CAPTIONS, *STRUCT_CAPTIONS, *OTHER_TEXTS)
    return read_table(source, text=text, numbers=_NUMBERS, **options)


def with_meanings(table: Table, settings: ReadSettings) -> Table:
    """The table with a column for each meaning that ``fields`` gives, and ``text`` if it has any.

    A column that is in the way is kept, with ``source_`` before its name.
    """
    columns = dict(zip(table.arrow.column_names, table.arrow.columns, strict=True))
    for meaning, name in settings.fields.items():
        if meaning == "audio" or not len(table.arrow):
            continue
        column = table.arrow[column_named(table, name)]
        for taken in columns.keys() & ({"text", "ori_cap"} if meaning == "text" else {meaning}):
            columns[f"source_{taken}"] = columns.pop(taken)
        if meaning in _NUMBERS:
            column = as_numbers(column, False, table.place)
        columns[meaning] = column
    rows = pa.table(columns)
    if "text" not in settings.fields and columns.keys() & {*OTHER_TEXTS}:
        has_captions = pc.any(pc.not_equal(first_filled(rows, CAPTIONS), "")).as_py()
        rows = (
            rows if has_captions else pa.table(columns | {"text": first_filled(rows, OTHER_TEXTS)})
        )
    return replace(table, arrow=rows)


def column_named(table: Table, name: str) -> str:
    """The table's spelling of a column that ``fields`` names."""
    names: list[str] = table.arrow.column_names
    if found := [each for each in names if bare_name(each) == bare_name(name)]:
        return found[0]
    raise DataError(f"{table.where} has no column {name!r}, which fields= names. It has {names}.")


def advice(fields: dict[str, str] | list[str]) -> str:
    """The call that settles a doubt, for a message."""
    return f"AudioCorpus(source, fields={json.dumps(fields, ensure_ascii=False)})"


def likely_header(row: Sequence[str], audio: int) -> list[str]:
    """Guess what the fields of a row mean, given which one is the audio. It is for ``advice``."""
    others = [place for place in range(len(row)) if place != audio]
    # Prose is the likeliest text, and a number or an id such as p225 the least likely.
    others.sort(key=lambda n: (not reads_as_prose([row[n]]), is_number_or_id(row[n])))
    meanings = {audio: "audio", **dict(zip(others, ("text", "speaker"), strict=False))}
    return [meanings.get(place, f"field_{place + 1}") for place in range(len(row))]


def is_number_or_id(text: str) -> bool:
    """Whether a text is one word with a digit or an underscore in it."""
    return bool(_NUMBER_OR_ID.fullmatch(text))


def sample_texts(column: "pa.Array | pa.ChunkedArray") -> list[str]:
    """Evenly spread values of a column, without the empty ones."""
    values = as_text(column.take(sample_of(len(column), _SAMPLE_ROWS))).to_pylist()
    return [text[:1000] for text in values if text]


def names_sounds(texts: Sequence[str]) -> bool:
    """Whether most of these are the paths or URLs of sound files."""
    paths = (text.partition("?")[0] if "://" in text else text for text in texts)
    return 2 * sum(bool(SOUND_NAME.fullmatch(path)) for path in paths) > len(texts)


def reads_as_prose(texts: Sequence[str]) -> bool:
    """Whether these are sentences, rather than ids, numbers, people's names or paths."""
    count = sum(bool(_PROSE.search(text)) and not _PERSON.fullmatch(text) for text in texts)
    return 4 * count > len(texts) and not names_sounds(texts)


def unused_text_warnings(rows: pa.Table, where: str) -> list[str]:
    """A warning if no item has a caption, while some column reads as prose."""
    if pc.any(pc.not_equal(rows["caption"], "")).as_py():
        return []
    for name in rows.column_names:
        is_text = rows[name].type in (pa.string(), pa.large_string())
        is_known = name in ("id", "name", "source_id", "split", *PATHS, *OTHER_PATHS)
        if is_text and not is_known and reads_as_prose(sample_texts(rows[name])):
            return [
                f"{where}: every caption is empty, but the column {name!r} reads as text. To use "
                f"it, pass {advice({'text': name})}."
            ]
    return []
