import io
import math
import os

import numpy as np
import pandas as pd
import pytest

from tests.mel.data import (
    batch_of,
    expected_batch,
    expected_items,
    items_of,
    make_mel,
    make_rows,
    npy,
    tsv,
    write_data,
)
from tests.support.files import put
from torchdata_kit import DataError, MelSpecDataset, PackWriter, pack_mels


def holding(value, dtype=np.float32):
    mel = make_mel(0).astype(dtype)
    mel[2, 7] = value
    return mel


def archive():
    np.savez(file := io.BytesIO(), mel=make_mel(0))
    return file.getvalue()


BAD_ARRAYS = {
    "holds NaN, at band 2 of frame 7": holding(np.nan),
    "holds infinity, at band 2": holding(-np.inf),
    "holds infinity, at band 2 of": holding(1e300, np.float64),
    r"\[10, 8\], so it is transposed": make_mel(0).T,
    "has 5 bands, but the other items have 8": make_mel(0, bands=5),
    "has no frames": np.zeros((8, 0), np.float32),
}
BAD_FILES = {
    **{cause: npy(array) for cause, array in BAD_ARRAYS.items()},
    "is missing": None,
    "is empty": b"",
    "is cut short: it has": npy(make_mel(0))[:-1],
    "is too long": npy(make_mel(0)) * 2,
    "header is cut short": npy(make_mel(0))[:50],
    "not a .npy file": archive(),
    r"shape \[10\], but a mel is": npy(np.zeros(10)),
    r"shape \[2, 8, 3\]": npy(np.zeros((2, 8, 3))),
    "Save the mel as floats": npy(np.zeros((8, 3), np.int16)),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_or_left_out_with_its_caption(manifest, tmp_path, caplog, cause):
    (manifest.parent / "mels/clip1.npy").unlink()
    if BAD_FILES[cause] is not None:
        put(manifest.parent, {"mels/clip1.npy": BAD_FILES[cause]})
    named = f"clip1.npy.*{cause}"
    with pytest.raises(DataError, match=f"data.tsv, item 'clip1'.*{named}.*on_error"):
        MelSpecDataset(manifest).__getitems__([0, 1, 2])
    with pytest.raises(DataError, match=named):
        pack_mels(manifest, tmp_path / "pack")
    assert not (tmp_path / "pack/pack.json").exists()

    dataset = MelSpecDataset(manifest, on_error="skip")
    for _ in range(2):
        assert batch_of(dataset, [0, 1, 2]) == expected_batch(expected_items([0, 2]))
    assert len(caplog.messages) == 1
    assert "clip1.npy" in caplog.text
    assert len(pack_mels(manifest, tmp_path / "pack", on_error="skip").skipped) == 3
    good = [row for row in range(30) if row % 12 != 1]
    assert items_of(MelSpecDataset(tmp_path / "pack")) == expected_items(good)


@pytest.mark.parametrize("cause", BAD_ARRAYS)
def test_a_bad_mel_is_found_in_records_and_in_a_pack_from_the_plain_writer(tmp_path, cause):
    mels = {"a": make_mel(1), "bad": BAD_ARRAYS[cause], "c": make_mel(2)}
    records = [{"name": name, "mel": mel} for name, mel in mels.items()]
    with pytest.raises(DataError, match=f"'bad'.*{cause}"):
        pack_mels(records, tmp_path / "checked")
    assert pack_mels(records, tmp_path / "checked", on_error="skip").items == 2

    with PackWriter(tmp_path / "plain") as writer:
        for name, mel in mels.items():
            writer.add(name, arrays={"mel": mel})
    with pytest.raises(DataError, match=f"'bad'.*{cause}"):
        MelSpecDataset(tmp_path / "plain")[1]
    dataset = MelSpecDataset(tmp_path / "plain", on_error="skip")
    assert batch_of(dataset, range(3))["name"] == ["a", "c"]


def test_mels_that_are_all_transposed_are_named_as_such(tmp_path):
    mels = {f"{clip}.npy": make_mel(clip, bands=80).T for clip in range(4)}
    put(tmp_path, {name: npy(mel) for name, mel in mels.items()})
    put(tmp_path, {"m.tsv": tsv({"mel_path": list(mels)})})
    with PackWriter(tmp_path / "pack") as writer:
        for name, mel in mels.items():
            writer.add(name, arrays={"mel": mel})
    for source in ("m.tsv", "pack"):
        with pytest.raises(DataError, match=r"transposed. Save it as \[80, T\]"):
            MelSpecDataset(tmp_path / source)[0]


def test_the_recipe_decides_the_number_of_bands(manifest):
    with pytest.raises(DataError, match="8 bands, but the recipe hifigan has 80"):
        MelSpecDataset(manifest, recipe="hifigan")[0]


def test_a_path_that_is_no_file_is_a_bad_item(manifest):
    os.mkfifo(manifest.parent / "pipe")
    written = ["mels", "pipe", "", "a\0b", "x" * 5000, "mels/clip0.npy/x", "mels/clip0.npy"]
    rows = pd.DataFrame({"mel_path": [each and f"{manifest.parent}/{each}" for each in written]})
    dataset = MelSpecDataset(rows, on_error="skip")
    assert batch_of(dataset, range(7))["name"] == ["clip0"]
    assert dataset.lengths.tolist() == [1] * 6 + [10]
    assert len(MelSpecDataset(rows, "train", valid_size=6, on_error="skip")) == 1


def test_lengths_name_a_bad_header(manifest):
    (manifest.parent / "mels/clip5.npy").unlink()
    with pytest.raises(DataError, match=r"item 'clip5'.*clip5.npy: the file is missing"):
        MelSpecDataset(manifest).lengths  # noqa: B018


def test_a_whole_real_item_stands_in_for_a_batch_of_bad_ones(manifest):
    put(manifest.parent, {"mels/clip1.npy": npy(np.full((8, 23), np.nan))})
    manifest.write_bytes(tsv(make_rows(4)))
    assert items_of(MelSpecDataset(manifest, on_error="skip"), [1]) == expected_items([2])
    manifest.write_bytes(tsv([make_rows(2)[1]] * 3))
    with pytest.raises(DataError, match="failures in a row"):
        MelSpecDataset(manifest, on_error="skip")[0]


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_never_loaded(manifest, tmp_path):
    put(manifest.parent, {"mels/clip0.npy": npy(np.array([[Trap(tmp_path / "sprung")]]))})
    with pytest.raises(DataError, match="pickled objects"):
        MelSpecDataset(manifest)[0]
    assert not (tmp_path / "sprung").exists()


def test_an_item_over_1_gib_is_refused_unread(manifest):
    path = manifest.parent / "mels/clip0.npy"
    np.lib.format.open_memmap(path, "w+", np.float32, (8, 2**25 + 1))  # A sparse file.
    for use in (lambda dataset: dataset[0], lambda dataset: dataset.lengths):
        with pytest.raises(DataError, match=r"clip0.npy.*limit of 1 GiB"):
            use(MelSpecDataset(manifest))


def test_a_refused_login_is_not_a_bad_item_and_a_passing_fault_changes_nothing(s3_folder, proxy):
    dataset = MelSpecDataset(write_data(s3_folder, 3, 3), on_error="skip")
    proxy.fail(503, 2)
    assert items_of(dataset) == expected_items(range(3))
    proxy.fail(403, math.inf)
    with pytest.raises(PermissionError):
        dataset[0]
