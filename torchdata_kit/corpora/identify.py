"""The one place that decides what kind of thing a ``source`` argument is."""

import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from torchdata_kit.corpora.text_corpus import TextCorpus, as_corpus, corpus_root
from torchdata_kit.errors import ConfigError
from torchdata_kit.pack.opening import is_pack
from torchdata_kit.pack.reader import Pack, pack_location
from torchdata_kit.storage.location import Location, StorageOptions
from torchdata_kit.storage.reading import is_file, listing

Form = Literal["pack", "text corpus", "manifest", "records"]


def identify(source: Any, options: StorageOptions) -> tuple[Form, Any]:
    """The form of one source, and the source as that form's reader takes it.

    A ``"pack"`` comes as its ``Location``, a ``"text corpus"`` as a ``TextCorpus``, and
    ``"records"`` as they were given. A DataFrame is a ``"manifest"``, and so is any other location,
    since the reader of manifests says best what is wrong with it.
    """
    if isinstance(source, TextCorpus):
        return "text corpus", as_corpus(source, options)
    if isinstance(source, (str, os.PathLike, Location, Pack)):
        return _identify_location(pack_location(source, options))
    # No DataFrame can exist before someone has imported pandas.
    if isinstance(source, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        return "manifest", source
    is_iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
    if not is_iterable or isinstance(source, Mapping):
        raise ConfigError(
            "Expected a path or a URL as the source, or an iterable of records, but got a "
            f"{type(source).__name__}."
        )
    return "records", source


def as_sources(source: Any) -> list[Any]:
    """The ``source`` argument as a list of sources. A list of records is one source."""
    if not isinstance(source, (list, tuple)) or (source and isinstance(source[0], Mapping)):
        return [source]
    if not source:
        raise ConfigError("source is an empty list. Give at least one source, or one record.")
    return list(source)


def as_manifest(form: Form, source: Any) -> Any:
    """An identified source as ``read_manifest`` takes it, or an error if it is no manifest."""
    if form == "records":
        raise ConfigError("Records cannot be read directly. Write a pack of them with pack_mels.")
    if form == "pack":
        raise ConfigError(f"{source} is a pack, not a manifest. Open it with MelSpecDataset.")
    return corpus_root(source) if form == "text corpus" else source


def _identify_location(location: Location) -> tuple[Form, Any]:
    try:
        if is_pack(location):
            return "pack", location
        if _is_text_corpus(listing(location)):
            return "text corpus", as_corpus(location, location.options)
    except PermissionError:
        # To someone who may read but not list, S3 says "forbidden" of all that does not exist.
        if not is_file(location):
            raise
    return "manifest", location


def _is_text_corpus(entries: Mapping[str, int | None]) -> bool:
    has_codes = any(name.startswith("encodec") and size is None for name, size in entries.items())
    return has_codes or {"manifest", "vocab.txt"} <= entries.keys()
