"""The files that a manifest's rows name, and reading them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt

from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.mel import npy, sound_files
from torchdata_kit.mel.audio import Wave
from torchdata_kit.mel.recipes import MelRecipe
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import read, read_up_to
from torchdata_kit.storage.requests import MissingBucketError, concurrently

R = TypeVar("R")

SAMPLE_CLIPS = 16
"""How many clips are looked at to learn what is usual."""


class Clip(NamedTuple):
    """A ``.npy`` file, a sound file, or a segment of one. The first place that exists has it."""

    places: tuple[Location, ...]
    is_audio: bool = False
    segment: tuple[float, float] | None = None

    def __str__(self) -> str:
        name = str(self.places[0]) if self.places else "A row without a path"
        return f"{name} from {self.segment[0]:g} s" if self.segment else name


@dataclass(frozen=True)
class ClipReader:
    """Reads clips, remote ones together. A bad clip gives a ``DataError`` in its place."""

    recipe: MelRecipe | None
    bands: int | None = None

    def read(self, clips: Sequence[Clip]) -> list[npt.NDArray[Any] | DataError]:
        """Each clip's mel ``[n_mels, T]``, or its wave ``[N]`` at the recipe's rate."""
        return _read_each(clips, self._read)

    def shapes(self, clips: Sequence[Clip]) -> list[tuple[int, int] | DataError]:
        """Each clip's ``(n_mels, T)``, going by its header."""
        return _read_each(clips, self._shape)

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
            return sound_files.read_wave(place, clip.segment, self.required_recipe().sample_rate)
        return self.checked(npy.parse_mel(read(place)))

    def _shape(self, clip: Clip, place: Location) -> tuple[int, int]:
        if clip.is_audio:
            recipe = self.required_recipe()
            samples = sound_files.count_samples(place, clip.segment, recipe.sample_rate)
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


def _read_each(clips: Sequence[Clip], reader: Callable[[Clip, Location], R]) -> list[R | DataError]:
    if all(clip.places[0].is_local for clip in clips if clip.places):
        return [_attempt(reader, clip) for clip in clips]
    return concurrently(partial(_attempt, reader), clips)


def _attempt(reader: Callable[[Clip, Location], R], clip: Clip) -> R | DataError:
    for place in clip.places:
        try:
            return reader(clip, place)
        except MissingBucketError:
            raise
        except FileNotFoundError:
            continue
        except DataError as error:
            is_named = str(error).startswith(str(place))
            return error if is_named else DataError(f"{place}: {error}")
    if not clip.places:
        return DataError("The row has no path.")
    also = "".join(f", and so is {place}" for place in clip.places[1:])
    return DataError(
        f"{clip.places[0]}: the file is missing{also}. If the files were moved, pass path_map."
    )
