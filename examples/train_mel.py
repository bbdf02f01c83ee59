"""Train a tiny text-to-mel model on a CPU, from generated audio.

    python examples/train_mel.py

The audio is packed once, and then loaded under a frame budget, with random crops and with the
caption dropout that classifier-free guidance needs. The model learns one spectrum for each caption.
"""

import argparse
import tempfile
from itertools import islice

import numpy as np
import torch
from torch import nn

from torchdata_kit import (
    DDPIndexBatchSampler,
    MelSpecDataset,
    ResumableLoader,
    mel_spectrogram,
    pack_mels,
)

RATE, RECIPE = 16_000, "make-an-audio"
HERTZ = {"a low hum": 220, "a beep": 880, "a high whistle": 3520}
CAPTIONS = ["", *HERTZ]  # A dropped caption is "".


def tone(caption, seconds):
    return 0.3 * np.sin(2 * np.pi * HERTZ[caption] * np.arange(int(seconds * RATE)) / RATE)


def recordings(count=120):
    """Noisy tones of many lengths, as records for ``pack_mels``."""
    rng = np.random.default_rng(0)
    for number in range(count):
        caption = CAPTIONS[1 + number % len(HERTZ)]
        wave = tone(caption, rng.uniform(0.3, 2))
        wave += rng.normal(0, 0.003, len(wave))
        yield {"name": f"tone{number}", "text": caption, "audio": wave, "sample_rate": RATE}


class Model(nn.Module):
    """Captions give spectra ``[B, n_mels, 1]``."""

    def __init__(self, bands, width=16):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(len(CAPTIONS), width), nn.Linear(width, bands))

    def forward(self, captions):
        return self.layers(torch.tensor(list(map(CAPTIONS.index, captions))))[..., None]


def loss_of(model, batch):
    """The mean squared error over real frames: padding does not count."""
    errors = (model(batch["caption"]) - batch["mel"]).square().mean(1)
    return errors[torch.arange(errors.shape[1]) < batch["mel_lens"][:, None]].mean()


def batches(dataset):
    """Epoch after epoch, each with new batch-mates, crops and dropped captions."""
    sampler = DDPIndexBatchSampler(lengths=dataset.lengths, max_tokens=1000)
    loader = ResumableLoader(dataset, batch_sampler=sampler)
    while True:
        yield from loader


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as pack:
        print(pack_mels(recordings(), pack, recipe=RECIPE))
        train = MelSpecDataset(
            pack, "train", valid_size=12, max_frames=64, crop="random", caption_dropout=0.1
        )
        validation = MelSpecDataset(pack, "validation", valid_size=12)
        held_out = validation.collate(validation)

        torch.manual_seed(0)
        model = Model(train.recipe.n_mels)
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        before = loss_of(model, held_out).item()
        for batch in islice(batches(train), options.steps):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
        after = loss_of(model, held_out).item()

    print(f"Validation loss: {before:.2f} before training, {after:.2f} after {options.steps} steps")
    peaks = {}
    for caption in HERTZ:
        real = mel_spectrogram(tone(caption, 1), RATE, RECIPE).mean(1)
        peaks[caption] = int(model([caption]).argmax()), int(real.argmax())
        print(
            "{!r} is loudest in band {}, and the real tone in {}".format(caption, *peaks[caption])
        )
    return before, after, peaks


if __name__ == "__main__":
    main()
