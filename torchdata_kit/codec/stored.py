"""What makes a pack a codec pack."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdata_kit.errors import DataError
from torchdata_kit.pack.format import Header
from torchdata_kit.pack.index import PackIndex

BLANK_TEXT = "pack.blank_text"
"""Marks an item whose symbols were all dropped. Unlike one without text, it can be too short."""


def rows_with_text(index: PackIndex) -> NDArray[np.bool_]:
    """Which rows were given a text, even one of which no symbol is left."""
    has_text = index.lengths("text") > 0
    if BLANK_TEXT in index.table.column_names:
        has_text |= index.table[BLANK_TEXT].fill_null(False).to_numpy()
    return has_text


def check_is_codec(header: Header, where: object) -> None:
    """Refuse a pack that has no integer ``codes`` ``[K, T]``, or whose ``text`` is no ids."""
    forms = {name: (field.ndim, field.order) for name, field in header.fields.items()}
    if forms.get("codes") != (2, "F") or forms.get("text", (1, "F")) != (1, "F"):
        held = ", ".join(f"{n} ({f.dtype}, {f.ndim} axes)" for n, f in header.fields.items())
        raise DataError(
            f"{where} is not a codec pack, which has the integer arrays codes [K, T] and, "
            f"optionally, text [N]. It holds {held}."
        )


def fitting_settings(index: PackIndex, reserved_text_ids: int, defaults: Any) -> dict[str, Any]:
    """The settings of a ``CodecConfig`` that takes every item of a codec pack.

    A size that the pack does not record is that of ``defaults``, unless its items need more.
    """
    metadata = index.header.metadata
    top_code = int(index.extremes("codes")[1].max())
    top_text = max([int(index.extremes("text")[1].max()), *metadata.get("vocab", {}).values()])
    text_ids = max(top_text + 1, metadata.get("text_vocab_size", 0)) + reserved_text_ids
    if "text_vocab_size" not in metadata:
        text_ids = max(text_ids, defaults.text_vocab_size)
    n_codes = max(1 << top_code.bit_length(), defaults.audio_vocab_size)
    return {
        "n_codebooks": int(index.shapes("codes")[:, 0].min()),
        "audio_vocab_size": metadata.get("audio_vocab_size", n_codes),
        "encodec_sr": metadata.get("encodec_sr", defaults.encodec_sr),
        "text_vocab_size": text_ids,
        "audio_min_length": 0,
        "audio_max_length": math.inf,
        "text_min_length": 0,
        "text_max_length": max(int(index.lengths("text").max()), defaults.text_max_length),
    }
