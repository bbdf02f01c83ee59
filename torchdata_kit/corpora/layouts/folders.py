"""A folder of sound files, with their texts in sidecars or in LibriSpeech's ``*.trans.txt``."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from torchdata_kit.corpora import fields
from torchdata_kit.corpora.layouts.kaldi import read_entries
from torchdata_kit.corpora.layouts.sidecars import sidecar_columns, sidecars_of
from torchdata_kit.corpora.parts import Files, ReadSettings, Rows
from torchdata_kit.errors import DataError
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import read, read_each
from torchdata_kit.tables.columns import TEXT
from torchdata_kit.tables.json_rows import from_objects
from torchdata_kit.tables.reading import Table
from torchdata_kit.tables.text import MAX_ROW_BYTES


@dataclass(frozen=True)
class AudioFolder:
    """The ``sounds`` under a folder, and the ``others`` beside them, as paths from the folder."""

    folder: Location
    sounds: Sequence[str]
    others: frozenset[str]
    settings: ReadSettings

    def read(self) -> Rows:
        stems = [name.rpartition(".")[0] for name in self.sounds]
        sidecars = [sidecars_of(stem, self.others, self.settings) for stem in stems]
        files = {name: self.folder / name for each in sidecars for name in each.values()}
        read_files = read_each(list(files.values()), partial(read, limit=MAX_ROW_BYTES))
        contents = dict(zip(files, read_files, strict=True))
        transcripts, transcript_files = self._transcripts()

        def sidecar(name: str) -> tuple[bytes, Location]:
            if isinstance(data := contents[name], DataError):
                raise data
            return data, files[name]

        rows, faults = [], {}
        for row, (stem, names) in enumerate(zip(stems, sidecars, strict=True)):
            columns: dict[str, Any] = {"text": transcripts[stem]} if stem in transcripts else {}
            try:
                columns |= sidecar_columns({e: sidecar(n) for e, n in names.items()}, self.settings)
            except DataError as error:
                faults[row] = str(error)
            rows.append(columns)
        paths = [f"./{name}" if name[0] == "~" else name for name in self.sounds]
        for columns, path in zip(rows, paths, strict=True):
            if "name" in columns:  # AudioCraft's sidecars have the piece's title there.
                columns["source_name"] = columns.pop("name")
            columns["audio_path"] = path
        arrow = from_objects(rows, lambda row: str(self.folder / self.sounds[row]))
        table = fields.typed(Table(arrow, str(self.folder)), self.settings)
        return Rows(
            fields.with_meanings(table, self.settings),
            Files(pa.array(paths, TEXT), (self.folder,)),
            str(self.folder),
            pa.array(self.sounds, TEXT),
            names=pa.array(stems, TEXT),
            keeps_names=True,
            faults=faults,
            files=[*files.values(), *transcript_files],
        )

    def _transcripts(self) -> tuple[dict[str, str], list[Location]]:
        """The text of each stem that a ``*.trans.txt`` in its folder lists, and those files."""
        names = sorted(name for name in self.others if name.endswith(".trans.txt"))
        files = [self.folder / name for name in names]
        texts: dict[str, str] = {}
        for name, entries in zip(names, read_each(files, read_entries), strict=True):
            if isinstance(entries, DataError):
                raise entries
            prefix = name[: name.rfind("/") + 1]
            texts |= {prefix + id: entry.value for id, entry in entries.items()}
        return texts, files
