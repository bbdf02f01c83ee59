"""Batches from S3 are those of a local copy, whatever the cache and the server do."""

import contextlib
import math
import multiprocessing
import os
import shutil
import threading
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
import torch
from torch.utils.data import DataLoader

from tests.cluster.jobs import job_of
from tests.pack.packs import files_in, put, shard_names
from tests.storage.faults import wait_until
from tests.support import servers
from torchdata_kit import (
    Cache,
    CodecMaskDataset,
    DataError,
    DDPIndexBatchSampler,
    MelSpecDataset,
    Pack,
    PackWriter,
    merge_packs,
    pack_codec,
)

FORMS = ["cached pack", "pack by range", "loose files"]


class Data(NamedTuple):
    dataset: type
    loose: str
    here: object
    there: str

    def open(self, root, form, cache=None, **settings):
        path, mark, container = str(root).partition("::")
        source = f"{path}/{self.loose if form == 'loose files' else 'pack'}{mark}{container}"
        cache = Cache(limit=0) if form == "pack by range" else cache
        return self.dataset(source, "train", cache=cache, **settings)

    def expected(self, form="pack", **settings):
        return batches(self.open(self.here, form), **settings)


def packed(kind, here, there):
    """A source and its pack, both on disk and at a URL."""
    job_of(kind, here / "source", count=12)(here / "pack")
    put(there, files_in(here))
    if kind == "mels":
        return Data(MelSpecDataset, "source/manifest.tsv", here, there)
    return Data(CodecMaskDataset, "source", here, there)


@pytest.fixture
def data(request, tmp_path, s3_folder, small_shards):
    return packed(getattr(request, "param", "corpus"), tmp_path / "here", s3_folder)


both_datasets = pytest.mark.parametrize("data", ["corpus", "mels"], indirect=True)


def loader_of(dataset, rank=0, ranks=1, **options):
    sampler = DDPIndexBatchSampler(
        lengths=dataset.lengths, batch_size=3, num_replicas=ranks, rank=rank
    )
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=dataset.collate, **options)


def as_lists(batch):
    return {key: each.tolist() if torch.is_tensor(each) else each for key, each in batch.items()}


def batches(dataset, epochs=1, **settings):
    loader = loader_of(dataset, **settings)
    return [as_lists(batch) for _ in range(epochs) for batch in loader]


def shard_requests(proxy):
    return Counter(r.path.rpartition("/")[2] for r in proxy.requests if "/shard-" in r.path)


def copies_in(folder):
    return sorted(folder.glob("*/files/*"))


def bytes_in(folder):
    total = 0
    for file in copies_in(folder):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def train(data, cache_settings, rank):
    dataset = data.open(data.there, "pack", Cache(*cache_settings))
    return batches(dataset, epochs=2, rank=rank, ranks=2, num_workers=2)


def start_two_ranks(pool, data, *cache_settings):
    return [pool.submit(train, data, cache_settings, rank) for rank in range(2)]


@pytest.fixture
def ranks():
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        yield pool


@both_datasets
@pytest.mark.parametrize("form", FORMS)
def test_a_failing_server_changes_no_batch(data, form, proxy):
    def trouble():
        for fault in (500, 503, "cut", "drop"):
            proxy.fail(fault, when=lambda request: request.method == "GET")

    expected = data.expected(form)
    trouble()
    dataset = data.open(data.there, form, on_error="skip")
    steps = iter(loader_of(dataset))
    trouble()
    assert [as_lists(batch) for batch in steps] == expected
    assert not any(rule["times"] for rule in proxy._faults)


@pytest.mark.parametrize("form", FORMS)
def test_a_restart_in_mid_epoch_changes_no_batch(data, form, proxy, caplog):
    caplog.set_level("DEBUG", "torchdata_kit")
    steps = iter(loader_of(data.open(data.there, form)))
    first = next(steps)
    proxy.down()
    back = threading.Thread(target=lambda: wait_until(lambda: caplog.records) or proxy.up())
    back.start()
    found = list(map(as_lists, [first, *steps]))
    assert "Trying again" in caplog.text
    back.join()
    assert found == data.expected(form)


@pytest.mark.s3
@pytest.mark.skipif(not os.environ.get(servers.WEED), reason="moto forgets its files")
def test_a_real_server_that_is_killed_and_restarted_changes_no_batch(
    tmp_path, small_shards, monkeypatch, caplog
):
    caplog.set_level("DEBUG", "torchdata_kit")
    with servers.seaweedfs_starter(os.environ[servers.WEED]) as start, ThreadPoolExecutor() as pool:
        with start() as endpoint:
            monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
            data = packed("corpus", tmp_path / "here", servers.new_bucket())
            epochs = [iter(loader_of(data.open(data.there, form))) for form in FORMS]
            firsts = list(map(next, epochs))
        rests = [pool.submit(list, steps) for steps in epochs]
        wait_until(lambda: "Trying again" in caplog.text)
        with start():
            for form, first, rest in zip(FORMS, firsts, rests, strict=True):
                assert list(map(as_lists, [first, *rest.result()])) == data.expected(form)


@pytest.mark.parametrize("form", FORMS)
def test_a_lasting_outage_is_raised_and_never_skipped(data, form, proxy, monkeypatch):
    dataset = data.open(data.there, form, on_error="skip")
    monkeypatch.setenv("TORCHDATA_KIT_RETRY_SECONDS", "0.1")
    proxy.fail(503, math.inf)
    with pytest.raises(ConnectionError, match=f"{data.there}.*still failing"):
        batches(dataset)
    proxy.heal()
    assert batches(dataset) == data.expected(form)


@both_datasets
def test_two_ranks_with_two_workers_download_each_shard_once(data, proxy, tmp_path, ranks):
    proxy.latency = 0.03  # So that they ask for a shard while it is on its way.
    found = [rank.result() for rank in start_two_ranks(ranks, data, tmp_path / "cache")]
    assert found == [data.expected(epochs=2, rank=rank, ranks=2) for rank in range(2)]
    assert shard_requests(proxy) == dict.fromkeys(shard_names(data.here), 1)


def test_ranks_keep_a_small_cache_under_its_limit_and_do_not_thrash_it(
    data, proxy, tmp_path, ranks
):
    sizes = {name: (data.here / "pack" / name).stat().st_size for name in shard_names(data.here)}
    limit, held = sum(sizes.values()) // 2, []
    running = start_two_ranks(ranks, data, tmp_path / "cache", limit)
    wait_until(lambda: held.append(bytes_in(tmp_path / "cache")) or all(r.done() for r in running))
    assert [rank.result() for rank in running] == [
        data.expected(epochs=2, rank=rank, ranks=2) for rank in range(2)
    ]
    assert limit / 2 < max(held) <= limit
    whole = [r.path for r in proxy.requests if "/shard-" in r.path and "=0-" in r.range]
    assert len(whole) == len(set(whole)) == len(copies_in(tmp_path / "cache")) < len(sizes)


@pytest.mark.parametrize("damage", ["flipped", "cut", "deleted"])
def test_a_damaged_cache_file_alone_is_fetched_again(data, damage, proxy, tmp_path):
    batches(data.open(data.there, "pack", Cache(tmp_path / "cache")))
    content = (copy := copies_in(tmp_path / "cache")[0]).read_bytes()
    copy.unlink()
    if damage != "deleted":
        copy.write_bytes(content[:-1] + (bytes([content[-1] ^ 1]) if damage == "flipped" else b""))
    proxy.requests.clear()
    assert batches(data.open(data.there, "pack", Cache(tmp_path / "cache"))) == data.expected()
    assert shard_requests(proxy) == {f"shard-{copy.stem}.npy": 1}


def test_spawned_workers_read_what_their_parent_cached(data, proxy, tmp_path):
    dataset = data.open(data.there, "pack", Cache(tmp_path / "cache"))
    dataset[0]
    assert batches(dataset, num_workers=1, multiprocessing_context="spawn") == data.expected()
    assert shard_requests(proxy) == dict.fromkeys(shard_names(data.here), 1)


@both_datasets
@pytest.mark.parametrize("form", FORMS[:2])
def test_a_damaged_shard_is_raised_and_never_skipped(data, form):
    name = shard_names(data.here)[0]
    put(data.there, {f"pack/{name}": (data.here / "pack" / name).read_bytes()[::-1]})
    with pytest.raises(DataError, match=f"{name}.*checksum"):
        batches(data.open(data.there, form, on_error="skip"))


def test_a_pack_is_read_without_the_right_to_list(data, proxy):
    proxy.fail(403, math.inf, lambda request: "list-type" in request.query)
    assert batches(data.open(data.there, "pack")) == data.expected()


def test_storage_options_reach_the_workers(data, s3_endpoint, proxy):
    options = {"storage_options": {"endpoint_url": s3_endpoint}}
    for form in FORMS:
        dataset = data.open(data.there, form, **options)
        assert batches(dataset, num_workers=1) == data.expected(form)
    assert proxy.requests == []


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["corpus", "mels"])
def test_other_urls_give_the_same_batches(kind, form, tmp_path, small_shards):
    data = packed(kind, tmp_path / "here", f"memory://{tmp_path}")
    archive = shutil.make_archive(tmp_path / "all", "zip", tmp_path, "here")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "here")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        roots = [data.there, f"zip://here::{archive}", f"http://127.0.0.1:{site.server_port}"]
        found = [batches(data.open(root, form)) for root in roots]
        site.shutdown()
    assert found == [data.expected(form)] * 3


RECORDS = [{"id": "a", "codes": [[1, 2]]}]
ENTRIES = {
    "codec dataset": CodecMaskDataset,
    "mel dataset": MelSpecDataset,
    "Pack": Pack,
    "PackWriter": PackWriter,
    "pack from": lambda url, **options: pack_codec(url, "memory://unused", **options),
    "pack to": partial(pack_codec, RECORDS),
    "merge": lambda url, **options: merge_packs([url], "memory://unused", **options),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_refused_key_fails_at_once_and_stays_secret(entry, s3_folder, proxy, caplog):
    if not os.environ.get(servers.WEED):  # moto takes any key.
        proxy.fail(403, math.inf, message="No key wrong-key-id with wrong-secret-key.")
    caplog.set_level("DEBUG", "torchdata_kit")
    login = {"key": "wrong-key-id", "secret": "wrong-secret-key"}
    with pytest.raises(PermissionError, match=f"{s3_folder}.*Check your keys") as caught:
        ENTRIES[entry](s3_folder, storage_options=login)
    assert "wrong-" not in "".join(traceback.format_exception(caught.value))
    assert (len(proxy.requests) <= 2, caplog.records) == (True, [])


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_missing_bucket_fails_at_once(entry, proxy, caplog):
    caplog.set_level("DEBUG", "torchdata_kit")
    with pytest.raises(FileNotFoundError, match=r"s3://no-such-bucket/pack.*no such bucket"):
        ENTRIES[entry]("s3://no-such-bucket/pack")
    assert (len(proxy.requests) <= 4, caplog.records) == (True, [])
