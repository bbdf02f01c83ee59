import dataclasses

import librosa
import numpy as np
import pytest
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx

from tests import reference
from torchdata_kit import ConfigError, DataError, MelRecipe, mel_spectrogram
from torchdata_kit.mel.recipes import PRESETS

# Rate, n_fft, hop, bands, fmax, padding and silence, as each model's own code has them.
MODELS = {
    "make-an-audio": (16000, 1024, 256, 80, 8000, 384, -5),
    "hifigan": (22050, 1024, 256, 80, 8000, 384, -11.512925),
    "bigvgan-22k": (22050, 1024, 256, 80, 11025, 384, -11.512925),
    "bigvgan-24k": (24000, 1024, 256, 100, 12000, 384, -11.512925),
    "bigvgan-44k": (44100, 2048, 512, 128, 22050, 768, -11.512925),
    "audioldm": (16000, 1024, 160, 64, 8000, 512, -11.512925),
    "vocos": (24000, 1024, 256, 100, 12000, 512, -16.118095),
    "whisper": (16000, 400, 160, 80, 8000, 200, -1.5),
    "whisper-128": (16000, 400, 160, 128, 8000, 200, -1.5),
}


def noise(*shape):
    return np.random.default_rng(0).normal(0, 0.5, shape).astype(np.float32)


def with_librosa(wave, name):
    rate, n_fft, hop, n_mels, fmax, padding, _ = MODELS[name]
    wave = wave.clip(-1, 1) if name in ("make-an-audio", "audioldm") else wave
    wave = np.pad(np.pad(wave, (0, max(hop - len(wave), 0))), padding, "reflect").astype(float)
    power = np.abs(librosa.stft(wave, n_fft=n_fft, hop_length=hop, center=False)) ** 2
    scale = {"htk": True, "norm": None} if name == "vocos" else {}
    bank = librosa.filters.mel(sr=rate, n_fft=n_fft, n_mels=n_mels, fmax=fmax, **scale)
    if name.startswith("whisper"):
        mel = np.log10(np.maximum(bank @ power[:, :-1], 1e-10))
        return (np.maximum(mel, mel.max() - 8) + 4) / 4
    mel = bank @ np.sqrt(power + (0 if name in ("audioldm", "vocos") else 1e-9))
    mel = np.maximum(mel, 1e-7 if name == "vocos" else 1e-5)
    return np.log10(mel) if name == "make-an-audio" else np.log(mel)


@pytest.mark.parametrize("name", MODELS)
def test_each_preset_agrees_with_librosa_at_any_length_and_loudness(name):
    for samples, gain in [(0, 1), (7, 1), (300, 1), (385, 1), (2560, 1), (5000, 1e-5), (70_001, 1)]:
        wave = noise(samples) * gain
        mel, expected = mel_spectrogram(wave, MODELS[name][0], name), with_librosa(wave, name)
        assert (mel.dtype, mel.shape) == (np.float32, expected.shape)
        np.testing.assert_allclose(mel, expected, rtol=0, atol=2e-3 if samples < 999 else 3e-4)


@pytest.mark.parametrize("name", MODELS)
def test_each_preset_gives_its_models_known_good_output(name):
    rate = MODELS[name][0]
    wave = np.load(reference.path("cases/mel/input.npz"))[str(rate)]
    expected = np.load(reference.path("cases/mel/expected.npz"))[name]
    tolerance = 3e-3 if name in ("vocos", "bigvgan-24k", "bigvgan-44k") else 5e-4
    np.testing.assert_allclose(mel_spectrogram(wave, rate, name), expected, 0, tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_silence_has_the_value_that_the_recipe_pads_with_and_a_finite_gradient(name):
    rate, *_, silence = MODELS[name]
    with torch.inference_mode():
        np.testing.assert_allclose(mel_spectrogram(np.zeros(999), rate, name), silence, atol=1e-5)
    assert MelRecipe.preset(name).silence == pytest.approx(silence)
    wave = torch.from_numpy(np.pad(noise(999), 3000)).requires_grad_()
    mel_spectrogram(wave, rate, name).sum().backward()
    assert wave.grad.isfinite().all()
    assert wave.grad.any()


def test_a_short_window_and_a_band_limit_agree_with_librosa():
    options = {"n_fft": 512, "hop_length": 100, "win_length": 301, "n_mels": 20, "fmin": 55}
    recipe = MelRecipe(8000, **options, padding=256, epsilon=0, power=2)
    expected = librosa.feature.melspectrogram(y=noise(4000), sr=8000, pad_mode="reflect", **options)
    np.testing.assert_allclose(
        mel_spectrogram(noise(4000), 8000, recipe), np.log(expected), 0, 1e-4
    )


@given(st.integers(0, 200), st.integers(1, 32), st.none() | st.integers(0, 40), st.booleans())
def test_every_wave_has_at_least_one_frame_and_as_many_as_foretold(samples, hop, padding, drop):
    recipe = MelRecipe(
        99, n_fft=32, hop_length=hop, n_mels=3, padding=padding, drop_last_frame=drop
    )
    assert mel_spectrogram(noise(samples), 99, recipe).shape[1] == recipe.frames(samples) >= 1


def test_the_waves_of_a_batch_do_not_affect_each_other():
    waves = noise(2, 3, 9000) * np.float32([[1], [1e-5], [0]])
    mels = mel_spectrogram(torch.from_numpy(waves), 22050, "whisper")
    assert mels.is_contiguous()
    for index in np.ndindex(2, 3):
        np.testing.assert_allclose(
            mels[index], mel_spectrogram(waves[index], 22050, "whisper"), 0, 1e-6
        )
    assert mel_spectrogram(noise(0, 1600), 16000, "whisper").shape == (0, 80, 10)


@pytest.mark.parametrize("name", ["hifigan", "whisper", "bigvgan-44k"])
def test_the_bits_do_not_depend_on_the_number_of_threads(name):
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            found.append(
                [mel_spectrogram(noise(n), 22050, name).tobytes() for n in (9, 2000, 99_999)]
            )
    finally:
        torch.set_num_threads(before)
    assert found[0] == found[1]


def test_other_rates_are_resampled_and_integers_scaled():
    pcm = (noise(9001) * 9000).astype(np.int16)
    expected = with_librosa(soxr.resample(pcm / 32768, 44100, 16000), "whisper")
    np.testing.assert_allclose(mel_spectrogram(pcm, 44100, "whisper"), expected, atol=1e-4)


def test_a_tensor_stays_on_its_device_and_in_float32_under_autocast():
    assert mel_spectrogram(torch.empty(2, 999, device="meta"), 22050, "hifigan").is_meta
    wave = torch.from_numpy(noise(999))
    with torch.autocast("cpu", torch.bfloat16):
        mel = mel_spectrogram(wave, 22050, "hifigan")
    assert torch.equal(mel, mel_spectrogram(wave, 22050, "hifigan"))


def test_waves_that_cannot_be_used_are_refused():
    with pytest.raises(DataError, match="int64"):
        mel_spectrogram(np.arange(999), 16000, "whisper")
    with pytest.raises(ConfigError, match="Resample the wave first"):
        mel_spectrogram(torch.ones(999, requires_grad=True), 8000, "whisper")
    with pytest.raises(ConfigError, match="'hifigan'"):
        mel_spectrogram(noise(999), 16000, "hifi-gan")


@pytest.mark.parametrize(
    "options",
    [{"fmax": 9000}, {"fmin": 8000}, {"hop_length": 0}, {"win_length": 2048}, {"floor": 0}],
)
def test_a_recipe_that_cannot_work_is_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        MelRecipe(16000, **options)


def test_recipes_that_make_the_same_mels_are_equal():
    spelled_out = MelRecipe(np.int64(22050), win_length=1024, fmax=11025, padding=384)
    assert {spelled_out} == {MelRecipe.preset("bigvgan-22k")}
    assert str(spelled_out) == "bigvgan-22k"
    assert dataclasses.replace(MelRecipe(16000), sample_rate=22050) == spelled_out


@pytest.mark.parametrize("name", [*PRESETS, MelRecipe(8000, n_fft=90, hop_length=7, power=1.5)])
@pytest.mark.parametrize("samples", [1, 300, 30_000])
def test_the_kernels_give_the_values_of_the_path_that_has_gradients(name, samples):
    recipe = MelRecipe.preset(name) if isinstance(name, str) else name
    waves = torch.randn(2, samples, generator=torch.Generator().manual_seed(0)) / 2
    ours = mel_spectrogram(waves, recipe.sample_rate, recipe)
    with_gradients = mel_spectrogram(waves.requires_grad_(), recipe.sample_rate, recipe)
    torch.testing.assert_close(ours, with_gradients.detach(), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore")
def test_vmap_and_graph_capture_still_see_the_computation():
    def mel(wave):
        return mel_spectrogram(wave, 22_050, "hifigan")

    waves = torch.randn(2, 3000, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(torch.vmap(mel)(waves), mel(waves), atol=1e-4, rtol=0)
    torch.testing.assert_close(make_fx(mel)(waves[0])(waves[1]), mel(waves[1]), atol=1e-4, rtol=0)
