"""A user's ``transform``, on records of a mel or of audio."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.audio.waves import as_float, check_samples
from torchdata_kit.batching.ragged_batch import Record
from torchdata_kit.batching.transforms import LongerItemError, RecordFunctions
from torchdata_kit.corpora.item_columns import TEXTS
from torchdata_kit.errors import ConfigError, DataError
from torchdata_kit.mel import npy
from torchdata_kit.mel.expectation import MelExpectation, has_audio
from torchdata_kit.pack.shards import checked_arrays


@dataclass(frozen=True)
class MelFunctions(RecordFunctions):
    """The transform sees an item's audio if it has any, and the mel is made afterwards."""

    expectation: MelExpectation

    def editable(self, record: Record) -> Record:
        if has_audio(record):
            rate = self.expectation.required_recipe().sample_rate
            return {"audio": record["audio"].copy(), "sample_rate": rate}
        return {"mel": np.array(record["mel"], np.float32, order="C")}

    def accepted(self, record: Record, stored: Record) -> Record:
        if has_audio(stored):
            record.pop("mel", None)
            return accepted_audio(record, stored, self.expectation.required_recipe().sample_rate)
        mel = _array(record, "mel")
        mel = npy.checked_values(mel.reshape(npy.mel_shape(mel.shape)).astype(np.float32))
        return record | {"mel": _no_longer(mel, stored["mel"])}

    def finished(self, record: Record, key: int) -> Record:
        return self.expectation.with_mel(record)


def accepted_audio(record: Record, stored: Record, rate: int) -> Record:
    """A transformed record whose ``audio`` is float32 ``[N]``, or else a ``DataError``."""
    audio = _array(record, "audio")
    if audio.ndim != 1 or record.get("sample_rate", rate) != rate:
        raise DataError(f"the audio must stay one channel at {rate} Hz.")
    check_samples(audio := as_float(audio))
    return record | {"audio": _no_longer(audio, stored["audio"])}


def _array(record: Record, key: str) -> NDArray[Any]:
    """The main array of a transformed record, which must have kept that and its texts."""
    if missing := [name for name in (key, *TEXTS) if name not in record]:
        raise ConfigError(f"transform must keep the record's {missing[0]!r}.")
    if wrong := [name for name in TEXTS if not isinstance(record[name], str)]:
        raise DataError(f"{wrong[0]} is {record[wrong[0]]!r:.50}, which is not a string.")
    return checked_arrays({key: record[key]}, "the record")[key]


def _no_longer(values: NDArray[Any], stored: NDArray[Any]) -> NDArray[Any]:
    if values.shape[-1] > stored.shape[-1]:
        raise LongerItemError(stored.shape[-1], values.shape[-1])
    return values
