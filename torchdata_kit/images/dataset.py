"""Random access to the rows of image-pair shards."""

import operator
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from torchdata_kit.errors import DataError
from torchdata_kit.images.lines import find_rows, parse_row
from torchdata_kit.images.shards import INCOMPLETE, shard_names
from torchdata_kit.jobs import collect, run_tasks
from torchdata_kit.storage.location import Location, PathLike, StorageOptions
from torchdata_kit.storage.reading import is_file, listing, read_ranges


class ImagePairDataset(Dataset[dict[str, Any]]):
    """The rows of a folder of shards, of one shard, or of a list of either.

    An item is ``{"input": str, "edit": str, "pairs": [(before, after), ...]}``, with RGB PIL
    images. Opening reads the shards once, to find their lines. An item then takes one read.
    """

    def __init__(
        self, source: PathLike | Iterable[PathLike], *, storage_options: StorageOptions = None
    ) -> None:
        is_list = isinstance(source, Iterable) and not isinstance(source, (str, os.PathLike))
        sources: Any = source if is_list else [source]
        roots = [Location.of(each, storage_options) for each in sources]
        self._shards = [shard for root in roots for shard in _find_shards(root)]
        searches = run_tasks(find_rows, self._shards, None, self._shards)
        found = collect(searches, "Finding rows", len(self._shards), "shard")
        if not any(map(len, found)):
            raise DataError(f"Found no rows in [{', '.join(map(str, roots))}].")
        self._rows = np.concatenate(found)
        self._shard_of = np.repeat(np.arange(len(found)), [len(rows) for rows in found])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"Row {index} is out of range: there are {len(self)}.")
        shard = self._shards[self._shard_of[index]]
        line, start, stop = self._rows[index].tolist()
        [row] = read_ranges([(shard, start, stop)])
        return parse_row(bytes(row), f"{shard}, line {line}")

    def __repr__(self) -> str:
        return f"ImagePairDataset({len(self):,} rows in {len(self._shards):,} shards)"


def _find_shards(source: Location) -> list[Location]:
    if is_file(source):
        return [source]
    if is_file(source / INCOMPLETE):
        raise DataError(f"{source} is unfinished. Run pack_image_pairs again to complete it.")
    if names := shard_names(listing(source)):
        return [source / name for name in names]
    raise FileNotFoundError(f"{source}: found no shards, such as 0000.tsv.")
