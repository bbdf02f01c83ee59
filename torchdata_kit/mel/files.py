"""Load the files that a manifest names: ``.npy`` files as mels, and sound files as waves."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchdata_kit.audio import decoding
from torchdata_kit.audio.clips import Clip
from torchdata_kit.audio.waves import check_size
from torchdata_kit.corpora.listing import SAMPLE_CLIPS, sample_of
from torchdata_kit.corpora.parts import Place
from torchdata_kit.corpora.places import CorpusClips, files_of, read_places
from torchdata_kit.errors import DataError
from torchdata_kit.mel import npy
from torchdata_kit.mel.expectation import MelExpectation
from torchdata_kit.mel.recipes import MelRecipe
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.pack.tasks import AudioArrays
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import read, read_up_to


@dataclass(frozen=True)
class MelFiles:
    """A ``Loader`` that gives a ``mel`` ``[n_mels, T]``, or ``audio`` at the recipe's rate."""

    expectation: MelExpectation

    @staticmethod
    def of(clips: CorpusClips, recipe: MelRecipe | None) -> "MelFiles":
        """A loader that knows how many bands to expect, whichever rows it is then asked for."""
        shapes: list[tuple[int, ...]] = []
        for count in () if recipe else (SAMPLE_CLIPS**power for power in (1, 2, 3)):
            sample = clips.at(sample_of(len(clips), count))
            shapes = MelFiles(MelExpectation(None)).readable_shapes(sample)
            if shapes or count > len(clips):
                break
        return MelFiles(MelExpectation.of(recipe, shapes))

    def load(self, clips: Sequence[Place]) -> list[Arrays | DataError]:
        return read_places(clips, self._load)

    def files(self, clip: Place) -> Iterable[Location]:
        return files_of(clip)

    def name(self, clip: Place) -> str:
        return str(clip)

    def shapes(self, clips: Sequence[Place]) -> list[tuple[int, int] | DataError]:
        """Each clip's ``(n_mels, T)``, going by its header."""
        return read_places(clips, self._shape)

    def readable_shapes(self, clips: Sequence[Place]) -> list[tuple[int, ...]]:
        """The shapes of those clips whose header can be read."""
        return [shape for shape in self.shapes(clips) if not isinstance(shape, DataError)]

    def _load(self, clip: Clip, place: Location) -> Arrays:
        if clip.is_audio:
            rate = self.expectation.required_recipe().sample_rate
            audio = decoding.decode(clip, place, rate)
            return AudioArrays({"audio": audio.wave}, audio.seconds, audio.warnings)
        return {"mel": self.expectation.checked(npy.parse_mel(read(place)))}

    def _shape(self, clip: Clip, place: Location) -> tuple[int, int]:
        if clip.is_audio:
            recipe = self.expectation.required_recipe()
            length = decoding.measure(clip, place)
            check_size(length.samples)
            return recipe.n_mels, recipe.frames(length.at(recipe.sample_rate))
        shape = npy.parse_header(read_up_to(place, 0, npy.HEADER_BYTES)).shape
        self.expectation.check_bands(shape)
        return shape
