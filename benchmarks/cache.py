"""The CPU time to admit a file to the cache, beside few files and beside 74,000."""

import contextlib
import itertools
import tempfile
import time
import zlib
from functools import partial
from pathlib import Path

from benchmarks.harness import Targets, arguments, interleave
from torchdata_kit import Cache
from torchdata_kit.storage.cache import client
from torchdata_kit.storage.cache import folder as folder_module
from torchdata_kit.storage.cache.copies import cached_file, hold_files
from torchdata_kit.storage.cache.folder import CacheFolder
from torchdata_kit.storage.location import Location

MANY = 74_000
ROUNDS, FILES_PER_ROUND = 7, 20
# A full cache needs something to evict, so there "few" is what all the rounds take.
FEW = (ROUNDS + 1) * FILES_PER_ROUND + 1
DATA = bytes(16)
OLD_PACK, NEW_PACK = "a", "b"
_keys = (f"{number:032x}" for number in itertools.count())


def fill(folder, count):
    """Put copies of an old pack's files in a cache, as its earlier users would have."""
    files = CacheFolder(folder)
    Path(files.copy_path("")).mkdir(parents=True)
    for key in itertools.islice(_keys, count):
        Path(files.copy_path(f"{key}.{len(DATA)}")).write_bytes(DATA)
        files.add_mark(OLD_PACK, f"{key}.{len(DATA)}")


def admit(cache, source, group, count=FILES_PER_ROUND, is_held=False, fits=True):
    keys = list(itertools.islice(_keys, count))
    window = [(key, len(DATA)) for key in keys]
    with hold_files(cache, window) if is_held else contextlib.nullcontext():
        for key in keys:
            content = {"key": key, "size": len(DATA), "crc32": zlib.crc32(DATA)}
            assert (cached_file(cache, source, group=group, **content) is not None) == fits
    return count


def once(name, work):
    start = time.process_time()
    work()
    print(f"once, {name}: {time.process_time() - start:.2f} s")


def main():
    arguments(__doc__).parse_args()
    client._FULL_SECONDS = -1  # A refusal is otherwise remembered, and the next ones cost nothing.
    targets = Targets()

    def compare(case, caches, **options):
        contenders = {n: partial(admit, cache, source, **options) for n, cache in caches.items()}
        seconds = interleave(contenders, ROUNDS)
        print(case, *(f"| {1e3 * each:.2f} ms beside {n:,} files" for n, each in seconds.items()))
        targets.at_most(f"{case}, many files over few", seconds[MANY] / seconds[min(caches)], 1.5)

    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "source").write_bytes(DATA)
        source = Location.of(Path(scratch, "source"))
        folders = {count: Path(scratch, str(count)) for count in (0, FEW, MANY)}
        for count, folder in folders.items():
            fill(folder, count)

        def full_caches():
            sizes = {n: sum(CacheFolder(folders[n]).file_sizes().values()) for n in (FEW, MANY)}
            return {count: Cache(folders[count], size) for count, size in sizes.items()}

        caches = {count: Cache(folders[count], 1e12) for count in (0, MANY)}
        once(
            "making the ledger of a folder without one",
            partial(admit, caches[MANY], source, "c", 1),
        )
        compare("admitting with room", caches, group="c")
        del caches

        caches = full_caches()
        compare("evicting an idle pack's file", caches, group=NEW_PACK)
        caches = full_caches()
        once("a pack starts being used", partial(admit, caches[MANY], source, OLD_PACK, 1))
        for cache, group in itertools.product(caches.values(), (OLD_PACK, NEW_PACK, "c")):
            admit(cache, source, group, 1, is_held=True)  # All packs are now in use.
        compare("refusing", caches, group=OLD_PACK, fits=False)
        compare("evicting for a held file", caches, group=OLD_PACK, is_held=True)
        folder_module._RECOUNT_SECONDS = 0
        once("a recount", partial(admit, Cache(folders[MANY], 1e12), source, "c", 1))
    targets.finish()


if __name__ == "__main__":
    main()
