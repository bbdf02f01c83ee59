"""Small files to put in a cache."""

import hashlib
import multiprocessing
import random
import zlib
from pathlib import Path

from torchdata_kit.storage.cache.copies import cached_file, hold_files
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import write

SIZE = 1000
fork = multiprocessing.get_context("fork")


class Shard:
    def __init__(self, folder, number, group="a", size=SIZE):
        self.data = random.Random(number).randbytes(size)
        self.key = hashlib.sha256(self.data).hexdigest()
        self.location = Location.of(folder) / f"{group}-{number}.npy"
        self.group = group
        write(self.location, self.data)

    def ask(self, cache):
        content = {"size": len(self.data), "crc32": zlib.crc32(self.data), "key": self.key}
        copy = cached_file(cache, self.location, group=self.group, **content)
        return copy and Path(copy.url)

    def is_served(self, cache):
        copy = self.ask(cache)
        return copy is not None and copy.read_bytes() == self.data


def hold(cache, shards):
    return hold_files(cache, [(shard.key, len(shard.data)) for shard in shards])


def bytes_in(folder):
    """The bytes of the copies and unfinished downloads in a cache."""
    return sum(path.stat().st_size for path in Path(folder).glob("*/files/*"))
