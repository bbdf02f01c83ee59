"""The rules for a user's functions of a record."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from torchdata_kit.batching.source import Record
from torchdata_kit.errors import ConfigError, DataError

Transform = Callable[[Record, np.random.Generator], Record]


class LongerItemError(DataError):
    """A fault of the transform, not of the item, so ``on_error="skip"`` does not hide it."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__(
            f"the transform made it longer, from {before:,} to {after:,}, which would break the "
            "token budget. A transform may only keep an item's length, or shorten it."
        )


def check_function(name: str, function: Any, result: str) -> None:
    """Refuse a setting that is neither ``None`` nor callable with a record and a generator."""
    try:
        if function is not None:
            inspect.signature(function).bind("record", "rng")
    except ValueError:  # Some built-in callables have no signature.
        pass
    except TypeError:
        raise ConfigError(f"{name} must be a function: {name}(record, rng) -> {result}.") from None
