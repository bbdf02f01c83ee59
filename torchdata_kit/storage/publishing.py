"""Write files whole or not at all, and delete them."""

import contextlib
import errno
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from torchdata_kit.storage.location import Location
from torchdata_kit.storage.requests import request

_DRAFT = re.compile(r"(?s)\.(.+)\.[0-9a-f]{16}\.draft")
_SPOOL_BYTES = 16 << 20


@contextlib.contextmanager
def publish(location: Location) -> Iterator[IO[bytes]]:
    """A file to write, which appears at ``location`` only if the block ends without an error."""
    if location.is_local:
        with _draft(location) as (file, path):
            yield file
            _flush(file)
            os.replace(path, location.url)
        return
    # Written aside first, so that an upload can start again after an outage.
    with tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as spool:
        yield spool
        request(location, lambda filesystem, path: _upload(spool, filesystem, path))


def write(location: Location, *pieces: bytes | memoryview) -> None:
    """Publish a file made of these pieces."""
    with publish(location) as file:
        for piece in pieces:
            file.write(piece)


def create(location: Location, data: bytes) -> None:
    """Publish a small file, or raise ``FileExistsError``. Of several racing callers, one wins."""
    if not location.is_local:
        request(location, lambda filesystem, path: filesystem.pipe_file(path, data, mode="create"))
        return
    with _draft(location) as (file, path):
        file.write(data)
        _flush(file)
        try:
            os.link(path, location.url)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            with open(location.url, "xb") as claimed:  # A filesystem without hard links.
                claimed.write(data)


def remove(location: Location) -> None:
    """Delete one file, if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if location.is_local:
            os.remove(location.url)
        else:
            request(location, lambda filesystem, path: filesystem.rm_file(path))


def remove_if_empty(folder: Location) -> None:
    """Delete an empty local folder. On an object store, a folder ends with its last file."""
    if folder.is_local:
        with contextlib.suppress(OSError):
            os.rmdir(folder.url)


def drafted_name(name: str) -> str | None:
    """If ``name`` is what a killed ``publish`` left behind, the name it was to get."""
    match = _DRAFT.fullmatch(name)
    return match[1] if match else None


@contextlib.contextmanager
def _draft(location: Location) -> Iterator[tuple[IO[bytes], str]]:
    """A temporary file beside ``location``, and its path."""
    folder = location.parent.url
    path = os.path.join(folder, f".{location.name[:100]}.{secrets.token_hex(8)}.draft")
    try:
        os.makedirs(folder, exist_ok=True)
        with open(path, "xb") as file:
            yield file, path
        _sync_folder(folder)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        advice = "Nothing was damaged: free some space, and run again"
        raise OSError(
            error.errno, f"No room to write {location}: {error.strerror}. {advice}"
        ) from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(path)


def _flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
    file.close()


def _sync_folder(folder: str) -> None:
    """Make a rename survive a power cut, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _upload(spool: IO[bytes], filesystem: Any, path: str) -> None:
    # Closing an ordinary fsspec file publishes it, even when an error cut it short.
    file = filesystem.open(path, "wb", autocommit=False)
    try:
        spool.seek(0)
        shutil.copyfileobj(spool, file, _SPOOL_BYTES)
        file.close()
        file.commit()
    except BaseException:
        with contextlib.suppress(Exception):
            file.discard()
        raise
