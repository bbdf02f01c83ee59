"""Where a run stands: where its next pass starts, and how far the latest has come."""

import warnings
from collections.abc import Iterator

from torchdata_kit.batching.indices import index_batch
from torchdata_kit.sampling.plan import Plan
from torchdata_kit.sampling.planner import Planner
from torchdata_kit.sampling.state import Position
from torchdata_kit.sampling.trainers import refuse_changed_world

# Passes that may start at one position and be left unfinished, such as `next(iter(loader))`.
PEEKS = 2


class Progress:
    """One rank's position. Reading batches does not move it: whoever receives them counts them."""

    start: Position  # of the next pass
    reached: Position  # by the latest pass: what a state saves
    selected: bool  # set_epoch chose `start`
    _restored: bool  # load_state_dict gave `start`
    _peeks: int  # passes that may still begin at `start` without a warning

    def __init__(self, planner: Planner, rank: int, world_was_given: bool) -> None:
        self.planner, self.rank, self._world_was_given = planner, rank, world_was_given
        self._automatic = True  # until set_epoch is called, a finished epoch leads to the next
        self._resized = False  # a state came from other settings, and no pass has completed since
        self.reached = Position(0)
        self._start_at(self.reached)

    def select(self, epoch: int, step: int) -> None:
        """Choose where passes start. A restored position in that epoch stays."""
        if self._resized and epoch > self.start.epoch and (left := self.steps_left(self.reached)):
            self._resized = False
            warnings.warn(
                f"Epoch {self.start.epoch} is being left {left} steps early, after resuming under "
                "other settings. Lightning does this, as it still counts the old steps: see "
                "docs/distributed.md for the hook that prevents it.",
                stacklevel=3,
            )
        keep = self._restored and epoch == self.start.epoch and step == 0
        self.reached = self.start if keep else Position(epoch, step)
        self._start_at(self.reached, selected=True, restored=keep)
        self._automatic = False

    def restore(self, position: Position) -> None:
        """Start passes at a saved position."""
        self._plan(position)  # A state that cannot be replayed fails here, and changes nothing.
        self.reached, self._resized = position, bool(position.segments)
        self._start_at(position, restored=True)

    def begin(self) -> "Pass":
        """Start a pass."""
        if not self._world_was_given:
            refuse_changed_world(self.planner.settings.num_replicas)
        if self._restored and not self.selected and self.is_end(self.start):
            self._start_at(Position(self.start.epoch + 1))
        if self._peeks == 0 and self.planner.settings.shuffle:
            warnings.warn(
                f"Epoch {self.start.epoch} is starting again, with the same order and masks. Call "
                "set_epoch before every epoch, or else never call it and finish every pass.",
                stacklevel=3,
            )
        self._peeks = max(self._peeks - 1, 0)
        return Pass(self, self._plan(self.start))

    def complete(self) -> None:
        """End a pass. The next is a whole epoch."""
        self._start_at(Position(self.start.epoch + self._automatic))
        self._resized = False
        if not self._automatic:
            self._peeks = 0

    def steps_left(self, position: Position) -> int:
        """The steps that this rank has from a position to the end of its epoch."""
        return max(self._plan(position).steps(self.rank) - position.step, 0)

    def is_end(self, position: Position) -> bool:
        """Whether its epoch has no step left for any rank."""
        return position.step >= self._plan(position).steps()

    def _start_at(self, start: Position, *, selected: bool = False, restored: bool = False) -> None:
        self.start, self.selected, self._restored, self._peeks = start, selected, restored, PEEKS

    def _plan(self, position: Position) -> Plan:
        return self.planner.plan(position.epoch, position.segments)


class Pass:
    """One rank's batches, from where its progress starts to the end of that epoch."""

    def __init__(self, progress: Progress, plan: Plan) -> None:
        self._progress, self._plan = progress, plan
        self.position = self._start = progress.start
        self._end = plan.steps(progress.rank)
        self._move(self._start.step)

    def __iter__(self) -> Iterator[list[int]]:
        progress, epoch = self._progress, self._start.epoch
        for step in range(self._start.step, self._end):
            if progress.selected and progress.start != self._start:
                warnings.warn(
                    f"set_epoch({progress.start.epoch}) came after this pass began, so it goes on "
                    f"in epoch {epoch}. Call set_epoch before iter(), or use ResumableLoader, "
                    "which Lightning needs in order to resume.",
                    stacklevel=1,
                )
            indices, copy = self._plan.contents(*self._plan.dealt(step, progress.rank))
            yield index_batch(indices, epoch, copy)

    def count(self) -> None:
        """Record that one more batch has been received."""
        self._move(self.position.step + 1)

    def _move(self, step: int) -> None:
        done = step >= self._end
        epoch, _, segments = self._start
        self.position = Position(epoch, self._plan.steps() if done else step, segments)
        if self._progress.start == self._start:  # Otherwise the run has moved on without us.
            self._progress.reached = self.position
            if done:
                self._progress.complete()
