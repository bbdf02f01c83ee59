"""A cheap encoder that keeps a diary of its work, and a corpus for it."""

import os
import zlib
from pathlib import Path

import numpy as np
import soundfile
import torch

RATE, HOP = 8000, 80


def loudness(wave):
    frames = wave[: len(wave) // HOP * HOP].reshape(-1, HOP)
    return (255 * np.abs([frames.max(1), frames.min(1)])).astype(int)


class Loudness:
    """Each line of ``diary`` is an event, the process, torch's threads, and the wave's checksum."""

    sample_rate, frame_rate, vocab_size = RATE, RATE / HOP, 256

    def __init__(self, diary=None, fingerprint="loudness 1"):
        self.diary, self.fingerprint, self.is_loaded = diary, fingerprint, False

    def encode(self, wave, sample_rate):
        if not self.is_loaded:
            self.note("load", wave)
            self.is_loaded = True
        self.note("encode", wave)
        return loudness(wave)

    def note(self, event, wave):
        if self.diary:
            with open(self.diary, "a") as file:
                file.write(f"{event} {os.getpid()} {torch.get_num_threads()} {zlib.crc32(wave)}\n")


def events(diary, event="encode"):
    """The ``[process, threads, checksum]`` of each such event."""
    lines = Path(diary).read_text().splitlines() if Path(diary).exists() else []
    return [line.split()[1:] for line in lines if line.startswith(event)]


def wave_of(number):
    samples = np.random.default_rng(number).integers(-20_000, 20_000, 1600 + 90 * number)
    return (samples / 32768).astype(np.float32)


def write_speech(folder, numbers, text="clip {}"):
    """A folder with ``metadata.csv``, whose clips last a little over 0.2 s."""
    folder.mkdir(exist_ok=True)
    for number in numbers:
        soundfile.write(folder / f"u{number}.wav", wave_of(number), RATE)
    rows = [f"u{number}.wav,{text.format(number)},s{number % 2}\n" for number in numbers]
    (folder / "metadata.csv").write_text("".join(["file_name,text,speaker\n", *rows]))
    return folder


def texts_of(pack):
    symbols = {id: symbol for symbol, id in pack.metadata["vocab"].items()}
    return ["".join(symbols[id] for id in item["text"]) for item in pack]
