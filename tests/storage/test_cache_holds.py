"""Windows of held files, and files that are derived and not downloaded."""

import contextlib
import errno
import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from tests.storage.faults import file_size_limit
from tests.storage.shards import SIZE, bytes_in, fork, hold
from torchdata_kit import Cache
from torchdata_kit.storage.cache import client, downloading
from torchdata_kit.storage.cache.copies import derived_file


@contextlib.contextmanager
def process_inside(block):
    """A process that enters ``block()`` and stays there. It is killed at the end."""
    inside = fork.Event()

    def stay():
        with block():
            inside.set()
            time.sleep(60)

    process = fork.Process(target=stay)
    process.start()
    try:
        assert inside.wait(60)
        yield
    finally:
        process.kill()
        process.join()


def test_windows_slide_through_a_pack_larger_than_the_cache(shards, tmp_path):
    files, cache, copies = shards(8), Cache(tmp_path, 4 * SIZE), []
    for start in range(0, 8, 2):
        with hold(cache, window := files[start : start + 2]):
            copies += [shard.ask(cache) for shard in window]
        assert [copy.exists() for copy in copies] == [i >= start - 2 for i in range(start + 2)]
    assert files[0].ask(cache) is None  # A read in no window evicts nothing of a pack in use.


def test_idle_packs_go_first_and_then_the_least_recently_used(shards, tmp_path):
    files, cache = shards(4), Cache(tmp_path, 3 * SIZE)
    copies = [files[0].ask(cache), files[1].ask(cache), shards(1, "b")[0].ask(Cache(tmp_path))]
    time.sleep(0.02)  # File times come from a coarse clock.
    files[0].ask(cache)
    with hold(cache, files[2:]):
        assert files[2].is_served(cache)
        assert [copy.exists() for copy in copies] == [True, True, False]
        assert files[3].is_served(cache)
        assert [copy.exists() for copy in copies] == [True, False, False]


def test_a_held_file_stays_until_its_last_holder_lets_go_or_dies(shards, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_FULL_SECONDS", -1)
    (old, new), cache = shards(2), Cache(tmp_path, SIZE)
    old.ask(Cache(tmp_path))
    with hold(cache, [new]):
        with process_inside(lambda: hold(cache, [old])):
            with hold(cache, [old]):
                assert shards(1, "b")[0].ask(Cache(tmp_path, SIZE)) is None
            assert new.ask(cache) is None
        assert new.is_served(cache)


def test_a_worker_gets_room_for_what_its_rank_holds_even_after_a_refusal(shards, tmp_path):
    (old, outside, held), cache = shards(3), Cache(tmp_path, SIZE)
    old.ask(cache)
    with process_inside(lambda: hold(cache, [held])):
        assert outside.ask(cache) is None
        assert held.is_served(cache)


def test_a_forked_child_does_not_end_its_parents_hold(shards, tmp_path):
    (held, other), cache = shards(2), Cache(tmp_path, SIZE)
    with contextlib.ExitStack() as stack:
        stack.enter_context(hold(cache, [held, other]))
        held.ask(cache)
        child = fork.Process(target=stack.close)
        child.start()
        child.join()
        assert other.ask(cache) is None


def test_a_hold_outlasts_the_emptying_of_the_cache(shards, tmp_path):
    files, cache = shards(2), Cache(tmp_path / "cache", SIZE)
    with hold(cache, files[1:]):
        shutil.rmtree(cache.dir)
        assert [shard.is_served(cache) for shard in (*files, files[0])] == [True, True, False]


def test_a_download_under_way_is_not_evicted(shards, tmp_path, monkeypatch):
    (slow, held), cache = shards(2), Cache(tmp_path, SIZE)
    fetch, started, go_on = downloading.fetch_range, threading.Event(), threading.Event()

    def pause(*args):
        started.set()
        go_on.wait(10)
        return fetch(*args)

    monkeypatch.setattr(downloading, "fetch_range", pause)
    thread = threading.Thread(target=slow.ask, args=(cache,))
    thread.start()
    assert started.wait(60)
    with hold(cache, [held]):
        assert held.ask(cache) is None
    go_on.set()
    thread.join()
    with hold(cache, [held]):
        assert held.is_served(cache)


def test_a_cache_that_is_off_holds_and_derives_nothing(shards, tmp_path):
    cache = Cache(tmp_path, 0)
    with hold(cache, shards(1)):
        assert derived_file(cache, "key", pytest.fail) is None
    assert not list(tmp_path.iterdir())


def test_a_derived_file_is_made_once_by_racing_processes(tmp_path):
    cache, made, values = Cache(tmp_path), fork.Value("i"), np.arange(100, dtype=np.int32)

    def make():
        with made.get_lock():
            made.value += 1
        time.sleep(0.1)
        return [b"head", values.data]

    processes = [fork.Process(target=derived_file, args=(cache, "key", make)) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    file = derived_file(Cache(tmp_path), "key", make)
    assert (Path(file.url).read_bytes(), made.value) == (b"head" + values.tobytes(), 1)
    assert derived_file(cache, "other key", lambda: [b"other"]) not in (None, file)


def test_a_damaged_or_half_made_derived_file_is_made_again(tmp_path):
    file = Path(derived_file(Cache(tmp_path), "key", lambda: [b"right"]).url)
    for spoil in (lambda: file.write_bytes(b"wrong"), lambda: file.rename(f"{file}.part")):
        spoil()
        assert derived_file(Cache(tmp_path), "key", lambda: [b"right"]).url == str(file)
        assert (file.read_bytes(), bytes_in(tmp_path)) == (b"right", 5)


def test_a_derived_file_counts_and_stays_while_its_user_lives(shards, tmp_path):
    user, cache, (shard,) = Cache(tmp_path, SIZE), Cache(tmp_path, SIZE), shards(1)
    assert derived_file(user, "key", lambda: [bytes(SIZE)])
    with hold(cache, [shard]):
        assert shard.ask(cache) is None
    del user
    assert shard.is_served(Cache(tmp_path, SIZE))


def test_a_full_cache_says_no_and_spares_the_next_process_the_making(shards, tmp_path):
    cache = Cache(tmp_path, SIZE)
    shards(1)[0].ask(cache)
    assert derived_file(cache, "key", lambda: [b"data"]) is None
    assert derived_file(Cache(tmp_path, SIZE), "key", pytest.fail) is None
    assert derived_file(Cache(tmp_path, 2 * SIZE), "key", lambda: [b"data"])


def test_a_useless_disk_says_no_with_one_warning(shards, tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    with file_size_limit(1 << 20):
        assert derived_file(Cache(tmp_path), "key", lambda: [bytes(2 << 20)]) is None
    assert (bytes_in(tmp_path), len(caplog.records)) == (0, 1)
    monkeypatch.setattr(os, "mkdir", refuse)
    cache = Cache(tmp_path / "read-only")
    with hold(cache, shards(1)):
        assert derived_file(cache, "key", pytest.fail) is None
    assert len(caplog.records) == 2
