"""An opened corpus of audio: what every dataset, packer and ``check`` reads through."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from torchdata_kit.audio.decoding import SOUND_NAME
from torchdata_kit.corpora.discovery import describe, find_parts
from torchdata_kit.corpora.layouts.manifests import needs_recipe
from torchdata_kit.corpora.listing import in_batches
from torchdata_kit.corpora.manifests import Manifest, join
from torchdata_kit.corpora.parts import Files, Part, ReadSettings, Rows, Stream
from torchdata_kit.corpora.splits import splits_of_paths
from torchdata_kit.corpora.walking import walk
from torchdata_kit.errors import ConfigError
from torchdata_kit.pack.rows import some_of
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.requests import concurrently

_NEVER_DATA = re.compile(r"(?is)(.*/)?((readme|licen[sc]e)[^/]*|[^/]*\.md|thumbs\.db|desktop\.ini)")


class Corpus:
    """The parts of some sources, each given as the arguments of ``find_parts``.

    Making one lists folders and reads Parquet footers, and opens no tar.
    """

    def __init__(self, sources: Sequence[tuple[Any, Location, ReadSettings]]) -> None:
        if not sources:
            raise ConfigError("Give at least one manifest, or folder of manifests.")
        names = [describe(source) for source, *_ in sources]
        more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
        self.where = ", ".join(names[:3]) + more
        self.locations = [source for source, *_ in sources if isinstance(source, Location)]
        self._layouts = [find_parts(*each) for each in sources]
        self._reads_audio = all(settings.reads_audio for *_, settings in sources)
        self._used_files: set[str] = set()
        # Sources such as train.tsv and test.tsv name their splits too, if they name several.
        named = splits_of_paths([name.rpartition("/")[2] for name in names])
        has_own = any(split for layout in self._layouts for _, split in layout.parts)
        if has_own or len({*named}) < 2 or "other" in named:
            named = [None] * len(names)
        pairs = list(zip(self._layouts, named, strict=True))
        self.parts: list[Part] = [part for layout, _ in pairs for part, _ in layout.parts]
        self._splits = [own or split for layout, split in pairs for _, own in layout.parts]
        if not self._reads_audio and any(isinstance(part, Stream) for part in self.parts):
            raise needs_recipe(f"{self.where} holds audio")

    @cached_property
    def manifest(self) -> Manifest:
        """Every part's rows, read in this process."""
        return self.join(concurrently(read_part, self.parts))

    def join(self, parts: Sequence[Rows], unique_names: bool = False) -> Manifest:
        """The manifest, from the rows of each of ``self.parts``, wherever those were read."""
        for rows in () if self._reads_audio else parts:
            if not isinstance(rows.clips, Files) or np.any(rows.clips.is_audio):
                raise needs_recipe(f"{rows.table.where} names audio files and has no mel_path")
        self._used_files = {file.url for rows in parts for file in rows.files}
        manifest = join(self.where, parts, self._splits, unique_names)
        own = [text for layout in self._layouts for text in layout.warnings]
        return replace(manifest, warnings=(*own, *manifest.warnings))

    def unused_file_warnings(self, manifest: Manifest) -> Iterator[str]:
        """A warning for each source that is a folder with files of which no item was made."""
        if not (folders := [layout.folder for layout in self._layouts if layout.folder]):
            return
        paths = manifest.clips.paths
        clips = (clip for some in in_batches(paths, np.arange(len(paths.homes))) for clip in some)
        used = {*self._used_files, *(p.file.url for p in self.parts if isinstance(p, Stream))}
        used.update(place.url for clip in clips for place in clip.places)
        used = set(map(os.path.normpath, used))
        for folder in folders:
            with contextlib.suppress(PermissionError):
                names = self._wanted(walk(folder))
                if unused := [n for n in names if os.path.normpath((folder / n).url) not in used]:
                    yield f"{folder}: files not used: {some_of(unused)}."

    def _wanted(self, names: Iterable[str]) -> list[str]:
        """A corpus may ship both audio and mels, of which only one kind is read."""
        other_kind = re.compile(r"(?s).*\.npy") if self._reads_audio else SOUND_NAME
        return [n for n in names if not (_NEVER_DATA.fullmatch(n) or other_kind.fullmatch(n))]


def read_part(part: Part) -> Rows:
    """``part.read()``, as a function that pickles."""
    return part.read()
