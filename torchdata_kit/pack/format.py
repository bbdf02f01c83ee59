"""The names in a pack, and its ``pack.json``. docs/pack-format.md is the specification."""

import hashlib
import json
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from torchdata_kit.errors import DataError
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import read_chunks
from torchdata_kit.storage.text import decode, parse_json

FORMAT = "torchdata_kit.pack"
VERSION = 1

HEADER_NAME = "pack.json"
INDEX_NAME = "index.parquet"
UNFINISHED = "unfinished"
SHARD_NAME = re.compile(r"shard-[0-9a-f]{32}\.npy")

SHARD_BYTES = 64 << 20
VALUES_START = 128
"""The size of a shard file's ``.npy`` header."""

SHARD, POSITION = "pack.shard", "pack.position"


@dataclass(frozen=True)
class File:
    """What identifies a file's content."""

    size: int
    crc32: int
    digest: str

    @staticmethod
    def of(*pieces: bytes | memoryview) -> "File":
        digest = hashlib.sha256()
        for piece in pieces:
            digest.update(piece)
        return File(*checksum(pieces), digest.hexdigest()[:32])

    def matches(self, pieces: Iterable[bytes | memoryview]) -> bool:
        return checksum(pieces) == (self.size, self.crc32)

    def is_at(self, location: Location) -> bool:
        try:
            return self.matches(read_chunks(location))
        except FileNotFoundError:
            return False


@dataclass(frozen=True)
class ShardFile(File):
    """One field of one shard: a flat ``.npy`` array, named by its content."""

    dtype: str

    @property
    def name(self) -> str:
        return f"shard-{self.digest}.npy"


Shard = Mapping[str, ShardFile]


@dataclass(frozen=True)
class Field:
    """An array that every item has: its dtype before narrowing, its axes, and its memory order."""

    dtype: str
    ndim: int
    order: str


@dataclass(frozen=True)
class Header:
    """The content of ``pack.json``."""

    kind: str
    metadata: Mapping[str, Any]
    fields: Mapping[str, Field]
    index: File
    shards: tuple[Shard, ...]

    @property
    def files(self) -> dict[str, ShardFile]:
        return {file.name: file for shard in self.shards for file in shard.values()}

    def to_bytes(self) -> bytes:
        content = {"format": FORMAT, "version": VERSION, **asdict(self)}
        content["shards"] = [
            {field: {"name": file.name, **asdict(file)} for field, file in shard.items()}
            for shard in self.shards
        ]
        return json.dumps({**content, "crc32": _crc32(content)}, indent=1).encode() + b"\n"

    @staticmethod
    def from_bytes(data: bytes, where: object) -> "Header":
        content = parse_json(decode(data, where), where)
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise DataError(f"{where} does not describe a torchdata_kit pack.")
        version = content.get("version")
        if isinstance(version, int) and version > VERSION:
            raise DataError(
                f"{where} has format version {version}, which is newer than the version "
                f"{VERSION} that this release reads. Upgrade torchdata_kit."
            )
        try:
            if content.pop("crc32") != _crc32(content):
                raise ValueError("its checksum does not match")
            return Header(
                str(content["kind"]),
                dict(content["metadata"]),
                {name: Field(**field) for name, field in content["fields"].items()},
                File(**content["index"]),
                tuple(parse_shard(shard, content["fields"]) for shard in content["shards"]),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(f"{where} is damaged ({error}). Copy or pack it again.") from None


def parse_shard(entries: Mapping[str, Mapping[str, Any]], fields: Iterable[str]) -> Shard:
    """A shard from its JSON form."""
    shard = {}
    for field in fields:
        entry = entries[field]
        file = shard[field] = ShardFile(
            int(entry["size"]), int(entry["crc32"]), entry["digest"], entry["dtype"]
        )
        if not SHARD_NAME.fullmatch(file.name) or entry.get("name", file.name) != file.name:
            raise ValueError(f"{entry.get('name')!r} is not the name of a shard in this folder")
        if np.dtype(file.dtype).kind not in "biuf":
            raise ValueError(f"{file.dtype!r} is not a type of number")
    return shard


def join_fields(
    known: Mapping[str, Field], other: Mapping[str, Field], where: object
) -> dict[str, Field]:
    """The fields that hold both, given that ``where`` brings ``other``."""
    if not known:
        return dict(other)
    if known.keys() != other.keys():
        raise DataError(
            f"{where} has the arrays {sorted(other)}, but what came before has {sorted(known)}. "
            "Every item of a pack needs the same arrays."
        )
    joined = dict(known)
    for name, field in other.items():
        first = known[name]
        if field == first:
            continue
        if (field.ndim, field.order) != (first.ndim, first.order):
            raise DataError(
                f"{where}: the array {name!r} is {field.dtype} with {field.ndim} axes, but in "
                f"what came before it is {first.dtype} with {first.ndim}."
            )
        dtype = np.promote_types(field.dtype, first.dtype)
        is_widened = field.order == "F" and dtype.kind == "f"  # uint64 with a signed type
        joined[name] = Field("int64" if is_widened else dtype.name, first.ndim, first.order)
    return joined


def storage_columns(fields: Mapping[str, Field]) -> list[str]:
    """The index columns that say where items are stored."""
    columns = [SHARD]
    for name, field in fields.items():
        columns += [f"{name}.{part}" for part in ("offset", "crc32", "min", "max")]
        columns += shape_columns(name, field)
    return columns


def shape_columns(name: str, field: Field) -> list[str]:
    """The index columns that hold an array's shape. Time is the last axis."""
    return [*(f"{name}.dim{axis}" for axis in range(field.ndim - 1)), f"{name}.length"]


def staged_index(pack: Location, index: File) -> Location:
    """Where a new index is while ``index.parquet`` still belongs to the pack that it replaces."""
    return pack / UNFINISHED / f"index-{index.digest}.parquet"


def split_name(split: str) -> str:
    """The usual spelling of a split."""
    return "validation" if split in ("val", "valid") else split


def checksum(pieces: Iterable[bytes | memoryview]) -> tuple[int, int]:
    """The size and CRC-32 of the bytes."""
    size = crc32 = 0
    for piece in pieces:
        size, crc32 = size + len(piece), zlib.crc32(piece, crc32)
    return size, crc32


def _crc32(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
