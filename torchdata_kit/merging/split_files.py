"""Split manifests and their stats: parsing and joining, with no I/O."""

import json
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

from torchdata_kit.errors import DataError
from torchdata_kit.tables.text import decode, parse_json, split_lines

SplitManifest = dict[str, Any]
"""``{"sequences": {name: [file, ...]}, "info": {...}, ...}``"""

_LAYOUT = 'A manifest looks like {"sequences": {"name": ["a.tar", "b.tar"]}}.'


def parse_manifest(data: bytes, where: object) -> SplitManifest:
    """A manifest whose sequences are lists of file names."""
    manifest = parse_json(decode(data, where), where)
    if not isinstance(manifest, dict):
        raise DataError(f"{where}: found {manifest!r:.60}, not a JSON object. {_LAYOUT}")
    for key in ("sequences", "info"):
        if not isinstance(manifest.get(key, {}), dict):
            raise DataError(f'{where}: "{key}" is {manifest[key]!r:.60}, not a JSON object.')
    # A job with nothing to list may leave the key out, but a misspelt one would lose its files.
    if "sequences" not in manifest:
        for key in manifest:
            if get_close_matches(key.lower(), ["sequences"], cutoff=0.8):
                raise DataError(f"{where}: the key {key!r} would be ignored. {_LAYOUT}")
    for name, files in manifest.setdefault("sequences", {}).items():
        if not isinstance(files, list) or any(isinstance(each, (list, dict)) for each in files):
            raise DataError(
                f"{where}: the sequence {name!r:.60} maps to {files!r:.60}, not to a list of "
                f"files. {_LAYOUT}"
            )
    return manifest


def parse_stats(data: bytes, where: object) -> str:
    """A stats file's text, with LF line ends and nothing blank at its end."""
    return "\n".join(split_lines(decode(data, where))).rstrip()


def join_manifests(shards: Mapping[str, SplitManifest]) -> SplitManifest:
    """The first shard's fields, with every shard's sequences: sorted, and each file once."""
    files: dict[str, dict[object, None]] = {}
    for shard in shards.values():
        for name, listed in shard["sequences"].items():
            files.setdefault(name, {}).update(dict.fromkeys(listed))
    first = next(iter(shards.values()))
    info = {
        **first.get("info", {}),
        "num_sequences": len(files),
        "num_files": sum(map(len, files.values())),
        "source_manifests": list(shards),
    }
    return {**first, "sequences": {name: list(files[name]) for name in sorted(files)}, "info": info}


def manifest_bytes(manifest: SplitManifest) -> bytes:
    """A manifest as it is stored."""
    return json.dumps(manifest, indent=4).encode()


def stats_bytes(texts: Iterable[str]) -> bytes:
    """The texts that are not empty, with a blank line between them."""
    return "\n".join(f"{text}\n" for text in texts if text).encode()


def source_names(merged: SplitManifest) -> list[str]:
    """The shards that a merged manifest says it was made from."""
    names = merged.get("info", {}).get("source_manifests")
    return [str(name) for name in names] if isinstance(names, list) else []


def contains_manifest(merged: SplitManifest, shard: SplitManifest, is_first: bool) -> bool:
    """Whether a merged manifest has all that a merge would take from this shard."""
    held = merged["sequences"]
    if is_first:
        again = join_manifests({"shard": shard, "merged": merged})
        again["info"]["source_manifests"] = source_names(merged)
        return manifest_bytes(again) == manifest_bytes(merged)
    return all(
        name in held and set(files) <= set(held[name]) for name, files in shard["sequences"].items()
    )


def contains_stats(merged: str, text: str) -> bool:
    """Whether merged stats have this text as whole paragraphs: "n: 1" is not in "n: 12"."""
    return not text or f"\n\n{text}\n\n" in f"\n\n{merged}\n\n"
