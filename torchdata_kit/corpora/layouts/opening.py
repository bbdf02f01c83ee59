"""A large file on any storage, as the file object that tarfile and Arrow read."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from torchdata_kit.errors import DataError
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import read_up_to, size


class RangeFile(io.RawIOBase):
    """Fetches exactly the bytes that are read. It holds no descriptor, so it survives a fork."""

    def __init__(self, location: Location) -> None:
        self.size = size(location)
        self._location, self._position = location, 0
        self._failure: Exception | None = None

    @contextlib.contextmanager
    def reporting(self, errors: tuple[type[Exception], ...], fault: str) -> Iterator[None]:
        """Turn a library's ``errors`` into a ``DataError``, unless the storage caused them."""
        try:
            yield
        except (DataError, MemoryError):  # Arrow's MemoryError is also one of its own errors.
            raise
        except errors as error:
            if self._failure:
                raise self._failure from None
            raise DataError(f"{self._location} {fault} ({error}). Copy it again.") from None

    def read(self, count: int = -1) -> bytes:
        stop = self.size if count < 0 else min(self._position + count, self.size)
        try:
            data = read_up_to(self._location, self._position, stop)
        except Exception as error:
            self._failure = error
            raise
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max((0, self._position, self.size)[whence] + offset, 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
