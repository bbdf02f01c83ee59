"""The steps of a mel spectrogram before and after its FFT, each in one pass over a few frames."""

import numpy as np

from torchdata_kit.batching.compiling import inner_kernel, kernel
from torchdata_kit.batching.copying import Floats, fill
from torchdata_kit.tensors import Ints

Filterbank = tuple[Ints, Ints, Floats]
"""The band, the bin and the weight of each entry of a filterbank that is not 0."""

# The bands of this many frames are summed together, in a few vector instructions.
_TILE = 32


@kernel
def window_frames(wave: Floats, start: int, hop: int, window: Floats, frames: Floats) -> None:
    """Fill ``frames`` ``[T, n_fft]`` with windowed frames, of which the first begins at ``start``.

    Beyond its ends, the wave is mirrored: ``3 2 | 1 2 3 | 2 1``.
    """
    size, period = len(window), max(2 * len(wave) - 2, 1)
    for frame in range(len(frames)):
        begin, out = start + frame * hop, frames[frame]
        if 0 <= begin <= len(wave) - size:
            samples = wave[begin:]
            for sample in range(size):
                out[sample] = samples[sample] * window[sample]
        else:
            for sample in range(size):
                place = (begin + sample) % period
                out[sample] = wave[min(place, period - place)] * window[sample]


@inner_kernel
def _energies(spectrum: Floats, epsilon: np.float32, power: float, out: Floats) -> None:
    """``(re² + im² + epsilon) ** (power / 2)`` of a spectrum of pairs ``re, im``."""
    for bin in range(len(out)):
        real, imaginary = spectrum[2 * bin], spectrum[2 * bin + 1]
        energy = real * real + imaginary * imaginary + epsilon
        out[bin] = np.sqrt(energy) if power == 1 else energy
    if power != 1 and power != 2:
        for bin in range(len(out)):
            out[bin] **= np.float32(power / 2)


@inner_kernel
def _add_weighted(filterbank: Filterbank, by_bin: Floats, sums: Floats) -> None:
    """Add ``filterbank @ by_bin`` to ``sums``, in an order that no number of threads changes."""
    bands, bins, weights = filterbank
    for entry in range(len(weights)):
        band, energies, weight = sums[bands[entry]], by_bin[bins[entry]], weights[entry]
        for frame in range(len(band)):
            band[frame] += weight * energies[frame]


@kernel
def sum_bands(
    spectra: Floats, epsilon: np.float32, power: float, filterbank: Filterbank, mel: Floats, at: int
) -> None:
    """Write the bands of ``spectra`` ``[T, 2 * bins]`` into ``mel[:, at : at + T]``."""
    used = 0
    for bin in filterbank[1]:
        used = max(used, bin + 1)
    energies, by_bin = np.empty(used, np.float32), np.zeros((used, _TILE), np.float32)
    sums = np.empty((len(mel), _TILE), np.float32)
    for first in range(0, len(spectra), _TILE):
        count = min(_TILE, len(spectra) - first)
        for frame in range(count):
            _energies(spectra[first + frame], epsilon, power, energies)
            for bin in range(used):
                by_bin[bin, frame] = energies[bin]
        fill(sums.reshape(-1), 0)
        _add_weighted(filterbank, by_bin, sums)
        for band in range(len(mel)):
            for frame in range(count):
                mel[band, at + first + frame] = sums[band, frame]
