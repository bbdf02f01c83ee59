import pickle
import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from tests import reference
from tests.mel.data import filled, make_mel, make_rows, npy, plain, tsv
from tests.support.files import put
from torchdata_kit import ConfigError, DataError, compat, pack_mels

pytestmark = pytest.mark.filterwarnings("ignore:.*leaks")

FRAMES = [5, 70, 61, 99, 120, 33, 66]
CLASSES = {"Train": range(100, 130), "Validation": range(100), "Test": range(130)}
EVERY_CLASS = [f"JoinSpecs{split}{form}" for split in CLASSES for form in ("", "_Caption")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """130 rows of 7 clips, in two folders of manifests."""
    root = tmp_path_factory.mktemp("data")
    put(root, {f"mels/clip{n}.npy": npy(make_mel(n, frames)) for n, frames in enumerate(FRAMES)})
    rows = pd.DataFrame(make_rows(130, 7))
    rows["mel_path"] = f"{root}/" + rows["mel_path"]
    put(root, {"z/m.tsv": tsv(rows[:60]), "a/m.tsv": tsv(rows[60:]), "all.tsv": tsv(rows)})
    return root


def config(data, **changes):
    folders = {"main_spec_dir_path": f"{data}/z,{data}/a", "other_spec_dir_path": ""}
    return {**folders, "mel_num": 8, "spec_crop_len": 98, "unknown": 1, **changes}


def plain_loop(rows, pad, has_struct, has_names):
    mels = [make_mel(row % 7, FRAMES[row % 7])[:, :98].tolist() for row in rows]
    width = -(-max(64, *(len(mel[0]) for mel in mels)) // 4) * 4
    caption = [f"sound {row}" for row in rows]
    if has_struct:
        caption = {"ori_caption": caption, "struct_caption": [f"<{c}& all>" for c in caption]}
    names = {"f_name": [f"clip{row % 7}_{row // 7}" for row in rows]} if has_names else {}
    return {"image": [filled(mel, width, pad) for mel in mels], "caption": caption, **names}


def batches(dataset, indices):
    return list(map(plain, DataLoader(dataset, batch_sampler=indices, collate_fn=dataset.collater)))


@pytest.mark.parametrize("mode", ["pad", "tile"])
@pytest.mark.parametrize("name", EVERY_CLASS)
def test_each_class_gives_the_batches_of_a_plain_loop(data, name, mode):
    dataset = getattr(compat, name)(config(data, mode=mode, pad_value=-3))
    rows = CLASSES[name.removeprefix("JoinSpecs").removesuffix("_Caption")]
    assert len(dataset) == len(dataset.dataset) == len(rows)
    form = (-3 if mode == "pad" else None, "Caption" not in name, "Test" in name)
    for chosen in [[29, 3, 9], *([index] for index in range(7))]:
        expected = plain_loop([rows[index] for index in chosen], *form)
        assert batches(dataset, [chosen]) == [expected]
        assert plain(dataset.collater([dataset[index] for index in chosen])) == expected


@pytest.mark.parametrize("mode", ["pad", "tile"])
@pytest.mark.parametrize("name", [*EVERY_CLASS, "TestManifest"])
def test_each_class_gives_the_original_scripts_order_items_and_batches(data, name, mode):
    settings = config(data, mode=mode)
    ours, theirs = (
        module.TestManifest(data / "all.tsv", **settings)
        if name == "TestManifest"
        else getattr(module, name)(settings)
        for module in (compat, reference.originals().load("mel_dataset"))
    )
    assert ours.ordered_indices() == theirs.ordered_indices()
    assert plain(ours[4]) == plain(theirs[4])
    assert type(ours[4]["image"]) is type(theirs[4]["image"])
    order = list(compat.DDPIndexBatchSampler(ours.ordered_indices(), 4))
    assert batches(ours, order) == batches(theirs, order)


def test_one_manifest_has_numbered_names_and_never_drops_a_caption(data):
    dataset = compat.TestManifest(data / "all.tsv", spec_crop_len=98, drop=1)
    assert batches(dataset, [[0, 129]]) == [plain_loop([0, 129], -5, True, True)]


def test_50_000_rows_are_numbered_as_a_counter_would(tmp_path):
    names = np.random.default_rng(0).integers(9000, size=50_000).astype(str).tolist()
    put(tmp_path, {"m.tsv": tsv({"name": names, "mel_path": "a.npy"})})
    seen, expected = Counter(), []
    for name in names:
        expected.append(f"{name}_{seen[name]}")
        seen[name] += 1
    assert compat.JoinSpecsTest({"main_spec_dir_path": tmp_path}).ids == expected


def test_captions_are_dropped(data):
    item = compat.JoinSpecsTrain(config(data, drop=1))[0]
    assert item["caption"] == {"ori_caption": "", "struct_caption": ""}


def test_a_leak_and_an_unused_folder_are_warned_of_and_nothing_else(data, tmp_path):
    with pytest.warns(UserWarning, match="30 training rows.*leaks"):
        compat.JoinSpecsTrain(config(data))
    with pytest.warns(UserWarning, match="other_spec_dir_path.*groups"):
        compat.JoinSpecsTest(config(data, other_spec_dir_path="other"))
    put(tmp_path, {"m.tsv": tsv({"mel_path": [f"{clip}.npy" for clip in range(101)]})})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        compat.JoinSpecsTrain(config(data, main_spec_dir_path=tmp_path))


def test_a_bad_item_is_skipped_instead_of_becoming_silence(data, tmp_path, caplog):
    rows = make_rows(3)
    rows[1]["mel_path"] = "mels/gone.npy"
    put(tmp_path, {"m.tsv": tsv(rows)})
    dataset = compat.TestManifest(tmp_path / "m.tsv", path_map={"mels": data / "mels"})
    assert batches(dataset, [[0, 1, 2]]) == [plain_loop([0, 2], -5, True, True)]
    assert "gone.npy" in caplog.text


def test_changed_attributes_take_effect_as_in_the_original(data):
    dataset = pickle.loads(pickle.dumps(compat.JoinSpecsTest(config(data))))
    dataset.min_factor, dataset.collate_mode, dataset.drop = 50, "tile", 1
    (batch,) = batches(dataset, [[0]])
    assert batch["image"] == [filled(make_mel(0, 5).tolist(), 100, None)]
    assert batch["caption"]["ori_caption"] == [""]


def test_a_subclass_may_add_keys_to_its_items(data):
    class WithIndex(compat.JoinSpecsTest):
        def __getitem__(self, index):
            return {**super().__getitem__(index), "index": index}

    (batch,) = batches(WithIndex(config(data)), [[2, 1]])
    assert batch == {**plain_loop([2, 1], -5, True, True), "index": [2, 1]}


def test_bad_settings_are_explained(data):
    with pytest.raises(ConfigError, match="mode"):
        compat.JoinSpecsTest(config(data, mode="wrap"))
    with pytest.raises(ConfigError, match="spec_crop_len"):
        compat.JoinSpecsTest(config(data, spec_crop_len=0))
    with pytest.raises(ConfigError, match="drop must"):
        compat.JoinSpecsTest(config(data, drop=20))
    with pytest.raises(ConfigError, match="split"):
        compat.JoinManifestSpecs("dev", **config(data))
    with pytest.raises(ConfigError, match="Expected a path"):
        compat.JoinSpecsTest(config(data, main_spec_dir_path=None))
    with pytest.raises(DataError, match="60 rows"):
        compat.JoinSpecsTrain(config(data, main_spec_dir_path=data / "z"))
    with pytest.raises(FileNotFoundError, match="nowhere"):
        compat.JoinSpecsTest(config(data, main_spec_dir_path=f"{data}/z,{data}/nowhere"))


def test_a_pack_is_sent_to_the_librarys_own_class(data, tmp_path):
    pack_mels(data / "all.tsv", tmp_path)
    with pytest.raises(ConfigError, match=r"is a pack.*MelSpecDataset"):
        compat.TestManifest(tmp_path)


def test_the_collate_functions_pad_tile_and_shift():
    values = [torch.tensor([7, 8, 9]), np.array([5, 6])]
    pad, tile = compat.collate_1d_or_2d, compat.collate_1d_or_2d_tile
    assert pad(values, -1, min_factor=4).tolist() == [[7, 8, 9, -1], [5, 6, -1, -1]]
    assert pad(values, left_pad=True).tolist() == [[7, 8, 9], [0, 5, 6]]
    assert pad(values, shift_right=True, shift_id=2).tolist() == [[2, 7, 8], [2, 5, 0]]
    assert tile(values, min_len=5).tolist() == [[7, 8, 9, 7, 8], [5, 6, 5, 6, 5]]
    assert tile(values, max_len=1).tolist() == [[7], [5]]
    assert values[1].tolist() == [5, 6]
    assert pad([np.ones((2, 3))]).dtype == torch.float32


def test_the_collate_functions_give_the_known_good_batches():
    for case in reference.cases("collate"):
        limits, items = dict(case["params"]), list(map(np.array, case["items"]))
        pad_value = limits.pop("pad_value")
        if case["mode"] == "pad":
            batch = compat.collate_1d_or_2d(items, pad_value, **limits)
        else:
            batch = compat.collate_1d_or_2d_tile(items, **limits)
        assert batch.tolist() == case["expected"], case["name"]


def test_torchs_default_collate_takes_items_of_one_length(data):
    (batch,) = DataLoader(compat.JoinSpecsTest(config(data)), batch_sampler=[[3, 4]])
    assert batch["image"].shape == (2, 8, 98)
    assert batch["caption"]["ori_caption"] == ["sound 3", "sound 4"]
