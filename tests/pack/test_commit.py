"""The commit protocol, one storage operation at a time: racing writers, and killed ones."""

import contextlib
import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.pack.packs import clips, files_in, held_by, plain, put, write_pack
from torchdata_kit import DataError, PackWriter
from torchdata_kit.pack import destination, opening, shards

OLD, A, B = (clips(seed, 2) for seed in range(3))
CHANGES = [(shards, "write"), *[(destination, name) for name in ("write", "create", "remove")]]
LOOKS = [(destination, "read"), (destination, "listing")]


class Killed(BaseException):
    pass


def one_by_one(action, inputs):
    return list(map(action, inputs))


@contextlib.contextmanager
def before_each(operations, hook):
    def hooked(operation):
        return lambda *arguments, **options: hook() or operation(*arguments, **options)

    with contextlib.ExitStack() as stack:
        for module, name in operations:
            stack.enter_context(mock.patch.object(module, name, hooked(getattr(module, name))))
        stack.enter_context(mock.patch.object(destination, "concurrently", one_by_one))
        stack.enter_context(mock.patch.object(os, "fsync"))
        yield


def found_at(folder):
    """A pack's items, or ``None`` if it rightly says that it is not there yet."""
    try:
        return held_by(folder)
    except (DataError, FileNotFoundError) as error:
        if "unfinished pack" in str(error) or "no pack at" in str(error):
            return None
        raise


def stops_at(step, folder, items, **settings):
    """Write a pack, but make no change from the given one on. Gives whether that cut it short."""
    steps = itertools.count()

    def die():
        if next(steps) >= step:
            raise Killed

    with before_each(CHANGES, die), contextlib.suppress(Killed):
        write_pack(folder, items, **settings)
        return False
    return True


def take_turns(actions, turns, between):
    """Run the actions in threads, of which one at a time makes the next of ``turns`` operations.

    Gives each action's future. Once the turns are used up, they run to their ends in order.
    """
    goes, paused = [threading.Semaphore(0) for _ in actions], threading.Semaphore(0)
    own, ended = threading.local(), set()

    def pause():
        paused.release()
        goes[own.number].acquire()

    def run(number):
        own.number = number
        goes[number].acquire()
        try:
            return actions[number]()
        finally:
            ended.add(number)
            paused.release()

    seen = []
    with before_each(CHANGES + LOOKS, pause), ThreadPoolExecutor(len(actions)) as threads:
        futures = [threads.submit(run, number) for number in range(len(actions))]
        for number, count in zip(itertools.cycle(range(len(actions))), turns + [999] * len(goes)):
            for _ in range(count):
                if number not in ended:
                    goes[number].release()
                    paused.acquire()
            seen.append(outcome_of(between))
    return futures, seen


def outcome_of(look):
    try:
        return look()
    except Exception as error:  # Raised here, it would leave the threads waiting.
        return error


def opened_writer(folder, items, overwrite):
    writer = PackWriter(folder, overwrite=overwrite).__enter__()
    for id, arrays in items.items():
        writer.add(id, arrays)
    return lambda: writer.__exit__(None, None, None)


@settings(max_examples=150)
@example(old=1, rivals=(1, 2, 0), turns=[4, 0, 11])
@example(old=1, rivals=(1, 2), turns=[2, 5, 10, 6])
@example(old=1, rivals=(1, 1), turns=[10, 7])
@example(old=1, rivals=(1, 2, 0), turns=[7, 14, 7, 5, 8, 10, 5])
@given(
    old=st.sampled_from([None, 0, 1]),
    rivals=st.sampled_from([(1, 2), (1, 1), (1, 2, 0)]),
    turns=st.lists(st.integers(0, 14), min_size=2, max_size=8),
)
def test_of_racing_writers_one_pack_results(tmp_path_factory, old, rivals, turns):
    folder = tmp_path_factory.mktemp("race")
    old, rivals = None if old is None else clips(old, 2), [clips(seed, 2) for seed in rivals]
    if old:
        write_pack(folder, old)
    commits = [opened_writer(folder, items, overwrite=bool(old)) for items in rivals]
    futures, seen = take_turns(commits, turns, lambda: found_at(folder))

    result = seen[-1]
    assert result in map(plain, rivals)
    assert [each for each in seen if each not in (old and plain(old), result)] == []
    assert seen == sorted(seen, key=lambda each: each == result)  # It never goes back.
    for items, future in zip(rivals, futures, strict=True):
        if future.exception():
            assert isinstance(future.exception(), FileExistsError)
            assert plain(items) != result
        else:
            assert plain(items) in (result, old and plain(old))


def test_of_writers_that_race_freely_one_wins(folder):
    start = threading.Barrier(4)

    def race(seed):
        commit = opened_writer(folder, clips(seed, 2), overwrite=False)
        start.wait()
        with contextlib.suppress(FileExistsError):
            commit()
            return plain(clips(seed, 2))

    with ThreadPoolExecutor(4) as threads:
        assert list(filter(None, threads.map(race, range(4)))) == [held_by(folder)]
    assert len(files_in(folder)) == 4


@pytest.mark.parametrize(("old", "rerun"), [(None, A), (OLD, B)], ids=["new", "overwrite"])
def test_a_kill_at_any_step_leaves_a_whole_pack_or_none_and_a_rerun_cleans_up(
    folder, tmp_path, old, rerun
):
    expected = files_in(write_pack(tmp_path / "unbroken", rerun))
    before = files_in(write_pack(tmp_path / "old", old)) if old else {}
    seen = []
    for step in itertools.count():
        put(dest := f"{folder}/{step}", before)
        if not stops_at(step, dest, A, overwrite=bool(old)):
            break
        seen.append(found_at(dest))
        write_pack(dest, rerun, overwrite=bool(old))
        assert files_in(dest) == expected
    assert [each for each, _ in itertools.groupby(seen)] == [old and plain(old), plain(A)]


def test_a_second_kill_in_the_rerun_loses_nothing(tmp_path):
    before = files_in(write_pack(tmp_path / "old", OLD))
    expected = files_in(write_pack(tmp_path / "unbroken", B))
    for first in range(3, 9):  # From the claim to the cleaning.
        for second in itertools.count():
            put(dest := tmp_path / f"{first}-{second}", before)
            assert stops_at(first, dest, A, overwrite=True)
            if not stops_at(second, dest, B, overwrite=True):
                break
            assert held_by(dest) in map(plain, (OLD, A, B))
        assert files_in(dest) == expected


def test_a_killed_writers_claim_does_not_let_other_data_replace_its_pack(tmp_path):
    assert stops_at(5, tmp_path, A)  # Only pack.json is not written yet.
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_pack(tmp_path, B)
    assert held_by(tmp_path) == plain(A)


def test_a_shard_that_went_missing_before_the_commit_is_named(tmp_path, small_shards):
    commit = opened_writer(tmp_path, clips(0), overwrite=False)
    (lost := next(tmp_path.glob("shard-*"))).unlink()
    with pytest.raises(DataError, match=f"{lost.name} was written, but is now missing"):
        commit()
    assert found_at(tmp_path) is None
    assert held_by(write_pack(tmp_path, clips(0))) == plain(clips(0))


def test_a_pack_that_is_replaced_while_it_opens_is_the_new_one(tmp_path):
    write_pack(tmp_path, OLD)
    replacements = [A]

    def replace():
        if replacements:
            write_pack(tmp_path, replacements.pop(), overwrite=True)

    with before_each([(opening, "read_index_file")], replace):
        assert held_by(tmp_path) == plain(A)
