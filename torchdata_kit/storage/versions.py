"""Tell whether a file has changed, where possible without reading it."""

import hashlib
import os
import re

from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import read_chunks, size
from torchdata_kit.storage.requests import request

# What back ends call the facts that change when a file is written: checksums, ids and times.
_CHANGES_ON_WRITING = re.compile(
    "etag|md5|crc|sha$|digest|blob_id|generation|modif|mtime|created", re.IGNORECASE
)


def version(location: Location) -> str:
    """A text that differs once the file has been written again."""
    if not location.is_local:
        return _remote_version(location)
    try:
        status = os.stat(location.url)
    except (OSError, ValueError):
        return str(size(location))  # Raises the error that reading would.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _remote_version(location: Location) -> str:
    """Not fsspec's ``ukey``, which for a web server depends on the URL alone."""
    info = request(location, lambda filesystem, path: filesystem.info(path))
    facts = {name: fact for name, fact in info.items() if fact and _CHANGES_ON_WRITING.search(name)}
    facts.pop("Last-Modified", None)  # A web server's counts only whole seconds.
    if facts:
        return f"{info['size']} {sorted(facts.items())}"
    digest = hashlib.sha256()
    for chunk in read_chunks(location):
        digest.update(chunk)
    return digest.hexdigest()
