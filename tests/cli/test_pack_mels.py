import json

import numpy as np

from tests.mel.data import expected_items, items_of, make_wave, sound, write_data
from tests.support.files import contents, put
from torchdata_kit import MelSpecDataset, mel_spectrogram
from torchdata_kit.cli import main


def pack(*arguments):
    return main(["pack", "mels", *map(str, arguments)])


def test_a_manifest_is_packed_with_its_paths_moved(tmp_path, capsys):
    manifest = write_data(tmp_path)
    (tmp_path / "mels").rename(tmp_path / "moved")
    assert pack(manifest, tmp_path / "pack", "--path-map", "mels=moved", "--json") == 0
    assert json.loads(capsys.readouterr().out)["items"] == 30
    assert items_of(MelSpecDataset(tmp_path / "pack")) == expected_items(range(30))


def test_audio_needs_a_known_recipe(tmp_path, capsys):
    put(tmp_path / "audio", {"a.wav": sound(make_wave(0))})
    places = tmp_path / "audio", tmp_path / "pack"
    assert pack(*places) == pack(*places, "--recipe", "hifi") == 2
    assert "'hifigan', 'bigvgan-22k'" in capsys.readouterr().err
    assert pack(*places, "--recipe", "whisper", "--dtype", "float16") == 0
    expected = mel_spectrogram(make_wave(0), 16_000, "whisper").astype(np.float16)
    np.testing.assert_array_equal(MelSpecDataset(places[1])[0]["mel"], expected)


def test_a_bad_file_exits_1_or_is_skipped(tmp_path, capsys):
    manifest = write_data(tmp_path)
    (tmp_path / "mels/clip11.npy").unlink()
    assert pack(manifest, tmp_path / "pack") == 1
    assert "clip11.npy: the file is missing" in capsys.readouterr().err
    assert pack(manifest, tmp_path / "pack", "--on_error", "skip") == 0
    assert "Packed 28 items" in capsys.readouterr().out


def test_a_scheduler_gives_the_same_pack(tmp_path, dask_client):
    manifest = write_data(tmp_path)
    assert pack(manifest, tmp_path / "here") == 0
    assert pack(manifest, tmp_path / "there", "--scheduler", dask_client.scheduler.address) == 0
    assert contents(tmp_path / "here") == contents(tmp_path / "there")


def test_append_adds_what_the_pack_lacks(tmp_path, capsys):
    put(tmp_path / "audio", {"a.wav": sound(make_wave(0))})
    assert pack(tmp_path / "audio", tmp_path / "pack", "--recipe", "whisper") == 0
    put(tmp_path / "audio", {"b.wav": sound(make_wave(1))})
    assert pack(tmp_path / "audio", tmp_path / "pack", "--append") == 0
    assert "Items appended: 1. Already in the pack: 1" in capsys.readouterr().out
