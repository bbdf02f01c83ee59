"""Merge the manifests and stats of parallel jobs, so that no kill can lose data.

    split_all_0.json, split_all_1.json, ...  ->  split_all.json
    stats_all_0.txt,  stats_all_1.txt,  ...  ->  stats_all.txt

The stats are published, then the manifest. Both are read back before anything is deleted, and
``split_all_0.json`` goes first. So a folder either has all of its shards, and is merged again, or
visibly lacks some, and then its outputs are never rewritten.
"""

import logging
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from torchdata_kit.errors import ConfigError, DataError, require_int
from torchdata_kit.jobs import progress_bar
from torchdata_kit.merging import split_files as manifests
from torchdata_kit.merging.split_files import SplitManifest
from torchdata_kit.storage.location import Location, PathLike, StorageOptions, is_plain_name
from torchdata_kit.storage.publishing import drafted_name, remove, write
from torchdata_kit.storage.reading import listing, read, read_each
from torchdata_kit.storage.requests import concurrently

_logger = logging.getLogger("torchdata_kit")
_MANIFEST, _STATS = "split_all_{}.json", "stats_all_{}.txt"
_SHARD = re.compile(r"split_all_([0-9]+)\.json|stats_all_([0-9]+)\.txt", re.IGNORECASE)
_LONGEST_LISTED_GAP = 20


@dataclass(frozen=True)
class SplitMergeReport:
    """What ``merge_split_manifests`` did or, in a dry run, would do."""

    output: str
    stats_output: str
    num_splits: int
    num_sequences: int
    num_files: int
    deleted: int
    already_merged: bool
    dry_run: bool

    def __str__(self) -> str:
        merged, deleted = ("Would merge", "Would delete") if self.dry_run else ("Merged", "Deleted")
        return (
            f"{'Already merged' if self.already_merged else merged} {self.num_splits:,} splits "
            f"({self.num_sequences:,} sequences, {self.num_files:,} files) into {self.output} "
            f"and {self.stats_output}."
        ) + (f" {deleted} {self.deleted:,} shard files." if self.deleted else "")


def merge_split_manifests(
    prefix: PathLike,
    num_splits: int | None = None,
    *,
    out_name: str = "split_all.json",
    stats_out_name: str = "stats_all.txt",
    delete_shards: bool = False,
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> SplitMergeReport:
    """Merge ``split_all_<i>.json`` and ``stats_all_<i>.txt`` inside the folder ``prefix``.

    ``num_splits=None`` takes the shards that are there, so it cannot notice a missing last job.
    Nothing is written if a shard is missing, malformed or beyond ``num_splits``. After a kill,
    the same call finishes the work.
    """
    if num_splits is not None:
        num_splits = require_int("num_splits", num_splits, 1)
    _check_output_names(out_name, stats_out_name)
    folder = Location.of(prefix, storage_options)
    output, stats_output = folder / out_name, folder / stats_out_name

    entries = listing(folder)
    present = sorted(filter(_SHARD.fullmatch, entries), key=_deletion_order)
    merged = _earlier_output(output) if out_name in entries else None
    sources = manifests.source_names(merged) if merged else []
    known = [_split_number(name) for name in (*present, *sources) if _SHARD.fullmatch(name)]
    if not known:
        raise FileNotFoundError(f"{folder}: found no shards, such as {_MANIFEST.format(0)}.")
    count = num_splits or max(known) + 1
    shards, faults = _read_shards(folder, present, count)

    if missing := _missing_names(present, max(count, len(sources))):
        if merged and sources:
            faults += _differences_from_outputs(shards, count, merged, output, stats_output)
        if faults or not sources:
            faults.insert(0, f"Missing: {', '.join(missing)}. Run those jobs again.")
    if faults:
        raise DataError("\n  ".join([f"Cannot merge {folder}. Nothing was changed.", *faults]))

    if not (missing and merged):
        names = map(_MANIFEST.format, range(count))
        merged = manifests.join_manifests({name: shards[name] for name in names})
        stats = manifests.stats_bytes(shards[_STATS.format(i)] for i in range(count))
        if not dry_run:
            _write_and_verify({stats_output: stats, output: manifests.manifest_bytes(merged)})
    to_delete = present if delete_shards else []
    if not dry_run:
        drafts = [name for name in entries if drafted_name(name) in (out_name, stats_out_name)]
        for step in (to_delete[:1], to_delete[1:] + drafts):
            concurrently(remove, [folder / name for name in step])
    return SplitMergeReport(
        output=str(output),
        stats_output=str(stats_output),
        num_splits=count,
        num_sequences=len(merged["sequences"]),
        num_files=sum(map(len, merged["sequences"].values())),
        deleted=len(to_delete),
        already_merged=bool(missing),
        dry_run=bool(dry_run),
    )


def _check_output_names(out_name: str, stats_out_name: str) -> None:
    # Case is ignored, as the file systems of macOS and Windows ignore it.
    for setting, name in (("out_name", out_name), ("stats_out_name", stats_out_name)):
        if not isinstance(name, str) or not is_plain_name(name) or re.search(r"[/\\]", name):
            raise ConfigError(f"{setting} must be a file's name with no folder, but is {name!r}.")
        if _SHARD.fullmatch(name):
            raise ConfigError(f"{setting} is {name!r}, which is a shard's name. Choose another.")
    if out_name.casefold() == stats_out_name.casefold():
        raise ConfigError(f"out_name and stats_out_name are both {out_name!r}. Change one.")


def _split_number(shard: str) -> int:
    return int(re.sub("[^0-9]", "", shard)[:100])


def _deletion_order(shard: str) -> tuple[int, str]:
    return _split_number(shard), shard


def _earlier_output(output: Location) -> SplitManifest | None:
    try:
        return manifests.parse_manifest(read(output, limit=None), output)
    except DataError as error:
        _logger.warning("Ignoring an earlier output. %s", error)
        return None


def _read_shards(
    folder: Location, names: Collection[str], count: int
) -> tuple[dict[str, Any], list[str]]:
    """Parse the shards. Return each good one's content by name, and the faults of the others."""
    wanted, faults = [], []
    for name in names:
        if name not in (_MANIFEST.format(_split_number(name)), _STATS.format(_split_number(name))):
            faults.append(f"{name}: a shard's name has no capitals or leading zeros. Rename it.")
        elif _split_number(name) >= count:
            faults.append(f"{name} is beyond num_splits={count}. Raise that, or move the file.")
        else:
            wanted.append(name)

    def load(shard: Location) -> object:
        parse = manifests.parse_stats if shard.name.endswith(".txt") else manifests.parse_manifest
        content = parse(read(shard), shard)
        bar.update()
        return content

    with progress_bar("Reading shards", len(wanted), "file") as bar:
        found = dict(zip(wanted, read_each([folder / name for name in wanted], load), strict=True))
    faults += [str(each) for each in found.values() if isinstance(each, DataError)]
    return {name: each for name, each in found.items() if not isinstance(each, DataError)}, faults


def _missing_names(present: Iterable[str], count: int) -> list[str]:
    """The names below ``count`` that are absent. A long gap is given by its two ends."""
    missing = []
    for pattern in (_MANIFEST, _STATS):
        found = {
            _split_number(name) for name in present if name == pattern.format(_split_number(name))
        }
        for before, after in pairwise([-1, *sorted(i for i in found if i < count), count]):
            if after - before - 1 > _LONGEST_LISTED_GAP:
                missing.append(f"{pattern.format(before + 1)} to {pattern.format(after - 1)}")
            else:
                missing += map(pattern.format, range(before + 1, after))
    return missing


def _differences_from_outputs(
    shards: dict[str, Any],
    count: int,
    merged: SplitManifest,
    output: Location,
    stats_output: Location,
) -> list[str]:
    """List what the outputs lack. If nothing, an earlier run was killed while deleting shards."""
    sources = set(manifests.source_names(merged))
    faults = []
    if len(sources) != count or sources != set(map(_MANIFEST.format, range(count))):
        faults.append(f"{output.name} was merged from {len(sources)} splits, not these {count}.")
    try:
        stats = manifests.parse_stats(read(stats_output, limit=None), stats_output)
    except FileNotFoundError:
        stats = ""
        faults.append(f"{stats_output.name} is missing.")
    for name, content in shards.items():
        if name.endswith(".txt"):
            merged_file, is_included = stats_output, manifests.contains_stats(stats, content)
        else:
            merged_file, is_included = (
                output,
                manifests.contains_manifest(merged, content, _split_number(name) == 0),
            )
        if _MANIFEST.format(_split_number(name)) not in sources:
            faults.append(f"{name} is not among the sources of {output.name}.")
        elif not is_included:
            faults.append(f"{name} holds data that {merged_file.name} lacks.")
    return faults


def _write_and_verify(outputs: dict[Location, bytes]) -> None:
    for location, data in outputs.items():
        write(location, data)
    for location, data in outputs.items():
        if read(location, limit=None) != data:
            raise DataError(
                f"{location} does not read back as it was written. No shard was deleted: make "
                "sure that nothing else writes there, and run again."
            )
