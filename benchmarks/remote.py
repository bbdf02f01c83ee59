"""Packs on S3: a warm cache, filling it, and range requests with 50 ms added to each.

The server is SeaweedFS if TORCHDATA_KIT_WEED names its binary, and moto otherwise.
"""

import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import s3fs
import torch

from benchmarks.codec import epoch, shuffled_batches
from benchmarks.corpora import generated_records
from benchmarks.harness import Targets, arguments, interleave
from tests.support import servers
from tests.support.proxy import Proxy
from torchdata_kit import (
    Cache,
    CodecMaskDataset,
    MelSpecDataset,
    Pack,
    PackWriter,
    pack_codec,
    pack_mels,
)

LATENCY = 0.05
FULL_SHARDS = 3


def mel_records(count):
    rng = np.random.default_rng(0)
    for number, frames in enumerate(rng.integers(200, 625, count)):
        yield {"name": f"clip{number}", "mel": rng.random((80, frames), np.float32)}


def warm_cache(kind, local, remote, cache, targets):
    """Epochs in random order, in CPU time: a warm cache waits for nothing."""
    here, there = kind(local), kind(remote, cache=Cache(cache))
    batches = shuffled_batches(here)
    turn = batches[:50]  # Short turns, so that a drift in the machine's speed falls on both alike.
    cost = interleave({"local": epoch(here, turn), "cached": epoch(there, turn)}, rounds=101)

    def first_epoch(source):
        """A new run reads each cached shard through once, to check it."""
        return lambda: epoch(kind(source, cache=Cache(cache)), batches)()

    first = interleave({"local": first_epoch(local), "cached": first_epoch(remote)}, rounds=3)
    print(f"{kind.__name__}, {len(here):,} items, us of CPU an item")
    for name in cost:
        opening = f"opening and the first epoch of a new run: {first[name] * 1e6:.1f}"
        print(f"  {name:8}{cost[name] * 1e6:7.1f}    {opening}")
    targets.at_most(f"{kind.__name__}: warm cache / local", cost["cached"] / cost["local"], 1.1)


def filling(remote, scratch, targets):
    """Full shards, one at a time on both sides. Only the cache checks their checksums."""
    rng = np.random.default_rng(0)
    with PackWriter(remote) as writer:
        for number in range(64 * FULL_SHARDS):
            writer.add(number, {"values": rng.random(1 << 18, np.float32)})
    plain = s3fs.S3FileSystem(skip_instance_cache=True)
    shards = {file["name"]: file["size"] for file in plain.ls(remote, detail=True)}
    shards = {name: size for name, size in shards.items() if name.endswith(".npy")}

    def get_file():
        scratch.mkdir()
        for number, name in enumerate(shards):
            plain.get_file(name, str(scratch / str(number)))
        shutil.rmtree(scratch)
        return sum(shards.values())

    def fill():
        pack = Pack(remote, cache=Cache(scratch))
        for row in pack.index.drop_duplicates("pack.shard").index:
            pack[row]
        held = sum(file.stat().st_size for file in scratch.rglob("*") if file.is_file())
        shutil.rmtree(scratch)
        return held

    cost = interleave({"get_file": get_file, "the cache": fill}, rounds=7, clock=time.perf_counter)
    print(f"downloading {len(shards)} shards of 64 MiB, wall time")
    for name, seconds in cost.items():
        print(f"  {name:12}{1e-6 / seconds:7.0f} MB/s")
    targets.at_least("filling the cache / get_file", cost["get_file"] / cost["the cache"], 0.7)


def no_room(kind, remote, proxy, targets):
    """A batch by range requests, then the very requests that it made, one after another."""
    dataset = kind(remote, cache=Cache(limit=0))
    batches = iter(shuffled_batches(dataset))
    plain, made = s3fs.S3FileSystem(skip_instance_cache=True), []

    def batch():
        proxy.requests.clear()
        dataset.collate(dataset.__getitems__(next(batches)))
        made[:] = proxy.requests
        return 1

    def one_after_another():
        for request in made:
            first, last = map(int, request.range.removeprefix("bytes=").split("-"))
            plain.cat_file(request.path, start=first, end=last + 1)
        return 1

    contenders = {"a batch": batch, "one after another": one_after_another}
    cost = interleave(contenders, rounds=3, clock=time.perf_counter)
    print(f"{kind.__name__}, no cache: {len(made)} requests for the last batch of 32, wall time")
    for name, seconds in cost.items():
        print(f"  {name:20}{seconds:6.2f} s")
    ratio = cost["a batch"] / cost["one after another"]
    targets.at_most(f"{kind.__name__}: a batch / one request after another", ratio, 0.25)


def main():
    arguments(__doc__).parse_args()
    torch.set_num_threads(1)
    targets = Targets()
    with servers.s3() as endpoint, tempfile.TemporaryDirectory() as scratch:
        print("SeaweedFS" if os.environ.get(servers.WEED) else "moto", "on loopback")
        servers.use_endpoint(endpoint)
        bucket, scratch = servers.new_bucket(), Path(scratch)
        pack_codec(generated_records(20_000), scratch / "codec")
        pack_mels(mel_records(1000), scratch / "mel")
        packs = {"codec": CodecMaskDataset, "mel": MelSpecDataset}
        for name, kind in packs.items():
            uploader = s3fs.S3FileSystem(skip_instance_cache=True)
            uploader.put(str(scratch / name), f"{bucket}/{name}", recursive=True)
            warm_cache(kind, scratch / name, f"{bucket}/{name}", scratch / "cache", targets)
        filling(f"{bucket}/large", scratch / "downloads", targets)
        with Proxy(endpoint, LATENCY) as proxy:
            servers.use_endpoint(proxy.endpoint)
            for name, kind in packs.items():
                no_room(kind, f"{bucket}/{name}", proxy, targets)
    targets.finish()


if __name__ == "__main__":
    main()
