"""Which items are nearest to an item in length, and so can stand in for it."""

import numpy as np
from numpy.typing import NDArray


class ByLength:
    """Items, sorted once."""

    def __init__(self, lengths: NDArray[np.int64]) -> None:
        self._lengths = lengths
        self._order = np.argsort(lengths, kind="stable")
        self._sorted = lengths[self._order]

    def nearest(self, item: int, count: int) -> NDArray[np.intp]:
        """Up to ``count`` other items, nearest first."""
        # Counted from the item's own place, so that neighbouring bad items get different ones.
        length = self._lengths[item]
        first, last = np.searchsorted(self._sorted, [length, length + 1])
        place = first + np.searchsorted(self._order[first:last], item)
        places = np.arange(max(place - count, 0), min(place + count + 1, len(self._order)))
        nearest = np.lexsort((abs(places - place), abs(self._sorted[places] - length)))
        return self._order[places[nearest[1 : count + 1]]]
