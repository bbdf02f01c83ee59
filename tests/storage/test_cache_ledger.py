"""The cache's count of its files: that it saves listing them, and that nothing spoils it."""

import itertools
import os
import signal
import sqlite3
import sys
import threading
import time

import pytest
from filelock import FileLock

from tests.storage.shards import SIZE, bytes_in, fork, hold
from torchdata_kit import Cache
from torchdata_kit.storage.cache import client, folder
from torchdata_kit.storage.cache.ledger import Ledger


@pytest.fixture(autouse=True)
def _no_remembered_refusals(monkeypatch):
    monkeypatch.setattr(client, "_FULL_SECONDS", -1)


def as_the_release_left_it(cache_dir, shard, last_use):
    root, name = cache_dir / "shards-v1", f"{shard.key}.{len(shard.data)}"
    copy, mark = root / "files" / name, root / "groups" / shard.group / name
    for path, data, modified in ((copy, shard.data, 1e9), (mark, b"", last_use)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        os.utime(path, (modified, modified))
    return copy


def test_the_work_of_admitting_evicting_and_refusing_does_not_grow(shards, tmp_path, monkeypatch):
    connect, listdir, work = sqlite3.connect, os.listdir, []

    def counting_steps(*args, **options):
        database = connect(*args, **options)
        database.set_progress_handler(lambda: work.append("step"), 1)
        return database

    def work_beside(count):
        cache_dir = tmp_path / str(count)
        in_use, (idle,) = shards(count, "a", size=10), shards(1, "b", size=10)
        for shard in (*in_use, idle):
            as_the_release_left_it(cache_dir, shard, last_use=2 if shard is idle else 1)
        cache = Cache(cache_dir, 10 * (count + 3))
        first, fits, evicts, refused, held = shards(5, "c", size=10)
        assert in_use[0].is_served(cache)
        assert first.is_served(cache)
        with hold(cache, [held]), monkeypatch.context() as patch:
            patch.setattr(folder.CacheFolder, "_recount", None)
            assert shards(1, "d", size=11 * count)[0].ask(cache) is None
            assert fits.is_served(cache)
            assert evicts.is_served(cache)  # The ledger learns which groups are in use.
            patch.setattr(sqlite3, "connect", counting_steps)
            patch.setattr(os, "listdir", lambda path: work.extend(listdir(path)) or listdir(path))
            work.clear()
            assert [shard.is_served(cache) for shard in (refused, held)] == [False, True]
        return len(work)

    assert 0 < work_beside(300) <= 1.1 * work_beside(20)


def test_a_folder_that_the_release_left_is_taken_over(shards, tmp_path):
    old = shards(3, "a")
    copies = [as_the_release_left_it(tmp_path, *each) for each in zip(old, (3, 1, 2), strict=True)]
    assert shards(1, "b")[0].is_served(Cache(tmp_path, 3 * SIZE))
    assert [copy.exists() for copy in copies] == [True, False, True]
    inode = copies[0].stat().st_ino
    assert old[0].ask(Cache(tmp_path, 3 * SIZE)).stat().st_ino == inode


def test_a_pack_that_the_release_is_reading_is_not_evicted(shards, tmp_path):
    as_the_release_left_it(tmp_path, shards(1, "a")[0], last_use=1)
    (ours,), user = shards(1, "b"), tmp_path / "shards-v1" / "users" / ("0" * 32)
    user.parent.mkdir()
    user.with_suffix(".a").touch()
    with FileLock(user.with_suffix(".lock")):
        assert ours.ask(Cache(tmp_path, SIZE)) is None
    assert ours.is_served(Cache(tmp_path, SIZE))


def test_a_recount_finds_what_others_added_or_deleted(shards, tmp_path, monkeypatch):
    files, cache = shards(4), Cache(tmp_path, 2 * SIZE)
    copies = [shard.ask(cache) for shard in files[:2]]
    monkeypatch.setattr(folder, "_RECOUNT_SECONDS", 0)
    copies[0].unlink()
    assert files[2].is_served(cache)
    copies[1].unlink()
    as_the_release_left_it(tmp_path, shards(1, "b")[0], last_use=1)
    assert files[3].is_served(cache)
    assert bytes_in(tmp_path) == 2 * SIZE


@pytest.mark.parametrize("damage", ["deleted", "overwritten", "cut"])
def test_a_lost_ledger_is_made_again(damage, shards, tmp_path, caplog):
    files, cache = shards(3), Cache(tmp_path, 2 * SIZE)
    files[0].ask(cache)
    ledger = tmp_path / "shards-v1" / "ledger.sqlite"
    data = ledger.read_bytes()
    ledger.unlink()
    if damage != "deleted":
        ledger.write_bytes(data[:5000] if damage == "cut" else data[::-1])
    assert [shard.is_served(cache) for shard in files] == [True, True, False]
    assert not caplog.records


def test_a_failed_download_gives_back_its_room(shards, tmp_path):
    (lost, other), cache = shards(2), Cache(tmp_path, SIZE)
    lost.location /= "missing"
    with pytest.raises(FileNotFoundError):
        lost.ask(cache)
    assert other.is_served(cache)


def test_a_kill_at_any_step_leaves_the_whole_limit_to_the_next_job(shards, tmp_path):
    old, (new,), later = shards(2, "a"), shards(1, "b"), shards(3, "c")

    def die_at(step, cache_dir):
        steps = itertools.count()

        def before_call(frame, event, called):
            changes = ("execute", "commit", "unlink", "rmdir", "replace", "utime", "mkdir")
            if event == "c_call" and called.__name__ in changes and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        cache = Cache(cache_dir, 2 * SIZE)
        sys.setprofile(before_call)
        with hold(cache, [new]):
            new.ask(cache)

    for step in itertools.count():
        cache_dir = tmp_path / str(step)
        for shard in old:
            shard.ask(Cache(cache_dir))
        victim = fork.Process(target=die_at, args=(step, cache_dir))
        victim.start()
        victim.join()
        cache = Cache(cache_dir, 2 * SIZE)
        assert [shard.is_served(cache) for shard in later] == [True, True, False]
        assert bytes_in(cache_dir) == 2 * SIZE
        if victim.exitcode == 0:
            break
    assert step > 30


def test_a_fork_amid_a_transaction_harms_neither_side(shards, tmp_path, monkeypatch):
    files, cache, add, adding = shards(3), Cache(tmp_path, 2 * SIZE), Ledger.add, threading.Event()

    def slowly(*args):
        add(*args)
        adding.set()
        time.sleep(0.2)

    monkeypatch.setattr(Ledger, "add", slowly)
    thread = threading.Thread(target=files[0].ask, args=(cache,))
    worker = fork.Process(target=files[1].ask, args=(cache,))
    thread.start()
    assert adding.wait(60)
    worker.start()
    worker.join(60)
    worker.kill()
    thread.join()
    assert (worker.exitcode, bytes_in(tmp_path), files[2].ask(cache)) == (0, 2 * SIZE, None)
