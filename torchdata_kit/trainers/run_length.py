"""Count the optimizer steps of a run that may have begun under another world size or budget."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class RunLength:
    """Where a run ends, and where it stands in its learning-rate schedule.

    The schedule is that of a run which had today's settings from the start. After a change of
    settings, that run would have reached the same point of the data in another number of steps::

        this run, whose budget was halved at |     1   2   3 | 4 5 6 7        steps = 7
        the schedule                             1 2 3 4 5 6 | 7 8 9 10       schedule_steps = 10
    """

    steps: int
    """The optimizer steps of the whole run, with those before the checkpoint."""
    epochs: int
    """The number of epochs that the run enters."""
    schedule_steps: int
    """The length of the schedule, whose last step is the run's last."""


def run_length(
    *,
    steps_done: int,
    epoch: int,
    steps_left_in_epoch: int,
    steps_per_epoch: int,
    max_epochs: float,
    max_steps: int,
) -> RunLength:
    """Plan the rest of a run. All steps are optimizer steps, and a positive ``max_steps`` wins."""
    if max_steps > 0:
        schedule_steps, steps_left = max_steps, max_steps - steps_done
    else:
        schedule_steps = math.ceil(max_epochs * steps_per_epoch)
        steps_left = steps_left_in_epoch + schedule_steps - (epoch + 1) * steps_per_epoch
    if steps_left <= 0:
        return RunLength(steps_done, epoch, schedule_steps)
    later_epochs = math.ceil(max(steps_left - steps_left_in_epoch, 0) / steps_per_epoch)
    return RunLength(steps_done + steps_left, epoch + 1 + later_epochs, schedule_steps)
