"""Batches of mel spectrograms with their captions."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torchdata_kit.batching.aligned import Alignment
from torchdata_kit.batching.batch import BatchCollate, Item
from torchdata_kit.batching.collate import LengthCollate, PadCollate, TileCollate
from torchdata_kit.batching.columns import Columns, OwnCollates, checked_columns
from torchdata_kit.batching.dataset import BatchedDataset, Built
from torchdata_kit.batching.keys import Keys, uniforms
from torchdata_kit.batching.padding import collate_crops
from torchdata_kit.batching.ragged_batch import RaggedBatch
from torchdata_kit.batching.source import FileSource
from torchdata_kit.batching.transforms import Transform, check_function
from torchdata_kit.corpora.identify import as_sources
from torchdata_kit.corpora.item_columns import TEXTS, durations_of
from torchdata_kit.corpora.paths import PathMap, checked_path_map
from torchdata_kit.errors import ConfigError, DataError, require_choice, require_int, require_number
from torchdata_kit.mel.expectation import MelExpectation
from torchdata_kit.mel.recipes import MelRecipe, as_recipe
from torchdata_kit.mel.sources import MelSource, Opener
from torchdata_kit.mel.transforms import MelFunctions
from torchdata_kit.pack.ragged import Ragged
from torchdata_kit.pack.store import checked_cache
from torchdata_kit.storage.cache import Cache
from torchdata_kit.storage.location import StorageOptions
from torchdata_kit.tensors import Ints, loads_safely

DROPPED = "caption_dropped"

# Silence in Make-An-Audio's mels, for files whose recipe nobody named.
_USUAL_SILENCE = -5.0
_HEADERS_FOR_A_REPR = 1000


@loads_safely
@dataclass(frozen=True)
class MelCollate(BatchCollate):
    """Items become ``{"mel": [B, n_mels, W], "mel_lens": [B]}`` and lists of their strings."""

    mels: LengthCollate
    columns: OwnCollates = ()

    _keys = ("mel", *TEXTS)

    def _join(self, items: list[Item]) -> dict[str, Any]:
        mel, lengths = self.mels._with_lengths([item["mel"] for item in items], torch.float32)
        texts = {key: [item[key] for item in items] for key in TEXTS if key in items[0]}
        return {"mel": mel, "mel_lens": torch.from_numpy(np.array(lengths, np.int64)), **texts}


class MelSpecDataset(BatchedDataset):
    """Mel spectrograms with captions, from a pack, from ``.npy`` files or from audio.

    ``dataset[i]`` is ``{"mel": float32 [n_mels, T], "caption", "struct_caption", "name"}``.

    Args:
        source: a pack, a manifest, a folder of ``*.tsv`` manifests, a DataFrame, or a list of
            these. With ``recipe``, also a folder of audio files or LJSpeech's ``metadata.csv``.
        split: ``None`` is every row. Without a ``split`` column, ``"validation"`` is the first
            ``valid_size`` rows, and ``"train"`` is the rest, less the validation clips.
        recipe: a ``MelRecipe`` or a preset's name. Rows with an ``audio_path`` then use that.
        collate: a ``PadCollate`` or ``TileCollate``. The default pads with silence.
        max_frames: longer items are cut, from their ``"start"`` or at ``"random"`` (``crop``).
        caption_dropout: the chance that both captions become ``""``.
        path_map: moves prefixes of a manifest's paths: ``{"/old": "/new"}``.
        columns: columns, or further arrays of a pack, to add to items and batches. A mapping gives
            each its own collate. ``caption_dropped`` says which captions were dropped.
        transform: ``transform(record, rng)`` returns the record, with its ``mel`` or ``audio``.
        seed: with the epoch and an item's position, it decides the item's crop and dropout.
        on_error: ``"skip"`` leaves a bad item out of its batch, and logs it.
        cache: where a remote pack's shards are kept.
        verify: compare each item of a pack with its CRC-32, every time that it is read.
        aligned: further arrays whose last axis is time, which are cropped with the mel.
    """

    def __init__(
        self,
        source: Any,
        split: str | None = None,
        *,
        recipe: MelRecipe | str | None = None,
        collate: PadCollate | TileCollate | None = None,
        max_frames: int | None = None,
        crop: str = "start",
        caption_dropout: float = 0.0,
        valid_size: int = 100,
        path_map: PathMap = None,
        columns: Columns = (),
        transform: Transform | None = None,
        seed: int = 0,
        on_error: str = "raise",
        cache: Cache | None = None,
        storage_options: StorageOptions = None,
        verify: bool = False,
        aligned: Sequence[str] = (),
    ) -> None:
        super().__init__(split, columns, seed, on_error)
        check_function("transform", transform, "record")
        aligned = checked_columns(aligned)[0]
        self._columns += [name for name in aligned if name not in self._columns]
        if collate is not None and not (
            isinstance(collate, LengthCollate) and collate.axis in (-1, 1)
        ):
            raise ConfigError(
                f"collate must be a PadCollate() or TileCollate() along time, but is {collate!r}."
            )
        if taken := {"mel", "mel_lens", "audio"}.intersection(self._columns):
            raise ConfigError(f"The column {taken.pop()!r} has the name of one of a batch's keys.")
        self._max_frames = None if max_frames is None else require_int("max_frames", max_frames, 1)
        self._crops_at_random = require_choice("crop", crop, ("start", "random")) == "random"
        self._dropout = require_number("caption_dropout", caption_dropout, 0, 1)
        checked_path_map(path_map)
        opener = Opener(
            split=self._split or None,
            valid_size=require_int("valid_size", valid_size, 0),
            recipe=None if recipe is None else as_recipe(recipe),
            path_map=path_map,
            on_error=on_error,
            cache=checked_cache(cache),
            options=storage_options,
            verify=verify,
        )
        sources = list(map(opener.open, as_sources(source)))
        self._recipe = _shared_recipe(sources)
        _check_bands(sources)
        functions = MelFunctions(transform, MelExpectation(self._recipe))
        self._use(sources, None if transform is None else functions, TEXTS, [DROPPED])
        hop = self._recipe.hop_length if self._recipe else None
        self._alignment = Alignment.of(aligned, sources, hop)
        silence = self._recipe.silence if self._recipe else _USUAL_SILENCE
        self._mels: LengthCollate = collate or PadCollate(silence)
        self._mels._check([], torch.float32)
        self.collate = MelCollate(self._mels, self._own_collates)
        self._load_kernels(any(isinstance(source, FileSource) for source in sources))

    @property
    def recipe(self) -> MelRecipe | None:
        """How the mels were made, if that was given or a pack remembers it."""
        return self._recipe

    def ordered_indices(self) -> Ints:
        """Indices, shortest item first: by ``duration`` if all have one, and else by frames."""
        durations = self._durations()
        return np.argsort(self.frames if durations is None else durations, kind="stable")

    def _durations(self) -> NDArray[np.float64] | None:
        durations = self._selection.gather(lambda source, rows: durations_of(source.table, rows))
        return None if np.isnan(durations).any() else durations

    def _widths(self, frames: Ints) -> Ints:
        return self._mels.width(np.minimum(frames, self._max_frames or frames))

    def _seconds(self) -> float | None:
        if (durations := self._durations()) is not None:
            return float(durations.sum())
        is_loose = any(isinstance(source, FileSource) for source in self._selection.sources)
        if self._recipe and (
            not is_loose or "frames" in vars(self) or len(self) <= _HEADERS_FOR_A_REPR
        ):
            with contextlib.suppress(DataError):
                return int(self.frames.sum()) / self._recipe.frame_rate
        return None

    def _load_kernels(self, has_files: bool) -> None:
        """Run each kernel on made-up data now, or else every worker would compile for itself."""
        frame = Ragged.of([np.zeros((1, 1), np.float32)], "C")
        collate_crops(self._mels, frame, np.zeros(1, np.int64), frame.lengths)
        uniforms(np.zeros(1, np.uint64), 0, 1)
        if self._recipe and has_files:
            MelExpectation(self._recipe).with_mel({"audio": np.zeros(1, np.float32)})

    def _random_settings(self) -> object:
        return self._max_frames, self._crops_at_random, self._dropout

    def _build(self, batch: RaggedBatch, keys: Keys) -> Built:
        return self._build_with(batch, keys, self._max_frames, self._dropout)

    def _build_with(
        self, batch: RaggedBatch, keys: Keys, max_frames: int | None, dropout: float
    ) -> Built:
        # An item's first random number decides its dropout, and the second where it is cropped.
        mels, texts = batch.arrays["mel"], drop_captions(batch, keys, dropout)
        lengths = np.minimum(mels.lengths, max_frames) if max_frames else mels.lengths
        starts = np.zeros(len(keys), np.int64)
        if self._crops_at_random:
            starts[:] = uniforms(keys, 1, 1)[:, 0] * (mels.lengths - lengths + 1)
        if self._alignment.rates:
            starts = self._alignment.crop(batch.columns, mels.lengths, starts, lengths)

        def items() -> list[Item]:
            # Each is a copy, so that keeping an item keeps no file and no batch.
            crops = (m[:, a : a + n] for m, a, n in zip(mels.views(), starts, lengths, strict=True))
            return [
                {"mel": torch.from_numpy(np.array(crop, np.float32, order="C"))}
                | {name: values[place] for name, values in texts.items()}
                for place, crop in enumerate(crops)
            ]

        mel, mel_lens = collate_crops(self._mels, mels, starts, lengths)
        return {"mel": mel, "mel_lens": mel_lens, **texts}, items


def drop_captions(batch: RaggedBatch, keys: Keys, dropout: float) -> dict[str, list[str]]:
    """A batch's three texts, of which some captions are now ``""``. The batch notes which."""
    texts = {name: batch.columns[name] for name in TEXTS}
    dropped = (uniforms(keys, 0, 1)[:, 0] < dropout).tolist() if dropout else [False] * len(keys)
    batch.columns.setdefault(DROPPED, dropped)
    for name in ("caption", "struct_caption") if dropout else ():
        texts[name] = [
            "" if drop else text for text, drop in zip(texts[name], dropped, strict=True)
        ]
    return texts


def _check_bands(sources: Sequence[MelSource]) -> None:
    for first, second in pairwise(sources):
        if first.bands and second.bands and first.bands != second.bands:
            raise DataError(
                f"{first.name} has mels of {first.bands} bands, but {second.name} of "
                f"{second.bands}. Make them with one recipe."
            )


def _shared_recipe(sources: Sequence[MelSource]) -> MelRecipe | None:
    known = [source for source in sources if source.recipe]
    for source in known:
        if source.recipe != known[0].recipe:
            raise ConfigError(
                f"{known[0].name} was made with the recipe {known[0].recipe}, but {source.name} "
                f"with {source.recipe}. Pack them with the same one."
            )
    return known[0].recipe if known else None
