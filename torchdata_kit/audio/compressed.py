"""MP3, AAC, Opus, Vorbis and the like, decoded by FFmpeg through PyAV.

A sample's number is its place in a decode from the start. To get there sooner, decoding goes on
from a *seek point*: a packet that is known to end at a certain sample. The decoder needs what came
before, so half a second of run-in is decoded first, and thrown away.

    ... | run-in | seek point | ... start ======== stop | ...

Ogg and most MP4 files have timestamps that count samples. MP3 has none, and WebM's are rounded, so
there the packets are counted once, mostly without decoding them, and the seek points are kept.
"""

import contextlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import av
import numpy as np
from av.audio.plane import AudioPlane

from torchdata_kit.audio import containers
from torchdata_kit.audio.files import ClipFile
from torchdata_kit.audio.waves import Wave, as_float, check_size
from torchdata_kit.errors import DataError

# No playlists and no protocols: FFmpeg reads the bytes that it is given, and opens nothing.
_OPTIONS = {
    "format_whitelist": "aac,amr,caf,flac,matroska,mov,mp3,ogg,wav",
    "protocol_whitelist": "none",
}
# Bare streams of packets, in which FFmpeg finds a byte at once but a time only by reading up to it.
_SOUGHT_BY_BYTE = ("aac", "amr", "mp3")
_FIXED_FRAME_CODECS = ("aac", "amr_nb", "amr_wb", "mp2")
# An MP3 frame may keep its data in the frames before it, which are many at a low bit rate.
_RUN_IN_BYTES = 2048
# A header's length may count the encoder's delay and padding, which are no more than this.
_PADDING_SAMPLES = 4096
# The samples in one Opus frame, by the top five bits of its packet (RFC 6716, section 3.1).
_OPUS_FRAMES = [480, 960, 1920, 2880] * 3 + [480, 960] * 2 + [120, 240, 480, 960] * 4
_SAMPLE_TYPES = {"flt": np.float32, "dbl": np.float64, "s16": np.int16, "s32": np.int32}

Packets = Iterator[Any]


@dataclass
class _SeekTable:
    """A recording's length, and its seek points: the sample after each, and its ``_address``."""

    length: int = 0
    samples: "array[int]" = field(default_factory=lambda: array("q"))
    addresses: "array[int]" = field(default_factory=lambda: array("q"))


@lru_cache(maxsize=256)
def _kept_tables(identity: tuple[object, ...]) -> list[_SeekTable]:
    """A list that holds a file's seek table, once it has been made."""
    return []


class CompressedRecording:
    """A ``Recording`` that FFmpeg decodes. ``format`` names its demuxer, if that is known."""

    def __init__(self, file: ClipFile, format: str | None) -> None:
        self._file = file
        if format == "mp3":  # FFmpeg would take parts of a picture in a tag for frames.
            file.visible_size = containers.mp3_tags_start(file)
        self._open(format)
        self._format: str = self._container.format.name.partition(",")[0]
        self._codec: str = self._stream.codec_context.codec.canonical_name
        self.rate: int = self._stream.codec_context.sample_rate
        self.warnings: list[str] = []
        # A browser's WebM must be walked to its end to tell, so that is not done for each segment.
        is_known_whole = self._format == "matroska" and _kept_tables(file.identity())
        if not is_known_whole and containers.is_cut(file, self._format):
            raise containers.cut_short()

    def length(self, at_most: int | None = None) -> int:
        declared = self._declared_length() if self._format in ("mov", "ogg") else 0
        if at_most is not None and at_most + self.rate < declared:
            return at_most
        with _as_data_errors():
            # Counting packets is the cheaper way in a short file, but Vorbis's must be decoded.
            is_long = declared > (2 if self._codec == "vorbis" else 60) * self.rate
            if is_long and (found := self._seek_by_timestamp(declared)):
                length = found[0] + sum(map(self._count_by_decoding, found[1]))
            else:
                length = self._seek_table().length
        return length if at_most is None else min(length, at_most)

    def read(self, start: int, stop: int | None) -> Wave:
        with _as_data_errors():
            found = None
            if start > 2 * self.rate:  # Any nearer, and seeking would save nothing.
                found = self._seek_by_timestamp(start)
                if not found:
                    # A seek by byte loses the time at which the padding begins, so stop before it.
                    length = self._seek_table().length
                    stop = length if stop is None else min(stop, length)
                    found = self._seek_by_table(start)
            position, packets = found or (0, self._from_start())
            if self._is_plain_ogg and stop is not None:
                packets = _without_gaps(packets)
            samples, skipped = _Samples(), 0
            for packet in packets:
                for frame in self._decode(packet):
                    if position + frame.samples > start:
                        skipped += max(start - position, 0)
                        samples.append(frame)
                    position += frame.samples
                if stop is not None and position >= stop:
                    next(packets, None)  # A lost page shows in the times one packet late.
                    break
            else:
                self._check_length(position)
        return samples.wave()[:, skipped : None if stop is None else skipped + max(stop - start, 0)]

    def close(self) -> None:
        self._container.close()

    def _open(self, format: str | None) -> None:
        self._file.seek(0)
        with _as_data_errors():
            self._container: Any = av.open(
                self._file, "r", format, container_options=_OPTIONS, metadata_errors="replace"
            )
        stream: Any = self._container.streams.best("audio")
        if stream is None or stream.codec_context is None or stream.codec_context.sample_rate <= 0:
            raise containers.unreadable("it has no audio track that can be decoded")
        self._stream: Any = stream
        self._is_at_start = True

    def _declared_length(self) -> int:
        return int((self._stream.duration or 0) * self._stream.time_base * self.rate)

    def _check_length(self, length: int) -> None:
        """FFmpeg passes over a hole in an MP3 or Ogg file, which only the length then shows."""
        declared = self._declared_length()
        if length + _PADDING_SAMPLES >= declared:
            return
        has_header = self._format == "mp3" and containers.declared_mp3_size(self._file)
        if has_header or self._is_plain_ogg:
            if length < 0.99 * declared:
                raise containers.samples_missing(length, declared)
            self._warn(f"it has {length:,} of the {declared:,} samples that it declares.")

    def _warn(self, warning: str) -> None:
        """Keep the first sign of damage, as the others follow from it."""
        self.warnings = self.warnings or [warning]

    @cached_property
    def _is_plain_ogg(self) -> bool:
        """Whether it is one stream of Opus or Vorbis. In other Ogg files FFmpeg loses the time."""
        is_ogg = self._format == "ogg" and self._codec in ("opus", "vorbis")
        return is_ogg and containers.is_one_ogg_stream(self._file)

    def _rewind(self) -> None:
        """Open the file again, unless nothing was read yet.

        Only a new decoder is sure to skip the encoder's delay. And a demuxer that has read an Ogg
        page may give its packets wrong times when it seeks there.
        """
        if not self._is_at_start:
            self.close()
            self._open(self._format)
        self._is_at_start = False

    def _from_start(self) -> Packets:
        self._rewind()
        packets: Packets = self._container.demux(self._stream)
        return packets

    def _decode(self, packet: Any) -> list[Any]:
        is_frame = self._codec != "mp3" or self._inspect_mp3(packet)
        try:
            frames: list[Any] = packet.decode()
        except av.InvalidDataError:
            if is_frame:
                raise
            return []
        if frames and frames[0].sample_rate != self.rate:
            raise DataError("the sample rate changes within the file.")
        return frames

    def _count_by_decoding(self, packet: Any) -> int:
        return sum(frame.samples for frame in self._decode(packet))

    def _inspect_mp3(self, packet: Any) -> bool:
        """Whether a packet is one whole frame. Warn if audio may have been lost."""
        if not packet.size:
            return False
        data, position = bytes(packet), packet.pos or 0
        starts_as_frame = data[:2] >= b"\xff\xe0"
        if position + len(data) < self._file.visible_size:
            if not starts_as_frame:
                self._warn(f"the bytes from {position:,} are not audio, and were skipped.")
        elif starts_as_frame and containers.is_partial_mp3_frame(data, self.rate):
            self._warn("it ends inside a frame, so it may be cut short.")
            return False
        return starts_as_frame

    def _address(self, packet: Any) -> int | None:
        """What a packet is sought by: its byte in the file, or its timestamp."""
        address: int | None = packet.pos if self._format in _SOUGHT_BY_BYTE else packet.pts
        return address

    def _seek(self, run_in: int, address: int) -> tuple[Any, Packets] | None:
        """Decode from ``run_in`` through the packet at ``address``. Give it, and those after it."""
        if self._format != "mov":  # Which seeks by its index, and is slow to open.
            self._rewind()
        self._is_at_start = False
        by_byte = self._format in _SOUGHT_BY_BYTE
        with contextlib.suppress(av.FFmpegError):
            self._container.seek(run_in, stream=self._stream, unsupported_byte_offset=by_byte)
            packets = self._container.demux(self._stream)
            has_run_in = False
            for packet in packets:
                found = self._address(packet)
                if found is not None and found < run_in:  # A seek can land far too early.
                    continue
                self._decode(packet)
                if found is not None and found >= address:
                    return (packet, packets) if has_run_in else None
                has_run_in = True
        return None

    def _seek_by_timestamp(self, start: int) -> tuple[int, Packets] | None:
        """A sample before ``start`` and the packets from there, if timestamps count samples."""
        is_mp4 = self._format == "mov"
        if not (is_mp4 or self._is_plain_ogg) or self._stream.time_base * self.rate != 1:
            return None
        # Times are measured from a packet that lies past the encoder's delay.
        position = count = 0
        for early in self._from_start():
            if count := self._count_by_decoding(early):
                position += count
                if position > count:
                    break
        if not count or early.pts is None:
            return None
        wanted = early.pts + start - position - self.rate // 4
        if not (found := self._seek(wanted - self.rate // 2, wanted)):
            return None
        packet, packets = found
        # Between their ends, since FFmpeg misplaces the start of some Vorbis packets.
        distance = packet.pts + packet.duration - early.pts - early.duration
        if is_mp4:
            # A phone may stamp packets by its clock. They must be as many as their times say.
            number = self._stream.index_entries.search_timestamp
            if (number(packet.pts) - number(early.pts)) * count != distance:
                return None
        # Audio that was copied out of WebM has its times rounded to milliseconds. Opus's frames
        # are far enough apart to undo that, and Vorbis's to notice it.
        elif self._codec == "opus":
            distance = round(distance / 120) * 120
        elif distance % 64:
            return None
        return (position + distance, packets) if position + distance <= start else None

    def _seek_by_table(self, start: int) -> tuple[int, Packets] | None:
        """A sample before ``start`` and the packets from there, if there is a seek point."""
        table = self._seek_table()
        point = bisect_right(table.samples, start) - 1
        if point < 1 or not (found := self._seek(*table.addresses[point - 1 : point + 1])):
            return None
        packet, packets = found
        is_there = self._address(packet) == table.addresses[point]
        return (table.samples[point], packets) if is_there else None

    def _seek_table(self) -> _SeekTable:
        kept = _kept_tables(self._file.identity())
        if not kept:
            table = self._count_packets()
            self._file.raise_failure()
            kept.append(table)
        return kept[0]

    def _count_packets(self) -> _SeekTable:
        table, decoded_packets, frame_size = _SeekTable(), 0, 0
        can_seek = self._format != "ogg" or self._is_plain_ogg
        spacing = _RUN_IN_BYTES if self._format in _SOUGHT_BY_BYTE else 1
        next_sample, next_address = self.rate // 2, 0
        earlier_warnings = self.warnings
        for packet in self._from_start():
            # The first packets are decoded: they show the encoder's delay and a frame's size.
            count = self._foretell(packet, frame_size) if can_seek and decoded_packets > 1 else None
            if count is None:
                count = self._count_by_decoding(packet)
                decoded_packets += count > 0
                frame_size = max(frame_size, count)
            table.length += count
            if table.length >= next_sample and can_seek:
                address = self._address(packet)
                if address is not None and address >= next_address:
                    table.samples.append(table.length)
                    table.addresses.append(address)
                    next_sample, next_address = table.length + self.rate // 2, address + spacing
        self._check_length(table.length)
        self.warnings = earlier_warnings  # Those of the count may lie outside the clip.
        return table

    def _foretell(self, packet: Any, frame_size: int) -> int | None:
        """How many samples a packet holds, if that is known without decoding it."""
        is_trimmed = packet.is_discard or packet.has_sidedata("skip_samples")
        if is_trimmed or packet.is_corrupt or not packet.size:
            return None
        if self._codec == "opus":
            header = bytes(packet)[:2]
            return _OPUS_FRAMES[header[0] >> 3] * (1, 2, 2, header[-1] & 63)[header[0] & 3]
        if self._codec == "mp3":
            return frame_size if self._inspect_mp3(packet) else None
        if self._codec in _FIXED_FRAME_CODECS:
            return frame_size
        if self._codec in ("alac", "flac") and self._format in ("flac", "mov"):
            return frame_size if packet.duration == frame_size else None
        return None


class _Samples:
    """Gathers frames as bytes, since making an array of each would cost as much as decoding it."""

    def __init__(self) -> None:
        self._planes: list[bytearray] = []
        self._type_name, self._channels, self._count = "", 0, 0

    def append(self, frame: Any) -> None:
        format, channels = frame.format, frame.layout.nb_channels
        if not self._planes:
            self._type_name, self._channels = format.name, channels
            self._planes = [bytearray() for _ in range(channels if format.is_planar else 1)]
        elif format.name != self._type_name or channels != self._channels:
            raise DataError("the channels or the type of the samples change within the file.")
        self._count += frame.samples
        check_size(self._count * channels)
        size = frame.samples * format.bytes * channels // len(self._planes)
        # Not ``frame.planes``, which in PyAV 17 is too long for eight channels or more.
        for number, gathered in enumerate(self._planes):
            plane: Any = AudioPlane(frame, number)
            gathered += memoryview(plane)[:size]

    def wave(self) -> Wave:
        """All the samples, as ``[channels, N]``."""
        if not self._count:
            return np.empty((0, 0), np.float32)
        if (dtype := _SAMPLE_TYPES.get(self._type_name.removesuffix("p"))) is None:
            raise containers.unreadable(f"its samples are of the type {self._type_name}")
        planes: list[Any] = [np.frombuffer(plane, dtype) for plane in self._planes]
        return as_float(np.stack(planes) if planes[1:] else planes[0].reshape(-1, self._channels).T)


def _without_gaps(packets: Packets) -> Packets:
    """An Ogg file's packets, unless their times leap, which would put a segment out of place."""
    end = None
    for packet in packets:
        if packet.pts is not None:
            if end is not None and packet.pts > end + _PADDING_SAMPLES:
                raise containers.unreadable("a page is missing")
            end = packet.pts + packet.duration
        yield packet


@contextlib.contextmanager
def _as_data_errors() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise containers.unreadable(str(error.strerror)) from None
