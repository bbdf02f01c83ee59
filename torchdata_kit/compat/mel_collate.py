"""The original mel script's collate functions."""

from collections.abc import Sequence
from typing import Any

import torch

from torchdata_kit.batching.collate import LengthCollate, PadCollate, TileCollate


def collate_1d_or_2d(
    values: Sequence[Any],
    pad_idx: float = 0,
    left_pad: bool = False,
    shift_right: bool = False,
    min_len: int | None = None,
    max_len: int | None = None,
    min_factor: int | None = None,
    shift_id: float = 1,
) -> torch.Tensor:
    """``PadCollate``, with floats as float32. ``shift_right`` starts items with ``shift_id``."""
    side = "left" if left_pad else "right"
    collate = PadCollate(pad_idx, side=side, **_limits(min_len, max_len, min_factor))
    return _collated(collate, values, shift_id if shift_right else None)


def collate_1d_or_2d_tile(
    values: Sequence[Any],
    shift_right: bool = False,
    min_len: int | None = None,
    max_len: int | None = None,
    min_factor: int | None = None,
    shift_id: float = 1,
) -> torch.Tensor:
    """``TileCollate``, with floats as float32. ``shift_right`` starts items with ``shift_id``."""
    collate = TileCollate(**_limits(min_len, max_len, min_factor))
    return _collated(collate, values, shift_id if shift_right else None)


def _limits(min_len: int | None, max_len: int | None, min_factor: int | None) -> dict[str, Any]:
    return {"min_len": min_len, "max_len": max_len or None, "multiple_of": min_factor or None}


def _collated(collate: LengthCollate, values: Sequence[Any], first: float | None) -> torch.Tensor:
    if first is not None:
        values = [torch.as_tensor(value).roll(1, -1) for value in values]
        for value in values:
            value[..., :1] = first
    batch = collate(values)
    return batch.float() if batch.is_floating_point() else batch
