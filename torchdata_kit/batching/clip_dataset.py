"""What the datasets of mels and of waves share: durations, crops, side arrays and captions."""

import contextlib
from abc import abstractmethod
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.batching.aligned import Alignment
from torchdata_kit.batching.clip_sources import CroppingReader
from torchdata_kit.batching.columns import Columns, checked_columns
from torchdata_kit.batching.crops import Crop
from torchdata_kit.batching.dataset import BatchedDataset
from torchdata_kit.batching.keys import Keys, uniforms
from torchdata_kit.batching.ragged_batch import RaggedBatch
from torchdata_kit.batching.source import FileSource
from torchdata_kit.corpora.item_columns import durations_of
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.tensors import Ints

DROPPED = "caption_dropped"

_HEADERS_FOR_A_REPR = 1000


class ClipDataset(BatchedDataset):
    """A dataset of clips with captions. After ``_use``, a subclass sets ``_alignment``."""

    _alignment: Alignment

    def __init__(
        self,
        split: str | None,
        columns: Columns,
        seed: int,
        on_error: str,
        aligned: Sequence[str],
        own_keys: Collection[str],
    ) -> None:
        super().__init__(split, columns, seed, on_error)
        self._aligned = checked_columns(aligned)[0]
        self._columns += [name for name in self._aligned if name not in self._columns]
        if taken := [name for name in self._columns if name in own_keys]:
            raise ConfigError(f"The column {taken[0]!r} has the name of one of a batch's keys.")

    def ordered_indices(self) -> Ints:
        """Indices, shortest item first: by ``duration`` if all have one, and else by frames."""
        durations = self._durations()
        return np.argsort(self.frames if durations is None else durations, kind="stable")

    @abstractmethod
    def _frame_rate(self) -> float | None:
        """How many of ``frames`` make a second, if that is known."""

    @property
    def _has_files(self) -> bool:
        return any(isinstance(source, FileSource) for source in self._selection.sources)

    def _durations(self) -> NDArray[np.float64] | None:
        durations = self._selection.gather(lambda source, rows: durations_of(source.table, rows))
        return None if np.isnan(durations).any() else durations

    def _seconds(self) -> float | None:
        if (durations := self._durations()) is not None:
            return float(durations.sum())
        is_cheap = not self._has_files or "frames" in vars(self) or len(self) <= _HEADERS_FOR_A_REPR
        if is_cheap and (rate := self._frame_rate()):
            with contextlib.suppress(DataError):
                return int(self.frames.sum()) / rate
        return None

    def _decode_only(self, crop: Crop) -> None:
        """Decode just this crop of a file, unless a transform or aligned array needs the whole."""
        reader = self._reader
        if crop.length and not (reader.functions or self._aligned):
            self._reader = CroppingReader(reader.columns, None, reader.errors, crop)


def drop_captions(
    batch: RaggedBatch, keys: Keys, dropout: float, names: Sequence[str]
) -> dict[str, list[str]]:
    """These texts of a batch, of which some captions are now ``""``. The batch notes which."""
    texts = {name: batch.columns[name] for name in names}
    dropped = (uniforms(keys, 0, 1)[:, 0] < dropout).tolist() if dropout else [False] * len(keys)
    batch.columns.setdefault(DROPPED, dropped)
    for name in texts.keys() - {"name"} if dropout else ():
        texts[name] = [
            "" if drop else text for text, drop in zip(texts[name], dropped, strict=True)
        ]
    return texts
