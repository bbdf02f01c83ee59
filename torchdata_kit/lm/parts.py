"""The three kinds of part that a template is made of."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchdata_kit.errors import ConfigError, require_int
from torchdata_kit.tensors import loads_safely


@loads_safely
@dataclass(frozen=True, init=False)
class Tokens:
    """Ids that are the same for every item. With ``loss``, the model learns to predict them."""

    ids: tuple[int, ...]
    loss: bool

    def __init__(self, *ids: int, loss: bool = False) -> None:
        if not ids:
            raise ConfigError("Tokens needs at least one id, as in Tokens(1, 2).")
        vars(self).update(ids=tuple(require_int("Each id of Tokens", id, 0) for id in ids))
        vars(self).update(loss=_require_bool("loss", loss))


@loads_safely
@dataclass(frozen=True, kw_only=True)
class Text:
    """The item's text ids, each plus ``offset``. With ``partner``, those of the item's partner."""

    offset: int = 0
    loss: bool = False
    partner: bool = False

    def __post_init__(self) -> None:
        _check_shared_fields(self)


@loads_safely
@dataclass(frozen=True, kw_only=True)
class Codes:
    """The item's codes, frame after frame. Codebook ``k`` becomes ``offset + k * stride + code``.

    With ``offset=100`` and ``stride=10``::

        1 2 3
        4 5 6  ->  101 114 102 115 103 116

    Args:
        stride: at least the size of a codebook, or 0 for codebooks that share their ids.
        n_codebooks: use only the first so many codebooks. By default all are used.
        max_frames: use only the first so many frames.
        loss: whether the model learns to predict these ids.
        partner: take the codes of the item's partner.
    """

    offset: int
    stride: int = 0
    n_codebooks: int | None = None
    max_frames: int | None = None
    loss: bool = False
    partner: bool = False

    def __post_init__(self) -> None:
        _check_shared_fields(self)
        vars(self)["stride"] = require_int("stride", self.stride, 0)
        for name in ("n_codebooks", "max_frames"):
            if (value := getattr(self, name)) is not None:
                vars(self)[name] = require_int(name, value, 1)


Part = Tokens | Text | Codes


def array_name(part: Text | Codes) -> str:
    """Which of an item's arrays a part takes, such as ``"codes"`` or ``"partner.text"``."""
    return "partner." * part.partner + ("text" if isinstance(part, Text) else "codes")


def array_names(parts: Sequence[Part]) -> set[str]:
    """All the arrays that these parts take."""
    return {array_name(part) for part in parts if not isinstance(part, Tokens)}


def takes_text(parts: Sequence[Part]) -> bool:
    """Whether any part takes a text, be it the item's own or its partner's."""
    return any(isinstance(part, Text) for part in parts)


def takes_partner(parts: Sequence[Part]) -> bool:
    """Whether any part takes the codes or the text of the item's partner."""
    return any(part.partner for part in parts if not isinstance(part, Tokens))


def codebooks_taken(parts: Sequence[Part], stored: int) -> int:
    """How many codebooks these parts take of an item that has ``stored`` ones.

    If a part asks for more than the item has, that larger number is returned.
    """
    return max((part.n_codebooks or stored for part in parts if isinstance(part, Codes)), default=0)


def _check_shared_fields(part: Text | Codes) -> None:
    vars(part).update(
        offset=require_int("offset", part.offset, 0),
        loss=_require_bool("loss", part.loss),
        partner=_require_bool("partner", part.partner),
    )


def _require_bool(name: str, value: object) -> bool:
    if value not in (False, True):
        raise ConfigError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)
