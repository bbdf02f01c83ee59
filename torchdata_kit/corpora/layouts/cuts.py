"""Lhotse's cuts: JSON Lines, in which each ``MonoCut`` is a stretch of one channel."""

import contextlib
import math
import re
from typing import Any, NamedTuple

import numpy as np

from torchdata_kit.corpora import fields
from torchdata_kit.corpora.parts import Files, ReadSettings, Rows
from torchdata_kit.corpora.paths import moved, search_folders
from torchdata_kit.errors import DataError
from torchdata_kit.storage.location import Location
from torchdata_kit.tables.json_rows import from_objects, object_on
from torchdata_kit.tables.lines import Lines
from torchdata_kit.tables.reading import Table

_FIRST_LINE = re.compile(rb'\s*\{(?![^\n]*"(audio|mel)_path")[^\n]*"type"\s*:\s*"\w*Cut"')
_LABELS = ("speaker", "language", "gender")
_ROUNDING_SECONDS = 0.1


class _Cut(NamedTuple):
    columns: dict[str, Any]
    segment: tuple[float, float]
    channel: int
    splits_a_supervision: bool


def is_cuts(lines: Lines) -> bool:
    """Whether the first line is one of Lhotse's cuts."""
    return bool(_FIRST_LINE.match(lines.data))


def read_cuts(lines: Lines, folder: Location, settings: ReadSettings) -> Rows:
    """A row for each cut, with the text of all its supervisions."""
    homes, cuts = lines.filled(), []
    for index in homes.tolist():
        written = object_on(lines, index)
        try:
            cuts.append(_parse_cut(written))
        except DataError as error:
            raise DataError(f"{lines.place(index)}: {error}") from None
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise DataError(f"{lines.place(index)}: the cut is malformed ({cause}).") from None
    columns = from_objects([cut.columns for cut in cuts], lambda row: lines.place(homes[row]))
    table = fields.typed(Table(columns, lines.where, homes), settings, keys=["audio_path"])
    paths = moved(table.arrow["audio_path"].combine_chunks(), settings.path_map)
    bases = search_folders(paths, folder, settings.audio_root, looks_up=True)
    segments, channels = np.array([c.segment for c in cuts]), np.array([c.channel for c in cuts])
    warnings = []
    if split := [row for row, cut in enumerate(cuts) if cut.splits_a_supervision]:
        warnings.append(
            f"{table.place(split[0])}: a supervision reaches outside its cut, so the text has more "
            f"than the audio. Cuts like this: {len(split):,}."
        )
    return Rows(
        fields.with_meanings(table, settings),
        Files(paths, bases, segments=segments, channels=channels),
        str(folder),
        warnings=warnings,
    )


def _parse_cut(cut: dict[str, Any]) -> _Cut:
    if cut["type"] not in ("MonoCut", "Cut"):  # Early versions of Lhotse wrote "Cut".
        raise DataError(f"it is a {cut['type']!s:.40}, but only a MonoCut can be read.")
    recording = cut["recording"]
    start, duration = _seconds(cut["start"], "start"), _seconds(cut["duration"], "duration")
    path, channel = _source(recording, cut["channel"])
    is_whole = start == 0 and duration == recording.get("duration")
    supervisions = sorted(cut.get("supervisions") or (), key=lambda each: _span(each)[0])
    first = supervisions[0] if supervisions else {}
    custom = {**(first.get("custom") or {}), **(cut.get("custom") or {})}
    columns = {
        **{key: value for key, value in custom.items() if not isinstance(value, (dict, list))},
        **{key: _shared(supervisions, key) for key in _LABELS if key in first},
        "id": cut["id"],
        "text": " ".join(filter(None, map(_text, supervisions))),
        "audio_path": path,
        "offset": start,
        "duration": duration,
    }
    overhangs = [max(-begin, end - duration) for begin, end in map(_span, supervisions)]
    segment = (math.nan, math.nan) if is_whole else (start, duration)
    return _Cut(columns, segment, channel, max(overhangs, default=0) > _ROUNDING_SECONDS)


def _shared(supervisions: list[dict[str, Any]], key: str) -> Any:
    """The label that all supervisions have, or ``None``: a dialogue has no one speaker."""
    first, *others = (each.get(key) for each in supervisions)
    return first if all(other in (first, None) for other in others) else None


def _span(supervision: dict[str, Any]) -> tuple[float, float]:
    """When a supervision begins and ends, in seconds from the start of its cut."""
    begin = _seconds(supervision.get("start", 0), "supervision's start")
    return begin, begin + _seconds(supervision.get("duration", 0), "supervision's duration")


def _seconds(value: Any, name: str) -> float:
    """A time as a finite number. A start of NaN would otherwise stand for the whole recording."""
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        if math.isfinite(seconds := float(value)):
            return seconds
    raise DataError(f"its {name} is {value!r:.40}, which is no number of seconds.")


def _source(recording: dict[str, Any], channel: int) -> tuple[str, int]:
    """The file that has a channel, and the channel's number in it, or -1 if it has no other."""
    for transform in recording.get("transforms") or ():
        if transform["name"] != "Resample":
            raise DataError(
                f"its recording has the transform {transform['name']!s:.40}, which only Lhotse can "
                "apply. Write the audio out with CutSet.save_audios."
            )
    for source in recording["sources"]:
        if channel in (channels := list(source["channels"])):
            if source["type"] not in ("file", "url"):
                raise DataError(
                    f"its audio source is of the type {source['type']!r:.40}, but only a file or a "
                    "URL is read, and no command is run. Write it out with CutSet.save_audios."
                )
            return source["source"], channels.index(channel) if len(channels) > 1 else -1
    raise DataError(f"no source of its recording has the channel {channel!r:.40}.")


def _text(supervision: dict[str, Any]) -> Any:
    """LibriHeavy has no ``text``, but the book's and a recogniser's in ``custom.texts``."""
    return supervision.get("text") or ((supervision.get("custom") or {}).get("texts") or [""])[0]
