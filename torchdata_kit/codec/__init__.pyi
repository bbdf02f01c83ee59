# The public names. Type checkers read this file, and so does lazy_loader.
from .config import CodecConfig as CodecConfig
from .patterns import CoarseFirstPattern as CoarseFirstPattern
from .patterns import DelayPattern as DelayPattern
from .patterns import UnrolledPattern as UnrolledPattern
from .sequences import build_sequence as build_sequence
from .sequences import infill_prompt as infill_prompt
from .sequences import loss_mask as loss_mask
from .sequences import parse_sequence as parse_sequence
from .sequences import spans_from_seconds as spans_from_seconds
