"""Where a clip is, and reading many clips at once from any storage."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from torchdata_kit.errors import DataError
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.requests import MissingBucketError, concurrently

R = TypeVar("R")


class Clip(NamedTuple):
    """Where a ``.npy`` file or a piece of audio is.

    Attributes:
        places: The file. Of several, the first that exists has the clip.
        is_audio: Whether it is audio, and not a ``.npy`` file.
        segment: An offset and a duration in seconds. An infinite duration means "to the end".
            So does 0, which gets a warning.
        channels: The channels to mix, counted from 0. By default, all of them.
        byte_range: The start and stop of the sound file inside a larger one, such as a tar.
        data: The sound file itself, such as a Parquet cell. Nothing is then read from
            ``places``, whose one entry names the clip in messages.
    """

    places: tuple[Location, ...]
    is_audio: bool = False
    segment: tuple[float, float] | None = None
    channels: tuple[int, ...] | None = None
    byte_range: tuple[int, int] | None = None
    data: bytes | None = None

    def __str__(self) -> str:
        name = str(self.places[0]) if self.places else "A row without a path"
        if self.byte_range:
            name += f" at byte {self.byte_range[0]}"
        if self.channels:
            name += f" on channel {'+'.join(map(str, self.channels))}"
        return f"{name} from {self.segment[0]:g} s" if self.segment else name


def read_clips(clips: Sequence[Clip], reader: Callable[[Clip, Location], R]) -> list[R | DataError]:
    """Call ``reader(clip, place)`` for each clip, with all remote requests in flight together.

    A clip that is missing or bad gives a ``DataError`` in place of its result. An outage is raised.
    """
    if all(clip.places[0].is_local for clip in clips if clip.places):
        return [_attempt(reader, clip) for clip in clips]
    return concurrently(partial(_attempt, reader), clips)


def _attempt(reader: Callable[[Clip, Location], R], clip: Clip) -> R | DataError:
    for place in clip.places:
        try:
            return reader(clip, place)
        except MissingBucketError:
            raise
        except FileNotFoundError:
            continue
        except DataError as error:
            is_named = str(error).startswith(str(place))
            return error if is_named else DataError(f"{place}: {error}")
    if not clip.places:
        return DataError("The row has no path.")
    also = "".join(f", and so is {place}" for place in clip.places[1:])
    return DataError(
        f"{clip.places[0]}: the file is missing{also}. If the files were moved, pass path_map. "
        "If their paths are relative to another folder, give AudioCorpus that audio_root."
    )
