"""Sound files as encoders, phones and browsers write them, made with PyAV and soundfile."""

import io
import struct
from fractions import Fraction
from functools import cache

import av
import numpy as np

from tests.mel.data import sound
from torchdata_kit.audio.clips import Clip
from torchdata_kit.storage.location import Location

PLACE = Location.of("memory://cell")


def in_memory(data, **fields):
    """The first two arguments of ``decode``."""
    return Clip((PLACE,), True, data=data, **fields), PLACE


def voice(seconds, rate):
    """A gliding tone with bursts of noise, so that encoders vary their bit rate and block size."""
    time = np.arange(round(seconds * rate)) / rate
    noise = np.random.default_rng(0).normal(0, 0.1, len(time)) * (time % 0.7 < 0.2)
    return (0.3 * np.sin(2000 * time + 300 * np.sin(time)) + noise).astype(np.float32)


class Pipe:
    """An output in which a muxer cannot go back to its header."""

    def __init__(self, file):
        self.write = file.write


def encoded(wave, rate, format, codec, *, pipe=False, muxer=None, encoder=None, retime=None):
    """``wave`` is ``[N]`` or ``[channels, N]``. ``retime(packet)`` may change a packet's times."""
    wave, file = np.atleast_2d(wave), io.BytesIO()
    layout = {1: "mono", 2: "stereo", 8: "7.1"}[len(wave)]
    # AAC's substituted noise is drawn anew after a seek, so it is left out unless it is asked for.
    encoder = {"aac_pns": "0", "aac_coder": "fast"} if codec == "aac" and not encoder else encoder
    with av.open(Pipe(file) if pipe else file, "w", format, container_options=muxer) as container:
        stream = container.add_stream(codec, rate, encoder, layout=layout)
        frame = av.AudioFrame.from_ndarray(wave.T.reshape(1, -1), "flt", layout)
        frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
        for packet in [*stream.encode(frame), *stream.encode(None)]:
            if retime:
                retime(packet)
            container.mux(packet)
    return file.getvalue()


def remuxed(data, format):
    """The same packets in another container."""
    with av.open(io.BytesIO(data)) as source, av.open(file := io.BytesIO(), "w", format) as target:
        stream = target.add_stream_from_template(source.streams.audio[0], opaque=True)
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                target.mux(packet)
    return file.getvalue()


def plainly_decoded(data):
    """The mono wave and its rate, by the loop that PyAV's manual gives."""
    to_float = av.AudioResampler("flt")
    with av.open(io.BytesIO(data)) as container:
        frames = [each for frame in container.decode(audio=0) for each in to_float.resample(frame)]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return samples.reshape(-1, frames[0].layout.nb_channels).mean(1), frames[0].sample_rate


def picture(size):
    return b"\xff\xd8\xff\xe0" + np.random.default_rng(0).bytes(size)


def id3_with_cover(size):
    body = b"\0image/jpeg\0\3\0" + picture(size)
    frame = b"APIC" + struct.pack(">IH", len(body), 0) + body
    return b"ID3\3\0\0" + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0)) + frame


def ape_with_cover(size):
    cover = b"cover.jpg\0" + picture(size)
    item = struct.pack("<II", len(cover), 2) + b"Cover Art (Front)\0" + cover
    return item + b"APETAGEX" + struct.pack("<4I8x", 2000, len(item) + 32, 1, 0)


def _mp3(rate=22_050, wave=None, muxer=None, **options):
    wave = voice(SECONDS, rate) if wave is None else wave
    options.setdefault("encoder", {"flags": "+qscale", "global_quality": "590"})
    muxer = {"id3v2_version": "0", **(muxer or {})}
    return encoded(wave, rate, "mp3", "libmp3lame", muxer=muxer, **options)


def _m4a(**options):
    return encoded(voice(SECONDS, 16_000), 16_000, "mp4", "aac", **options)


def _opus(format, channels=1, seconds=None, encoder=None, **options):
    wave = np.tile(voice(seconds or SECONDS, 48_000), (channels, 1))
    encoder = {"compression_level": "0", **(encoder or {})}
    return encoded(wave, 48_000, format, "libopus", encoder=encoder, **options)


def _start_earlier(packet):
    """Samples before time 0 are hidden by an edit list, as after trimming on a phone."""
    packet.pts = packet.dts = packet.pts - 5000


def _by_a_slow_clock(packet):
    packet.pts = packet.dts = packet.pts + max(packet.pts, 0) // 500


def _flac_of_unknown_length():
    data = made("plain.flac")
    return data[:22] + bytes(20) + data[42:]  # The count of samples, and their checksum.


def _amr():
    frames = np.random.default_rng(0).integers(0, 256, (50 * SECONDS, 32), np.uint8)
    frames[:, 0] = 0x3C  # 12.2 kbit/s. Any bits are a frame.
    return b"#!AMR\n" + frames.tobytes()


SECONDS = 5
_MAKERS = {
    "vbr.mp3": _mp3,
    "no_header.mp3": lambda: _mp3(pipe=True),
    "leading_silence.mp3": lambda: _mp3(
        wave=np.append(np.zeros(22_050, "f4"), voice(SECONDS - 1, 22_050)), pipe=True
    ),
    "cover.mp3": lambda: id3_with_cover(300_000) + made("vbr.mp3"),
    "cover_no_header.mp3": lambda: id3_with_cover(30_000) + made("no_header.mp3"),
    "low_stereo.mp3": lambda: _mp3(24_000, np.tile(voice(9, 24_000), (2, 1)), encoder={"b": "8k"}),
    "mpeg1.mp3": lambda: _mp3(44_100, encoder={"b": "64k"}),
    "mp3.wav": lambda: encoded(voice(SECONDS, 16_000), 16_000, "wav", "libmp3lame"),
    "index_last.m4a": _m4a,
    "edit_list.m4a": lambda: _m4a(retime=_start_earlier),
    "clock.m4a": lambda: _m4a(retime=_by_a_slow_clock),
    "fragments.mp4": lambda: _m4a(
        pipe=True, muxer={"movflags": "empty_moov", "frag_duration": "1000000"}
    ),
    "alac.m4a": lambda: encoded(voice(SECONDS, 16_000), 16_000, "ipod", "alac"),
    "adts.aac": lambda: remuxed(made("index_last.m4a"), "adts"),
    "voice.amr": _amr,
    "voice.3gp": lambda: remuxed(_amr(), "3gp"),
    "voice.opus": lambda: _opus("ogg"),
    "surround.opus": lambda: _opus("ogg", channels=8, seconds=1),
    "from_webm.opus": lambda: remuxed(made("cues.webm"), "ogg"),
    "joined.opus": lambda: _opus("ogg", seconds=2) + _opus("ogg", seconds=2),
    "cues.webm": lambda: _opus("webm"),
    "recorder.webm": lambda: _opus(
        "webm", pipe=True, muxer={"live": "1"}, encoder={"frame_duration": "60"}
    ),
    "vorbis.ogg": lambda: sound(voice(SECONDS, 44_100), 44_100, "OGG"),
    "vorbis.webm": lambda: remuxed(made("vorbis.ogg"), "webm"),
    "from_webm.ogg": lambda: remuxed(made("vorbis.webm"), "ogg"),
    "flac.oga": lambda: encoded(voice(SECONDS, 44_100), 44_100, "ogg", "flac"),
    "unknown_length.flac": _flac_of_unknown_length,
    "plain.flac": lambda: sound(voice(SECONDS, 22_050), 22_050, "FLAC"),
    "plain.wav": lambda: sound(voice(SECONDS, 44_100), 44_100),
}
NAMES = list(_MAKERS)


@cache
def made(name):
    """The bytes of one of ``NAMES``."""
    return _MAKERS[name]()
