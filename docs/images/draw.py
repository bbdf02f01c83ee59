"""Draw the manual's pictures again: python docs/images/draw.py"""

from pathlib import Path

import numpy as np

from torchdata_kit import CodecConfig, DDPIndexBatchSampler, show
from torchdata_kit.codec import build_sequence

HERE = Path(__file__).parent

frames = np.tile(np.arange(12), (4, 1))  # Each code is its frame's number.
show({"y": build_sequence(frames, [(3, 5), (8, 11)], CodecConfig())}).savefig(HERE / "layout.png")

lengths = np.random.default_rng(0).lognormal(5.6, 0.6, 50_000).clip(50, 1500).astype(int)
show(DDPIndexBatchSampler(lengths=lengths, max_tokens=20_000)).savefig(HERE / "batches.png")
