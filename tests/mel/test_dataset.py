import gc
import pickle
import shutil
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from tests.mel.data import (
    batch_of,
    expected_batch,
    expected_items,
    items_of,
    make_mel,
    make_rows,
    npy,
    plain,
    tsv,
    write_data,
)
from tests.support.files import put
from torchdata_kit import (
    ConfigError,
    DataError,
    DDPIndexBatchSampler,
    MelRecipe,
    MelSpecDataset,
    Pack,
    PackWriter,
    PadCollate,
    TileCollate,
    pack_mels,
)
from torchdata_kit.batching.indices import epoch_indices

ROWS = range(30)
RANDOM = {"max_frames": 9, "crop": "random", "caption_dropout": 0.5}


def in_epoch(dataset, epoch):
    return items_of(dataset, epoch_indices(range(len(dataset)), epoch))


def test_items_are_the_manifests_rows(manifest, stored):
    dataset = MelSpecDataset(stored(manifest))
    assert [plain(item) for item in dataset] == expected_items(ROWS)
    assert dataset[-1]["mel"].dtype == torch.float32
    assert dataset.ids == [f"clip{row % 12}" for row in ROWS]
    assert dataset.table["speaker"].tolist() == [row % 3 for row in ROWS]
    assert "30 items" in repr(dataset)
    with pytest.raises(IndexError):
        dataset[30]


def test_files_and_packs_are_read_from_any_storage(folder):
    manifest = write_data(folder, 6, 4)
    pack_mels(manifest, f"{folder}/pack")
    expected = expected_items(range(6), 4)
    for source in (manifest, folder, f"{folder}/pack", Pack(f"{folder}/pack")):
        dataset = MelSpecDataset(source)
        assert batch_of(dataset, range(6)) == expected_batch(expected)
        assert dataset.lengths.tolist() == [len(item["mel"][0]) for item in expected]
        assert items_of(MelSpecDataset(source, "train", valid_size=1)) == [
            expected[row] for row in (1, 2, 3, 5)
        ]


@pytest.mark.parametrize(
    ("collate", "width", "pad"),
    [
        (None, 31, -5),
        (PadCollate(-1, multiple_of=8), 32, -1),
        (PadCollate(0, max_len=20), 20, 0),
        (TileCollate(min_len=70), 70, None),
    ],
)
def test_a_batch_is_what_a_plain_loop_makes(manifest, stored, collate, width, pad):
    dataset, rows = MelSpecDataset(stored(manifest), collate=collate), [3, 0, 14, 0]
    expected = expected_batch(expected_items(rows), width, pad)
    assert batch_of(dataset, rows) == expected
    assert plain(dataset.collate([dataset[row] for row in rows])) == expected
    for wrapped in (Subset(dataset, ROWS), ConcatDataset([dataset])):
        (batch,) = DataLoader(wrapped, batch_sampler=[rows], collate_fn=dataset.collate)
        assert plain(batch) == expected
        assert (batch["mel"].dtype, batch["mel_lens"].dtype) == (torch.float32, torch.int64)


@pytest.mark.parametrize("max_frames", [None, 17])
@pytest.mark.parametrize("collate", [None, TileCollate(min_len=14, max_len=26, multiple_of=4)])
def test_lengths_are_the_widths_that_items_get(manifest, stored, collate, max_frames):
    dataset = MelSpecDataset(stored(manifest), collate=collate, max_frames=max_frames)
    assert dataset.lengths.tolist() == [len(batch_of(dataset, [row])["mel"][0][0]) for row in ROWS]
    assert dataset.frames.tolist() == [make_mel(row % 12).shape[1] for row in ROWS]


def test_opening_a_manifest_needs_no_mel(manifest):
    shutil.rmtree(manifest.parent / "mels")
    dataset = MelSpecDataset(manifest, "train", valid_size=2)
    assert len(dataset.ordered_indices()) == len(dataset.table) == 24
    assert "24 items" in repr(dataset)


@pytest.mark.parametrize(
    ("durations", "order"),
    [([3, 1, 2], [1, 2, 0]), ([3, 0, 2], [0, 1, 2]), ([3, None, 2], [0, 1, 2])],
)
def test_items_are_ordered_by_duration_if_all_have_one(manifest, stored, durations, order):
    manifest.write_bytes(tsv(pd.DataFrame(make_rows(3)).assign(duration=durations)))
    assert MelSpecDataset(stored(manifest)).ordered_indices().tolist() == order


def test_padding_is_the_recipes_silence(tmp_path):
    records = [{"mel": make_mel(clip, bands=80)} for clip in (0, 1)]
    for recipe, silence in ((None, -5), ("hifigan", np.log(1e-5)), ("whisper", -1.5)):
        pack_mels(records, tmp_path, recipe=recipe, overwrite=True)
        dataset = MelSpecDataset(tmp_path)
        assert dataset.recipe == (recipe and MelRecipe.preset(recipe))
        np.testing.assert_allclose(np.array(batch_of(dataset, [0, 1])["mel"])[0, :, 10:], silence)


def test_a_pack_is_not_opened_or_joined_with_another_recipe(tmp_path):
    for recipe in ("hifigan", "whisper"):
        pack_mels([{"mel": make_mel(0, bands=80)}], tmp_path / recipe[0], recipe=recipe)
    assert len(MelSpecDataset(tmp_path / "h", recipe=MelRecipe(22_050, fmax=8000))) == 1
    with pytest.raises(ConfigError, match=r"hifigan.*whisper"):
        MelSpecDataset(tmp_path / "h", recipe="whisper")
    with pytest.raises(ConfigError, match=r"hifigan.*whisper"):
        MelSpecDataset([tmp_path / "h", tmp_path / "w"])


def test_a_pack_from_the_plain_writer_is_read_if_it_holds_mels(tmp_path):
    for name in ("mel", "codes"):
        with PackWriter(tmp_path / name) as writer:
            writer.add("a", arrays={name: make_mel(0).astype(np.float64)}, text="rain")
    assert items_of(MelSpecDataset(tmp_path / "mel")) == [
        {"mel": make_mel(0).tolist(), "caption": "rain", "struct_caption": "rain", "name": "a"}
    ]
    with pytest.raises(DataError, match=r"not a mel pack.*codes"):
        MelSpecDataset(tmp_path / "codes")


def test_max_frames_keeps_the_start(manifest, stored):
    for row, item in enumerate(MelSpecDataset(stored(manifest), max_frames=15)):
        assert item["mel"].tolist() == make_mel(row % 12)[:, :15].tolist()


def test_a_random_crop_starts_anywhere_equally_often_whatever_the_dropout(tmp_path):
    put(tmp_path, {"a.npy": npy(np.arange(6.0)[None])})
    rows = pd.DataFrame({"mel_path": [tmp_path / "a.npy"] * 2000, "text": "x"})
    dataset = MelSpecDataset(rows, max_frames=3, crop="random", caption_dropout=0.25)
    found = Counter((*item["mel"][0], item["caption"]) for item in in_epoch(dataset, 0))
    assert len(found) == 8
    for start in range(4):
        assert found[start, start + 1, start + 2, "x"] == pytest.approx(375, abs=55)
        assert found[start, start + 1, start + 2, ""] == pytest.approx(125, abs=35)


@pytest.mark.parametrize(("chance", "outcomes"), [(0, {0}), (0.5, {0, 2}), (1, {2})])
def test_both_captions_are_dropped_together(manifest, chance, outcomes):
    items = in_epoch(MelSpecDataset(manifest, caption_dropout=chance), 0)
    assert {[item["caption"], item["struct_caption"]].count("") for item in items} == outcomes


def test_crops_and_dropout_follow_the_seed_and_the_epoch_alone(manifest, tmp_path):
    pack_mels(manifest, tmp_path / "pack")
    files, pack, reseeded = (
        MelSpecDataset(source, "train", valid_size=2, seed=seed, **RANDOM)
        for source, seed in ((manifest, 0), (tmp_path / "pack", 0), (manifest, 1))
    )
    first = in_epoch(files, 0)
    assert in_epoch(pack, 0) == first
    assert items_of(pack, epoch_indices([7, 3], 0)) == [first[7], first[3]]
    assert in_epoch(pack.select([7, 3]), 0) == [first[7], first[3]]
    assert in_epoch(files, 1) != first != in_epoch(reseeded, 0)


def test_validation_is_the_same_in_every_epoch(manifest):
    dataset = MelSpecDataset(manifest, "validation", valid_size=10, **RANDOM)
    assert in_epoch(dataset, 0) == in_epoch(dataset, 5) == items_of(dataset)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_give_the_same_batches(manifest, tmp_path, method):
    dataset = MelSpecDataset([manifest, pack_mels(manifest, tmp_path / "pack").dest], **RANDOM)

    def two_epochs(**options):
        sampler = DDPIndexBatchSampler(lengths=dataset.lengths, batch_size=8)
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=dataset.collate, **options)
        return [list(map(plain, loader)) for _ in range(2)]

    expected = two_epochs()
    assert expected[0] != expected[1]
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": method}
    assert two_epochs(**workers) == expected


def test_a_dataset_pickles_without_its_mels_and_its_collate_without_it(tmp_path):
    pack_mels([{"mel": make_mel(0, 9000)}], tmp_path)
    dataset = MelSpecDataset(tmp_path)
    expected = items_of(dataset)
    assert len(data := pickle.dumps(dataset)) < 20_000
    assert len(pickle.dumps(dataset.collate)) < 500
    assert items_of(pickle.loads(data)) == expected


def test_items_and_batches_own_their_memory(manifest, stored):
    dataset = MelSpecDataset(stored(manifest))
    kept = dataset.collate(dataset.__getitems__([0]))
    dataset[0]["mel"].zero_()
    dataset.collate(dataset.__getitems__([0]))["mel"].zero_()
    assert items_of(dataset, [0]) == expected_items([0])
    del dataset
    gc.collect()
    assert plain(kept) == expected_batch(expected_items([0]))


def test_several_sources_selections_and_columns_compose(manifest, stored, tmp_path):
    other = write_data(tmp_path / "other", 5, 5)
    dataset = MelSpecDataset([stored(manifest), other], columns=["speaker"])
    assert dataset.groups.tolist() == [0] * 30 + [1] * 5
    chosen = dataset.select(dataset.table.speaker == 1)
    expected = expected_items(range(1, 30, 3)) + expected_items([1, 4], 5)
    assert batch_of(chosen, range(12)) == {**expected_batch(expected), "speaker": [1] * 12}
    assert chosen.lengths.tolist() == [len(item["mel"][0]) for item in expected]
    assert plain(chosen[0]) == {**expected[0], "speaker": 1}


def test_sources_with_different_bands_are_not_joined(manifest, stored, tmp_path):
    put(tmp_path, {"a.npy": npy(make_mel(0, 99, 5)), "wide.tsv": b"mel_path\na.npy\n"})
    with pytest.raises(DataError, match=r"has mels of 8 bands, but .* of 5"):
        MelSpecDataset([stored(manifest), stored(tmp_path / "wide.tsv")])


def test_a_transform_edits_a_copy_and_sees_the_columns_and_its_own_generator(manifest, stored):
    def transform(record, rng):
        record["mel"] += record["speaker"]
        return {**record, "mel": record["mel"][:, :4], "caption": str(rng.random())}

    dataset = MelSpecDataset(stored(manifest), transform=transform)
    items = in_epoch(dataset, 0)
    assert [item["mel"] for item in items] == [
        (make_mel(row % 12)[:, :4] + np.float32(row % 3)).tolist() for row in ROWS
    ]
    assert in_epoch(dataset, 0) == items
    assert len({item["caption"] for item in items + in_epoch(dataset, 1)}) == 60


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda mel: {"mel": np.tile(mel, 2)}, "made it longer, from 10 to 20"),
        (lambda mel: {"mel": mel * np.nan}, "after the transform.*NaN"),
        (lambda mel: {"mel": mel[0]}, r"after the transform.*\[10\]"),
        (lambda mel: {"caption": None}, "caption is None"),
    ],
)
def test_a_transform_that_spoils_an_item_is_named(manifest, change, message):
    dataset = MelSpecDataset(manifest, transform=lambda each, _: {**each, **change(each["mel"])})
    with pytest.raises(DataError, match=f"'clip0'.*{message}"):
        dataset[0]


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "hifi-gan"},
        {"collate": list},
        {"collate": PadCollate(axis=0)},
        {"collate": PadCollate(1e300)},
        {"max_frames": 0},
        {"crop": "middle"},
        {"caption_dropout": 10},
        {"valid_size": -1},
        {"path_map": "/old=/new"},
        {"on_error": "ignore"},
        {"cache": "/tmp"},
    ],
)
def test_bad_settings_are_refused_at_construction(manifest, stored, options):
    source = stored(manifest)
    with pytest.raises(ConfigError, match=f"{next(iter(options))}|pad_value"):
        MelSpecDataset(source, **options)


@pytest.mark.parametrize("column", ["snr", "mel_lens"])
def test_a_column_that_cannot_be_added_is_refused(manifest, column):
    with pytest.raises(ConfigError, match=column):
        MelSpecDataset(manifest, columns=[column])
