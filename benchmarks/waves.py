"""Batches of 32 segments through a DataLoader, and the mel of a crop of a one-hour file."""

import tempfile
from pathlib import Path

import numpy as np
import soundfile
import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader

from benchmarks.harness import Targets, arguments, interleave
from benchmarks.mel import BATCH_SIZE, epoch, speech
from torchdata_kit import DDPIndexBatchSampler, MelSpecDataset, WaveDataset, pack_audio

RATE, RECIPE, HOP = 22_050, "hifigan", 256
SEGMENT, CLIPS, FRAMES = 8192, 512, 800


class WholeFiles:
    """The usual vocoder dataset: read a whole WAV with soundfile, and cut it."""

    collate = staticmethod(torch.stack)

    def __init__(self, paths):
        self.paths, self.rng = paths, np.random.default_rng(0)

    def __getitem__(self, index):
        wave = soundfile.read(self.paths[index], dtype="float32")[0]
        start = self.rng.integers(len(wave) - SEGMENT + 1)
        return torch.from_numpy(wave[start : start + SEGMENT])


class PlainCopy:
    """The floor: float32 waves in memory, whose segments are copied into a batch."""

    def __init__(self, waves):
        self.waves, self.rng = waves, np.random.default_rng(0)

    def __getitems__(self, indices):
        batch = np.empty((len(indices), SEGMENT), np.float32)
        for row, index, draw in zip(batch, indices, self.rng.random(len(indices)), strict=True):
            start = int(draw * (len(self.waves[index]) - SEGMENT + 1))
            row[:] = self.waves[index][start : start + SEGMENT]
        return batch

    collate = staticmethod(torch.from_numpy)


def segments(scratch, waves, targets):
    (folder := scratch / "wavs").mkdir()
    waves = [waves[number % len(waves)].copy() for number in range(CLIPS)]
    paths = [folder / f"{number:04}.wav" for number in range(CLIPS)]
    for path, wave in zip(paths, waves, strict=True):
        soundfile.write(path, wave, RATE)
    pack = pack_audio(folder, scratch / "pack", sample_rate=RATE).dest
    packed = WaveDataset(pack, segment=SEGMENT)
    batches = list(DDPIndexBatchSampler(lengths=packed.lengths, batch_size=BATCH_SIZE))
    datasets = {
        "whole WAVs, with soundfile": WholeFiles(paths),
        "WAVs": WaveDataset(folder, sample_rate=RATE, segment=SEGMENT),
        "pack": packed,
        "pack, with mels": WaveDataset(pack, segment=SEGMENT, recipe=RECIPE),
        "plain copy": PlainCopy(waves),
    }
    cost = interleave({name: epoch(dataset, batches) for name, dataset in datasets.items()})
    for name, seconds in cost.items():
        print(f"{name:28} {1 / seconds:10,.0f} segments a second")
    speedup = cost["whole WAVs, with soundfile"] / cost["pack"]
    slowdown = cost["pack"] / cost["plain copy"]
    print(f"A pack is {speedup:.1f} times as fast as whole WAVs, at {slowdown:.2f} times a copy")
    # Either is enough: where a WAV is read very fast, no copy is 20 times as fast.
    if slowdown <= 2 and speedup < 20:
        targets.at_most("pack / plain copy", slowdown, 2)
    else:
        targets.at_least("whole WAVs / pack", speedup, 20)


def crops_of_an_hour(scratch, wave, targets):
    """A crop of an hour, beside a whole file of the crop's length."""
    contenders = {}
    for name, samples in {"hour": 3600 * RATE, "short": FRAMES * HOP}.items():
        (folder := scratch / name).mkdir()
        soundfile.write(folder / "a.wav", np.resize(np.int16(wave * 32_767), samples), RATE)
        dataset = MelSpecDataset(folder, recipe=RECIPE, max_frames=FRAMES, crop="random")
        loader = DataLoader(dataset, batch_sampler=[[0]] * 20, collate_fn=dataset.collate)
        contenders[name] = lambda loader=loader: sum(1 for _ in loader)
    cost = interleave(contenders)
    for name, seconds in cost.items():
        print(f"{name:28} {seconds * 1e3:10.2f} ms for a mel of {FRAMES} frames")
    targets.at_most("crop of an hour / short file", cost["hour"] / cost["short"], 2)


def main():
    options = arguments(__doc__).parse_args()
    torch.set_num_threads(1)
    targets, waves = Targets(), speech(options.data)
    seconds = np.mean(list(map(len, waves))) / RATE
    print(f"Clips of {seconds:.1f} s of {'real speech' if options.data else 'noise'}, on one core")
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        segments(Path(folder), waves, targets)
        crops_of_an_hour(Path(folder), np.concatenate(waves), targets)
    targets.finish()


if __name__ == "__main__":
    main()
