"""A pack that is never written: records that a dataset holds in a few large arrays."""

from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from torchdata_kit.pack.arrays import ArrayReader
from torchdata_kit.pack.format import Header, ShardFile
from torchdata_kit.storage.location import Location


class HeldArrays(ArrayReader):
    """Reads the files that a ``ShardWriter`` put into a dict."""

    def __init__(self, files: dict[str, NDArray[Any]], header: Header, index: pa.Table) -> None:
        super().__init__(Location("records"), header, index, None)
        self._files = files

    def _map(self, file: ShardFile) -> NDArray[Any]:
        values = self._files[file.name].view()
        values.flags.writeable = False
        return values
