"""Which part of a long item goes into its batch."""

from dataclasses import dataclass

import numpy as np

from torchdata_kit.batching.keys import Keys, uniforms
from torchdata_kit.tensors import Ints


@dataclass(frozen=True)
class Crop:
    """At most ``length`` steps of an item, from its start or from a place that its key decides.

    An item that has been cropped already is left as it is. So a source may read only the crop.
    """

    length: int | None
    is_random: bool

    def of(self, steps: Ints, keys: Keys) -> tuple[Ints, Ints]:
        """The start and the length of the crop of each item, given how many steps it has."""
        lengths = np.minimum(steps, self.length) if self.length else steps
        if not self.is_random:
            return np.zeros(len(keys), np.int64), lengths
        # An item's first random number decides its caption's dropout, and the second its crop.
        return (uniforms(keys, 1, 1)[:, 0] * (steps - lengths + 1)).astype(np.int64), lengths
