"""What the mels of one source must be like, and how they are made where it has audio."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchdata_kit.errors import ConfigError
from torchdata_kit.mel import npy
from torchdata_kit.mel.recipes import MelRecipe


@dataclass(frozen=True)
class MelExpectation:
    """A source's recipe and its number of bands. Either may be unknown."""

    recipe: MelRecipe | None
    bands: int | None = None

    @staticmethod
    def of(recipe: MelRecipe | None, sample_shapes: list[tuple[int, ...]]) -> "MelExpectation":
        """Expect the bands of the recipe, or without one, those that are usual in a sample."""
        return MelExpectation(recipe, recipe.n_mels if recipe else npy.usual_bands(sample_shapes))

    def checked(self, mel: npy.Mel) -> npy.Mel:
        """The mel as float16 or float32, if it has the right bands and finite values."""
        self.check_bands(mel.shape)
        return npy.checked_values(mel)

    def check_bands(self, shape: tuple[int, ...]) -> None:
        """Raise a ``DataError`` if a mel of this shape has another number of bands."""
        if shape[0] != self.bands:
            whose = f"the recipe {self.recipe} has" if self.recipe else "the other items have"
            npy.check_bands(shape, self.bands, whose)

    def with_mel(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record, with a mel made from its ``audio`` if it has none of its own."""
        if not has_audio(record):
            return record
        # It is not imported above, so that packing .npy files does not wait for torch.
        from torchdata_kit.mel.spectrogram import mel_spectrogram

        recipe = self.required_recipe()
        return record | {"mel": mel_spectrogram(record["audio"], recipe.sample_rate, recipe)}

    def required_recipe(self) -> MelRecipe:
        """The recipe, without which audio cannot be used."""
        if self.recipe is None:
            raise ConfigError(
                'Mels are made from audio only with a recipe, such as recipe="hifigan".'
            )
        return self.recipe


def has_audio(record: Mapping[str, Any]) -> bool:
    """Whether a record has audio and no mel yet. A manifest may have a column named ``mel``."""
    return type(record.get("mel")) is not np.ndarray
