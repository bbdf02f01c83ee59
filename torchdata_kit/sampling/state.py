"""A position in a run, and the JSON that saves it. Every later release must read version 1.

    {"version": 1, "fingerprint": "...", "seed": 0, "epoch": 3,
     "legs": [{"settings": {"batch_size": null, "max_tokens": 20000.0, ...}, "steps": 120}]}

No index is stored: replaying the segments' plans tells which items the epoch has used.
"""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from torchdata_kit.errors import ConfigError, require_int
from torchdata_kit.sampling.planner import Planner, Segment
from torchdata_kit.sampling.settings import Settings

VERSION = 1
START_AFRESH = "To start afresh, skip load_state_dict and call set_epoch."


class Position(NamedTuple):
    """The next batch is ``step`` of the plan for what ``segments`` leave of ``epoch``."""

    epoch: int
    step: int = 0
    segments: tuple[Segment, ...] = ()


def encode(position: Position, planner: Planner) -> dict[str, Any]:
    """The saved form of a position."""
    segments = (*position.segments, Segment(planner.settings, position.step))
    return {
        "version": VERSION,
        "fingerprint": planner.items.fingerprint,
        "seed": planner.seed,
        "epoch": position.epoch,
        "legs": [
            {"settings": asdict(segment.settings), "steps": segment.steps}
            for segment in segments
            if segment.steps
        ],
    }


def decode(state: Mapping[str, Any], planner: Planner) -> Position:
    """The position that a state names, under the planner's settings."""
    try:
        if state["version"] != VERSION:
            raise ConfigError(
                f"This loader state has version {state['version']!r}, but this release reads "
                f"version {VERSION}. Upgrade torchdata_kit."
            )
        fingerprint, seed = state["fingerprint"], state["seed"]
        epoch = require_int("The state's epoch", state["epoch"], 0)
        segments = tuple(
            Segment(
                Settings(**segment["settings"]),
                require_int("The state's steps", segment["steps"], 1),
            )
            for segment in state["legs"]
        )
    except (KeyError, TypeError) as error:
        raise ConfigError(
            f"This is not a loader state ({error!r}). Pass what state_dict() returned."
        ) from error
    if seed != planner.seed:
        raise ConfigError(
            f"This state was saved with seed={seed!r}, but the sampler has seed={planner.seed}. "
            f"Use the same seed. {START_AFRESH}"
        )
    if fingerprint != planner.items.fingerprint:
        raise ConfigError(
            "This state was saved with other data: main_indices, lengths, groups or group_weights "
            f"differ. Use the same dataset, filters and weights. {START_AFRESH}"
        )
    if segments and segments[-1].settings == planner.settings:
        return Position(epoch, segments[-1].steps, segments[:-1])
    return Position(epoch, 0, segments)
