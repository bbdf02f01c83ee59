"""A position in a run, and the JSON that saves it. Every later release must read both versions.

    {"version": 2, "seed": 0, "epoch": 3,
     "fingerprint": '{"items": "...", "shards": null, "dataset": {"ids": "...", ...}}',
     "legs": '[{"settings": {"batch_size": null, "max_tokens": 20000.0, ...}, "steps": 120}]'}

"legs" are the epoch's segments. No index is stored: replaying their plans tells which items the
epoch has used. In version 1, "fingerprint" is the digest of the items, and "legs" is a list.

Version 2 holds both as JSON text, because torch.distributed.checkpoint flattens dicts and lists,
and then loads only the keys that a fresh loader's state has. So every state, of either version,
must have these five keys and no others, and anything new goes inside the texts.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from torchdata_kit.batching.fingerprints import Fingerprints
from torchdata_kit.errors import ConfigError, require_int
from torchdata_kit.sampling.planner import Planner, Segment
from torchdata_kit.sampling.settings import Settings

VERSION = 2
START_AFRESH = "To start afresh, skip load_state_dict and call set_epoch."


class Position(NamedTuple):
    """The next batch is ``step`` of the plan for what ``segments`` leave of ``epoch``."""

    epoch: int
    step: int = 0
    segments: tuple[Segment, ...] = ()


def encode(
    position: Position, planner: Planner, dataset: Fingerprints | None = None
) -> dict[str, Any]:
    """The saved form of a position, with the dataset's digests if they are known."""
    segments = (*position.segments, Segment(planner.settings, position.step))
    digests = {
        "items": planner.items.fingerprint,
        "shards": _shards_of(planner),
        "dataset": dataset and dataset._asdict(),
    }
    legs = [{"settings": asdict(settings), "steps": steps} for settings, steps in segments if steps]
    return {
        "version": VERSION,
        "fingerprint": json.dumps(digests),
        "seed": planner.seed,
        "epoch": position.epoch,
        "legs": json.dumps(legs),
    }


def decode(state: Mapping[str, Any], planner: Planner) -> tuple[Position, Fingerprints | None]:
    """A state's position under the planner's settings, and its dataset's digests, if it has any."""
    try:
        digests, legs = _digests_and_legs(state)
        items, shards, seed = digests["items"], digests["shards"], state["seed"]
        dataset = Fingerprints(**digests["dataset"]) if digests["dataset"] else None
        epoch = require_int("The state's epoch", state["epoch"], 0)
        segments = tuple(
            Segment(Settings(**leg["settings"]), require_int("The state's steps", leg["steps"], 1))
            for leg in legs
        )
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ConfigError(
            f"This is not a loader state ({error!r}). Pass what state_dict() returned."
        ) from error
    if seed != planner.seed:
        raise ConfigError(
            f"This state was saved with seed={seed!r}, but the sampler has seed={planner.seed}. "
            f"Use the same seed. {START_AFRESH}"
        )
    if items != planner.items.fingerprint:
        raise ConfigError(
            "This state was saved with other data: main_indices, lengths, groups or group_weights "
            f"differ. Use the same dataset, filters and weights. {START_AFRESH}"
        )
    if shards != _shards_of(planner) and any(segment.settings.window for segment in segments):
        raise ConfigError(
            "This state's epoch was read by windows, so only the same shards can tell which items "
            f"it has used. Pass shards= of the pack that it was saved with. {START_AFRESH}"
        )
    if segments and segments[-1].settings == planner.settings:
        return Position(epoch, segments[-1].steps, segments[:-1]), dataset
    return Position(epoch, 0, segments), dataset


def _shards_of(planner: Planner) -> str | None:
    return planner.items.shards.fingerprint if planner.items.shards else None


def _digests_and_legs(state: Mapping[str, Any]) -> tuple[Any, Any]:
    if state["version"] == VERSION:
        return json.loads(state["fingerprint"]), json.loads(state["legs"])
    if state["version"] != 1:
        raise ConfigError(
            f"This loader state has version {state['version']!r}, but this release reads "
            f"versions 1 and {VERSION}. Upgrade torchdata_kit."
        )
    if isinstance(state["legs"], str):  # The checkpointer has left a fresh loader's value there.
        raise ConfigError(
            "This version 1 state was saved in mid-epoch, and the checkpointer has not loaded "
            "its position. Read the whole state with dcp_to_torch_save, from "
            f"torch.distributed.checkpoint.format_utils, and load that. {START_AFRESH}"
        )
    return {"items": state["fingerprint"], "shards": None, "dataset": None}, state["legs"]
