"""Load the files that a manifest names: ``.npy`` files as mels, and sound files as waves."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchdata_kit.audio import decoding
from torchdata_kit.audio.clips import Clip, read_clips
from torchdata_kit.corpora.listing import SAMPLE_CLIPS, sample_of
from torchdata_kit.corpora.paths import ClipPaths
from torchdata_kit.errors import DataError
from torchdata_kit.mel import npy
from torchdata_kit.mel.expectation import MelExpectation
from torchdata_kit.mel.recipes import MelRecipe
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import read, read_up_to


@dataclass(frozen=True)
class MelFiles:
    """A ``Loader`` that gives a ``mel`` ``[n_mels, T]``, or ``audio`` at the recipe's rate."""

    expectation: MelExpectation

    @staticmethod
    def of(clips: ClipPaths, recipe: MelRecipe | None) -> "MelFiles":
        """A loader that knows how many bands to expect, whichever rows it is then asked for."""
        shapes: list[tuple[int, ...]] = []
        for count in () if recipe else (SAMPLE_CLIPS**power for power in (1, 2, 3)):
            sample = clips.at(sample_of(len(clips.homes), count))
            shapes = MelFiles(MelExpectation(None)).readable_shapes(sample)
            if shapes or count > len(clips.homes):
                break
        return MelFiles(MelExpectation.of(recipe, shapes))

    def load(self, clips: Sequence[Clip]) -> list[Arrays | DataError]:
        return read_clips(clips, self._load)

    def files(self, clip: Clip) -> Iterable[Location]:
        return clip.places

    def name(self, clip: Clip) -> str:
        return str(clip)

    def shapes(self, clips: Sequence[Clip]) -> list[tuple[int, int] | DataError]:
        """Each clip's ``(n_mels, T)``, going by its header."""
        return read_clips(clips, self._shape)

    def readable_shapes(self, clips: Sequence[Clip]) -> list[tuple[int, ...]]:
        """The shapes of those clips whose header can be read."""
        return [shape for shape in self.shapes(clips) if not isinstance(shape, DataError)]

    def _load(self, clip: Clip, place: Location) -> Arrays:
        if clip.is_audio:
            rate = self.expectation.required_recipe().sample_rate
            return {"audio": decoding.read_wave(place, clip.segment, rate)}
        return {"mel": self.expectation.checked(npy.parse_mel(read(place)))}

    def _shape(self, clip: Clip, place: Location) -> tuple[int, int]:
        if clip.is_audio:
            recipe = self.expectation.required_recipe()
            samples = decoding.count_samples(place, clip.segment, recipe.sample_rate)
            return recipe.n_mels, recipe.frames(samples)
        shape = npy.parse_header(read_up_to(place, 0, npy.HEADER_BYTES)).shape
        self.expectation.check_bands(shape)
        return shape
