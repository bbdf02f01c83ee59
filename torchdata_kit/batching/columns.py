"""The extra columns and arrays that ``columns=`` adds to items and batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from torchdata_kit.batching.collate import DictCollate, PadCollate
from torchdata_kit.errors import ConfigError

Collate = Callable[[list[Any]], Any]
Columns = Sequence[str] | Mapping[str, Collate | None]
"""The ``columns=`` setting: names, or names with a collate of their own."""
OwnCollates = tuple[tuple[str, Collate], ...]


def checked_columns(columns: Columns | None) -> tuple[list[str], OwnCollates]:
    """The names in the ``columns=`` setting, and those of them that have their own collate."""
    names = [columns] if isinstance(columns, str) else () if columns is None else columns
    given = columns.items() if isinstance(columns, Mapping) else ()
    collates = tuple((name, collate) for name, collate in given if collate is not None)
    for name, collate in collates:
        if not callable(collate):
            raise ConfigError(
                f"columns[{name!r}] must be a collate such as PadCollate(0), or None, but is "
                f"{collate!r}."
            )
    return list(dict.fromkeys(names)), collates


def collate_columns(columns: Mapping[str, list[Any]], own: OwnCollates = ()) -> dict[str, Any]:
    """Collate each column's values, with its own collate if it has one.

    Otherwise numbers become a tensor, arrays are padded and gain ``<name>_lens``, and the rest
    stays a list.
    """
    batch: dict[str, Any] = {}
    collates = dict(own)
    for name, values in columns.items():
        if name in collates:
            items = [{name: item_value(value)} for value in values]
            batch.update(DictCollate({name: collates[name]})(items))
        elif all(issubclass(kind, (Real, np.bool_)) for kind in set(map(type, values))):
            batch[name] = torch.from_numpy(np.array(values))
        elif all(isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim for value in values):
            batch.update(DictCollate({name: PadCollate()})([{name: value} for value in values]))
        elif all(isinstance(value, torch.Tensor) for value in values):
            batch[name] = torch.stack(values)
        else:
            batch.setdefault(name, values)
    return batch


def item_value(value: Any) -> Any:
    """A record's value as an item holds it: an array becomes a tensor of its own."""
    return torch.from_numpy(np.array(value, order="C")) if isinstance(value, np.ndarray) else value


def without_null_numbers(table: pa.Table) -> pa.Table:
    """Gaps in numbers become NaN, as in pandas, so that a column has one type in all batches."""
    for place, (field, column) in enumerate(zip(table.schema, table.columns, strict=True)):
        if column.null_count and (
            pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
        ):
            filled = column.cast(pa.float64(), safe=False).fill_null(np.nan)
            table = table.set_column(place, field.name, filled)
    return table


class Strings(Sequence[str]):
    """A read-only list of strings that lives in Arrow, so that it costs no Python objects."""

    def __init__(self, values: pa.ChunkedArray) -> None:
        self._values = values

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, (int, np.integer)):
            return self._values[range(len(self))[index]].as_py()
        chosen = np.arange(len(self))[index]
        return self._values.take(chosen).to_pylist() if chosen.ndim else self[int(chosen)]

    def __iter__(self) -> Iterator[str]:
        for start in range(0, len(self), 4096):
            yield from self._values.slice(start, 4096).to_pylist()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (Strings, list, tuple)) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self)) if len(self) <= 10 else f"{repr(self[:10])[:-1]}, ...]"

    def tolist(self) -> list[str]:
        return list(self)
