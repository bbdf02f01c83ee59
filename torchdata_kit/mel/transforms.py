"""A user's ``transform``, on records of a mel or of audio."""

from dataclasses import dataclass

import numpy as np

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
        key = "audio" if has_audio(stored) else "mel"
        if missing := [name for name in (key, *TEXTS) if name not in record]:
            raise ConfigError(f"transform must keep the record's {missing[0]!r}.")
        if wrong := [name for name in TEXTS if not isinstance(record[name], str)]:
            raise DataError(f"{wrong[0]} is {record[wrong[0]]!r:.50}, which is not a string.")
        values = checked_arrays({key: record[key]}, "the record")[key]
        if key == "audio":
            rate = self.expectation.required_recipe().sample_rate
            if values.ndim != 1 or record.get("sample_rate", rate) != rate:
                raise DataError(f"the audio must stay one channel at {rate} Hz.")
            check_samples(values := as_float(values))
            record.pop("mel", None)
        else:
            values = values.reshape(npy.mel_shape(values.shape)).astype(np.float32)
            values = npy.checked_values(values)
        if values.shape[-1] > stored[key].shape[-1]:
            raise LongerItemError(stored[key].shape[-1], values.shape[-1])
        return record | {key: values}

    def finished(self, record: Record, key: int) -> Record:
        return self.expectation.with_mel(record)
