"""Decode a sound file, or one segment of it, from any storage."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any

import soundfile

from torchdata_kit.audio.waves import Wave, check_size, mono, resampled_length
from torchdata_kit.errors import DataError
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import read, read_up_to, size

SOUND_NAME = re.compile(
    r"(?is).+\.(aif[cf]?|au|caf|flac|mp3|nist|og[ag]|opus|rf64|snd|sph|voc|w64|wave?)"
)

_BLOCK_BYTES = 256 << 10
# libsndfile reads what is left of a cut file, and says so only in its log.
_CUT_CHUNK = re.compile(
    r"(?m)^\s*(?:data|SSND|Data Size|Riff size|riff)\s*: (\d+) \(should be (\d+)\)"
)
_CUT_STREAM = re.compile(r"(?i)(lacks|without) an end-of-stream|a truncated file")
# A program that writes to a pipe cannot know the size, and gives one close to these.
_UNKNOWN_SIZES = (1 << 31, 1 << 32)


def read_wave(location: Location, segment: tuple[float, float] | None, rate: int) -> Wave:
    """Mono samples at ``rate``. ``segment`` is an offset and a duration, 0 for "to the end"."""
    with _opened(location, whole=segment is None) as sound:
        start, count = _extent(sound, segment)
        if start:
            sound.seek(start)
        samples = sound.read(count, "float32", always_2d=True)
    # An MP3 file's length may be only an estimate.
    if len(samples) < count * (0.99 if sound.format == "MP3" else 1):
        raise DataError(f"the file is cut short: it has {len(samples):,} of {count:,} samples.")
    return mono(samples.T, sound.samplerate, rate)


def count_samples(location: Location, segment: tuple[float, float] | None, rate: int) -> int:
    """The most samples that ``read_wave`` gives, going by the header."""
    with _opened(location, whole=False) as sound:
        return resampled_length(_extent(sound, segment)[1], sound.samplerate, rate)


def _extent(sound: Any, segment: tuple[float, float] | None) -> tuple[int, int]:
    start, count, rate = 0, sound.frames, sound.samplerate
    if segment is not None:
        offset, duration = segment
        if not 0 <= offset * rate < sound.frames:
            raise DataError(f"offset {offset:g} s is outside its {sound.frames / rate:g} s.")
        start = round(offset * rate)
        count = round(min(duration * rate or count, count - start))
    check_size(count * sound.channels)
    return start, count


@contextlib.contextmanager
def _opened(location: Location, whole: bool) -> Iterator[Any]:
    file = io.BytesIO(read(location)) if whole else _RangeFile(location)
    try:
        with soundfile.SoundFile(file, "r") as sound:
            if _is_cut(sound.extra_info):
                raise DataError("the file is cut short. Copy it again.")
            yield sound
    except soundfile.LibsndfileError as error:
        cause = error.error_string.rstrip(".")
        raise DataError(f"the file is cut short, damaged, or not audio ({cause}).") from None
    finally:
        if isinstance(file, _RangeFile) and file.failure:
            raise file.failure


def _is_cut(log: str) -> bool:
    for promised, found in _CUT_CHUNK.findall(log):
        is_unknown = any(abs(int(promised) - size) < 1 << 13 for size in _UNKNOWN_SIZES)
        if int(promised) > int(found) + 1 and not is_unknown:  # A pad byte is often left out.
            return True
    return _CUT_STREAM.search(log) is not None


class _RangeFile:
    """Fetches only the blocks that are read, so a segment does not cost its whole recording."""

    def __init__(self, location: Location) -> None:
        self.failure: BaseException | None = None
        self._location, self._size = location, size(location)
        self._block, self._start, self._position = b"", 0, 0

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max((0, self._position, self._size)[whence] + offset, 0)
        return self._position

    def read(self, count: int) -> bytes:
        start, stop = self._position, min(self._position + count, self._size)
        if stop <= start or self.failure:
            return b""
        if not self._start <= start < stop <= self._start + len(self._block):
            end = min(max(stop, start + _BLOCK_BYTES), self._size)
            try:
                self._block, self._start = read_up_to(self._location, start, end), start
            except BaseException as error:  # Raised later: it cannot pass through libsndfile.
                self.failure = error
                return b""
        data = self._block[start - self._start : stop - self._start]
        self._position += len(data)
        return data
