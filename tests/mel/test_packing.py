import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
import torch

from tests.mel.data import (
    batch_of,
    expected_items,
    items_of,
    make_mel,
    make_wave,
    npy,
    sound,
    tsv,
    write_data,
)
from tests.support.files import contents, put
from torchdata_kit import (
    ConfigError,
    DataError,
    MelRecipe,
    MelSpecDataset,
    Pack,
    mel_spectrogram,
    pack_mels,
)


def stored_values(pack):
    return np.concatenate([np.load(file) for file in pack.glob("*.npy")])


@pytest.fixture
def large(tmp_path):
    """A manifest of mel files and audio, for a pack of several shards."""
    files = {f"{clip}.npy": npy(make_mel(clip, 2000, 80)) for clip in range(9)}
    files |= {f"{clip}.wav": sound(make_wave(clip, 30_000), 22_050) for clip in range(2)}
    rows = [{"mel_path" if "npy" in name else "audio_path": name} for name in files]
    put(tmp_path / "large", {**files, "m.tsv": tsv(rows[::-1] + rows)})
    return tmp_path / "large/m.tsv"


def test_a_clip_is_stored_once_however_many_rows_name_it(manifest, tmp_path):
    report = pack_mels(manifest, tmp_path / "pack")
    assert (report.items, Pack(report.dest).kind) == (30, "mel")
    expected = np.concatenate([make_mel(clip).ravel() for clip in range(12)])
    np.testing.assert_array_equal(stored_values(tmp_path / "pack"), expected)


def test_a_manifest_of_many_batches_of_clips_keeps_its_order(manifest, stored, monkeypatch):
    monkeypatch.setattr("torchdata_kit.corpora.listing._CLIPS_AT_A_TIME", 5)
    dataset = MelSpecDataset(stored(manifest))
    assert items_of(dataset) == expected_items(range(30))
    assert dataset.lengths.tolist() == [make_mel(row % 12).shape[1] for row in range(30)]


def test_files_of_any_float_type_and_order_mix(tmp_path, stored):
    mel = make_mel(0).astype(np.float16)
    forms = [mel, mel.astype(">f4"), np.asfortranarray(mel, np.float32), mel[None].astype(float)]
    files = {f"{number}.npy": npy(form) for number, form in enumerate(forms)}
    put(tmp_path, {**files, "m.tsv": tsv({"mel_path": list(files)})})
    assert batch_of(MelSpecDataset(stored(tmp_path)), range(4))["mel"] == [mel.tolist()] * 4


@pytest.mark.filterwarnings("error")
def test_float16_halves_a_pack_and_changes_no_value_by_over_0_008(tmp_path):
    mels = [np.linspace(-31.99, 31.99, 80 * n, dtype=np.float32).reshape(80, n) for n in (99, 7)]
    for dtype in ("float32", "float16"):
        pack_mels(({"mel": mel} for mel in mels), tmp_path / dtype, dtype=dtype)
    assert (
        stored_values(tmp_path / "float32").nbytes == 2 * stored_values(tmp_path / "float16").nbytes
    )
    dataset = MelSpecDataset(tmp_path / "float16")
    batch = dataset.collate(dataset.__getitems__([0, 1]))["mel"]
    assert batch.dtype == dataset[0]["mel"].dtype == torch.float32
    np.testing.assert_allclose(batch[0], mels[0], 0, 0.008)
    np.testing.assert_array_equal(batch[1, :, :7], mels[1].astype(np.float16))
    assert (batch[1, :, 7:] == -5).all()


@pytest.mark.parametrize("value", [-80.03, 1e6])
def test_float16_is_refused_where_it_would_change_more(tmp_path, value):
    records = [{"name": "loud", "mel": np.full((2, 3), value)}]
    with pytest.raises(ConfigError, match=r"'loud'.*float32"):
        pack_mels(records, tmp_path, dtype="float16", on_error="skip")


def test_records_bring_captions_splits_columns_and_arrays(tmp_path):
    mel = make_mel(0, 3, 2)
    records = (
        {"id": n, "mel": form, "text": "t", "split": "val", "snr": n / 2, "f0": torch.ones(n + 1)}
        for n, form in enumerate([mel, mel.tolist(), torch.from_numpy(mel)[None]])
    )
    assert pack_mels(records, tmp_path).splits == {"validation": 3}
    assert batch_of(MelSpecDataset(tmp_path, "validation", columns=["snr", "f0"]), range(3)) == {
        "mel": [mel.tolist()] * 3,
        "mel_lens": [3, 3, 3],
        "caption": ["t"] * 3,
        "struct_caption": ["t"] * 3,
        "name": ["0", "1", "2"],
        "snr": [0, 0.5, 1],
        "f0": [[1, 0, 0], [1, 1, 0], [1, 1, 1]],
        "f0_lens": [1, 2, 3],
    }


def test_records_of_one_clip_share_it_and_a_generator_may_reuse_its_buffer(tmp_path):
    def records():
        buffer = np.zeros((1, 2), np.float32)
        for name, value in (("a", 1), ("b", 2), ("a", 1), ("a", 3)):
            buffer[:] = value
            yield {"name": name, "mel": buffer}

    pack_mels(records(), tmp_path)
    assert stored_values(tmp_path).tolist() == [1, 1, 2, 2, 3, 3]
    train = MelSpecDataset(tmp_path, "train", valid_size=1)
    assert batch_of(train, range(len(train)))["mel"] == [[[2, 2]], [[3, 3]]]


def test_records_bring_audio_in_any_usual_form(tmp_path):
    wave = make_wave(0)
    forms = [wave, torch.from_numpy(wave)[None], np.stack([wave] * 2, 1), np.int16(wave * 32768)]
    records = [{"audio": form, "sample_rate": 22_050} for form in forms]
    records.append({"audio": {"array": wave.astype(float), "sampling_rate": 22_050, "path": "a"}})
    pack_mels(records, tmp_path, recipe="whisper")
    expected = mel_spectrogram(wave, 22_050, "whisper").tolist()
    assert batch_of(MelSpecDataset(tmp_path), range(5))["mel"] == [expected] * 5
    with pytest.raises(ConfigError, match="recipe="):
        pack_mels(records, tmp_path / "other", on_error="skip")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({}, "neither a mel nor audio"),
        ({"mel": [[1.0, 2.0], [3.0]]}, "differ in length"),
        ({"mel": np.ones((80, 3), int)}, "not floats"),
        ({"audio": make_wave(0)}, "needs its sample_rate"),
        ({"audio": "a.wav", "sample_rate": 8000}, "not an array"),
        ({"audio": np.ones((2, 2, 9)), "sample_rate": 8000}, r"\[2, 2, 9\]"),
        ({"audio": [], "sample_rate": 8000}, "no samples"),
        ({"audio": [0.0, -20_000.0], "sample_rate": 8000}, "reaches 20000"),
        ({"audio": [np.nan], "sample_rate": 8000}, "NaN"),
    ],
)
def test_a_bad_record_is_named_or_skipped(tmp_path, record, cause):
    records = [{"name": "bad", **record}, {"name": "good", "mel": make_mel(0, bands=80)}]
    with pytest.raises(DataError, match=f"'bad'.*{cause}"):
        pack_mels(records, tmp_path, recipe="whisper")
    assert len(pack_mels(records, tmp_path, recipe="whisper", on_error="skip").skipped) == 1
    assert MelSpecDataset(tmp_path).ids == ["good"]


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ([], DataError, "no items"),
        ([{}], DataError, "every item is bad"),
        ([make_mel(0)], DataError, "Record 0 is a ndarray, not a dict"),
        ([{"mel": make_mel(0), "text": ["a", "b"]}], DataError, "text must be text"),
        (
            [{"mel": make_mel(0), "split": s} for s in ("train", None)],
            DataError,
            "'1' has no split",
        ),
        (
            [{"id": n} for n in range(99)] + [{"mel": make_mel(0, 9, b)} for b in (2, 3)],
            DataError,
            "bands",
        ),
        ({"mel": make_mel(0)}, ConfigError, "iterable of records"),
        (None, ConfigError, "iterable of records"),
    ],
)
def test_a_source_that_makes_no_pack_is_refused(tmp_path, source, error, message):
    with pytest.raises(error, match=message):
        pack_mels(source, tmp_path, on_error="skip")
    assert not (tmp_path / "pack.json").exists()


def test_a_list_of_manifests_is_packed_as_one_and_a_list_of_packs_is_sent_to_the_merge(tmp_path):
    manifests = [write_data(tmp_path / name, 3) for name in "ab"]
    pack = pack_mels(manifests, tmp_path / "pack").dest
    assert items_of(MelSpecDataset(pack)) == expected_items([0, 1, 2] * 2)
    for packs in ([pack, manifests[0]], [Pack(pack)] * 2):
        with pytest.raises(ConfigError, match="merge_packs"):
            pack_mels(packs, tmp_path / "other")


def test_a_pack_is_packed_again_with_its_items_splits_and_recipe(large, tmp_path):
    large.write_bytes(tsv(pd.read_csv(large, sep="\t").assign(name=range(22))))
    first = pack_mels(large, tmp_path / "a", recipe="hifigan").dest
    second = pack_mels(first, tmp_path / "b", dtype="float16").dest
    assert 2 * stored_values(tmp_path / "b").nbytes == stored_values(tmp_path / "a").nbytes
    for split in ("train", "validation"):
        before, after = (MelSpecDataset(each, split, valid_size=3) for each in (first, second))
        assert after.recipe == before.recipe
        pd.testing.assert_frame_equal(after.table, before.table)
        assert torch.equal(after[1]["mel"], before[1]["mel"].half().float())


def test_the_login_in_a_url_is_not_stored(tmp_path):
    put("memory://me:hunter2@host", {"a.npy": npy(make_mel(0))})
    rows = pd.DataFrame({"mel_path": ["memory://me:hunter2@host/a.npy"]})
    pack = Pack(pack_mels(rows, tmp_path).dest)
    assert (pack[0]["id"], pack[0]["mel_path"]) == ("a", "memory://***@host/a.npy")


def test_one_process_several_and_dask_write_the_same_bytes(large, tmp_path, s3_folder, dask_client):
    put(s3_folder, contents(large.parent))
    with ThreadPoolExecutor(1) as one, ProcessPoolExecutor(2, get_context("spawn")) as several:
        runs = [(large, tmp_path / "one", one), (large, tmp_path / "several", several)]
        runs.append((large, tmp_path / "default", None))
        runs.append((s3_folder, f"{s3_folder}/pack", dask_client.get_executor(pure=False)))
        for source, dest, executor in runs:
            assert pack_mels(source, dest, recipe="hifigan", executor=executor).shards > 3
            assert contents(dest) == contents(tmp_path / "one")


KILLED = """
import os, signal, sys
from concurrent.futures import ThreadPoolExecutor
from torchdata_kit import pack_mels

class Doomed(ThreadPoolExecutor):
    lives = 2

    def submit(self, task):
        if not self.lives:
            self.shutdown()
            print("torch" in sys.modules, flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        self.lives -= 1
        return super().submit(task)

pack_mels(*sys.argv[1:], executor=Doomed(1))
"""


def test_a_killed_job_keeps_its_shards_unless_their_files_changed(large, tmp_path):
    large.write_bytes(tsv({"mel_path": [f"{clip}.npy" for clip in range(9)]}))
    dest = tmp_path / "pack"
    done = subprocess.run([sys.executable, "-c", KILLED, large, dest], capture_output=True)
    assert (done.returncode, done.stdout) == (-9, b"False\n")
    with pytest.raises(DataError, match="unfinished"):
        MelSpecDataset(dest)
    put(large.parent, {"0.npy": npy(make_mel(99, 2000, 80))})
    assert pack_mels(large, dest).kept_shards == 1
    assert contents(dest) == contents(pack_mels(large, tmp_path / "unbroken").dest)


def test_a_finished_pack_is_replaced_only_on_request(manifest, tmp_path):
    pack_mels([{"mel": make_mel(0)}], tmp_path / "pack")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        pack_mels(manifest, tmp_path / "pack")
    assert pack_mels(manifest, tmp_path / "pack", overwrite=True).items == 30


def test_a_recipe_from_a_later_release_is_refused_by_name(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("torchdata_kit.MelRecipe._spelled_out", lambda _: {"dither": 1})
        pack_mels([{"mel": make_mel(0, bands=80)}], tmp_path, recipe="whisper")
    with pytest.raises(DataError, match=r"recipe that this release cannot read.*dither"):
        MelSpecDataset(tmp_path)


def test_packing_again_keeps_the_splits_of_a_pack_that_skipped_items(tmp_path):
    records = [{"name": str(n), "mel": np.full((8, 9), n or np.nan, np.float32)} for n in range(6)]
    pack_mels(records, tmp_path / "first", on_error="skip")
    pack_mels(tmp_path / "first", tmp_path / "second", dtype="float16")
    assert MelSpecDataset(tmp_path / "second", "validation", valid_size=3).ids == ["1", "2"]


def test_a_dataset_is_packed_with_its_recipe(tmp_path):
    pack_mels([{"mel": np.zeros((80, 9), np.float32)}], tmp_path / "first", recipe="hifigan")
    pack_mels(MelSpecDataset(tmp_path / "first"), tmp_path / "second")
    assert str(MelSpecDataset(tmp_path / "second").recipe) == str(MelRecipe.preset("hifigan"))


def test_a_folder_of_manifests_is_not_packed_into_itself(tmp_path):
    (tmp_path / "a.tsv").write_text("mel_path\na.npy\n")
    with pytest.raises(ConfigError, match="folder of its own"):
        pack_mels(tmp_path, tmp_path)
