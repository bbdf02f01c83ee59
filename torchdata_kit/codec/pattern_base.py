"""What every pattern offers, and the checks of what it is given."""

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchdata_kit.codec.placement import Lengths, Placement
from torchdata_kit.errors import ConfigError, DataError, require_int
from torchdata_kit.tensors import holds, is_tensor, like, to_numpy

if TYPE_CHECKING:
    from torch import Tensor

Integers: TypeAlias = "int | Sequence[int] | NDArray[np.integer[Any]] | Tensor"


class Pattern:
    """Lays ``K`` rows of codes out in columns, one per step of a model. Subclasses say where."""

    _placement: Placement
    _fill: tuple[int, ...]
    _fill_end: tuple[int, ...]

    @overload
    def apply(self, codes: "Tensor", lengths: "Integers | None" = None) -> "Tensor": ...
    @overload
    def apply(self, codes: ArrayLike, lengths: "Integers | None" = None) -> NDArray[Any]: ...
    def apply(self, codes: Any, lengths: "Integers | None" = None) -> Any:
        """Lay codes out: ``[..., K, T] -> [..., K, S]``, in the same dtype, on the same device.

        ``lengths`` gives the frames of each item of a padded batch. Each is then laid out as it
        would be alone, and padded with the fill that follows its codes.
        """
        codes = self._with_rows(codes)
        for value in {*self._fill, *self._fill_end}:
            if not holds(codes.dtype, value):
                raise ConfigError(
                    f"The fill {value} does not fit the dtype of the codes, {codes.dtype}. "
                    "Convert them to a dtype that holds it, such as int64."
                )
        each = _per_item(lengths, codes, codes.shape[-1])
        return self._placement.scatter(codes, self._fill, self._fill_end, each)

    @overload
    def revert(self, seq: "Tensor", lengths: "Integers | None" = None) -> "Tensor": ...
    @overload
    def revert(self, seq: ArrayLike, lengths: "Integers | None" = None) -> NDArray[Any]: ...
    def revert(self, seq: Any, lengths: "Integers | None" = None) -> Any:
        """Undo ``apply``: ``[..., K, S] -> [..., K, T]``, less any frames that it cut into.

        Only positions count, never values, so ``seq`` may be logits ``[..., V, K, S]``.
        ``lengths`` is what ``apply`` was given, in frames; the result is padded with 0.
        """
        seq = self._with_rows(seq)
        frames = self._placement.frames(seq.shape[-1])
        return self._placement.gather(seq, frames, _per_item(lengths, seq, frames))

    def valid(self, frames: int, lengths: "Integers | None" = None) -> Any:
        """Where ``apply`` puts real codes: bool ``[K, S]``, or ``[..., K, S]`` with ``lengths``.

        The result is an array, or a tensor beside ``lengths`` if that is one.
        """
        frames = require_int("frames", frames, 0)
        rows = len(self._fill)
        real = np.ones((*np.shape(0 if lengths is None else lengths), rows, frames), bool)
        each = _per_item(lengths, real, frames)
        return like(self._placement.scatter(real, [0] * rows, [0] * rows, each), lengths)

    def sequence_length(self, frames: Integers) -> Any:
        """The ``S`` that ``apply`` makes of ``T`` frames, for one clip or for each of many."""
        widths = self._placement.width(_frame_counts("frames", frames))
        return int(widths) if isinstance(frames, Integral) else like(np.asarray(widths), frames)

    def _with_rows(self, x: object) -> Any:
        array = x if is_tensor(x) else np.asarray(x)
        rows, shape = len(self._fill), list(array.shape)
        if len(shape) < 2 or shape[-2] != rows:
            found = f"{shape[-2]} rows" if len(shape) >= 2 else "no rows"
            raise ConfigError(
                f"This pattern is for {rows} codebooks, but the input, of shape {shape}, has "
                f"{found}. Codebooks go on the last axis but one, and time on the last."
            )
        return array


def _frame_counts(name: str, counts: Integers) -> Lengths:
    if is_tensor(counts) and counts.is_meta:  # it has a shape, but no values to check
        return np.zeros(counts.shape, np.int64)
    array = to_numpy(counts)
    if array.size and array.dtype.kind not in "iu":
        raise DataError(f"{name} must be whole numbers of frames, but has dtype {array.dtype}.")
    array = array.astype(np.int64)
    if (array < 0).any():
        raise DataError(f"{name} must not be negative, but holds {array.min()}.")
    return array


def _per_item(lengths: "Integers | None", batch: Any, frames: int) -> Lengths | None:
    """``lengths`` lined up with the first axes of a batch, so ``[B]`` serves ``[B, V, K, S]``."""
    if lengths is None:
        return None
    each = _frame_counts("lengths", lengths)
    if each.shape != tuple(batch.shape[:-2])[: each.ndim]:
        raise DataError(
            f"lengths has shape {list(each.shape)}, but the batch has shape {list(batch.shape)}. "
            "Give one length per item."
        )
    if (each > frames).any():
        raise DataError(
            f"lengths holds {each.max()}, but the batch has {frames} frames. Lengths count the "
            "frames of the codes, not the columns of the sequence."
        )
    return each.reshape(each.shape + (1,) * (batch.ndim - each.ndim))
