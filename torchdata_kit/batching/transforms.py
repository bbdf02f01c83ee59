"""The rules for a user's functions of a record."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchdata_kit.batching.keys import generator
from torchdata_kit.batching.ragged_batch import Record
from torchdata_kit.errors import ConfigError, DataError

Transform = Callable[[Record, np.random.Generator], Record]


class BadResultError(DataError):
    """A transform has made a bad item, which ``on_error="skip"`` leaves out."""


class LongerItemError(DataError):
    """A fault of the transform, not of the item, so ``on_error="skip"`` does not hide it."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__(
            f"the transform made it longer, from {before:,} to {after:,}, which would break the "
            "token budget. A transform may only keep an item's length, or shorten it."
        )


@dataclass(frozen=True)
class RecordFunctions(ABC):
    """Runs a user's functions on one record. Each kind of dataset has a subclass.

    A subclass implements ``editable`` and ``accepted``, and may extend ``finished``.
    """

    transform: Transform | None

    @abstractmethod
    def editable(self, record: Record) -> Record:
        """Writable copies of a record's main arrays, in the dtypes that users are promised."""

    @abstractmethod
    def accepted(self, record: Record, stored: Record) -> Record:
        """Check and normalise what a transform made of ``stored``, or raise a ``DataError``."""

    def transformed(self, stored: Record, key: int, columns: Sequence[str]) -> Record:
        """The record after the transform. Of ``columns``, those that it dropped are put back."""
        if self.transform is None:
            return stored
        record = self.transform(stored | self.editable(stored), generator(key, "transform"))
        if not isinstance(record, Mapping):
            raise ConfigError(f"transform must return the record, but returned {record!r:.80}.")
        try:
            record = self.accepted(dict(record), stored)
        except LongerItemError:
            raise
        except DataError as error:
            raise BadResultError(f"after the transform, {error}") from None
        if missing := [name for name in columns if name not in record and name not in stored]:
            raise ConfigError(
                f"The source has no column {missing[0]!r}, and the transform did not add it. "
                f"The record has {list(record)}."
            )
        return {name: stored[name] for name in columns if name in stored} | record

    def finished(self, record: Record, key: int) -> Record:
        """The record with all that the dataset's kernel needs."""
        return record

    @property
    def added_columns(self) -> tuple[str, ...]:
        """The keys that ``finished`` adds, and that must reach the dataset."""
        return ()


def check_function(name: str, function: Any, result: str) -> None:
    """Refuse a setting that is neither ``None`` nor callable with a record and a generator."""
    try:
        if function is not None:
            inspect.signature(function).bind("record", "rng")
    except ValueError:  # Some built-in callables have no signature.
        pass
    except TypeError:
        raise ConfigError(f"{name} must be a function: {name}(record, rng) -> {result}.") from None
