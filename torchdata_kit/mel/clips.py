"""The files that a manifest's rows name, and reading them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

from torchdata_kit.audio import decoding
from torchdata_kit.audio.clips import Clip, read_clips
from torchdata_kit.audio.waves import Wave
from torchdata_kit.corpora.paths import ClipPaths
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.mel import npy
from torchdata_kit.mel.recipes import MelRecipe
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import read, read_up_to

SAMPLE_CLIPS = 16
"""How many clips are looked at to learn what is usual."""


@dataclass(frozen=True)
class ClipReader:
    """Reads clips, remote ones together. A bad clip gives a ``DataError`` in its place."""

    recipe: MelRecipe | None
    bands: int | None = None

    def read(self, clips: Sequence[Clip]) -> list[npt.NDArray[Any] | DataError]:
        """Each clip's mel ``[n_mels, T]``, or its wave ``[N]`` at the recipe's rate."""
        return read_clips(clips, self._read)

    def shapes(self, clips: Sequence[Clip]) -> list[tuple[int, int] | DataError]:
        """Each clip's ``(n_mels, T)``, going by its header."""
        return read_clips(clips, self._shape)

    def fitted_to(self, sample: Sequence[Clip]) -> "ClipReader":
        """A reader that expects the recipe's number of bands, or else the sample's."""
        if self.recipe:
            return replace(self, bands=self.recipe.n_mels)
        shapes = [shape for shape in self.shapes(sample) if not isinstance(shape, DataError)]
        return replace(self, bands=npy.usual_bands(shapes))

    def checked(self, mel: npy.Mel) -> npy.Mel:
        """The mel as float16 or float32, if it has the right bands and finite values."""
        self._check_bands(mel.shape)
        return npy.checked_values(mel)

    def mel_of(self, wave: Wave) -> npy.Mel:
        """The mel of a wave that ``read`` gave."""
        # Not imported above, so that packing .npy files does not wait for torch.
        from torchdata_kit.mel.spectrogram import mel_spectrogram

        recipe = self.required_recipe()
        return mel_spectrogram(wave, recipe.sample_rate, recipe)

    def required_recipe(self) -> MelRecipe:
        """The recipe, without which audio cannot be used."""
        if self.recipe is None:
            raise ConfigError(
                'Mels are made from audio only with a recipe, such as recipe="hifigan".'
            )
        return self.recipe

    def _read(self, clip: Clip, place: Location) -> npt.NDArray[Any]:
        if clip.is_audio:
            return decoding.read_wave(place, clip.segment, self.required_recipe().sample_rate)
        return self.checked(npy.parse_mel(read(place)))

    def _shape(self, clip: Clip, place: Location) -> tuple[int, int]:
        if clip.is_audio:
            recipe = self.required_recipe()
            samples = decoding.count_samples(place, clip.segment, recipe.sample_rate)
            return recipe.n_mels, recipe.frames(samples)
        shape = npy.parse_header(read_up_to(place, 0, npy.HEADER_BYTES)).shape
        self._check_bands(shape)
        return shape

    def _check_bands(self, shape: tuple[int, ...]) -> None:
        if shape[0] != self.bands:
            whose = f"the recipe {self.recipe} has" if self.recipe else "the other items have"
            npy.check_bands(shape, self.bands, whose)


def sample_of(size: int, count: int = SAMPLE_CLIPS) -> npt.NDArray[np.int64]:
    """At most ``count`` evenly spaced numbers below ``size``."""
    return np.arange(0, size, size // count + 1)


def fitted_reader(paths: ClipPaths, recipe: MelRecipe | None) -> ClipReader:
    """A reader that knows how many bands to expect, whichever rows it is then asked for."""
    reader, count = ClipReader(recipe), SAMPLE_CLIPS
    while True:
        reader = reader.fitted_to(paths.clips(sample_of(len(paths.homes), count)))
        if reader.bands or count > min(len(paths.homes), SAMPLE_CLIPS**2):
            return reader
        count *= SAMPLE_CLIPS
