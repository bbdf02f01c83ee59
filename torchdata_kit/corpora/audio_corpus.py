"""``AudioCorpus``, and turning whatever a user gives as a source of audio into a ``Corpus``."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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


@dataclass(frozen=True)
class _Source:
    """A location or a table, and how to read it."""

    data: Any
    settings: ReadSettings
    options: StorageOptions

    def filled_in(self, outer: ReadSettings, options: StorageOptions) -> "_Source":
        """This source, with the outer settings and options wherever it has none of its own."""
        own, options = self.settings, options if self.options is None else self.options
        settings = replace(
            own if own.fields or own.header else outer,
            audio_root=_with_options(own.audio_root or outer.audio_root, options),
            path_map=checked_path_map({**outer.path_map, **own.path_map}),
        )
        return _Source(_with_options(self.data, options), settings, options)


class AudioCorpus:
    """A corpus of audio in any known layout. Pass it wherever its source could be passed.

    It is for looking at a corpus, and for saying what cannot be guessed.

    Args:
        source: a manifest, a file list, a folder, a tar, a Parquet file, Lhotse's cuts, a
            DataFrame, a ``datasets.Dataset``, or a list of these. Another ``AudioCorpus`` keeps its
            own settings, and takes from these keywords only what it lacks.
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
        settings = replace(
            _with_fields(fields),
            audio_root=None if audio_root is None else Location.of(audio_root, storage_options),
            path_map=checked_path_map(path_map),
        )
        self._sources: list[_Source] = []
        for each in sources:
            if isinstance(each, AudioCorpus):
                self._sources += [own.filled_in(settings, storage_options) for own in each._sources]
            else:
                checked = _checked_source(each, storage_options)
                self._sources.append(_Source(checked, settings, storage_options))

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
        return f"AudioCorpus({', '.join(describe(each.data) for each in self._sources)})"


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
    opened = []
    for source in AudioCorpus(list(sources), path_map=path_map, storage_options=options)._sources:
        settings = replace(source.settings, skips=skips, reads_audio=reads_audio)
        opened.append((source.data, Location.of(".", source.options), settings))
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
        return _with_options(Location.of(source, options), options)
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
