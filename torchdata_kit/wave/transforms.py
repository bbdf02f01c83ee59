"""A user's ``transform``, on records of a wave."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchdata_kit.batching.ragged_batch import Record
from torchdata_kit.batching.transforms import RecordFunctions
from torchdata_kit.errors import ConfigError
from torchdata_kit.mel.transforms import accepted_audio
from torchdata_kit.wave.stored import as_wave


@dataclass(frozen=True)
class WaveFunctions(RecordFunctions):
    """The transform sees the whole clip as ``audio``, so one function serves mels and waves."""

    sample_rate: int

    def transformed(self, stored: Record, key: int, columns: Sequence[str]) -> Record:
        stored = dict(stored)
        stored["audio"] = stored.pop("wave")
        record = super().transformed(stored, key, columns)
        return record | {"wave": record["audio"]}

    def editable(self, record: Record) -> Record:
        return {"audio": as_wave(record["audio"]).copy(), "sample_rate": self.sample_rate}

    def accepted(self, record: Record, stored: Record) -> Record:
        if "wave" in record:
            raise ConfigError("transform must change the record's 'audio', which becomes 'wave'.")
        return accepted_audio(record, stored, self.sample_rate)
