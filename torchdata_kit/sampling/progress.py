"""Where a run stands: where its next pass starts, and how far the latest has come."""

import warnings
from collections.abc import Iterator

from torchdata_kit.batching.indices import epoch_indices
from torchdata_kit.sampling.plan import Plan
from torchdata_kit.sampling.planner import Planner
from torchdata_kit.sampling.state import Position


class Progress:
    """One rank's position. Reading batches does not move it: whoever counts them reports back."""

    def __init__(self, planner: Planner, rank: int) -> None:
        self.planner, self.rank = planner, rank
        self.start = self.reached = Position(0)
        self.selected = False  # set_epoch chose `start`, and no pass has completed it
        self._restored = False  # a saved state gave `start`, and no pass has completed it
        self._automatic = True  # set_epoch has never been called

    def select(self, epoch: int, step: int) -> None:
        """Choose where passes start. A restored position in that epoch stays."""
        if not (self._restored and epoch == self.start.epoch and step == 0):
            self.start = self.reached = Position(epoch, step)
            self._restored = False
        self.selected, self._automatic = True, False

    def restore(self, position: Position) -> None:
        """Start passes at a saved position."""
        self.plan(position)  # A state that cannot be replayed fails here, and changes nothing.
        self.start = self.reached = position
        self.selected, self._restored = False, True

    def plan(self, position: Position) -> Plan:
        """The plan that a position counts steps in."""
        return self.planner.plan(position.epoch, position.legs)

    def is_end(self, position: Position) -> bool:
        """Whether its epoch has no step left for any rank."""
        return position.step >= self.plan(position).steps

    def begin(self) -> "Pass":
        """Start a pass."""
        if self._restored and not self.selected and self.is_end(self.start):
            self.start, self._restored = Position(self.start.epoch + 1), False
        elif self._repeats_a_shuffled_epoch():
            warnings.warn(
                f"Epoch {self.start.epoch} is starting again, with the same order and masks. "
                "Once you call set_epoch, call it before every epoch.",
                stacklevel=3,
            )
        self.reached = self.start
        return Pass(self, self.start, self.plan(self.start))

    def complete(self, epoch: int) -> None:
        """End a pass. The next is a whole epoch."""
        self.start = Position(epoch + self._automatic)
        self.selected = self._restored = False

    def _repeats_a_shuffled_epoch(self) -> bool:
        chosen = self._automatic or self.selected or self._restored
        return (
            not chosen and self.planner.settings.shuffle and self.reached.epoch == self.start.epoch
        )


class Pass:
    """One rank's batches from a position to the end of its epoch."""

    def __init__(self, progress: Progress, start: Position, plan: Plan) -> None:
        self._progress, self._start, self._plan = progress, start, plan
        self._end = plan.steps_of(progress.rank)
        self.position = start
        self._move(start.step)

    def __iter__(self) -> Iterator[list[int]]:
        for step in range(self._start.step, self._end):
            indices, copy = self._plan.contents(*self._plan.dealt(step, self._progress.rank))
            yield epoch_indices(indices, self._start.epoch, [copy] * len(indices) if copy else None)

    def count(self) -> None:
        """Record that one more batch has been received."""
        self._move(self.position.step + 1)

    def _move(self, step: int) -> None:
        done = step >= self._end
        self.position = self._start._replace(step=self._plan.steps if done else step)
        if self._progress.start == self._start:  # else another epoch has been chosen since
            self._progress.reached = self.position
            if done:
                self._progress.complete(self._start.epoch)
