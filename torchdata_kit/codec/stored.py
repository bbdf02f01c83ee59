"""How a pack holds codec items: as the integer arrays ``codes`` and, optionally, ``text``."""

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
