"""Codebook patterns: the order in which a model meets the ``K`` codes of each frame."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchdata_kit.codec.pattern_base import Integers, Pattern
from torchdata_kit.codec.placement import Placement
from torchdata_kit.errors import ConfigError, require_int
from torchdata_kit.tensors import is_tensor, loads_safely


@loads_safely
@dataclass(frozen=True, init=False)
class DelayPattern(Pattern):
    """Shift row ``k`` right by ``delays[k]``. A count ``K`` means ``0..K-1``.

    ::

        1 2 3      1 2 3 _
        4 5 6  ->  _ 4 5 6

    ``fill`` stands before a row's codes and ``fill_end`` (by default ``fill``) after them; each is
    one id, or one per row. ``empty_initial`` and ``empty_final`` add columns of them.
    ``keep_tail=False`` cuts the last ``max(delays) - min(delays)`` columns.
    """

    delays: tuple[int, ...]
    fill: int | tuple[int, ...]
    fill_end: int | tuple[int, ...] | None
    empty_initial: int
    empty_final: int
    keep_tail: bool

    def __init__(
        self,
        delays: Integers,
        fill: Integers,
        *,
        fill_end: "Integers | None" = None,
        empty_initial: int = 0,
        empty_final: int = 0,
        keep_tail: bool = True,
    ) -> None:
        vars(self).update(
            delays=normalise_delays(delays),
            fill=_integers("fill", fill),
            fill_end=None if fill_end is None else _integers("fill_end", fill_end),
            empty_initial=require_int("empty_initial", empty_initial, 0),
            empty_final=require_int("empty_final", empty_final, 0),
            keep_tail=bool(keep_tail),
        )
        starts = tuple(self.empty_initial + delay for delay in self.delays)
        overhead = self.empty_initial + self._kept_delay() + self.empty_final
        placement = Placement(starts, (False,) * len(starts), 1, overhead)
        _bind(self, placement, self.fill, self.fill_end)

    def _kept_delay(self) -> int:
        return max(self.delays) if self.keep_tail else min(self.delays)

    @classmethod
    def musicgen(
        cls, delays: Integers, special: Integers, *, empty_initial: int = 0, keep_tail: bool = True
    ) -> "DelayPattern":
        """One column of ``special``, ``empty_initial`` more, then the delayed rows."""
        columns = 1 + require_int("empty_initial", empty_initial, 0)
        return cls(delays, special, empty_initial=columns, keep_tail=keep_tail)

    @classmethod
    def parler(cls, n_codebooks: int, bos: int, eos: int) -> "DelayPattern":
        """Row ``k`` is ``k`` times ``bos``, its codes, and ``K - k`` times ``eos``."""
        return cls(require_int("n_codebooks", n_codebooks, 1), bos, fill_end=eos, empty_final=1)

    @classmethod
    def dia(cls, delays: Integers, bos: int) -> "DelayPattern":
        """A row is its delay times ``bos``, then its codes, cut to ``T`` columns."""
        return cls._cut_to_clip(delays, bos, empty_initial=0)

    @classmethod
    def moshi(cls, delays: Integers, initial: Integers) -> "DelayPattern":
        """A row is its delay plus one times ``initial``, then its codes, cut to ``T + 1``."""
        return cls._cut_to_clip(delays, initial, empty_initial=1)

    @classmethod
    def _cut_to_clip(cls, delays: Integers, fill: Integers, empty_initial: int) -> "DelayPattern":
        kind = _CutDelayPattern if min(normalise_delays(delays)) else cls
        return kind(delays, fill, empty_initial=empty_initial, keep_tail=False)


@loads_safely
class _CutDelayPattern(DelayPattern):
    """Cuts all ``max(delays)`` columns, as Dia and Moshi do even when every row is delayed."""

    def _kept_delay(self) -> int:
        return max(self.delays) if self.keep_tail else 0


@loads_safely
@dataclass(frozen=True, init=False)
class UnrolledPattern(Pattern):
    """Give each frame several columns, with row ``k`` in column ``flattening[k]`` of them.

    ::

        1 2      1 _ 2 _
        3 4  ->  _ 3 _ 4      flattening [0, 1, 1]
        5 6      _ 5 _ 6

    A count ``K`` means one row per column.
    """

    flattening: tuple[int, ...]
    fill: int | tuple[int, ...]
    empty_initial: int

    def __init__(self, flattening: Integers, fill: Integers, *, empty_initial: int = 0) -> None:
        vars(self).update(
            flattening=normalise_delays(flattening, "flattening"),
            fill=_integers("fill", fill),
            empty_initial=require_int("empty_initial", empty_initial, 0),
        )
        starts = tuple(self.empty_initial + group for group in self.flattening)
        step = max(self.flattening) + 1
        _bind(self, Placement(starts, (False,) * len(starts), step, self.empty_initial), self.fill)


@loads_safely
@dataclass(frozen=True, init=False)
class CoarseFirstPattern(Pattern):
    """All of row 0 first, then the other rows, shifted right by ``delays``.

    ::

        1 2      1 2 _ _ _
        3 4  ->  _ _ 3 4 _      delays [0, 1]
        5 6      _ _ _ 5 6

    ``delays`` has one entry for each of rows ``1..K-1``; a count ``n`` means ``0..n-1``.
    ``keep_tail=False`` cuts the last ``max(delays) - min(delays)`` columns.
    """

    delays: tuple[int, ...]
    fill: int | tuple[int, ...]
    empty_initial: int
    keep_tail: bool

    def __init__(
        self, delays: Integers, fill: Integers, *, empty_initial: int = 0, keep_tail: bool = True
    ) -> None:
        vars(self).update(
            delays=normalise_delays(delays),
            fill=_integers("fill", fill),
            empty_initial=require_int("empty_initial", empty_initial, 0),
            keep_tail=bool(keep_tail),
        )
        starts = tuple(self.empty_initial + delay for delay in (0, *self.delays))
        waits = (False,) + (True,) * len(self.delays)
        overhead = max(starts) if self.keep_tail else min(starts[1:])
        _bind(self, Placement(starts, waits, 1, overhead), self.fill)


def normalise_delays(delays: object, name: str = "delays") -> tuple[int, ...]:
    """One non-negative integer per row, from a sequence of them or a count ``K``: ``0..K-1``."""
    values = _integers(name, delays, minimum=0)
    values = tuple(range(values)) if isinstance(values, int) else values
    if not values:
        raise ConfigError(f"{name} must cover at least one codebook, but is {delays!r}.")
    return values


def _integers(name: str, value: Any, minimum: int | None = None) -> int | tuple[int, ...]:
    """One integer, or a tuple of those in a sequence, array or tensor."""
    if is_tensor(value) or isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(require_int(f"{name}[{k}]", each, minimum) for k, each in enumerate(value))
    return require_int(name, value, minimum)


def _bind(
    pattern: Pattern,
    placement: Placement,
    fill: int | tuple[int, ...],
    fill_end: int | tuple[int, ...] | None = None,
) -> None:
    """Give a frozen pattern its placement, and both its fills row by row."""
    rows = len(placement.starts)
    before = _per_row("fill", fill, rows)
    after = before if fill_end is None else _per_row("fill_end", fill_end, rows)
    vars(pattern).update(_placement=placement, _fill=before, _fill_end=after)


def _per_row(name: str, fill: int | tuple[int, ...], rows: int) -> tuple[int, ...]:
    ids = (fill,) * rows if isinstance(fill, int) else fill
    if len(ids) != rows:
        raise ConfigError(
            f"{name} has {len(ids)} ids, but the pattern has {rows} rows. Give one id, or one "
            "per row."
        )
    if not all(-(2**63) <= value < 2**63 for value in ids):
        raise ConfigError(f"{name} must fit int64, but is {fill}.")
    return ids
