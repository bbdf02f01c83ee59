"""Train a tiny codec language model on a CPU, resume it, and infill a span.

    python examples/train_codec.py                       # generated tokens, about a minute
    python examples/train_codec.py --pack corpus.pack    # any codec pack

Training stops halfway, and a new model and loader go on from the checkpoint. The model hears only
audio: a real one also attends to ``batch["x"]``, the text.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

from torchdata_kit import (
    CodecConfig,
    CodecMaskDataset,
    DDPIndexBatchSampler,
    Pack,
    ResumableLoader,
    pack_codec,
)
from torchdata_kit.codec import build_sequence, infill_prompt, loss_mask, parse_sequence

NOTES = 32


def scales(count=2000):
    """Clips with something to learn: row ``k`` climbs in steps of ``k + 1``, and wraps around."""
    rng = np.random.default_rng(0)
    for number in range(count):
        notes = rng.integers(NOTES) + np.arange(rng.integers(15, 40))
        yield {"id": f"scale{number}", "codes": notes * np.arange(1, 5)[:, None] % NOTES}


class Model(nn.Module):
    """Tokens ``[B, K, S]`` give the next column's logits ``[B, K, S, V]``."""

    def __init__(self, config, columns, width=64):
        super().__init__()
        rows, size = config.n_codebooks, config.vocab_size
        self.register_buffer("offsets", torch.arange(rows)[:, None] * size)
        self.tokens = nn.Embedding(rows * size, width)
        self.positions = nn.Embedding(columns, width)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, rows * size)

    def forward(self, y):
        _, rows, columns = y.shape
        hidden = self.tokens(y + self.offsets).sum(1) + self.positions.weight[:columns]
        future = nn.Transformer.generate_square_subsequent_mask(columns)
        hidden = self.layers(hidden, future, is_causal=True)
        return self.head(hidden).unflatten(-1, (rows, -1)).transpose(1, 2)


def train(dataset, checkpoint, until, max_tokens):
    """Train up to step ``until``, from the checkpoint if there is one."""
    torch.manual_seed(0)
    model = Model(dataset.config, int(dataset.lengths.max()))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    sampler = DDPIndexBatchSampler(lengths=dataset.lengths, max_tokens=max_tokens)
    loader = ResumableLoader(dataset, batch_sampler=sampler)
    parts, losses = {"model": model, "optimizer": optimizer, "loader": loader}, []
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        losses = saved["losses"]
        print(f"Resumed at step {len(losses)}, in epoch {sampler.epoch}")

    while len(losses) < until:
        for batch in loader:
            y = batch["y"]
            counts = loss_mask(y, dataset.config)
            loss = nn.functional.cross_entropy(model(y[..., :-1])[counts], y[..., 1:][counts])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if len(losses) == until:
                break
    states = {name: part.state_dict() for name, part in parts.items()}
    torch.save({**states, "losses": losses}, checkpoint)
    return model, losses


@torch.no_grad()
def infill(model, codes, span, config):
    """Generate one span anew, at its old length, and give the whole clip's codes."""
    y = build_sequence(codes, [span], config)
    is_code = y < config.audio_vocab_size  # The other places hold fill, mask tokens and eog.
    for column in range(infill_prompt(codes, [span], config).shape[1], y.shape[1]):
        best = model(y[None, :, :column])[0, :, -1, : config.audio_vocab_size].argmax(-1)
        y[:, column] = torch.where(is_code[:, column], best, y[:, column])
    return parse_sequence(y, config)[0]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pack", help="a codec pack with a train split; default: generate one")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--max-tokens", type=int, default=1000)
    options = parser.parse_args(arguments)

    with tempfile.TemporaryDirectory() as scratch:
        path = options.pack or Path(scratch, "scales.pack")
        if not options.pack:
            pack_codec(scales(), path, audio_vocab_size=NOTES)
        pack = Pack(path)
        dataset = CodecMaskDataset(pack, "train", CodecConfig.from_pack(pack))
        print(dataset)
        checkpoint = Path(scratch, "checkpoint.pt")
        train(dataset, checkpoint, options.steps // 2, options.max_tokens)
        model, losses = train(dataset, checkpoint, options.steps, options.max_tokens)
        clip = pack[int(pack.index["id"].eq(dataset.ids[0]).argmax())]

    print(f"Loss: {losses[0]:.2f} at the first step, {np.mean(losses[-20:]):.2f} over the last 20")
    codes = torch.from_numpy(clip["codes"][: dataset.config.n_codebooks]).long()
    start = codes.shape[1] // 3
    end = min(2 * start, start + 10)
    filled = infill(model, codes, (start, end), dataset.config)
    print(f"Frames {start} to {end} of {clip['id']}, first codebook")
    print("  real:    ", codes[0, start:end].tolist())
    print("  infilled:", filled[0, start:end].tolist())
    return losses, codes, filled


if __name__ == "__main__":
    main()
