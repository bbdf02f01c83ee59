"""What users of release 0.1 rely on, described through public names alone.

``tests/frozen/release_0_1`` holds what that release (commit d434240) gave for each case, and two
packs that it wrote. Never write those files again, and never change a case.
"""

import hashlib
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from torchdata_kit import (
    CoarseFirstPattern,
    CodecConfig,
    CodecMaskDataset,
    DDPIndexBatchSampler,
    DelayPattern,
    DictCollate,
    MelRecipe,
    MelSpecDataset,
    PadCollate,
    ResumableLoader,
    TextCorpus,
    TileCollate,
    UnrolledPattern,
    compat,
)

FROZEN = Path(__file__).parents[1] / "frozen"
RELEASE = FROZEN / "release_0_1"
TOKENS, MELS = RELEASE / "tokens.pack", RELEASE / "mels.pack"


def tokens(split="train", *, options=None, **settings):
    """90 clips of 1 to 160 frames with 5 codebooks, in shards of uint8 and of int16."""
    config = CodecConfig(**{"audio_min_length": 0, **settings})
    return CodecMaskDataset(TOKENS, split, config, **options or {})


def first_codec_pack():
    sizes = {"n_codebooks": 2, "audio_vocab_size": 1024, "encodec_sr": 75}
    config = CodecConfig(audio_min_length=0, text_min_length=0, **sizes)
    return CodecMaskDataset(FROZEN / "codec_pack_v1", "train", config)


def shorten_codes(record, rng):
    return {**record, "codes": record["codes"][:, rng.integers(record["codes"].shape[1]) :]}


def one_span(record, rng):
    return [np.sort(rng.integers(record["codes"].shape[1] + 1, size=2))]


def add_noise(record, rng):
    return {**record, "mel": record["mel"] + rng.integers(8, size=record["mel"].shape)}


DATASETS = {
    "first codec pack": first_codec_pack,
    "default config": lambda: CodecMaskDataset(TOKENS),
    "clips of any length": tokens,
    "validation": lambda: tokens("validation", cfg_enhanced=True),
    "raw": lambda: tokens(layout="raw", special_first=True, n_codebooks=5),
    "every switch": lambda: tokens(
        special_first=True, cfg_enhanced=True, shuffle_mask_embedding=True, tts_enhanced=False
    ),
    "fixed widths": lambda: tokens(pad_x=True, text_max_length=40, dynamic_batching=False),
    "poisson": lambda: tokens(mask_sample_dist="poisson1.5", max_n_spans=6, min_gap=0),
    "long spans": lambda: tokens(mask_len_min=12, mask_len_max=20, max_mask_portion=0.35),
    "empty spans": lambda: tokens(mask_len_min=0, mask_len_max=2, min_gap=0, max_n_spans=5),
    "no spans": lambda: tokens(max_n_spans=0),
    "own delays": lambda: tokens(n_codebooks=3, delays=[2, 0, 5], options={"seed": 7}),
    "codec columns": lambda: tokens(options={"columns": ["speaker", "snr", "pitch"]}),
    "selected codes": lambda: tokens().select(np.arange(60)[::-3]),
    "codec transform": lambda: tokens(options={"transform": shorten_codes}),
    "own spans": lambda: tokens(options={"spans": one_span}, shuffle_mask_embedding=True),
    "first mel pack": lambda: MelSpecDataset(FROZEN / "mel_pack_v1", columns=["snr", "f0"]),
    "mels": lambda: MelSpecDataset(MELS),
    "random crops": lambda: MelSpecDataset(
        MELS, "train", valid_size=5, max_frames=20, crop="random", caption_dropout=0.3, seed=3
    ),
    "left padding": lambda: MelSpecDataset(
        MELS, collate=PadCollate(-1.5, side="left", max_len=30, multiple_of=4)
    ),
    "tiles": lambda: MelSpecDataset(MELS, collate=TileCollate(min_len=25), max_frames=33),
    "mel transform": lambda: MelSpecDataset(MELS, transform=add_noise, columns=["duration"]),
}


def settings():
    """Objects that users keep in checkpoints, as pickles that name their modules."""
    arguments = SimpleNamespace(dataset_dir=TOKENS)
    return {
        "config": CodecConfig(n_codebooks=3, special_first=True, eos=2090, max_n_spans=2),
        "recipe": MelRecipe.preset("vocos"),
        "delay pattern": DelayPattern.parler(3, 9, 8),
        "cut delay pattern": DelayPattern.dia([1, 2, 4], 9),
        "unrolled pattern": UnrolledPattern([0, 1, 1], 9),
        "coarse-first pattern": CoarseFirstPattern(2, 9),
        "pad collate": PadCollate(-5, side="left", multiple_of=4),
        "tile collate": TileCollate(min_len=7),
        "dict collate": DictCollate({"mel": PadCollate(1.5)}),
        "codec collate": tokens(pad_x=True).collate,
        "mel collate": DATASETS["tiles"]().collate,
        "drop-in collate": compat.dataset(arguments, "train").collate,
        "corpus": TextCorpus("s3://bucket/corpus", manifest_name="lists"),
    }


def loader_of(dataset, **changes):
    options = {"batch_size": 7, "num_replicas": 1, "rank": 0, "seed": 5, **changes}
    sampler = DDPIndexBatchSampler(lengths=dataset.lengths, **options)
    return ResumableLoader(dataset, batch_sampler=sampler)


def two_epochs(dataset):
    loader = loader_of(dataset)
    return digest([*loader, *loader])


def resumed(state, **changes):
    """The rest of the epoch in which the release saved ``state``."""
    loader = loader_of(tokens(cfg_enhanced=True), **changes)
    loader.load_state_dict(state)
    return digest(list(loader))


def digest(batches):
    """Differs if any key, dtype, shape or value does."""

    def spelled_out(value):
        if isinstance(value, torch.Tensor):
            return [str(value.dtype), list(value.shape), value.numpy().tobytes().hex()]
        return value

    content = [{key: spelled_out(value) for key, value in batch.items()} for batch in batches]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]
