"""``AudioCorpus``, and turning whatever a user gives as a source of audio into a ``Corpus``."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any
from warnings import warn

import pyarrow as pa

from torchdata_kit.corpora.corpus import Corpus
from torchdata_kit.corpora.discovery import describe
from torchdata_kit.corpora.fields import MEANINGS
from torchdata_kit.corpora.layouts.frames import is_frame, is_instance
from torchdata_kit.corpora.manifests import Manifest
from torchdata_kit.corpora.parts import ReadSettings
from torchdata_kit.corpora.paths import PathMap, checked_path_map
from torchdata_kit.errors import ConfigError
from torchdata_kit.storage.location import Location, PathLike, StorageOptions

if TYPE_CHECKING:
    import pandas as pd


class AudioCorpus:
    """A corpus of audio in any known layout. Pass it wherever its source could be passed.

    It is for looking at a corpus, and for saying what cannot be guessed.

    Args:
        source: a manifest, a file list, a folder, a tar, a Parquet file, Lhotse's cuts, a
            DataFrame, a ``datasets.Dataset``, or a list of these.
        fields: the column of ``"audio"``, ``"text"``, ``"name"``, ``"speaker"``, ``"split"``,
            ``"offset"`` or ``"duration"``, as in ``{"audio": "mic1", "text": "raw"}``. For a file
            without a header, a list that names each field: ``["audio", "speaker", "text"]``.
        audio_root: the folder that relative paths start from, in place of the manifest's own.
        path_map: moves prefixes of the paths: ``{"/old": "/new"}``.
    """

    def __init__(
        self,
        source: Any,
        *,
        fields: Mapping[str, str] | Sequence[str] | None = None,
        audio_root: PathLike | None = None,
        path_map: PathMap = None,
        storage_options: StorageOptions = None,
    ) -> None:
        sources = source if isinstance(source, (list, tuple)) else [source]
        self._sources = [_checked_source(each, storage_options) for each in sources]
        self._options = storage_options
        self._settings = replace(
            _with_fields(fields),
            audio_root=None if audio_root is None else Location.of(audio_root, storage_options),
            path_map=checked_path_map(path_map),
        )

    @cached_property
    def table(self) -> "pd.DataFrame":
        """A row for each item: ``name``, ``text``, and the corpus's other columns."""
        manifest = open_manifest(self)
        rows, faults = manifest.rows, list(manifest.clips.faults.values())
        if faults:
            warn(f"{faults[0]} Bad items like this: {len(faults):,}.", stacklevel=3)
        hidden = {"id", "name", "text", "caption"}
        hidden |= {"split"} if rows["split"].null_count == len(rows) else set()
        hidden |= {"struct_caption"} if rows["struct_caption"].equals(rows["caption"]) else set()
        others = {
            "id" if n == "source_id" else n: rows[n] for n in rows.column_names if n not in hidden
        }
        return pa.table({"name": rows["name"], "text": rows["caption"], **others}).to_pandas()

    def __repr__(self) -> str:
        return f"AudioCorpus({', '.join(map(describe, self._sources))})"


def open_corpus(
    sources: Sequence[Any],
    path_map: PathMap = None,
    options: StorageOptions = None,
    *,
    skips: bool = True,
    reads_audio: bool = True,
) -> Corpus:
    """One corpus of sources that ``identify`` calls manifests. See ``ReadSettings`` for the rest.

    An ``AudioCorpus`` keeps its own ``path_map`` and options, and takes these if it has none.
    """

    opened, prefixes = [], checked_path_map(path_map)
    for source in sources:
        corpus = source if isinstance(source, AudioCorpus) else AudioCorpus(source)
        own_options = options if corpus._options is None else corpus._options
        settings = replace(
            corpus._settings,
            audio_root=_with_options(corpus._settings.audio_root, own_options),
            path_map=checked_path_map({**prefixes, **corpus._settings.path_map}),
            skips=skips,
            reads_audio=reads_audio,
        )
        working = Location.of(".", own_options)
        opened += [(_with_options(e, own_options), working, settings) for e in corpus._sources]
    return Corpus(opened)


def open_manifest(
    source: Any, path_map: PathMap = None, options: StorageOptions = None, **settings: bool
) -> Manifest:
    """The items of one source, for a dataset. What is suspect about them is a Python warning."""
    manifest = open_corpus([source], path_map, options, **settings).manifest
    for text in manifest.warnings:
        warn(text, stacklevel=4)
    return manifest


def _with_options(source: Any, options: StorageOptions) -> Any:
    lacks_options = isinstance(source, Location) and source.options is None
    return replace(source, options=options) if lacks_options else source


def _checked_source(source: Any, options: StorageOptions) -> Any:
    if isinstance(source, (str, os.PathLike, Location)):
        return Location.of(source, options)
    if is_frame(source) or is_instance(source, "datasets", "Dataset"):
        return source
    raise ConfigError(
        "Expected a path, a URL, a DataFrame or a datasets.Dataset as the source, but got a "
        f"{type(source).__name__}."
    )


def _with_fields(fields: object) -> ReadSettings:
    if fields is None:
        return ReadSettings()
    if isinstance(fields, Mapping) and fields.keys() <= {*MEANINGS}:
        if all(isinstance(name, str) and name for name in fields.values()):
            return ReadSettings(fields=dict(fields))
    elif isinstance(fields, (list, tuple)) and all(isinstance(name, str) for name in fields):  # noqa: SIM102
        if "audio" in fields and len({*fields}) == len(fields):
            return ReadSettings(header=tuple(fields))
    raise ConfigError(
        f"fields must give the column of any of {', '.join(MEANINGS)}, as in "
        '{"text": "raw"}, or list different names that include "audio", as in ["audio", "text"]. '
        f"It is {fields!r}."
    )
