"""Which items a config wants (its filters), and which it cannot take (bad items)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from torchdata_kit.errors import ConfigError, DataError


@dataclass(frozen=True)
class Limits:
    """The sizes that an item must fit, and the bounds of the filters, in frames and text ids.

    Bounds are inclusive, and an upper one is infinite if long items are kept.
    """

    n_codebooks: int
    n_codes: int
    text_vocab_size: int
    reserves_last_text_id: bool
    min_frames: float
    max_frames: float
    min_text: int
    max_text: float

    @property
    def n_text_ids(self) -> int:
        return self.text_vocab_size - self.reserves_last_text_id

    def audio_filters(self, frames: Any) -> dict[str, Any]:
        """For each filter, whether it removes clips of these lengths."""
        return {
            "audio too short": frames < self.min_frames,
            "audio too long": frames > self.max_frames,
        }

    def text_filters(self, lengths: Any) -> dict[str, Any]:
        """For each filter, whether it removes texts of these lengths."""
        return {"text too short": lengths < self.min_text, "text too long": lengths > self.max_text}

    def checked_codes(self, codes: NDArray[Any]) -> NDArray[Any]:
        """The codebooks in use, or a ``DataError``."""
        if len(codes) < self.n_codebooks:
            raise DataError(
                f"there are {len(codes)} rows of codes, but n_codebooks is {self.n_codebooks}."
            )
        if not codes.shape[1]:
            raise DataError("there are no frames.")
        codes = codes[: self.n_codebooks]
        check_range(codes, self.n_codes, "the code", "audio_vocab_size")
        return codes

    def check_text(self, text: NDArray[Any]) -> None:
        """Raise a ``DataError`` for an id that is out of range or reserved."""
        check_range(text, self.text_vocab_size, "the text id", "text_vocab_size")
        if self.reserves_last_text_id and (text == self.n_text_ids).any():
            raise DataError(f"the text id {self.n_text_ids} is reserved by cfg_enhanced.")

    def check_vocab(self, vocab: Mapping[str, int], where: object) -> None:
        """Raise a ``ConfigError`` if a source's vocabulary has ids that are too large."""
        top = max(vocab.values(), default=-1)
        if top >= self.n_text_ids:
            reserved = ", whose last id cfg_enhanced reserves" * self.reserves_last_text_id
            raise ConfigError(
                f"The vocabulary of {where} has {len(vocab)} symbols, with ids up to {top}. That "
                f"outgrows text_vocab_size={self.text_vocab_size}{reserved}. Raise "
                f"text_vocab_size to at least {top + 1 + self.reserves_last_text_id}."
            )


def check_range(values: NDArray[Any], size: int | None, what: str, setting: str) -> None:
    """Refuse a value that is negative, or not below ``size``."""
    if values.size and (low := int(values.min())) < 0:
        raise DataError(f"{what} {low} is negative.")
    if values.size and size is not None and (high := int(values.max())) >= size:
        raise DataError(f"{what} {high} is not below {setting}={size}.")
