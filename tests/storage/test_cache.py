import errno
import fcntl
import gc
import math
import multiprocessing
import os
import pickle
import random
import shutil
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.storage.faults import file_size_limit, wait_until
from tests.storage.shards import SIZE, Shard, bytes_in, fork
from torchdata_kit import Cache, ConfigError, DataError
from torchdata_kit.storage.cache import client, downloading, locks
from torchdata_kit.storage.cache.copies import cached_file
from torchdata_kit.storage.cache.folder import CacheFolder
from torchdata_kit.storage.publishing import write

pytestmark = pytest.mark.filterwarnings("ignore:flock not supported")


@pytest.fixture
def no_flock(monkeypatch):
    """Lustre, for one, can be mounted without flock."""

    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)


@pytest.fixture(params=["flock", "no flock"])
def any_file_system(request):
    if request.param == "no flock":
        if not locks.SOFT_LOCKS_ARE_SAFE:
            pytest.skip("this filelock has no safe lock without flock")
        request.getfixturevalue("no_flock")


def ask_all(cache, shards):
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(lambda shard: shard.is_served(cache), shards * 2))


def test_a_copy_has_the_bytes_of_its_source(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(downloading, "CHUNK_BYTES", 300)
    cache = Cache(tmp_path / "odd [name] é")
    for size in (0, 1, 300, 601, 900):
        assert Shard(folder, size, size=size).is_served(cache)
    assert bytes_in(cache.dir) == 1802


def test_the_default_folder_is_the_users_and_is_not_created_early(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache = Cache(limit=2e9)
    assert repr(cache) == f"Cache(dir='{tmp_path}/torchdata_kit', limit=2000000000)"
    assert Cache().limit > 0
    assert not cache.dir.exists()
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert Path.home() in Cache().dir.parents


def test_the_default_limit_does_not_shrink_as_the_cache_fills(shards, tmp_path, monkeypatch):
    def disk_usage(_):
        return SimpleNamespace(free=10 * SIZE - bytes_in(tmp_path))

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    cache = Cache(tmp_path)
    assert [shard.is_served(cache) for shard in shards(6)] == [True] * 5 + [False]
    assert cache.limit == Cache(tmp_path).limit == 5 * SIZE


@pytest.mark.parametrize(
    "settings",
    [{"limit": each} for each in (-1, "1GB", math.nan, True)]
    + [{"dir": each} for each in ("s3://bucket/cache", "", 3, __file__)],
)
def test_bad_settings_are_refused_at_construction(settings):
    with pytest.raises(ConfigError):
        Cache(**settings)


def test_a_key_cannot_lead_outside_the_cache(shards, tmp_path):
    (shard,) = shards(1)
    for key, group in (("../../../a", "a"), ("a", "../../.."), ("", "a")):
        with pytest.raises(DataError, match="not a valid hash"):
            cached_file(Cache(tmp_path), shard.location, size=SIZE, crc32=0, key=key, group=group)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_processes_and_threads_download_each_file_once(start, shards, s3_folder, proxy, tmp_path):
    files, cache = shards(8, folder=s3_folder), Cache(tmp_path)
    proxy.requests.clear()
    proxy.latency = 0.05
    assert files[0].is_served(cache)
    with ProcessPoolExecutor(3, multiprocessing.get_context(start)) as pool:
        assert all(map(all, pool.map(ask_all, [cache] * 3, [files] * 3)))
    assert all(ask_all(Cache(tmp_path), files))
    asked = sorted(request.path for request in proxy.requests)
    assert asked == sorted(file.location.url[len("s3:/") :] for file in files)


def test_packs_with_the_same_content_share_one_copy_which_either_protects(shards, tmp_path):
    first, second = (Shard(f"memory://{tmp_path}", 0, group) for group in "ab")
    reader = Cache(tmp_path, SIZE)
    assert first.ask(Cache(tmp_path, SIZE)) == second.ask(reader)
    assert shards(1, "c")[0].ask(Cache(tmp_path, SIZE)) is None


def test_a_download_with_a_wrong_checksum_is_repeated(shards, s3_folder, proxy, tmp_path):
    (shard,) = shards(1, folder=s3_folder)
    proxy.fail("flip", 2)
    assert shard.is_served(Cache(tmp_path))


@pytest.mark.parametrize(("data", "cause"), [(bytes(SIZE), "checksum"), (b"x", "cut short")])
def test_a_damaged_source_is_named_and_not_kept(data, cause, shards, tmp_path):
    (shard,) = shards(1)
    write(shard.location, data)
    with pytest.raises(DataError, match=f"{shard.location.name}.*{cause}"):
        shard.ask(Cache(tmp_path))
    assert bytes_in(tmp_path) == 0


def test_trouble_with_the_source_is_not_taken_for_a_full_disk(shards, s3_folder, proxy, tmp_path):
    (shard,), cache = shards(1, folder=s3_folder), Cache(tmp_path, SIZE)
    proxy.fail(403)
    with pytest.raises(PermissionError):
        shard.ask(cache)
    assert shard.is_served(cache)


@pytest.mark.parametrize("same_run", [True, False])
@pytest.mark.parametrize("size", [0, SIZE, 2 * SIZE, None])
def test_a_damaged_or_deleted_copy_is_fetched_again(size, same_run, shards, tmp_path):
    (shard,), cache = shards(1), Cache(tmp_path, SIZE)
    copy = shard.ask(cache)
    copy.unlink() if size is None else copy.write_bytes(bytes(size))
    assert shard.is_served(cache if same_run else Cache(tmp_path, SIZE))


def test_damage_that_leaves_no_trace_is_found_by_the_next_run(shards, tmp_path):
    (shard,) = shards(1)
    copy = shard.ask(Cache(tmp_path))
    before = copy.stat()
    copy.write_bytes(bytes(SIZE))
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert shard.is_served(Cache(tmp_path))


def test_a_run_verifies_an_old_copy_once_not_in_every_worker(shards, tmp_path, monkeypatch):
    (shard,), verified = shards(1), []
    shard.ask(Cache(tmp_path))
    monkeypatch.setattr(client, "matches", lambda *file: not verified.append(file))
    cache = Cache(tmp_path)
    time.sleep(0.05)  # File times come from a coarse clock.
    for _ in range(3):
        assert shard.is_served(pickle.loads(pickle.dumps(cache)))
    assert len(verified) == 1


def test_the_cache_may_be_emptied_while_in_use(shards, tmp_path):
    (shard,), cache = shards(1), Cache(tmp_path / "cache", SIZE)
    shard.ask(cache)
    shutil.rmtree(cache.dir)
    assert shard.is_served(cache)
    assert shards(1, "b")[0].ask(Cache(cache.dir, SIZE)) is None


def test_a_pack_larger_than_the_cache_does_not_thrash_it(shards, s3_folder, proxy, tmp_path):
    files = shards(5, folder=s3_folder)
    proxy.requests.clear()
    for order in (1, -1, 1):
        cache = Cache(tmp_path, 3.5 * SIZE)
        served = [shard.is_served(cache) for shard in files[::order]][::order]
        assert served == [True, True, True, False, False]
    assert len(proxy.requests) == 3


def test_repeated_answers_need_no_lock_and_no_listing(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_FULL_SECONDS", 1000)
    files, cache = shards(4), Cache(tmp_path, SIZE)
    files[0].ask(cache), files[1].ask(cache)
    with monkeypatch.context() as patch:
        patch.delattr(CacheFolder, "locked")
        patch.delattr(os, "listdir")
        assert [shard.is_served(cache) for shard in files] == [True, False, False, False]


def test_a_limit_of_zero_touches_nothing(shards, tmp_path, caplog):
    assert shards(1)[0].ask(Cache(tmp_path, 0)) is None
    assert not list(tmp_path.iterdir())
    assert not caplog.records


def test_unused_files_go_least_recently_used_first(shards, tmp_path):
    old, cache = [*shards(2, "a"), *shards(1, "b")], Cache(tmp_path, 3 * SIZE)
    copies = [shard.ask(cache) for shard in old]
    time.sleep(0.02)
    old[0].ask(cache)
    del cache
    gc.collect()
    cache, left = Cache(tmp_path, 3 * SIZE), []
    for shard in shards(3, "c"):
        assert shard.is_served(cache)
        left.append([copy.exists() for copy in copies])
    assert left[0].count(True) == 2
    assert left[1:] == [[True, False, False], [False, False, False]]


def test_nothing_is_evicted_for_a_file_that_would_still_not_fit(shards, tmp_path):
    unused, cache = shards(1, "a")[0].ask(Cache(tmp_path)), Cache(tmp_path, 2 * SIZE)
    assert shards(1, "b")[0].is_served(cache)
    assert shards(1, "c", size=2 * SIZE)[0].ask(cache) is None
    assert unused.exists()


@pytest.mark.usefixtures("any_file_system")
def test_a_group_is_safe_until_its_last_user_dies(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_FULL_SECONDS", 0)
    theirs, (ours,) = shards(2, "a"), shards(1, "b")
    copies = [shard.ask(Cache(tmp_path)) for shard in theirs]
    cache, reading = Cache(tmp_path, 2 * SIZE), fork.Event()
    user = fork.Process(target=lambda: (theirs[0].ask(cache), reading.set(), time.sleep(60)))
    user.start()
    try:
        assert reading.wait(60)
        assert ours.ask(cache) is None
        assert all(copy.exists() for copy in copies)
    finally:
        user.kill()
        user.join()
    assert ours.is_served(cache)
    assert bytes_in(tmp_path) == 2 * SIZE


@pytest.mark.usefixtures("any_file_system")
def test_a_worker_that_ends_leaves_its_parents_group_safe(shards, tmp_path):
    (shard,), cache = shards(1), Cache(tmp_path, SIZE)
    shard.ask(cache)
    worker = fork.Process(target=shard.ask, args=(cache,))
    worker.start()
    worker.join()
    assert shards(1, "b")[0].ask(Cache(tmp_path, SIZE)) is None


@pytest.mark.parametrize("next_group", ["a", "b"])
@pytest.mark.usefixtures("any_file_system")
def test_a_killed_download_counts_and_is_then_replaced(next_group, shards, tmp_path, monkeypatch):
    monkeypatch.setattr(downloading, "CHUNK_BYTES", SIZE // 2)
    fetch = downloading.fetch_range

    def download_half():
        downloading.fetch_range = lambda *args: time.sleep(60) if args[2] else fetch(*args)
        shard.ask(Cache(tmp_path, SIZE))

    (shard,) = shards(1)
    victim = fork.Process(target=download_half)
    victim.start()
    try:
        wait_until(lambda: bytes_in(tmp_path) == SIZE // 2)
        assert shards(1, "b", size=1)[0].ask(Cache(tmp_path, SIZE)) is None
    finally:
        victim.kill()
        victim.join()
    assert shards(1, next_group)[0].is_served(Cache(tmp_path, SIZE))
    assert bytes_in(tmp_path) == SIZE


@pytest.mark.usefixtures("any_file_system")
def test_racing_users_never_pass_the_limit(shards, tmp_path):
    packs = [shards(4, group, size=SIZE + 99 * i) for i, group in enumerate("abcde")]
    limit, done, seen = 5 * SIZE, threading.Event(), []

    def use(seed):
        for pack in random.Random(seed).choices(packs, k=15):
            cache = Cache(tmp_path, limit)
            for shard in pack:
                copy = shard.ask(cache)
                assert copy is None or copy.read_bytes() == shard.data

    def watch():
        folder = CacheFolder(tmp_path)
        while not done.wait(0.005):
            with folder.locked():  # So that no eviction falls in the middle of the count.
                try:
                    seen.append(bytes_in(tmp_path))
                except FileNotFoundError:
                    continue

    users = [fork.Process(target=use, args=(seed,)) for seed in range(3)]
    for user in users:
        user.start()
    watcher = threading.Thread(target=watch)
    watcher.start()
    for user in users:
        user.join()
    done.set()
    watcher.join()
    assert [user.exitcode for user in users] == [0, 0, 0]
    assert 0 < max(seen) <= limit


def test_other_peoples_files_are_never_deleted(shards, tmp_path):
    shards(1, "a")[0].ask(Cache(tmp_path, SIZE))
    folders = [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]
    foreign = [folder / name for folder in folders for name in ("notes.txt", "abc", "a.lock")]
    for path in foreign:
        path.write_bytes(b"mine")
    assert shards(1, "b")[0].is_served(Cache(tmp_path, SIZE))
    assert all(path.read_bytes() == b"mine" for path in foreign)


def test_a_full_disk_gives_one_warning_and_keeps_what_is_cached(shards, tmp_path, caplog):
    first, *rest = shards(4)
    cache = Cache(tmp_path)
    first.ask(cache)
    with file_size_limit(SIZE // 2):
        answers = [shard.is_served(cache) for shard in (*rest, first)]
    assert answers == [False, False, False, True]
    assert len(caplog.records) == 1
    assert str(tmp_path) in caplog.text
    assert bytes_in(tmp_path) == SIZE


@pytest.mark.parametrize("trouble", ["read-only", "no free space"])
def test_a_useless_disk_gives_one_warning(trouble, shards, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    if trouble == "read-only":
        monkeypatch.setattr(os, "mkdir", refuse)
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert not any(ask_all(Cache(tmp_path), shards(4)))
    assert len(caplog.records) == 1


@pytest.mark.usefixtures("no_flock")
def test_a_disk_with_no_safe_lock_gives_one_warning(shards, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(locks, "SOFT_LOCKS_ARE_SAFE", False)
    assert not any(ask_all(Cache(tmp_path), shards(4)))
    assert (len(caplog.records), bytes_in(tmp_path)) == (1, 0)


def test_files_and_groups_take_no_descriptors(shards, tmp_path):
    cache, before = Cache(tmp_path), psutil.Process().num_fds()
    for group in range(100):
        assert all(shard.is_served(cache) for shard in shards(3, f"{group:02x}", size=16))
    assert psutil.Process().num_fds() <= before + 1


def test_caches_pickled_by_the_release_load_and_work(shards, tmp_path):
    class InTemporaryFolder(pickle.Unpickler):
        def find_class(self, module, name):
            if name == "PosixPath":
                return lambda _, *parts: tmp_path.joinpath(*parts)
            return super().find_class(module, name)

    with (Path(__file__).parents[1] / "frozen" / "caches_0_1.pickle").open("rb") as file:
        limited, automatic = InTemporaryFolder(file).load()
    assert (limited.dir, limited.limit) == (tmp_path / "scratch" / "cache", 2 * SIZE)
    assert [shard.is_served(limited) for shard in shards(3)] == [True, True, False]
    assert all(shard.is_served(automatic) for shard in shards(3))
