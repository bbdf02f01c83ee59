"""Several sources, select, columns and transforms."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from tests.codec.data import VOCAB, batch_of, items_of, make_records, plain
from torchdata_kit import (
    CodecConfig,
    CodecMaskDataset,
    ConfigError,
    DataError,
    DDPIndexBatchSampler,
    ResumableLoader,
    pack_codec,
)
from torchdata_kit.batching.indices import epoch_indices
from torchdata_kit.codec import parse_sequence

RAW = CodecConfig(layout="raw")


@pytest.fixture(scope="module")
def records():
    return [
        {
            **record,
            "split": "train",
            "speaker": f"s{n % 2}",
            "snr": 10 * n,
            "f0": np.ones(n + 1, "f4"),
        }
        for n, record in enumerate(make_records(6))
    ]


@pytest.fixture(scope="module")
def packs(tmp_path_factory, records):
    folder = tmp_path_factory.mktemp("packs")
    pack_codec(records, folder / "a", vocab=VOCAB)
    pack_codec(make_records(4, seed=1, prefix="b"), folder / "b", vocab=VOCAB)
    return [folder / "a", folder / "b"]


def test_joined_sources_keep_their_items_and_say_whose_they_are(packs):
    joined, (first, second) = CodecMaskDataset(packs), map(CodecMaskDataset, packs)
    assert joined.groups.tolist() == [0] * 6 + [1] * 4
    assert joined.ids == [*first.ids, *second.ids]
    mixed = items_of(joined, [7, 0, 6])
    assert mixed[1:2] == items_of(first, [0])
    for ours, alone in zip(mixed[::2], items_of(second, [1, 0]), strict=True):
        # A later source has the same clips and texts, but masks of its own.
        codes = [parse_sequence(item["y"], joined.config)[0].tolist() for item in (ours, alone)]
        assert (ours["x"], codes[0]) == (alone["x"], codes[1])
    assert joined.table.speaker.isna().tolist() == [False] * 6 + [True] * 4
    assert joined.frames[joined.ordered_indices()].tolist() == sorted(joined.frames)


def test_sources_must_share_their_vocabulary(packs):
    with pytest.raises(DataError, match="vocabularies differ"):
        CodecMaskDataset([packs[0], make_records(4)])


def test_a_selection_gives_the_same_items(packs):
    dataset = CodecMaskDataset(packs)
    loud = dataset.select(dataset.table.snr > 20)
    assert (loud.ids, items_of(loud)) == (["utt3", "utt4", "utt5"], items_of(dataset, [3, 4, 5]))
    for chosen in ([8, 1, -1], torch.tensor([8, 1, 9])):
        mixed = dataset.select(chosen)
        assert mixed.ids == mixed.table.id.tolist() == ["b2", "utt1", "b3"]
        assert mixed.groups.tolist() == [1, 0, 1]
        assert mixed.lengths.tolist() == dataset.lengths[[8, 1, 9]].tolist()
        assert mixed.text_lengths.tolist() == dataset.text_lengths[[8, 1, 9]].tolist()
        assert items_of(mixed.select([2])) == items_of(dataset, [9])
    assert dataset.select(pd.array([True, None] * 5, "boolean")).ids == dataset.ids[::2]
    assert len(dataset) == 10


@pytest.mark.parametrize(
    ("chosen", "error", "message"),
    [
        ([True] * 5, ConfigError, "5 values, for 6 items"),
        ([6], ConfigError, "index 6 is out of range"),
        ([0.5], ConfigError, "one boolean for each item"),
        ([False] * 6, DataError, "keeps none"),
    ],
)
def test_a_bad_selection_is_refused(packs, chosen, error, message):
    with pytest.raises(error, match=message):
        CodecMaskDataset(packs[0]).select(chosen)


def test_columns_and_further_arrays_join_items_and_batches(packs):
    dataset = CodecMaskDataset(packs[0], columns=["speaker", "snr", "f0"])
    batch = batch_of(dataset, [2, 1])
    assert (batch["speaker"], batch["snr"].tolist()) == (["s0", "s1"], [20, 10])
    assert (batch["f0"].tolist(), batch["f0_lens"].tolist()) == ([[1, 1, 1], [1, 1, 0]], [3, 2])
    items = [dataset[index] for index in epoch_indices([2, 1], 0)]
    assert (items[0]["speaker"], items[0]["f0"].dtype) == ("s0", torch.float32)
    assert plain(dataset.collate(items)) == plain(batch)


def test_a_gap_in_a_column_of_numbers_is_nan_in_every_batch():
    records = make_records(2)
    records[0]["age"] = 30
    dataset = CodecMaskDataset(records, columns="age")
    assert batch_of(dataset, [0])["age"].dtype == batch_of(dataset)["age"].dtype == torch.float64
    assert batch_of(dataset)["age"].isnan().tolist() == [False, True]


def test_bad_settings_are_refused_at_construction(packs):
    for settings, message in [
        ({"columns": ["speaker"]}, "b has no column 'speaker'"),
        ({"columns": ["y"]}, "name of one of a batch's keys"),
        ({"transform": "reverse"}, "transform must be a function"),
        ({"on_error": "ignore"}, "on_error must be one of"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({"cache": "folder"}, "cache must be a Cache"),
        ({"split": None}, "split must be a name"),
    ]:
        with pytest.raises(ConfigError, match=message):
            CodecMaskDataset(packs, **settings)


def test_a_transform_changes_a_copy_of_the_whole_record(packs, records):
    def crop(record, rng):
        assert record["codes"].dtype == record["text"].dtype == np.int64
        assert len(record["f0"]) == record["snr"] // 10 + 1
        record["codes"][0] = 7
        record["codes"] = record["codes"][:, : rng.integers(10, 50)]
        return {**record, "speaker": record["speaker"].upper(), "text": [1, 2]}

    dataset = CodecMaskDataset(packs[0], "train", RAW, transform=crop, columns=["speaker"])
    items = items_of(dataset)
    assert items == items_of(dataset) != items_of(dataset, epoch=1)
    assert len({item["y_len"] for item in items}) > 3
    for item, record in zip(items, records, strict=True):
        assert item["y"] == [[7] * item["y_len"], *record["codes"][1:, : item["y_len"]].tolist()]
        assert (item["x"], item["speaker"]) == ([1, 2], record["speaker"].upper())
    assert CodecMaskDataset(packs[0], "train", RAW)[0]["y"].tolist() == records[0]["codes"].tolist()


def test_a_transform_that_changes_nothing_leaves_the_masks_alone(packs):
    def draw(record, rng):
        rng.random(5)
        return record

    assert items_of(CodecMaskDataset(packs, transform=draw)) == items_of(CodecMaskDataset(packs))


@pytest.mark.parametrize(
    ("change", "on_error", "message"),
    [
        (lambda codes: np.tile(codes, 2), "skip", "'utt0': the transform made it longer"),
        (lambda codes: codes + 2048, "raise", "'utt0': after the transform, the code .* not below"),
        (lambda codes: codes / 2, "raise", "after the transform, the codes must be integers"),
    ],
)
def test_what_a_transform_returns_is_checked(packs, change, on_error, message):
    def transform(record, rng):
        return {**record, "codes": change(record["codes"])}

    with pytest.raises(DataError, match=message):
        CodecMaskDataset(packs, transform=transform, on_error=on_error)[0]
    with pytest.raises(ConfigError, match="must return the record"):
        CodecMaskDataset(packs, transform=lambda record, rng: None)[0]


def test_a_column_of_text_in_one_source_and_numbers_in_another_is_text_in_the_table():
    sources = [[{"id": "a", "codes": np.ones((4, 60), int), "speaker": each}] for each in (7, "x")]
    assert CodecMaskDataset(sources).table.speaker.tolist() == ["7", "x"]


def numbered(count, **fields):
    return [{"id": n, "codes": np.ones((4, 60), int), "snr": n, **fields} for n in range(count)]


def test_a_mask_from_a_sorted_table_selects_the_items_that_it_names():
    dataset = CodecMaskDataset(numbered(6))
    assert dataset.select(dataset.table.sort_values("snr", ascending=False).snr > 3).ids == [
        "4",
        "5",
    ]
    with pytest.raises(ConfigError, match="astype"):
        dataset.select((dataset.table.snr > 3).astype(int))


@pytest.mark.parametrize(
    ("written", "asked", "is_fixed"),
    [
        ("Test", "test", True),
        ("VAL", "Validation", True),
        ("val_clean", "val_clean", True),
        ("eval", "eval", True),
        ("valencian", "valencian", False),
    ],
)
def test_evaluation_splits_are_known_in_any_case(written, asked, is_fixed):
    dataset = CodecMaskDataset(numbered(6, split=written), asked, columns=None)
    assert (items_of(dataset, epoch=0) == items_of(dataset, epoch=1)) == is_fixed


@pytest.mark.parametrize("name", ["transform", "spans"])
def test_a_function_without_its_generator_is_refused_at_construction(name):
    with pytest.raises(ConfigError, match=rf"{name}\(record, rng\)"):
        CodecMaskDataset(numbered(1), **{name: lambda record: record})


def test_the_resumable_loader_collates_and_a_misplaced_sampler_is_named():
    dataset = CodecMaskDataset(numbered(4))
    weights = dataset.table.split.value_counts() / 8
    sampler = DDPIndexBatchSampler(range(4), 4, groups=dataset.table.split, group_weights=weights)
    (batch,) = ResumableLoader(dataset, batch_sampler=sampler)
    assert batch["y_lens"].shape == (2,)
    with pytest.raises(ConfigError, match="batch_sampler="):
        next(iter(DataLoader(dataset, sampler=sampler)))
