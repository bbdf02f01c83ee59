"""What becomes of an item that cannot be used."""

import logging
from typing import Any

import numpy as np

from torchdata_kit.errors import require_choice, with_advice
from torchdata_kit.tensors import Ints

_logger = logging.getLogger("torchdata_kit")


class ErrorPolicy:
    """The ``on_error`` setting: raise at a bad item, or log it once in each process."""

    def __init__(self, on_error: str) -> None:
        self.skips = require_choice("on_error", on_error, ("raise", "skip")) == "skip"
        self._logged: set[str] = set()

    def report(self, fault: str) -> None:
        """Raise or log. If this returns, the caller leaves the item out."""
        if not self.skips:
            raise with_advice(fault)
        if fault not in self._logged:
            self._logged.add(fault)
            _logger.warning("Skipped a bad item. %s", fault)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_logged": set()}


class StandIns:
    """Finds items that can take the place of a bad one, since no batch may be empty."""

    def __init__(self, lengths: Ints) -> None:
        self._lengths = lengths
        self._order = np.argsort(lengths, kind="stable")
        self._sorted = lengths[self._order]

    def candidates(self, item: int, count: int) -> Ints:
        """The ``count`` other items nearest in length, then as many from all over the lengths.

        The second kind gets past a long run of bad items, such as a folder that is missing.
        """
        # Counted from the item's own place, so that neighbouring bad items get different ones.
        length = self._lengths[item]
        first, last = np.searchsorted(self._sorted, [length, length + 1])
        place = int(first + np.searchsorted(self._order[first:last], item))
        size = len(self._order)
        near = np.arange(max(place - count, 0), min(place + count + 1, size))
        near = self._nearest_first(near, place)[: count + 1]
        far = np.setdiff1d(np.linspace(0, size - 1, count).astype(np.int64), near)
        return np.asarray(self._order[np.concatenate([near[1:], self._nearest_first(far, place)])])

    def _nearest_first(self, places: Ints, place: int) -> Ints:
        gaps = abs(self._sorted[places] - self._sorted[place])
        return places.take(np.lexsort((abs(places - place), gaps)))
