"""Tell whether a file has changed, without reading it."""

import os

from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import size
from torchdata_kit.storage.requests import request


def version(location: Location) -> str:
    """A text that differs once the file has been written again."""
    if not location.is_local:
        return str(request(location, lambda filesystem, path: filesystem.ukey(path)))
    try:
        status = os.stat(location.url)
    except (OSError, ValueError):
        return str(size(location))  # Raises the error that reading would.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
