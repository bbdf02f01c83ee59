"""The sources of mels and of waves: one split of a pack, or of a corpus's loose clips."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.audio.clips import Clip
from torchdata_kit.batching.crops import Crop
from torchdata_kit.batching.keys import Keys
from torchdata_kit.batching.ragged_batch import RaggedBatch
from torchdata_kit.batching.reading import BatchReader
from torchdata_kit.batching.source import FileSource, Source
from torchdata_kit.corpora.audio_corpus import open_manifest
from torchdata_kit.corpora.identify import as_manifest, identify
from torchdata_kit.corpora.listing import in_batches
from torchdata_kit.corpora.manifests import Manifest
from torchdata_kit.corpora.parts import StreamedClip
from torchdata_kit.corpora.paths import PathMap, checked_path_map
from torchdata_kit.corpora.places import files_of, read_places
from torchdata_kit.corpora.splits import LEAK, pack_split_rows
from torchdata_kit.errors import DataError, require_int, with_advice
from torchdata_kit.pack.index import PackIndex, take_rows
from torchdata_kit.pack.opening import open_pack
from torchdata_kit.pack.shards import Arrays
from torchdata_kit.pack.store import ShardStore, checked_cache
from torchdata_kit.storage.cache import Cache
from torchdata_kit.storage.location import Location, StorageOptions
from torchdata_kit.storage.requests import concurrently
from torchdata_kit.tensors import Ints, compact

Opened = TypeVar("Opened", bound=Source)


@dataclass(frozen=True)
class OpenSettings:
    """The dataset's settings that decide how a source is opened."""

    split: str | None = None
    valid_size: int = 0
    path_map: PathMap = None
    on_error: str = "raise"
    cache: Cache | None = None
    options: StorageOptions = None
    verify: bool = False

    def __post_init__(self) -> None:
        checked_path_map(self.path_map)
        object.__setattr__(self, "valid_size", require_int("valid_size", self.valid_size, 0))
        object.__setattr__(self, "cache", checked_cache(self.cache))


class Opener(ABC, Generic[Opened]):
    """Opens one split of a source. A subclass says what its packs and its corpora become.

    Attributes:
        array: the array that its packs must have.
        reads_audio: false if only stored mels can be used.
    """

    array: str
    reads_audio = True

    def __init__(self, settings: OpenSettings) -> None:
        self.settings = settings

    def open(self, source: Any) -> Opened:
        """One split of a source."""
        settings = self.settings
        form, source = identify(source, settings.options)
        if form == "pack":
            return self.open_pack(source, open_pack(source, settings.cache))
        manifest = open_manifest(
            as_manifest(form, source),
            settings.path_map,
            settings.options,
            skips=settings.on_error == "skip",
            reads_audio=self.reads_audio,
        )
        rows, positions, leaks = manifest.split_rows(settings.split, settings.valid_size)
        opened = self._from_manifest(manifest, rows, positions)
        opened.remove(LEAK, leaks)
        return opened

    def open_pack(self, folder: Location, index: PackIndex) -> Opened:
        """One split of a pack whose index has been read."""
        settings = self.settings
        self._check_pack(folder, index)
        rows, positions, leaks = pack_split_rows(
            index, self.array, settings.split, settings.valid_size, folder
        )
        store = ShardStore(folder, index.header, settings.cache, settings.verify)
        opened = self._from_pack(folder, index, rows, store)
        opened.positions = compact(positions)
        opened.remove(LEAK, leaks)
        return opened

    @abstractmethod
    def _check_pack(self, folder: Location, index: PackIndex) -> None:
        """Refuse a pack of another kind."""

    @abstractmethod
    def _from_pack(
        self, folder: Location, index: PackIndex, rows: Ints, store: ShardStore
    ) -> Opened:
        """The source of these rows of a pack."""

    @abstractmethod
    def _from_manifest(self, manifest: Manifest, rows: Ints, positions: Ints) -> Opened:
        """The source of these rows of a corpus."""


class ClipFiles(Protocol):
    """Reads one clip from one of its places. Its steps are a mel's frames or a wave's samples."""

    def steps(self, clip: Clip, place: Location) -> int:
        """How many steps the clip has at most, going by its header."""

    def whole(self, clip: Clip, place: Location) -> Arrays:
        """The clip's arrays."""

    def crop(self, clip: Clip, place: Location, start: int, length: int) -> Arrays | None:
        """Only these steps, or ``None`` if they cannot be had without reading the whole."""


class ManifestSource(FileSource):
    """Rows of a manifest. No clip is touched until it is needed."""

    _cropping: tuple[Crop, Keys] | None = None

    def __init__(self, manifest: Manifest, rows: Ints, positions: Ints, on_error: str) -> None:
        super().__init__(manifest.where, take_rows(manifest.rows, rows), positions)
        self._clips, self._path_rows = manifest.clips, compact(rows)
        self._skips = on_error == "skip"
        self._frames = np.zeros(len(rows), np.int32)

    @property
    @abstractmethod
    def _files(self) -> ClipFiles:
        """What reads its clips."""

    def frames(self, rows: Ints) -> NDArray[Any]:
        unread = rows[self._frames[rows] == 0]
        firsts, numbers = self._clips.distinct(self._path_rows[unread])
        frames: list[int] = []
        for clips in in_batches(self._clips, firsts):
            for steps in read_places(clips, self._files.steps):
                if isinstance(steps, DataError) and not self._skips:
                    row = unread[np.argmax(numbers == len(frames))]
                    raise with_advice(f"{self.describe(row)}: {steps}")
                # A bad item takes no room, as it will be left out of its batch.
                frames.append(1 if isinstance(steps, DataError) else steps)
        self._frames[unread] = np.array(frames, np.int32)[numbers]
        return self._frames[rows]

    def cropping(self, crop: Crop, keys: Keys) -> "ManifestSource":
        """This source for one batch with these keys, of which it may read just the crops."""
        source = copy.copy(self)
        source._cropping = crop, keys
        return source

    def _load(self, rows: Ints) -> Sequence[Arrays | DataError]:
        places, files = self._clips.at(self._path_rows[rows]), self._files
        # A stream is quick only if all of a batch's clips are taken from it in one pass.
        if not self._cropping or any(isinstance(place, StreamedClip) for place in places):
            return read_places(places, files.whole)
        crop, keys = self._cropping

        def load(item: int) -> Arrays | DataError:
            def read(clip: Clip, place: Location) -> Arrays:
                if not (steps := self._frames[rows[item]]):
                    steps = self._frames[rows[item]] = files.steps(clip, place)
                (start,), (length,) = crop.of(np.array([steps], np.int64), keys[item : item + 1])
                part = files.crop(clip, place, int(start), int(length)) if length < steps else None
                return part or files.whole(clip, place)

            return read_places([places[item]], read)[0]

        is_local = all(file.is_local for place in places for file in files_of(place))
        items = range(len(rows))
        return list(map(load, items)) if is_local else concurrently(load, items)


@dataclass(frozen=True)
class CroppingReader(BatchReader):
    """Reads only the crop of a long sound file, where that is all that the dataset will use."""

    crop: Crop

    def _read(self, source: Source, rows: Ints, keys: Keys) -> RaggedBatch:
        if isinstance(source, ManifestSource):
            source = source.cropping(self.crop, keys)
        return super()._read(source, rows, keys)
