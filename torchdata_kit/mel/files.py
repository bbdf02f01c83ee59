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
        return read_places(clips, self.whole)

    def files(self, clip: Place) -> Iterable[Location]:
        return files_of(clip)

    def name(self, clip: Place) -> str:
        return str(clip)

    def readable_shapes(self, clips: Sequence[Place]) -> list[tuple[int, ...]]:
        """The shapes of those clips whose header can be read."""
        return [
            shape for shape in read_places(clips, self._shape) if not isinstance(shape, DataError)
        ]

    def steps(self, clip: Clip, place: Location) -> int:
        """A clip's frames, going by its header."""
        return self._shape(clip, place)[1]

    def whole(self, clip: Clip, place: Location) -> Arrays:
        """A clip's ``mel`` or ``audio``."""
        if clip.is_audio:
            rate = self.expectation.required_recipe().sample_rate
            audio = decoding.decode(clip, place, rate)
            return AudioArrays({"audio": audio.wave}, audio.seconds, audio.warnings)
        return {"mel": self.expectation.checked(npy.parse_mel(read(place)))}

    def crop(self, clip: Clip, place: Location, start: int, length: int) -> Arrays | None:
        """These frames of a sound file's mel, from little more than the samples under them.

        A piece of the wave is reflected at its ends as the whole is. So it gets a margin, whose
        frames are thrown away. Where the file itself ends, the two reflections are the same.
        """
        if not clip.is_audio:
            return None
        recipe = self.expectation.required_recipe()
        hop, padding = recipe.hop_length, recipe._explicit("padding")
        margin = (recipe.n_fft + 2 * padding) // hop + 1
        first, last = max(start - margin, 0), start + length + margin
        audio = decoding.decode_crop(clip, place, recipe.sample_rate, first * hop, last * hop)
        if not len(audio) or first + recipe.frames(len(audio)) < start + length:
            return None  # The file is damaged, and shorter than its header says.
        mel = self.expectation.with_mel({"audio": audio})["mel"]
        return {"mel": mel[:, start - first : start - first + length]}

    def _shape(self, clip: Clip, place: Location) -> tuple[int, int]:
        if clip.is_audio:
            recipe = self.expectation.required_recipe()
            length = decoding.measure(clip, place)
            check_size(length.samples)
            return recipe.n_mels, recipe.frames(length.at(recipe.sample_rate))
        shape = npy.parse_header(read_up_to(place, 0, npy.HEADER_BYTES)).shape
        self.expectation.check_bands(shape)
        return shape
