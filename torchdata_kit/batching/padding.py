"""Pad or tile crops of ragged floats, as a ``PadCollate`` or a ``TileCollate`` says."""

import numpy as np
import torch

from torchdata_kit.batching.collate import LengthCollate, PadCollate
from torchdata_kit.batching.copying import PAD_LEFT, PAD_RIGHT, TILE, pad_floats
from torchdata_kit.errors import DataError
from torchdata_kit.pack.ragged import SHAPE, Ragged
from torchdata_kit.tensors import Ints


def collate_crops(
    collate: LengthCollate, items: Ragged, starts: Ints, lengths: Ints
) -> tuple[torch.Tensor, torch.Tensor]:
    """Crops of items ``[rows, T]`` become float32 ``[B, rows, W]``, and their lengths in it."""
    if len(rows := set(items.table[:, SHAPE].tolist())) > 1:
        raise DataError(f"The items of a batch may differ only in length, but have {rows} rows.")
    width = int(collate.width(lengths.max()))
    lengths = np.minimum(lengths, width)
    fill, pad = TILE, 0.0
    if isinstance(collate, PadCollate):
        fill, pad = PAD_LEFT if collate.side == "left" else PAD_RIGHT, float(collate.pad_value)
    # NumPy's freed blocks are reused, while torch's aligned ones often cost new pages.
    batch = np.empty((len(lengths), rows.pop(), width), np.float32)
    pad_floats(items.table, starts, lengths, fill, pad, batch)
    return torch.from_numpy(batch), torch.from_numpy(lengths)
