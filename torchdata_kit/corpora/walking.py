"""The files under a folder, on any storage."""

import re
from collections.abc import Callable, Iterator

from torchdata_kit.errors import DataError
from torchdata_kit.pack.format import HEADER_NAME, SHARD_NAME
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import listing
from torchdata_kit.storage.requests import concurrently

_DEEPEST_FOLDER = 20


def visible(folder: Location) -> dict[str, int | None]:
    """A folder's entries, without the hidden ones and what a Mac adds to an archive."""
    entries = listing(folder).items()
    return {name: size for name, size in entries if name[:1] != "." and name != "__MACOSX"}


def walk(root: Location) -> list[str]:
    """The path of each visible file from ``root``, sorted folder by folder. Packs are left out."""
    found: list[str] = []
    prefixes = [""]
    each: Callable[..., list[dict[str, int | None]] | Iterator[dict[str, int | None]]]
    each = map if root.is_local else concurrently
    for _ in range(_DEEPEST_FOLDER + 1):
        folders = [root / prefix[:-1] if prefix else root for prefix in prefixes]
        listed, prefixes = zip(prefixes, each(visible, folders), strict=True), []
        for prefix, entries in listed:
            if prefix and (HEADER_NAME in entries or any(map(SHARD_NAME.fullmatch, entries))):
                continue
            found += [prefix + name for name, size in entries.items() if size is not None]
            prefixes += [f"{prefix}{name}/" for name, size in entries.items() if size is None]
        if not prefixes:
            return sorted(found, key=lambda path: path.split("/"))
    raise DataError(
        f"{root / prefixes[0]} is over {_DEEPEST_FOLDER} folders deep. Is a link circular?"
    )


def check_name(folder: Location, path: str) -> None:
    """Refuse a name that could not be stored or printed."""
    if re.search("[\ud800-\udfff]", path):
        raise DataError(f"{folder}: the name {path!r} is not valid UTF-8. Rename the file.")
