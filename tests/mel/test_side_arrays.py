"""Arrays beside a mel: their own collates, aligned crops, and what a transform or dropout adds."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.codec.data import batch_of, make_records, plain
from torchdata_kit import (
    CodecMaskDataset,
    ConfigError,
    DataError,
    MelRecipe,
    MelSpecDataset,
    PadCollate,
    TileCollate,
    pack_mels,
)
from torchdata_kit.batching.aligned import _whole_rate
from torchdata_kit.batching.indices import epoch_indices

HOP = 16
RECIPE = MelRecipe(8000, n_fft=64, hop_length=HOP, n_mels=2)


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    """Every value of an array along time is the number of the mel's frame that it belongs to."""
    records = [
        {
            "name": f"n{frames}",
            "caption": "a bell",
            "speaker": frames % 3,
            "mel": np.tile(np.arange(frames, dtype=np.float32), (2, 1)),
            "wave": np.arange(frames * HOP + frames % HOP) // HOP,
            "f0": np.arange(frames + 1, dtype=np.float32),
            "units": np.arange(0, frames, 2),
            "t5": np.ones((frames % 7 + 1, 3), np.float32),
        }
        for frames in range(6, 90, 7)
    ]
    return pack_mels(records, tmp_path_factory.mktemp("pack"), recipe=RECIPE).dest


def test_a_mapping_gives_each_column_its_own_collate_for_built_batches_and_lists(pack):
    columns = {"t5": PadCollate(0, axis=0, min_len=9, max_len=9), "units": PadCollate(-1)}
    dataset = MelSpecDataset(pack, columns=columns | {"speaker": None})
    batch = batch_of(dataset, [0, 1])
    assert (batch["t5"].shape, batch["t5_lens"].tolist()) == ((2, 9, 3), [7, 7])
    assert batch["units"].tolist() == [[0, 2, 4, -1, -1, -1, -1], [0, 2, 4, 6, 8, 10, 12]]
    assert batch["speaker"].tolist() == [0, 1]
    assert plain(dataset.collate([dataset[0], dataset[1]])) == plain(batch)
    with pytest.raises(ConfigError, match=r"columns\['t5'\] must be a collate"):
        MelSpecDataset(pack, columns={"t5": 77})


def test_aligned_arrays_at_any_whole_rate_are_cropped_with_their_mel(pack):
    dataset = MelSpecDataset(pack, max_frames=10, crop="random", aligned=["wave", "f0", "units"])
    items = list(dataset.__getitems__(epoch_indices(range(len(dataset)), 0)))
    assert len({int(item["mel"][0, 0]) for item in items}) > 4
    for item in items:
        frames = item["mel"][0].long()
        assert item["wave"].tolist() == frames.repeat_interleave(HOP).tolist()
        assert item["f0"].tolist() == frames.tolist()
        assert item["units"].tolist() == frames[::2].tolist()
    assert plain(batch_of(dataset)) == plain(dataset.collate(items))


@given(
    st.sampled_from([1, 2, 4, 160, 256, 320]),
    st.lists(
        st.tuples(st.integers(40, 900), st.floats(-1, 1)),
        min_size=3,
        unique_by=lambda p: p[0] // 200,
    ),
)
def test_the_rate_is_found_whatever_the_ends_of_the_clips_add(rate, clips):
    slow = np.array([steps for steps, _ in clips])
    fast = slow * rate + np.array([int(share * rate) for _, share in clips])
    assert _whole_rate(fast, slow, rate) == 1 / _whole_rate(slow, fast, rate) == rate
    assert _whole_rate(slow * rate, slow, None) == rate


def test_an_array_that_is_not_along_time_cannot_be_aligned(pack):
    with pytest.raises(ConfigError, match="'t5' cannot be aligned"):
        MelSpecDataset(pack, aligned=["t5"])
    halved = MelSpecDataset(
        pack, aligned=["wave"], transform=lambda record, _: record | {"mel": record["mel"][:, ::2]}
    )
    with pytest.raises(DataError, match="must cut the other too"):
        halved[5]


@pytest.mark.parametrize("collate", [PadCollate(0, side="left"), TileCollate()])
def test_an_aligned_array_needs_its_own_collate_unless_mels_are_padded_on_the_right(pack, collate):
    with pytest.raises(ConfigError, match="'f0' would be padded on the right"):
        MelSpecDataset(pack, collate=collate, aligned=["f0"])
    batch = batch_of(MelSpecDataset(pack, collate=collate, aligned=["f0"], columns={"f0": collate}))
    assert torch.equal(batch["f0"], batch["mel"][:, 0])


def test_a_key_that_a_transform_adds_reaches_the_batch_if_it_is_named(pack):
    def add(record, rng):
        return record | {"energy": record["mel"].sum(0), "unnamed": 1}

    dataset = MelSpecDataset(pack, transform=add, aligned=["energy"], max_frames=4, crop="random")
    batch = batch_of(dataset)
    assert torch.equal(batch["energy"], batch["mel"].sum(1))
    assert "unnamed" not in batch
    codec = CodecMaskDataset(make_records(3), columns=["n"], transform=lambda r, _: r | {"n": 2})
    assert batch_of(codec)["n"].tolist() == [2, 2, 2]
    with pytest.raises(ConfigError, match="no column 'other', and the transform did not add it"):
        MelSpecDataset(pack, transform=add, columns=["other"])[0]


@pytest.mark.parametrize("transform", [None, lambda record, rng: record])
def test_caption_dropped_says_which_captions_were_dropped(pack, transform):
    options = {"columns": ["caption_dropped"], "transform": transform}
    batch = batch_of(MelSpecDataset(pack, caption_dropout=0.5, **options))
    assert batch["caption_dropped"].tolist() == [caption == "" for caption in batch["caption"]]
    assert 0 < batch["caption_dropped"].sum() < len(batch["caption"])
    assert not batch_of(MelSpecDataset(pack, **options))["caption_dropped"].any()
