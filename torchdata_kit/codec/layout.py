"""The SSR layout: the one definition of where each code and each special token goes.

Codes ``1 2 3 / 4 5 6`` with the span ``(1, 2)`` become::

    S 1 _ M 3 E _ M 2 G _
    _ S 4 M _ 6 E M _ 5 G

Moving row ``k`` left by its delay straightens that into a *tape*, on which every frame is whole::

    _ S 1 _ M 3 E _ M 2 G _ .
    _ S 4 M _ 6 E M _ 5 G . .

So a sequence is runs of stored frames with constant *joints* between them. A batch's tape is one
gather from the joints and the clips, and the delays are one shifted copy for each codebook.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.codec.spans import Ints, Spans
from torchdata_kit.pack.shards import narrowest_integer


class _Joints(NamedTuple):
    """Every joint's frames, and for each span count, where in them each run of a sequence is."""

    frames: NDArray[Any]
    firsts: Ints
    lengths: Ints
    mask_slots: Ints
    mask_stride: int


@dataclass(frozen=True)
class Layout:
    """The token ids and delays. A raw layout has no special tokens but padding."""

    delays: tuple[int, ...]
    fill: int
    eog: int
    pad: int
    eos: int
    sos: int
    first_mask: int
    max_spans: int
    first_code: int
    n_codes: int
    is_raw: bool

    @property
    def vocab_size(self) -> int:
        specials = (self.fill, self.eog, self.pad, self.eos, self.sos)
        tops = (self.first_code + self.n_codes, self.first_mask + self.max_spans)
        return max(max(specials) + 1, *tops)

    def length(self, frames: Any, counts: Any) -> Any:
        """The length of a sequence of that many frames and spans."""
        if self.is_raw:
            return frames
        return frames + 2 + 3 * counts + (2 * counts + 1) * max(self.delays)

    def build(
        self,
        clips: Sequence[NDArray[Any]],
        frames: Ints,
        spans: Spans,
        mask_ids: Ints | None = None,
        width: int | None = None,
    ) -> tuple[Ints, Ints]:
        """Clips ``[K, T]`` become padded sequences ``[B, K, S]``, and their lengths ``[B]``.

        ``mask_ids[j, b]`` numbers the mask token of item ``b``'s span ``j``, by default ``j``.
        """
        joints, slots, lead = self._joints, self.max_spans, max(self.delays)
        size, n_joint_frames = len(clips), joints.frames.shape[1]
        stops = frames.cumsum()
        stops += n_joint_frames
        origins = stops - frames

        # The stock of frames ends in padding, so that a run of any length can be clipped to it.
        stock = np.empty((len(self.delays), stops[-1] + 1), joints.frames.dtype, order="F")
        np.concatenate([joints.frames, *clips], 1, stock[:, :-1], casting="unsafe")
        if self.first_code:
            stock[:, n_joint_frames:-1] += self.first_code
        stock[:, -1] = self.pad

        # A row's runs: joint, kept, joint, kept, ... joint, masked, ... joint, padding.
        firsts, runs = joints.firsts[spans.counts], joints.lengths[spans.counts]
        kept, masked = slice(1, 2 * slots + 2, 2), slice(2 * slots + 3, -1, 2)
        begin, end = firsts.T, runs.T
        begin[kept][1:], end[kept][:-1], end[kept][-1] = spans.ends, spans.starts, frames
        begin[masked], end[masked] = spans.starts, spans.ends
        end[1:-1:2] -= begin[1:-1:2]
        begin[1:-1:2] += origins
        if mask_ids is not None and slots:
            which = joints.mask_slots[spans.counts]
            ids = np.take_along_axis(mask_ids.T, np.maximum(which, 0), 1)
            firsts += np.where(which >= 0, ids - which, 0) * joints.mask_stride

        lengths = self.length(frames, spans.counts)
        width = int(lengths.max()) if width is None else width
        begin[-1], end[-1] = stops[-1], width - lengths

        runs = runs.ravel()
        steps = firsts.ravel() - runs.cumsum()
        steps += runs
        index = steps.repeat(runs)
        index += _count_up(len(index))
        tape = stock.T.take(index, 0, mode="clip").reshape(size, lead + width, -1)

        sequences = np.empty((size, len(self.delays), width), np.int64)
        for row, delay in enumerate(self.delays):
            sequences[:, row] = tape[:, lead - delay : lead - delay + width, row]
        return sequences, lengths

    @cached_property
    def _joints(self) -> _Joints:
        delays, slots, lead = np.array(self.delays)[:, None], self.max_spans, max(self.delays)
        steps = np.arange(lead + 1)

        def token(value: int) -> Ints:
            return np.full((len(delays), 0 if self.is_raw else 1), value)

        def mask(slot: int) -> Ints:
            return np.where(steps == lead - delays, self.first_mask + slot, self.fill)

        head = np.hstack([np.full((len(delays), lead), self.fill), token(self.sos)])
        tail = np.where(steps[:-1] < lead - delays, self.fill, self.pad)
        blocks = {"head": head}
        for name, closer in (("eos", self.eos), ("eog", self.eog)):
            blocks[f"{name} tail"] = np.hstack([token(closer), tail])
        for slot in range(slots):
            for name, closer in (("eos", self.eos), ("eog", self.eog)):
                blocks[f"{name} {slot}"] = np.hstack([token(closer), mask(slot)])
        sizes = {name: block.shape[1] for name, block in blocks.items()}
        places = dict(zip(blocks, np.cumsum([0, *sizes.values()]).tolist(), strict=False))
        for slot in range(slots):  # Between kept segments, a mask token has no closer before it.
            places[f"gap {slot}"], sizes[f"gap {slot}"] = places[f"eog {slot}"] + 1, lead + 1

        firsts, lengths = np.zeros((2, slots + 1, 4 * slots + 4), np.int64)
        mask_slots = np.full_like(firsts, -1)
        for count in range(slots + 1):
            after = [*map(str, range(count)), "tail"]
            kept = ["head", *(f"gap {slot}" for slot in range(count)), f"eos {after[0]}"]
            masked = [f"eog {follower}" for follower in after[1:]]
            for joint, name in [*enumerate(kept), *enumerate(masked, slots + 2)]:
                firsts[count, 2 * joint], lengths[count, 2 * joint] = places[name], sizes[name]
                if name[-1].isdigit():
                    mask_slots[count, 2 * joint] = int(name.split()[1])
        dtype = np.promote_types(narrowest_integer(0, self.vocab_size), np.int16)
        frames = np.hstack(list(blocks.values())).astype(dtype, order="F")
        return _Joints(frames, firsts, lengths, mask_slots, 2 * (lead + 2))


_numbers = np.arange(0)


def _count_up(count: int) -> Ints:
    """``np.arange(count)``, without the cost of making it for every batch."""
    global _numbers
    numbers = _numbers
    if len(numbers) < count:
        numbers = _numbers = np.arange(2 * count)
    return numbers[:count]
