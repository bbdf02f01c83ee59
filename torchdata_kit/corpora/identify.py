"""The one place that decides what kind of thing a ``source`` argument is."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from torchdata_kit.corpora.audio_corpus import AudioCorpus
from torchdata_kit.corpora.layouts.frames import is_frame
from torchdata_kit.corpora.layouts.tars import TAR_NAME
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
    ``"records"`` as they were given. A ``"manifest"`` is whatever ``open_corpus`` takes: an
    ``AudioCorpus``, a table, or any other location, since that says best what is wrong with it.
    """
    if isinstance(source, TextCorpus):
        return "text corpus", as_corpus(source, options)
    if isinstance(source, (str, os.PathLike, Location, Pack)):
        return _identify_location(pack_location(source, options))
    if isinstance(source, AudioCorpus) or is_frame(source):
        return "manifest", source
    is_iterable = isinstance(source, Iterable) or hasattr(source, "__getitem__")
    if not is_iterable or isinstance(source, Mapping):
        raise ConfigError(
            "Expected a path or a URL as the source, or an iterable of records, but got a "
            f"{type(source).__name__}."
        )
    return "records", source


def as_sources(source: Any) -> list[Any]:
    """The ``source`` argument as a list of sources. A list of records or tars is one source."""
    if not isinstance(source, (list, tuple)) or (source and isinstance(source[0], Mapping)):
        return [source]
    if not source:
        raise ConfigError("source is an empty list. Give at least one source, or one record.")
    if all(
        isinstance(each, (str, os.PathLike)) and TAR_NAME.fullmatch(Location.of(each).name)
        for each in source
    ):
        return [AudioCorpus(source)]
    return list(source)


def identify_as_one(source: Any, options: StorageOptions) -> tuple[Form, Any]:
    """Like ``identify``, but it also takes a list of one source, or of several corpora of audio."""
    (first, *others) = found = [identify(each, options) for each in as_sources(source)]
    if not others:
        return first
    if forms := [form for form, _ in found if form != "manifest"]:
        what = "records" if forms[0] == "records" else f"a {forms[0]}"
        raise ConfigError(
            f"Only corpora of audio or mels are read together, and the list has {what}. Give "
            "each source by itself."
        )
    return "manifest", AudioCorpus([each for _, each in found])


def identify_for_packing(source: Any, options: StorageOptions) -> list[tuple[Form, Any]]:
    """A list is several sources if it starts with a location or a DataFrame, or else records."""
    is_list = isinstance(source, (list, tuple)) and source and not isinstance(source[0], Mapping)
    if not is_list or identify(source[0], options)[0] == "records":
        return [identify(source, options)]
    sources = [identify(each, options) for each in source]
    if len(sources) > 1 and any(form == "pack" for form, _ in sources):
        raise ConfigError("Packs are not joined here. Pack each source, then use merge_packs.")
    return sources


def as_manifest(form: Form, source: Any) -> Any:
    """An identified source as ``open_corpus`` takes it, or an error if it is no manifest."""
    if form == "records":
        raise ConfigError(
            "Records cannot be read directly. Pack them with pack_mels or pack_audio, or with "
            "pack_codec if they have codes."
        )
    if form == "pack":
        raise ConfigError(
            f"{source} is a pack, not a manifest. Open it with a dataset, such as MelSpecDataset."
        )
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
