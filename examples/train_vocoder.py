"""Train a tiny vocoder on a CPU, from generated audio.

    python examples/train_vocoder.py

The audio is packed once. Each batch then has random segments and their mels. The model turns a mel
into a wave, and learns from the mel of that wave, as HiFi-GAN does beside its discriminators.
"""

import argparse
import tempfile
from itertools import islice

import numpy as np
import torch
from torch import nn

from torchdata_kit import (
    DDPIndexBatchSampler,
    MelRecipe,
    ResumableLoader,
    WaveDataset,
    mel_spectrogram,
    pack_audio,
)

RECIPE = MelRecipe.preset("hifigan")
RATE, SEGMENT = RECIPE.sample_rate, 8192


def recordings(count=48):
    """Noisy tones of many pitches, levels and lengths, as records for ``pack_audio``."""
    rng = np.random.default_rng(0)
    for number in range(count):
        seconds = np.arange(int(rng.uniform(0.5, 1.5) * RATE)) / RATE
        wave = np.sin(2 * np.pi * rng.uniform(200, 2000) * seconds)
        wave = rng.uniform(0.1, 0.6) * (wave + rng.normal(0, 0.02, len(wave)))
        yield {"name": f"tone{number}", "audio": wave, "sample_rate": RATE}


def vocoder(width=32):
    """Mels ``[B, n_mels, T]`` give waves ``[B, T * hop_length]``."""
    return nn.Sequential(
        nn.Conv1d(RECIPE.n_mels, width, 3, padding=1),
        nn.LeakyReLU(0.1),
        nn.ConvTranspose1d(width, 1, RECIPE.hop_length, stride=RECIPE.hop_length),
        nn.Tanh(),
        nn.Flatten(),
    )


def loss_of(model, batch):
    """How far the mel of the generated wave is from the mel that it was made of."""
    generated = model(batch["mel"])
    return (mel_spectrogram(generated, RATE, RECIPE) - batch["mel"]).abs().mean()


def batches(dataset):
    """Epoch after epoch, each with new segments."""
    sampler = DDPIndexBatchSampler(lengths=dataset.lengths, batch_size=8)
    loader = ResumableLoader(dataset, batch_sampler=sampler)
    while True:
        yield from loader


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as pack:
        print(pack_audio(recordings(), pack, sample_rate=RATE))
        settings = {"segment": SEGMENT, "recipe": RECIPE, "valid_size": 8}
        train = WaveDataset(pack, "train", **settings)
        validation = WaveDataset(pack, "validation", **settings)
        held_out = validation.collate(validation)

        torch.manual_seed(0)
        model = vocoder()
        optimizer = torch.optim.Adam(model.parameters(), 0.002)
        before = loss_of(model, held_out).item()
        for batch in islice(batches(train), options.steps):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
        after = loss_of(model, held_out).item()

    print(f"Validation loss: {before:.2f} before training, {after:.2f} after {options.steps} steps")
    return before, after


if __name__ == "__main__":
    main()
