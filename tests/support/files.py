"""Folders on any storage, as dicts."""

from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import write
from torchdata_kit.storage.reading import listing, read
from torchdata_kit.storage.requests import concurrently

AS_SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank-end": lambda text: f"{text} \n\n".encode(),
    "no-final-newline": lambda text: text.rstrip("\n").encode(),
}


def put(folder, files):
    concurrently(lambda name: write(Location.of(folder) / name, files[name]), list(files))


def contents(folder):
    """Every entry, hidden ones too: a file's bytes, or a subfolder's own contents."""
    folder = Location.of(folder)
    entries = {
        name: contents(folder / name) if size is None else read(folder / name)
        for name, size in listing(folder).items()
    }
    # An object store has only files, but SeaweedFS lists an emptied folder for a while.
    return {name: each for name, each in entries.items() if folder.is_local or each != {}}
