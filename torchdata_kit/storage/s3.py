"""Where s3fs, left to itself, is slow or not exact."""

import contextlib
import secrets
from typing import Any

from torchdata_kit.storage.failures import server_answer
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.requests import request


def listing(folder: Location) -> dict[str, int | None]:
    """A folder's entries. When it finds none, ``ls`` goes on to list the whole parent folder."""
    entries: dict[str, int | None] = {}
    position: dict[str, str] = {}

    def next_page(filesystem: Any, path: str) -> tuple[int, dict[str, Any]]:
        bucket, key, _ = filesystem.split_path(path)
        query = {"Bucket": bucket, "Prefix": f"{key}/" if key else "", "Delimiter": "/"}
        page = filesystem.call_s3("list_objects_v2", **query, **position, **filesystem.req_kw)
        return len(query["Prefix"]), page

    while True:
        start, page = request(folder, next_page)
        for subfolder in page.get("CommonPrefixes", ()):
            entries.setdefault(subfolder["Prefix"][start:-1], None)
        for file in page.get("Contents", ()):
            entries[file["Key"][start:]] = file["Size"]
        if not page.get("IsTruncated"):
            entries.pop("", None)  # The marker that a web console makes for a new folder.
            return entries
        position["ContinuationToken"] = page["NextContinuationToken"]


def require_file(location: Location) -> None:
    """Raise the error that reading would. The answer to a HEAD has no body to give its cause."""

    def get_first_byte(filesystem: Any, path: str) -> None:
        if not filesystem.split_path(path)[1]:  # A bucket is no file.
            raise FileNotFoundError(path)
        try:
            filesystem.cat_file(path, start=0, end=1)
        except OSError as error:
            if server_answer(error).status != 416:  # An empty file has no first byte.
                raise

    request(location, get_first_byte)


def create(location: Location, data: bytes) -> None:
    """A conditional PUT. If its answer is lost, the retry finds a file: a tag tells whose."""
    tag = secrets.token_hex(16)

    def put(filesystem: Any, path: str) -> None:
        filesystem.pipe_file(path, data, mode="create", Metadata={"writer": tag})

    try:
        request(location, put)
    except FileExistsError:
        # Even after one attempt, since aiohttp silently sends a PUT again on a broken connection.
        with contextlib.suppress(FileNotFoundError):
            metadata = request(location, lambda filesystem, path: filesystem.metadata(path))
            if tag in metadata.values():
                return
        raise
