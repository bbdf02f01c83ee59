"""Write files whole or not at all, and delete them."""

import contextlib
import errno
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from torchdata_kit.storage import s3
from torchdata_kit.storage.failures import NO_ROOM
from torchdata_kit.storage.location import Location, process_lock
from torchdata_kit.storage.requests import request

_DRAFT = re.compile(r"(?s)\.(.+)\.[0-9a-f]{16}\.draft")
_SPOOL_BYTES = 16 << 20
# One PUT is atomic and, unlike a multipart upload, leaves nothing behind when it is killed.
_SINGLE_PUT_BYTES = 96 << 20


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
    with (
        _explain_full_disk(f"{location} by way of {tempfile.gettempdir()}"),
        tempfile.SpooledTemporaryFile(_SPOOL_BYTES) as spool,
    ):
        yield spool
        length = spool.seek(0, os.SEEK_END)
        if length <= _SPOOL_BYTES or location.is_private:  # memory:// ignores autocommit=False.
            spool.seek(0)
            _put(location, spool.read())
        else:
            request(location, partial(_upload, spool, length, location.is_hub))


def write(location: Location, *pieces: bytes | memoryview) -> None:
    """Publish a file made of these pieces."""
    if location.is_s3 and sum(memoryview(piece).nbytes for piece in pieces) <= _SINGLE_PUT_BYTES:
        _put(location, b"".join(pieces))
        return
    with publish(location) as file:
        for piece in pieces:
            file.write(piece)


def create(location: Location, data: bytes) -> None:
    """Publish a small file, or raise ``FileExistsError``. Of several racing callers, one wins."""
    if location.is_s3:
        s3.create(location, data)
        return
    if not location.is_local:
        with process_lock if location.is_private else contextlib.nullcontext():
            _put(location, data, mode="create")
        return
    with _draft(location) as (file, path):
        file.write(data)
        _flush(file)
        try:
            os.link(path, location.url)
        except FileExistsError:
            raise FileExistsError(f"{location} already exists.") from None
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
    name = os.fsencode(location.name)[:200].decode(errors="ignore")  # A name has 255 bytes.
    path = os.path.join(folder, f".{name}.{secrets.token_hex(8)}.draft")
    try:
        with _explain_full_disk(location):
            with contextlib.suppress(FileExistsError):  # Then `open` says "Not a directory".
                os.makedirs(folder, exist_ok=True)
            with open(path, "xb") as file:
                yield file, path
        _sync_folder(folder)
    finally:
        with contextlib.suppress(OSError):
            os.remove(path)


@contextlib.contextmanager
def _explain_full_disk(where: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM or "No room to write" in str(error):
            raise
        advice = "Nothing was damaged: free some space, and run again"
        raise OSError(
            error.errno, f"No room to write {where}: {error.strerror}. {advice}"
        ) from None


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


def _put(location: Location, data: bytes, **options: str) -> None:
    request(location, lambda filesystem, path: filesystem.pipe_file(path, data, **options))


def _upload(spool: IO[bytes], length: int, is_hub: bool, filesystem: Any, path: str) -> None:
    part_bytes = max(_SPOOL_BYTES, length // 9000)  # S3 takes up to 10,000 parts.
    # Without autocommit, a file appears only when it is committed. The Hub refuses that, but has
    # no need of it: it sends nothing until the file is closed.
    file = filesystem.open(path, "wb", block_size=part_bytes, autocommit=is_hub)
    try:
        spool.seek(0)
        shutil.copyfileobj(spool, file, _SPOOL_BYTES)
        file.close()
        if not is_hub:
            file.commit()
    except BaseException:
        with contextlib.suppress(Exception):
            file.discard()
        with contextlib.suppress(AttributeError):
            file.closed = True  # Or its finaliser would publish what it has.
        raise
