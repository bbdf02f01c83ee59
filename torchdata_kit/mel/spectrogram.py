"""Turn waves into log-mel spectrograms."""

from functools import lru_cache
from typing import Any, overload

import numpy as np
import numpy.typing as npt
import torch
from torch.nn import functional

from torchdata_kit.audio.waves import as_float, resample
from torchdata_kit.errors import ConfigError, require_int
from torchdata_kit.mel.recipes import MelRecipe, as_recipe
from torchdata_kit.tensors import like, to_numpy

# On a CPU, about this many windowed samples are transformed at a time, which stay in its cache.
_BLOCK_SAMPLES = 1 << 17


@overload
def mel_spectrogram(
    wave: torch.Tensor, sample_rate: int, recipe: MelRecipe | str
) -> torch.Tensor: ...
@overload
def mel_spectrogram(
    wave: npt.ArrayLike, sample_rate: int, recipe: MelRecipe | str
) -> npt.NDArray[np.float32]: ...
def mel_spectrogram(wave: Any, sample_rate: int, recipe: MelRecipe | str) -> Any:
    """A wave's log-mel spectrogram: ``[..., N] -> [..., n_mels, T]``, in float32.

    An array gives an array. A tensor gives a tensor on its device, and gradients flow. A wave at
    another rate than the recipe's is resampled first, on the CPU. Samples are floats around
    [-1, 1], or int16 or int32 at their full scale.
    """
    recipe = as_recipe(recipe)
    sample_rate = require_int("sample_rate", sample_rate, 1)
    is_tensor = isinstance(wave, torch.Tensor)
    if is_tensor and wave.is_floating_point() and wave.ndim and sample_rate == recipe.sample_rate:
        return _log_mel(wave.float(), recipe)
    if is_tensor and wave.requires_grad and torch.is_grad_enabled():
        raise ConfigError(
            f"Gradients cannot flow through resampling from {sample_rate} to "
            f"{recipe.sample_rate} Hz. Resample the wave first, or detach it."
        )
    samples = resample(as_float(to_numpy(wave)), sample_rate, recipe.sample_rate)
    mel = _log_mel(like(samples, wave if is_tensor else torch.empty(0, device="cpu")), recipe)
    return mel if is_tensor else mel.numpy()


def _log_mel(wave: torch.Tensor, recipe: MelRecipe) -> torch.Tensor:
    *lead, samples = wave.shape
    count = recipe.frames(samples)
    if 0 in lead:
        return wave.new_empty(*lead, recipe.n_mels, count)
    wave = wave.reshape(int(np.prod(lead)), samples)
    if recipe.clip:
        wave = wave.clamp(-1, 1)
    if samples < recipe._fewest_samples:
        wave = functional.pad(wave, (0, recipe._fewest_samples - samples))
    frames = _reflect(wave, recipe._explicit("padding")).unfold(-1, recipe.n_fft, recipe.hop_length)

    step = max(_BLOCK_SAMPLES // (recipe.n_fft * len(wave)), 32) if wave.is_cpu else count
    constants = _constants(recipe, wave.device)
    blocks = [_bands(block, recipe, *constants) for block in frames[:, :count].split(step, 1)]
    mel = torch.cat(blocks, -1).clamp(min=recipe.floor)
    mel = mel.log() if recipe.log == "ln" else mel.log10()
    if recipe.whisper_scaling:
        mel = (torch.maximum(mel, mel.amax((1, 2), keepdim=True) - 8) + 4) / 4
    return mel.reshape(*lead, recipe.n_mels, count).contiguous()


def _reflect(wave: torch.Tensor, padding: int) -> torch.Tensor:
    """``[B, N] -> [B, N + 2 * padding]``. Unlike in torch, the wave may be shorter than that."""
    samples = wave.shape[-1]
    if padding < samples:
        before, after = wave[:, 1 : padding + 1], wave[:, samples - padding - 1 : -1]
        return torch.cat([before.flip(-1), wave, after.flip(-1)], -1)
    return wave[:, like(np.pad(np.arange(samples), padding, "reflect"), wave)]


def _bands(
    frames: torch.Tensor,
    recipe: MelRecipe,
    window: torch.Tensor,
    bins: torch.Tensor,
    starts: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    """``[B, T, n_fft] -> [B, n_mels, T]``, before the logarithm."""
    spectrum = torch.fft.rfft(frames * window)
    if recipe.epsilon == 0 and spectrum.requires_grad:  # The root has no gradient at silence.
        energy = spectrum.abs() ** recipe.power
    else:
        energy = spectrum.real.square() + spectrum.imag.square() + recipe.epsilon
        energy = energy ** (recipe.power / 2)
    # Each band is a short weighted sum of bins. A matrix product would be no faster, and its
    # last bits would vary with the number of threads, and so between a pack and its files.
    by_bin = energy.flatten(0, 1).T.contiguous()
    bands = functional.embedding_bag(bins, by_bin, starts, mode="sum", per_sample_weights=weights)
    return bands.view(recipe.n_mels, *frames.shape[:2]).transpose(0, 1)


@lru_cache(maxsize=32)
def _constants(recipe: MelRecipe, device: torch.device) -> tuple[torch.Tensor, ...]:
    """The window; and of the filterbank, the bins used, where each band starts, and the weights."""
    length = recipe._explicit("win_length")
    left = (recipe.n_fft - length) // 2
    filterbank = recipe.filterbank()
    bands, bins = np.nonzero(filterbank)
    arrays = bins.copy(), np.searchsorted(bands, np.arange(recipe.n_mels)), filterbank[bands, bins]
    with torch.inference_mode(False):  # Or a later call with gradients could not use them.
        window = torch.hann_window(length, dtype=torch.float32, device=device)
        window = functional.pad(window, (left, recipe.n_fft - length - left))
        return window, *(torch.from_numpy(array).to(device) for array in arrays)
