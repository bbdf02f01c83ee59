import os

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.mel.data import expected_items, items_of, make_mel, make_rows, npy, tsv, write_data
from tests.support.files import put
from torchdata_kit import (
    CodecConfig,
    CodecMaskDataset,
    DataError,
    MelSpecDataset,
    merge_packs,
    pack_codec,
    pack_mels,
)
from torchdata_kit.corpora import paths


@pytest.fixture(params=[(), ("_FEW_ROWS",), ("_FEW_ROWS", "_MANY_NAMESAKES")], ids=str)
def any_length(request, monkeypatch):
    """Each of the ways in which longer and longer manifests are searched for a clip."""
    for limit in request.param:
        monkeypatch.setattr(paths, limit, 0)


def captions(source, split, **options):
    return MelSpecDataset(source, split, **options).table["caption"].tolist()


def test_validation_is_the_first_rows_and_training_lacks_their_clips(manifest, stored):
    source = stored(manifest)
    for name in ("validation", "valid", "val"):
        assert items_of(MelSpecDataset(source, name, valid_size=4)) == expected_items(range(4))
    train = MelSpecDataset(source, "train", valid_size=4)
    assert items_of(train) == expected_items([row for row in range(30) if row % 12 >= 4])
    assert "8 whose clip is in validation" in repr(train)
    assert len(MelSpecDataset(source, "train", valid_size=0)) == 30


@pytest.mark.usefixtures("any_length")
@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["a/x", "b/x", "a/xx", "a/y", "y", "z"]), max_size=9),
    st.integers(1, 4),
)
def test_no_clip_is_in_both_splits_and_no_other_row_is_lost(clips, size):
    clips = [*["a/x", "y", "a/y", "z"][:size], *clips, "last"]
    rows = pd.DataFrame({"mel_path": clips, "text": map(str, range(len(clips)))})
    expected = [str(row) for row, clip in enumerate(clips) if clip not in clips[:size]]
    assert captions(rows, "train", valid_size=size) == expected


def test_a_link_to_a_clip_is_that_clip(manifest, stored):
    (manifest.parent / "alias.npy").symlink_to("mels/clip0.npy")
    written = ["mels/clip0.npy", "alias.npy", "mels/clip1.npy"]
    manifest.write_bytes(tsv({"mel_path": written, "text": written}))
    assert captions(stored(manifest), "train", valid_size=1) == ["mels/clip1.npy"]


@pytest.mark.usefixtures("any_length")
def test_a_clip_is_known_however_its_path_is_written(tmp_path, stored, monkeypatch):
    put(tmp_path, {f"{folder}/mel.npy": npy(make_mel(0)) for folder in ("data/a", "data/b")})
    (tmp_path / "link").symlink_to(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    spellings = ["a/mel.npy", "./a/mel.npy", "b/../a/mel.npy", "a\\mel.npy", "a//mel.npy"]
    spellings += ["data/a/mel.npy", f"{tmp_path}/link/a/mel.npy", "/old/a/mel.npy", "b/mel.npy"]
    put(tmp_path, {"data/all.tsv": tsv({"mel_path": spellings, "text": spellings})})
    moved = {"path_map": {"/old": tmp_path / "data"}}
    source = stored(tmp_path / "data/all.tsv", **moved)
    assert captions(source, "train", valid_size=1, **moved) == ["b/mel.npy"]


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_manifest_of_80_rows_asks_for_a_smaller_valid_size(tmp_path, stored, split):
    source = stored(write_data(tmp_path, 80, 2))
    with pytest.raises(DataError, match=r"80 rows.*smaller valid_size, such as 8"):
        MelSpecDataset(source, split)


def test_splits_that_do_not_exist_are_explained(manifest, stored):
    source = stored(manifest)
    with pytest.raises(DataError, match=r"no split column.*'test'.*split=None"):
        MelSpecDataset(source, "test")
    with pytest.raises(DataError, match="larger valid_size"):
        MelSpecDataset(source, "validation", valid_size=0)
    with pytest.raises(DataError, match=r"leaves none to train on"):
        MelSpecDataset(source, "train", valid_size=12)


def test_a_split_column_decides(manifest, stored):
    splits = ["Train", "val", "test", " train", "VALID"]
    manifest.write_bytes(tsv(pd.DataFrame(make_rows(5)).assign(split=splits)))
    source = stored(manifest)
    for split, rows in {"train": [0, 3], "validation": [1, 4], "test": [2], None: range(5)}.items():
        assert items_of(MelSpecDataset(source, split)) == expected_items(rows)
    with pytest.raises(DataError, match=r"'dev'.*train, validation, test"):
        MelSpecDataset(source, "dev")


def test_a_row_that_would_be_in_no_split_is_refused(manifest):
    manifest.write_bytes(tsv(pd.DataFrame(make_rows(2)).assign(split=["train", ""])))
    with pytest.raises(DataError, match=r"data.tsv, line 3: the row has no split"):
        MelSpecDataset(manifest, "train")


def test_the_split_does_not_depend_on_the_order_of_a_listing(tmp_path, monkeypatch):
    put(tmp_path, {f"{name}.tsv": tsv({"mel_path": [name], "text": name}) for name in "cadb"})
    scandir = os.scandir

    class Listing(list):
        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

    for order in (list, reversed):
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", lambda path, o=order: Listing(o(list(scandir(path)))))
            assert captions(tmp_path, "validation", valid_size=2) == ["a", "b"]
            assert captions(tmp_path, "train", valid_size=2) == ["c", "d"]


def test_skipping_a_clip_when_packing_moves_no_row_to_another_split(manifest, tmp_path):
    (manifest.parent / "mels/clip1.npy").unlink()
    pack = pack_mels(manifest, tmp_path / "pack", on_error="skip").dest
    assert captions(pack, "validation", valid_size=3) == ["sound 0", "sound 2"]
    assert captions(pack, "train", valid_size=3) == captions(manifest, "train", valid_size=3)


def test_merged_packs_split_as_their_joined_rows_do(manifest, tmp_path):
    other = [{"mel": make_mel(50), "text": "other"}]
    packs = [pack_mels(each, tmp_path / str(n)).dest for n, each in enumerate([manifest, other])]
    merge_packs(packs, tmp_path / "both")
    expected = [*captions(manifest, "train", valid_size=3), "other"]
    assert captions(tmp_path / "both", "train", valid_size=3) == expected


@pytest.mark.parametrize("asked", ["Dev", "dev", "DEV"])
def test_a_split_is_found_in_any_case_in_every_kind(manifest, stored, tmp_path, monkeypatch, asked):
    manifest.write_bytes(tsv(pd.DataFrame(make_rows(3)).assign(split=["Dev", "train", "dev"])))
    assert captions(stored(manifest), asked) == ["sound 0", "sound 2"]

    records = [{"id": name, "codes": [[1] * 200] * 4, "split": name} for name in ("Dev", "train")]
    assert pack_codec(records, tmp_path / "new").splits == {"dev": 1, "train": 1}
    with monkeypatch.context() as patch:  # Release 0.1 stored the name as it was written.
        patch.setattr("torchdata_kit.pack.rows.split_name", str)
        assert pack_codec(records, tmp_path / "old").splits == {"Dev": 1, "train": 1}
    for pack in ("new", "old"):
        config = CodecConfig(text_min_length=0)
        assert CodecMaskDataset(tmp_path / pack, asked, config).ids == ["Dev"]
