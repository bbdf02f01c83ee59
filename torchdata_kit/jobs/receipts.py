"""Let a job that is run again keep the work that it finished before.

1. A task is named by the ``task_digest`` of everything that its outputs are made from.
2. It writes its output files, and a receipt under that name, which lists their checksums.
3. A rerun skips the task if that receipt is there and every file still matches it.

So work is done again if its inputs have changed, or if its outputs are damaged or missing.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import pickle
from collections.abc import Mapping
from functools import cache
from typing import Any

from torchdata_kit.storage.checksums import checksum, crc32
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import write
from torchdata_kit.storage.reading import read, read_chunks


class Fingerprinted:
    """An input of tasks that counts by its ``fingerprint`` alone, whatever its pickle holds."""

    fingerprint: str


def task_digest(*inputs: object) -> str:
    """32 hex digits that depend on the inputs, which must pickle, and on the library's release."""
    hasher = _PickleHasher()
    hasher.dump((_release(), inputs))
    return hasher.sha256.hexdigest()[:32]


def write_receipt(receipt: Location, outputs: Mapping[str, int], result: bytes) -> None:
    """Record a task's result, and the CRC-32 of each of its output files by name."""
    body = json.dumps(outputs).encode() + b"\n" + result
    write(receipt, b"%08x\n" % crc32(body), body)


def read_receipt(receipt: Location, folder: Location) -> bytes | None:
    """A task's result, or ``None`` unless its receipt and its outputs in ``folder`` are intact."""
    with contextlib.suppress(FileNotFoundError):
        stored, _, body = read(receipt).partition(b"\n")
        if stored == b"%08x" % crc32(body):
            outputs, _, result = body.partition(b"\n")
            files = json.loads(outputs).items()
            if all(checksum(read_chunks(folder / name))[1] == value for name, value in files):
                return result
    return None


@cache
def _release() -> str | None:
    """Another release may make other outputs from the same inputs."""
    try:
        return importlib.metadata.version("torchdata-kit")
    except importlib.metadata.PackageNotFoundError:  # Run from a checkout.
        return None


class _PickleHasher(pickle.Pickler):
    """Hashes a value through its pickle, which is never stored or loaded."""

    def __init__(self) -> None:
        super().__init__(self, protocol=5)
        self.fast = True  # Without its memo, a pickle does not depend on which objects are one.
        self.sha256 = hashlib.sha256()

    def write(self, data: "bytes | pickle.PickleBuffer") -> None:
        self.sha256.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Fingerprinted):
            return str, (value.fingerprint,)
        # A location counts without its options, since a rerun may come with a fresh token.
        return (str, (str(value),)) if isinstance(value, Location) else NotImplemented
