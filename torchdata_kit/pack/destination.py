"""The folder that a pack is written into, and the step that makes the pack appear.

Shards are named by their content, so writers never disturb each other's, or an older pack's.
Only ``pack.json`` and ``index.parquet`` are contested. A writer claims them by creating

    unfinished/commit-<digest of the pack.json that it replaces>.json

which only one can do. The claim holds the new ``pack.json``, and the new index lies beside it, so
whoever finds the claim of a killed writer can finish its work. No lock is ever left to break.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from torchdata_kit.errors import DataError, ExistsError
from torchdata_kit.pack.format import (
    FORMAT,
    HEADER_NAME,
    INDEX_NAME,
    SHARD_NAME,
    UNFINISHED,
    File,
    Header,
    staged_index,
)
from torchdata_kit.pack.shards import Stored
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import create, drafted_name, remove, remove_if_empty, write
from torchdata_kit.storage.reading import listing, read

_WORK_NAME = re.compile(r"(commit|index|task)-[0-9a-f]{32}\.(json|parquet|arrow)")


class Destination:
    """Checks at once that a pack may be written here, and later commits it."""

    def __init__(self, folder: Location, overwrite: bool) -> None:
        self.folder = folder
        self._overwrite = overwrite
        self._base = self._read(folder / HEADER_NAME)
        names = listing(folder)
        if self._base is None:
            is_foreign = INDEX_NAME in names and not any(map(SHARD_NAME.fullmatch, names))
        else:
            is_foreign = FORMAT.encode() not in self._base and not any(
                map(SHARD_NAME.fullmatch, names)
            )
        if is_foreign:
            name = INDEX_NAME if self._base is None else HEADER_NAME
            raise ExistsError(f"{folder / name} is not part of a pack. Choose another folder.")
        # With a claim still lying there, this may be the rerun of a job killed in its last moment.
        claims = [name for name in listing(folder / UNFINISHED) if name.startswith("commit-")]
        if self._base is not None and not overwrite and not claims:
            raise self._taken()

    def commit(
        self, kind: str, metadata: Mapping[str, Any], stored: Stored, index: pa.Table
    ) -> Header:
        """Publish the pack whose shards have been written, and delete what it replaces."""
        sink = pa.BufferOutputStream()
        pq.write_table(index.combine_chunks(), sink, compression="zstd")
        index_bytes = sink.getvalue().to_pybytes()
        header = Header(kind, metadata, stored.fields, File.of(index_bytes), tuple(stored.shards))
        ours = header.to_bytes()
        if self._base not in (None, ours) and not self._overwrite:
            raise self._taken()

        claim = self.folder / UNFINISHED / f"commit-{File.of(self._base or b'').digest}.json"
        # Listed before the pack appears: whatever a later writer adds is not ours to delete.
        before = listing(self.folder)
        staged = staged_index(self.folder, header.index)
        write(staged, index_bytes)
        self._claim(claim, ours)
        if (current := self._read(self.folder / HEADER_NAME)) not in (self._base, ours):
            self._withdraw(header, claim, current)
            raise ExistsError(
                f"Another writer finished a pack at {self.folder} first, and that pack stands. "
                "To replace it, run again with overwrite=True."
            )
        if lost := _lost_files(header, before):
            remove(claim)
            raise DataError(
                f"{self.folder / lost[0]} was written, but is now missing or cut. Can every "
                "worker see this folder, and is another job using it? Run again."
            )
        self._publish(ours, index_bytes)
        self._clean(before, header)
        return header

    def _claim(self, claim: Location, ours: bytes) -> None:
        """Hold the claim, or see to it that its holder's pack is published."""
        while True:
            with contextlib.suppress(FileExistsError):
                return create(claim, ours)
            theirs = self._read(claim)
            if theirs == ours or self._read(self.folder / HEADER_NAME) != self._base:
                return None
            if theirs is not None and self._finish_for(claim, theirs):
                if theirs != self._base:
                    return None
                remove(claim)

    def _finish_for(self, claim: Location, theirs: bytes) -> bool:
        """Publish another writer's pack. If that cannot be done, drop its claim."""
        with contextlib.suppress(DataError, FileNotFoundError):
            header = Header.from_bytes(theirs, claim)
            index_bytes = read(staged_index(self.folder, header.index), limit=None)
            if not _lost_files(header, listing(self.folder)):
                self._publish(theirs, index_bytes)
                return True
        remove(claim)
        return False

    def _publish(self, header_bytes: bytes, index_bytes: bytes) -> None:
        files = [(INDEX_NAME, index_bytes), (HEADER_NAME, header_bytes)]
        # An older pack needs its index until the moment it is replaced. Readers of the new one
        # use the staged index in between.
        for name, data in files if self._base is None else reversed(files):
            write(self.folder / name, data)

    def _withdraw(self, header: Header, claim: Location, winner: bytes | None) -> None:
        """Delete the files of a pack that lost a race."""
        if self._read(claim) == header.to_bytes():
            remove(claim)
        with contextlib.suppress(DataError):
            standing = Header.from_bytes(winner or b"", self.folder)
            for name in header.files.keys() - standing.files.keys():
                remove(self.folder / name)
            if standing.index != header.index:
                remove(staged_index(self.folder, header.index))
        remove_if_empty(self.folder / UNFINISHED)

    def _clean(self, names: Mapping[str, int | None], header: Header) -> None:
        needed = header.files
        for name in names:
            drafted = drafted_name(name)
            if drafted in (HEADER_NAME, INDEX_NAME) or (
                SHARD_NAME.fullmatch(drafted or name) and name not in needed
            ):
                remove(self.folder / name)
        # Claims go last, as they tell a rerun that there is something left to do.
        for name in sorted(listing(self.folder / UNFINISHED), key=lambda name: "commit-" in name):
            if _WORK_NAME.fullmatch(drafted_name(name) or name):
                remove(self.folder / UNFINISHED / name)
        remove_if_empty(self.folder / UNFINISHED)

    def _taken(self) -> ExistsError:
        return ExistsError(
            f"{self.folder} already holds a pack. To replace it, use overwrite=True."
        )

    @staticmethod
    def _read(location: Location) -> bytes | None:
        try:
            return read(location)
        except FileNotFoundError:
            return None


def _lost_files(header: Header, sizes: Mapping[str, int | None]) -> list[str]:
    return [name for name, file in header.files.items() if sizes.get(name) != file.size]
