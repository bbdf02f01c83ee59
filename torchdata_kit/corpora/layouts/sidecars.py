"""The small files that go with a sound file of the same name, in a folder or in a tar."""

from collections.abc import Container, Mapping
from typing import Any

from torchdata_kit.corpora.parts import ReadSettings
from torchdata_kit.errors import DataError
from torchdata_kit.tables.text import decode, parse_json, split_lines

_TEXT_ENDINGS = ("normalized.txt", "txt", "lab")


def sidecar_endings(settings: ReadSettings) -> tuple[str, ...]:
    """What may follow an item's stem and a dot. ``fields`` may name one, such as "raw.txt"."""
    chosen = [name for name in settings.fields.values() if name.endswith((".txt", ".lab"))]
    return (*chosen, *_TEXT_ENDINGS, "json")


def sidecars_of(stem: str, names: Container[str], settings: ReadSettings) -> dict[str, str]:
    """For each ending that the item has, the name of that file."""
    spellings = (
        (e, f"{stem}.{each}") for e in sidecar_endings(settings) for each in (e.upper(), e)
    )
    return {ending: name for ending, name in spellings if name in names}


def sidecar_columns(
    files: Mapping[str, tuple[bytes, object]], settings: ReadSettings
) -> dict[str, Any]:
    """An item's columns, from the content and the place of its sidecar of each ending."""
    columns: dict[str, Any] = {}
    texts = {}
    for ending, (data, where) in files.items():
        text = decode(data, where)
        if ending != "json":
            texts[ending] = " ".join(filter(None, map(str.strip, split_lines(text))))
        elif isinstance(value := parse_json(text, where), dict):
            columns |= value
        else:
            raise DataError(f"{where} must hold one JSON object.")
    if usual := [texts[ending] for ending in _TEXT_ENDINGS if ending in texts]:
        columns["txt" if columns.get("text") else "text"] = usual[0]
    return columns | {name: texts[name] for name in settings.fields.values() if name in texts}
