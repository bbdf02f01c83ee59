"""check and show, on audio without a recipe and on wave packs."""

import numpy as np
import pytest

from tests.corpora.layouts import LAYOUTS, RATE, RECIPE, TEXTS, UTTERANCES
from tests.mel.data import make_wave, sound
from tests.support.files import put
from torchdata_kit import ConfigError, WaveDataset, check, pack_audio, show


def titles(figure):
    return [panel.get_title("left") for panel in figure.axes]


@pytest.fixture
def folder(tmp_path):
    put(tmp_path / "in", {f"c{n}.wav": sound(make_wave(n)) for n in range(3)})
    return tmp_path / "in"


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_every_layout_is_checked_and_shown(layout, tmp_path):
    files, name = layout(UTTERANCES)
    put(tmp_path, files)
    report = check(source := f"{tmp_path}/{name}")
    assert (report.ok, report.kind, report.assumed) == (True, "audio corpus", f"sample_rate={RATE}")
    assert report.hours == pytest.approx(15_000 / RATE / 3600)
    waves = [f"{3000 + 500 * n:,} samples: {text}" for n, text in enumerate(TEXTS)]
    mels = [f"{(3000 + 500 * n) // 256} frames: {text}" for n, text in enumerate(TEXTS)]
    assert sorted(titles(show(source))) == waves
    assert sorted(titles(show(source, **RECIPE))) == mels


def test_a_bad_file_is_reported_without_a_recipe(folder):
    (folder / "c1.wav").write_bytes(sound(make_wave(1))[:-100])
    (bad,) = check(folder).bad_items
    assert bad.id == "c1"
    assert "cut short" in bad.cause


def test_a_wave_pack_is_checked_in_samples(folder, tmp_path):
    pack = pack_audio(folder, tmp_path / "pack", sample_rate=16_000).dest
    report = check(pack, max_tokens=3600)
    assert (report.ok, report.kind, report.items, report.over_budget) == (True, "wave pack", 3, 1)
    assert (report.frames["min"], report.frames["max"]) == (3000, 4000)
    assert report.hours == pytest.approx(10_500 / 16_000 / 3600)
    with pytest.raises(ConfigError, match="at 16000 Hz"):
        check(pack, recipe="hifigan")


def test_waves_are_drawn_from_a_pack_a_dataset_a_batch_and_an_item(folder, tmp_path):
    pack = pack_audio(folder, tmp_path / "pack", sample_rate=16_000).dest
    assert titles(show(pack)) == ["3,000 samples", "3,500 samples", "4,000 samples"]
    assert titles(show(pack, recipe="whisper")) == ["18 frames", "21 frames", "25 frames"]
    dataset = WaveDataset(pack, segment=3200)
    for subject in (dataset, dataset.collate(dataset)):
        figure = show(subject)
        assert titles(figure) == ["3,000 samples", "3,200 samples", "3,200 samples"]
        assert [len(panel.patches) for panel in figure.axes] == [1, 0, 0]
    (panel,) = show(dataset[0]).axes
    drawn = panel.lines[0].get_ydata()
    assert np.array_equal([drawn.min(), drawn.max()], [make_wave(0).min(), make_wave(0).max()])
    assert panel.get_title("left") == "3,000 samples"
