"""Codec tokens: masked spans and delay patterns, for training and for inference."""

from torchdata_kit.codec.config import CodecConfig
from torchdata_kit.codec.patterns import CoarseFirstPattern, DelayPattern, UnrolledPattern
from torchdata_kit.codec.sequences import (
    build_sequence,
    infill_prompt,
    loss_mask,
    parse_sequence,
    spans_from_seconds,
)

__all__ = [
    "CoarseFirstPattern",
    "CodecConfig",
    "DelayPattern",
    "UnrolledPattern",
    "build_sequence",
    "infill_prompt",
    "loss_mask",
    "parse_sequence",
    "spans_from_seconds",
]
