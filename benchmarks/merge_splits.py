"""Merge 200 shards on S3, with 50 ms added to each request, beside one request at a time."""

import json
import time

import s3fs

from benchmarks.harness import Targets, arguments, interleave
from tests.support import servers
from tests.support.proxy import Proxy
from torchdata_kit import merge_split_manifests

SHARDS = 200
LATENCY = 0.05


def shard_files(folder):
    files = {}
    for job in range(SHARDS):
        sequences = {f"sequence-{job}-{i}": [f"{job}-{i}.tar"] for i in range(20)}
        files[f"{folder}/split_all_{job}.json"] = json.dumps({"sequences": sequences}).encode()
        files[f"{folder}/stats_all_{job}.txt"] = f"job {job}: 20 sequences\n".encode()
    return files


def main():
    parser = arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    rounds = parser.parse_args().rounds
    with servers.moto() as endpoint, Proxy(endpoint, LATENCY) as proxy:
        servers.use_endpoint(endpoint)
        folder = f"{servers.new_bucket()}/jobs"
        files = shard_files(folder)
        s3fs.S3FileSystem(skip_instance_cache=True).pipe(files)
        servers.use_endpoint(proxy.endpoint)
        plain = s3fs.S3FileSystem(skip_instance_cache=True)

        def one_at_a_time():
            """The fewest requests that any merge makes: no listing, and no reading back."""
            before = len(proxy.requests)
            for name in files:
                plain.cat_file(name, start=0, end=1 << 20)
            for name in ("plain.txt", "plain.json"):
                plain.pipe_file(f"{folder}/{name}", b"merged")
            assert len(proxy.requests) - before == len(files) + 2
            return 1

        def ours():
            return merge_split_manifests(folder).num_splits / SHARDS

        contenders = {"one request at a time": one_at_a_time, "merge_split_manifests": ours}
        seconds = interleave(contenders, rounds, time.perf_counter)

    print(f"{SHARDS} shards on moto, {LATENCY * 1000:g} ms added to each request, wall time")
    for name, value in seconds.items():
        print(f"  {name:24}{value:7.2f} s")
    targets = Targets()
    targets.at_least(
        "speed-up", seconds["one request at a time"] / seconds["merge_split_manifests"], 5
    )
    targets.finish()


if __name__ == "__main__":
    main()
