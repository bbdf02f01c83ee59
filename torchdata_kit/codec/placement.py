"""The mechanism behind every pattern: a map from each code to its column.

In a clip of ``T`` frames, frame ``t`` of row ``k`` stands in column::

    starts[k] + waits[k] * T + step * t

A row's columns are evenly spaced, so it moves as one slice, and no index is built or cached. A
padded batch moves as if all its items were ``T`` long, and is then corrected item by item.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.errors import DataError
from torchdata_kit.tensors import (
    like,
    loads_safely,
    namespace,
    new_constant,
    new_empty,
    take_columns,
)

# Each item's frames, with as many axes as the batch, so that it broadcasts: [B, ..., 1, 1].
Lengths = NDArray[np.int64]


@loads_safely
@dataclass(frozen=True)
class Placement:
    """Where codes go. It trusts its arguments, which the patterns check."""

    starts: tuple[int, ...]
    waits: tuple[bool, ...]  # whether the row begins only after a whole clip of other rows
    step: int  # columns from one frame to the next
    overhead: int  # the columns of an empty clip

    @property
    def columns_per_frame(self) -> int:
        return self.step + any(self.waits)

    def width(self, frames: Any) -> Any:
        """The columns of a clip, or of each of an array of clips."""
        return self.overhead + self.columns_per_frame * frames

    def scatter(
        self, codes: Any, fill: Sequence[int], fill_end: Sequence[int], lengths: Lengths | None
    ) -> Any:
        """``[..., K, T] -> [..., K, S]``. Codes whose column is past the width are dropped."""
        xp, frames = namespace(codes), codes.shape[-1]
        width = self.width(frames)
        sequence = new_empty(codes, (*codes.shape[:-1], width))
        starts = self._first_columns(frames)
        stops = [min(start + self.step * frames, width) for start in starts]
        # Two blocks cost less than two slivers in each row, or than a pass over all the memory.
        head = max(starts)
        _fill_rows(sequence[..., :head], fill)
        _fill_rows(sequence[..., max(head, min(stops)) :], fill_end)
        for k, row in enumerate(xp.moveaxis(codes, -2, 0)):
            if stops[k] < head:  # It ends before the last row begins.
                sequence[..., k, stops[k] : head] = fill_end[k]
            elif self.step > 1:  # It has gaps between its codes.
                sequence[..., k, head : stops[k]] = fill[k]
            kept = len(range(starts[k], stops[k], self.step))
            sequence[..., k, starts[k] : stops[k] : self.step] = row[..., :kept]
        if lengths is None:
            return sequence

        sequence = self._slide_waiting_rows(sequence, frames - lengths)
        ends = _column(self.starts) + (_column(self.waits) + self.step) * lengths
        ends = np.minimum(ends, self.width(lengths))
        return _pad_from(sequence, ends, [[value] for value in fill_end])

    def gather(self, sequence: Any, frames: int, lengths: Lengths | None) -> Any:
        """``[..., K, S] -> [..., K, T]``, less the frames of which a code was dropped."""
        xp = namespace(sequence)
        if lengths is not None:
            sequence = self._slide_waiting_rows(sequence, lengths - frames)
        complete = max(frames - self._incomplete_frames, 0)
        starts, rows = self._first_columns(frames), []
        # Rows are split off together, so that backward makes one full-size gradient, not K.
        for start, row in zip(starts, xp.moveaxis(sequence, -2, 0), strict=True):
            rows.append(row[..., start : start + self.step * complete : self.step])
        codes = xp.stack(rows, -2)
        return codes if lengths is None else _pad_from(codes, lengths - self._incomplete_frames, 0)

    def frames(self, width: int) -> int:
        """The frames of the clip that takes ``width`` columns."""
        frames, spare = divmod(width - self.overhead, self.columns_per_frame)
        if frames < 0 or spare:
            raise DataError(
                f"The sequence has {width} columns, but this pattern makes {self.overhead} plus "
                f"{self.columns_per_frame} per frame. Revert a whole sequence, with the pattern "
                "that made it."
            )
        return frames

    @property
    def _incomplete_frames(self) -> int:
        """How many of a clip's last frames have a code past the width."""
        return max((max(self.starts) - self.overhead) // self.step, 0)

    def _first_columns(self, frames: int) -> list[int]:
        """Where each row's first code goes, in a clip of this many frames."""
        return [start + wait * frames for start, wait in zip(self.starts, self.waits, strict=True)]

    def _slide_waiting_rows(self, sequence: Any, left: Lengths) -> Any:
        """Move the rows that wait, since a shorter item keeps them waiting less long."""
        if not any(self.waits):
            return sequence
        width = sequence.shape[-1]
        columns = np.arange(width) + _column(self.waits) * left
        return take_columns(sequence, columns.clip(0, width - 1))


def _column(values: Sequence[int]) -> NDArray[np.int64]:
    return np.array(values, np.int64)[:, None]


def _fill_rows(block: Any, values: Sequence[int]) -> None:
    """Set ``[..., K, S]`` to a value for each row. One value needs no copy to the device."""
    is_one = len(set(values)) == 1
    block[...] = values[0] if is_one else new_constant(block, [[value] for value in values])


def _pad_from(x: Any, ends: NDArray[np.int64], padding: object) -> Any:
    """Overwrite each row of ``x`` from its end on, with a mask that is made on the device."""
    width = x.shape[-1]
    first = max(int(ends.min(initial=width)), 0)  # in a batch of similar lengths, little is left
    inside = like(np.arange(first, width), x) < like(ends, x)
    x[..., first:] = namespace(x).where(inside, x[..., first:], new_constant(x, padding))
    return x
