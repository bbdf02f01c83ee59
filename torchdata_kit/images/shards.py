"""The tasks that write image shards. Each uses storage itself, and may run twice.

output_dir/
  0000.tsv                 a whole shard, streamed together from its parts
  .unfinished/             gone when the job ends
    <digest>.part          a few rows, named by the settings and the files that made them
    <digest>.json          a shard's receipt, named by the digests of its parts
    incomplete             there from just before the first shard until after the last
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import PIL

from torchdata_kit.errors import DataError
from torchdata_kit.images.rows import Entry, build_row, read_entry
from torchdata_kit.jobs.receipts import read_receipt, task_digest, write_receipt
from torchdata_kit.storage.checksums import crc32
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import drafted_name, publish, remove, remove_if_empty, write
from torchdata_kit.storage.reading import is_file, listing, read_chunks
from torchdata_kit.storage.requests import concurrently

_WORK_FOLDER = ".unfinished"
INCOMPLETE = f"{_WORK_FOLDER}/incomplete"
PART_SUFFIX, RECEIPT_SUFFIX = ".part", ".json"

_SHARD_NAME = re.compile(r"([0-9]{4}|[1-9][0-9]{4,})\.tsv")


class Part(NamedTuple):
    """A few encoded rows. ``skipped`` has the cause for each entry that was left out."""

    digest: str
    rows: int
    images: int
    skipped: list[str]

    @property
    def path(self) -> str:
        """Where it is in the output folder. A rerun looks only for parts with all their rows."""
        return f"{_WORK_FOLDER}/{self.digest}{'.skips' if self.skipped else ''}{PART_SUFFIX}"


EncodedShard = tuple[str, list[Part]]
"""A shard's file name, and its parts."""


@dataclass(frozen=True)
class ImageTasks:
    """A job's settings, and its three tasks."""

    data_dir: Location
    output_dir: Location
    size: int
    image_format: str
    skips_bad_rows: bool

    def write_part(self, entries: Sequence[Entry]) -> Part:
        """Encode a few rows, unless a killed run has left them."""
        digest, sources = self._read_sources(entries)
        part = Part(digest, len(entries), sum(2 * len(entry.seeds) for entry in entries), [])
        if is_file(self.output_dir / part.path):
            return part
        rows, images, skipped = [], 0, []
        for entry, source in zip(entries, sources, strict=True):
            try:
                if isinstance(source, DataError):
                    raise source
                rows.append(build_row(self.data_dir, entry, source, self.size, self.image_format))
                images += 2 * len(entry.seeds)
            except DataError as error:
                if not self.skips_bad_rows:
                    raise DataError(f'{error} Repair it, or pass on_error="skip".') from None
                skipped.append(str(error))
        part = Part(digest, len(rows), images, skipped)
        write(self.output_dir / part.path, *rows)
        return part

    def join_parts(self, shard: EncodedShard) -> EncodedShard:
        """Publish a shard by joining its parts, and then delete them."""
        name, parts = shard
        files = [self.output_dir / part.path for part in parts]
        receipt = self._receipt(name, [part.digest for part in parts])
        try:
            with publish(self.output_dir / name) as file:
                value = 0
                for chunk in (chunk for each in files for chunk in read_chunks(each)):
                    file.write(chunk)
                    value = crc32(chunk, value)
                # Before the shard appears, so that no kill leaves a shard without its receipt.
                write_receipt(receipt, {name: value}, json.dumps(parts).encode())
        except FileNotFoundError:  # Harmless if another run of this task has done the work.
            if read_receipt(receipt, self.output_dir) is None:
                raise
        concurrently(remove, files)
        return shard

    def find_finished(self, shard: tuple[str, list[list[Entry]]]) -> EncodedShard | None:
        """Find the shard that an earlier run wrote, if it is just what this run would write."""
        name, planned_parts = shard
        receipt = self._receipt(name, [self._read_sources(each)[0] for each in planned_parts])
        parts = [Part(*part) for part in json.loads(read_receipt(receipt, self.output_dir) or "[]")]
        is_usable = self.skips_bad_rows or not any(part.skipped for part in parts)
        return (name, parts) if parts and is_usable else None

    def _read_sources(self, entries: Sequence[Entry]) -> tuple[str, list[list[bytes] | DataError]]:
        """The digest of the part that these entries make, and the contents of their files."""
        sources = [read_entry(self.data_dir, entry) for entry in entries]
        # The entries' numbers keep equal rows in separate parts, so each shard may delete its own.
        return task_digest(self.size, self.image_format, PIL.__version__, entries, sources), sources

    def _receipt(self, name: str, part_digests: list[str]) -> Location:
        return self.output_dir / f"{_WORK_FOLDER}/{task_digest(name, part_digests)}{RECEIPT_SUFFIX}"


def shard_names(names: Iterable[str]) -> list[str]:
    """Those of the names that are shards', in order: 9999.tsv comes before 10000.tsv."""
    return sorted(filter(_SHARD_NAME.fullmatch, names), key=lambda name: (len(name), name))


def remove_leftovers(output_dir: Location, *suffixes: str) -> None:
    """Delete the half-written files of a killed run, and the work files with these suffixes."""
    work = output_dir / _WORK_FOLDER
    drafts = [name for name in listing(output_dir) if shard_names([drafted_name(name) or ""])]
    in_work = [name for name in listing(work) if drafted_name(name) or name.endswith(suffixes)]
    concurrently(remove, [output_dir / name for name in drafts] + [work / name for name in in_work])
    remove_if_empty(work)
