"""The tasks that write image shards. Each uses storage itself, and may run twice.

output_dir/
  0000.tsv                 a whole shard, streamed together from its parts
  .unfinished/             gone when the job ends
    <digest>.part          a few rows, named by the settings and the files that made them
    0000.tsv.json          a receipt: what 0000.tsv was made from, and its checksum
    incomplete             there from just before the first shard until after the last
"""

import contextlib
import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import PIL

from torchdata_kit.errors import DataError
from torchdata_kit.images.rows import Entry, build_row, read_entry
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import drafted_name, publish, remove, remove_if_empty, write
from torchdata_kit.storage.reading import is_file, listing, read, read_chunks
from torchdata_kit.storage.requests import concurrently

_WORK_FOLDER = ".unfinished"
INCOMPLETE = f"{_WORK_FOLDER}/incomplete"

_SHARD = re.compile(r"([0-9]{4}|[1-9][0-9]{4,})\.tsv")


class ImageShard(NamedTuple):
    """A shard to write: its file's name, and the entries of each of its parts."""

    name: str
    parts: list[list[Entry]]


class Part(NamedTuple):
    """A part's digest, how many images it holds, and why each of its bad rows is bad."""

    digest: str
    images: int
    skipped: list[str]

    @property
    def name(self) -> str:
        """Only a part with all of its rows has the name that a rerun looks for."""
        return f"{self.digest}.skips.part" if self.skipped else f"{self.digest}.part"


@dataclass(frozen=True)
class ImageTasks:
    """A job's settings, and its three tasks."""

    data_dir: Location
    output_dir: Location
    size: int
    image_format: str
    on_error: str

    def write_part(self, entries: Sequence[Entry]) -> Part:
        """Encode a few rows, unless a killed run left them. Bad rows are reported, not raised."""
        digest, sources = self._read(entries)
        part = Part(digest, sum(2 * len(entry.seeds) for entry in entries), [])
        if is_file(self._work(part.name)):
            return part
        rows, images, skipped = [], 0, []
        for entry, source in zip(entries, sources, strict=True):
            try:
                if isinstance(source, DataError):
                    raise source
                rows.append(build_row(self.data_dir, entry, source, self.size, self.image_format))
                images += 2 * len(entry.seeds)
            except DataError as error:
                if self.on_error == "raise":
                    return Part(digest, 0, [str(error)])
                skipped.append(str(error))
        part = Part(digest, images, skipped)
        write(self._work(part.name), *rows)
        return part

    def join_parts(self, shard: tuple[str, list[Part]]) -> None:
        """Publish a shard, and delete its parts."""
        name, parts = shard
        files = [self._work(part.name) for part in parts]
        try:
            with publish(self.output_dir / name) as file:
                checksum = 0
                for chunk in (chunk for each in files for chunk in read_chunks(each)):
                    file.write(chunk)
                    checksum = zlib.crc32(chunk, checksum)
                # Before the shard appears, so that no kill leaves a shard without its receipt.
                write(self._work(f"{name}.json"), json.dumps([checksum, parts]).encode())
        except FileNotFoundError:
            if self._published_parts(name) != parts:  # Or else this task's twin got here first.
                raise
        concurrently(remove, files)

    def finished_parts(self, shard: ImageShard) -> list[Part] | None:
        """A shard's parts, if an earlier run wrote just what this one would."""
        parts = self._published_parts(shard.name)
        if parts is None or len(parts) != len(shard.parts):
            return None
        for part, entries in zip(parts, shard.parts, strict=True):
            if (part.skipped and self.on_error == "raise") or part.digest != self._read(entries)[0]:
                return None
        return parts

    def _read(self, entries: Sequence[Entry]) -> tuple[str, list[list[bytes] | DataError]]:
        """A digest of all that decides these entries' rows, and their files' contents."""
        sources = [read_entry(self.data_dir, entry) for entry in entries]
        contents = [[] if isinstance(each, DataError) else each for each in sources]
        sizes = [[len(content) for content in each] for each in contents]
        settings = [self.size, self.image_format, PIL.__version__]
        # The entries' numbers keep equal rows in separate parts, so each shard may delete its own.
        digest = hashlib.sha256(json.dumps([settings, entries, sizes]).encode())
        for content in (content for each in contents for content in each):
            digest.update(content)
        return digest.hexdigest()[:32], sources

    def _published_parts(self, name: str) -> list[Part] | None:
        """What a shard's receipt lists, if the shard is there and matches it."""
        with contextlib.suppress(FileNotFoundError, json.JSONDecodeError):
            expected, parts = json.loads(read(self._work(f"{name}.json")))
            checksum = 0
            for chunk in read_chunks(self.output_dir / name):
                checksum = zlib.crc32(chunk, checksum)
            if checksum == expected:
                return [Part(*part) for part in parts]
        return None

    def _work(self, name: str) -> Location:
        return self.output_dir / f"{_WORK_FOLDER}/{name}"


def shard_names(names: Iterable[str]) -> list[str]:
    """Those that name shards, in order: 9999.tsv comes before 10000.tsv."""
    return sorted(filter(_SHARD.fullmatch, names), key=lambda name: (len(name), name))


def clear_work(output_dir: Location) -> None:
    """Delete parts and drafts, and the receipts unless an incomplete job will need them."""
    remove_drafts(output_dir)
    _remove_work(output_dir, lambda name: name.endswith(".part") or bool(drafted_name(name)))
    if not is_file(output_dir / INCOMPLETE):
        remove_receipts(output_dir)


def remove_receipts(output_dir: Location) -> None:
    """Delete the receipts of a job that is complete."""
    _remove_work(output_dir, lambda name: name.endswith(".tsv.json"))


def remove_drafts(output_dir: Location) -> None:
    """Delete the half-written shards of a killed run."""
    for name in listing(output_dir):
        if _SHARD.fullmatch(drafted_name(name) or ""):
            remove(output_dir / name)


def _remove_work(output_dir: Location, is_doomed: Callable[[str], bool]) -> None:
    work = output_dir / _WORK_FOLDER
    concurrently(remove, [work / name for name in listing(work) if is_doomed(name)])
    remove_if_empty(work)
