"""A mel pack of format version 1. Every later release must read it, so it is never made again."""

from pathlib import Path

import numpy as np

from tests.mel.data import batch_of
from torchdata_kit import MelRecipe, MelSpecDataset, Pack

FROZEN = Path(__file__).parents[1] / "frozen/mel_pack_v1"
RAIN = [[-1.5, 0, 0.25], [-11.5, 1, 2]]
BELL = [[0.5], [-0.125]]


def test_the_frozen_pack_gives_everything_that_was_packed():
    Pack(FROZEN).verify()
    dataset = MelSpecDataset(FROZEN, columns=["snr", "f0"])
    assert dataset.recipe == MelRecipe(8000, n_fft=64, hop_length=16, n_mels=2, log="log10")
    assert batch_of(dataset, range(3)) == {
        "mel": [RAIN, [[0.5, -5, -5], [-0.125, -5, -5]], RAIN],
        "mel_lens": [3, 1, 3],
        "caption": ["rain falls", "une cloche résonne", "a downpour"],
        "struct_caption": ["<rain& all>", "une cloche résonne", "<downpour& all>"],
        "name": ["rain", "0100", "rain"],
        "snr": [20.5, 3, 20.5],
        "f0": [[100, 110, 120], [440, 0, 0], [100, 110, 120]],
        "f0_lens": [3, 1, 3],
    }


def test_the_frozen_pack_still_knows_which_rows_share_a_clip():
    train = MelSpecDataset(FROZEN, "train", valid_size=1)
    assert [item["mel"].tolist() for item in train] == [BELL]


def test_numpy_alone_reads_its_shards():
    shards = {values.dtype.name: values.tolist() for values in map(np.load, FROZEN.glob("*.npy"))}
    assert shards == {"float16": [*RAIN[0], *RAIN[1], 0.5, -0.125], "int16": [100, 110, 120, 440]}
