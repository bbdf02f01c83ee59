"""The whole codec path on generated tokens: write a corpus, pack it, and load an epoch."""

import tempfile
import time
from dataclasses import dataclass

import numpy as np
from torch.utils.data import DataLoader

from torchdata_kit.codec.dataset import CodecMaskDataset
from torchdata_kit.codec.packing import pack_codec
from torchdata_kit.sampling.sampler import DDPIndexBatchSampler
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import write

_ITEMS = 1000
_MAX_TOKENS = 10_000


@dataclass(frozen=True)
class DemoReport:
    """``padding`` is the share of ``y``'s columns that are padding."""

    items: int
    hours: float
    batches: int
    batch_shapes: dict[str, list[int]]
    first_columns: list[list[int]]
    items_per_second: float
    padding: float

    def __str__(self) -> str:
        shapes = ", ".join(f"{key} {shape}" for key, shape in self.batch_shapes.items())
        rows = ("    " + " ".join(f"{token:4}" for token in row) for row in self.first_columns)
        return "\n".join(
            [
                f"Packed a generated corpus: {self.items:,} items, {self.hours:.1f} hours.",
                f"One epoch is {self.batches} batches of at most {_MAX_TOKENS:,} columns.",
                f"The first: {shapes}",
                "Its first sequence starts with sos (2052), each row a step later (2048 fills):",
                *rows,
                f"Speed: {self.items_per_second:,.0f} items a second, without workers.",
                f"Padding: {self.padding:.1%} of the columns.",
            ]
        )


def demo() -> DemoReport:
    """Run it in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder:
        _write_corpus(Location.of(folder) / "corpus")
        pack_codec(f"{folder}/corpus", f"{folder}/corpus.pack")
        dataset = CodecMaskDataset(f"{folder}/corpus.pack", "train")
        sampler = DDPIndexBatchSampler(
            lengths=dataset.lengths, max_tokens=_MAX_TOKENS, num_replicas=1, rank=0
        )
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=dataset.collate)
        first = next(iter(loader))
        start = time.perf_counter()
        lengths = [batch["y_lens"] for batch in loader]
        seconds = time.perf_counter() - start
    real = sum(int(batch.sum()) for batch in lengths)
    padded = sum(int(batch.max()) * len(batch) for batch in lengths)
    return DemoReport(
        items=len(dataset),
        hours=int(dataset.frames.sum()) / dataset.config.encodec_sr / 3600,
        batches=len(lengths),
        batch_shapes={key: list(tensor.shape) for key, tensor in first.items()},
        first_columns=first["y"][0, :, :12].tolist(),
        items_per_second=len(dataset) / seconds,
        padding=1 - real / padded,
    )


def _write_corpus(root: Location) -> None:
    rng, symbols, manifest = np.random.default_rng(0), list("abcdefghijklmnopqrstuvwxyz"), []
    for number, frames in enumerate(rng.integers(50, 751, _ITEMS).tolist()):
        rows = (" ".join(map(str, row)) for row in rng.integers(2048, size=(4, frames)).tolist())
        phonemes = " ".join(rng.choice(symbols, frames // 4))
        write(root / f"encodec_16khz_4codebooks/clip{number}.txt", "\n".join(rows).encode())
        write(root / f"phonemes/clip{number}.txt", phonemes.encode())
        manifest.append(f"0\tclip{number}\t{frames}")
    write(root / "manifest/train.txt", "\n".join(manifest).encode())
    vocab = (f"{id} {symbol}" for id, symbol in enumerate(symbols))
    write(root / "vocab.txt", "\n".join(vocab).encode())
