"""Image shards on processes and clusters, and through kills."""

import contextlib
import itertools
import json
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.cluster.kills import count_steps, kill_at, losing_a_worker
from tests.images.pairs import make_pairs, picture
from tests.support.files import contents, put
from torchdata_kit import DataError, ImagePairDataset, jobs, pack_image_pairs
from torchdata_kit.images import packing as image_pairs
from torchdata_kit.images import shards as image_shards
from torchdata_kit.jobs import receipts
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import listing

OPTIONS = {"max_image": 5, "size": 48}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    make_pairs(folder, 18, seeds=2)
    return folder


@pytest.fixture(scope="module")
def expected(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("shards")
    pack_image_pairs(data, out, num_process=1, **OPTIONS)
    return contents(out)


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.s3)])
def out(request, tmp_path):
    """A folder that other processes can see."""
    return request.getfixturevalue("s3_folder") if request.param == "s3" else str(tmp_path / "out")


class Twice(ThreadPoolExecutor):
    """Runs each task twice, and notes the size of what would travel to and from a worker."""

    def __init__(self):
        super().__init__(2)
        self.traffic = []

    def submit(self, task):
        def twice():
            task()
            result = task()
            self.traffic.append(len(pickle.dumps((task, result))))
            return result

        return super().submit(twice)


def test_several_processes_write_the_same_bytes(data, out, expected, monkeypatch):
    pack_image_pairs(data, f"{out}/asked", num_process=3, **OPTIONS)
    monkeypatch.setattr(jobs, "_WARM_UP_SECONDS", 0)
    pack_image_pairs(data, f"{out}/default", **OPTIONS)
    assert contents(out) == {"asked": expected, "default": expected}


def test_a_script_without_a_main_guard_packs_where_processes_are_spawned(data, expected, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "from torchdata_kit import jobs, pack_image_pairs\n"
        "jobs._START_METHOD = 'spawn'\n"
        f"pack_image_pairs({str(data)!r}, {str(tmp_path / 'out')!r}, num_process=2, **{OPTIONS})\n"
    )
    subprocess.run([sys.executable, script], check=True)
    assert contents(tmp_path / "out") == expected


def test_processes_are_not_used_for_storage_that_they_cannot_see(data, expected, tmp_path):
    pack_image_pairs(data, f"memory://{tmp_path.name}", num_process=2, **OPTIONS)
    assert contents(f"memory://{tmp_path.name}") == expected


def test_tasks_may_run_twice_and_carry_no_images(data, out, expected):
    with Twice() as executor:
        pack_image_pairs(data, out, executor=executor, **OPTIONS)
    assert contents(out) == expected
    assert max(executor.traffic) < 2000 < len(expected["0000.tsv"]) / 50


def test_one_shard_is_spread_over_many_tasks(data, tmp_path):
    with Twice() as executor:
        pack_image_pairs(data, tmp_path, size=16, executor=executor)
    assert len(executor.traffic) > 4


def test_dask_workers_write_the_same_bytes_themselves(expected, dask_client, s3_folder, proxy):
    make_pairs(f"{s3_folder}/data", 18, seeds=2)
    proxy.requests.clear()
    executor = dask_client.get_executor(pure=False)
    pack_image_pairs(f"{s3_folder}/data", f"{s3_folder}/out", executor=executor, **OPTIONS)
    touched = {request.path.rpartition("/")[2] for request in proxy.requests}
    assert "seeds.json" in touched
    assert not [name for name in touched if name.endswith((".jpg", ".part", ".tsv"))]
    assert contents(f"{s3_folder}/out") == expected


@pytest.mark.parametrize("when", ["in mid-write", "before it answers"])
def test_a_dask_worker_may_be_killed(when, data, expected, dask_client, tmp_path):
    with losing_a_worker(dask_client, 4, when, tmp_path / "marker") as executor:
        pack_image_pairs(data, tmp_path / "out", executor=executor, **OPTIONS)
    assert contents(tmp_path / "out") == expected


def test_a_rerun_after_sigkill_keeps_finished_shards(tmp_path, out, monkeypatch):
    data = tmp_path / "data"
    make_pairs(data, 60, seeds=2)
    job = partial(pack_image_pairs, data, max_image=5, size=48)
    job(tmp_path / "plain")
    steps = count_steps(job, f"{out}-counted", num_process=2)
    kill_at(steps * 3 // 4, job, out, num_process=2)
    with pytest.raises(DataError, match="unfinished"):
        ImagePairDataset(out)

    finished = {name for name in listing(Location.of(out)) if name.endswith(".tsv")}
    published, publish = [], image_shards.publish
    monkeypatch.setattr(
        image_shards, "publish", lambda to: published.append(to.name) or publish(to)
    )
    report = job(out)
    assert report.kept == 12 - len(published) >= len(finished) > 0
    assert finished.isdisjoint(published)
    assert contents(out) == contents(tmp_path / "plain")


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_after(monkeypatch, allowed):
    """Every write and delete past the first few fails, as if the job had died there."""
    counter, lock, deaths = itertools.count(), threading.Lock(), []

    def mortal(change):
        def run(*arguments):
            with lock:
                if next(counter) >= allowed:
                    deaths.append(arguments[0])
                    raise Killed
            return change(*arguments)

        return run

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        for module, name in (
            (receipts, "write"),
            (image_pairs, "write"),
            (image_pairs, "remove"),
            (image_shards, "write"),
            (image_shards, "remove"),
        ):
            patch.setattr(module, name, mortal(getattr(module, name)))
        yield deaths


@pytest.mark.parametrize("overwrite", [False, True])
def test_after_a_kill_at_any_step_no_blend_opens_and_a_rerun_finishes(
    tmp_path, monkeypatch, overwrite
):
    data = tmp_path / "data"
    make_pairs(data, 4)
    pack_image_pairs(data, tmp_path / "old", size=8, max_image=1)
    options = {"size": 16, "max_image": 2, "num_process": 1, "overwrite": overwrite}
    pack_image_pairs(data, tmp_path / "new", **options)
    old, new = contents(tmp_path / "old"), contents(tmp_path / "new")
    for allowed in itertools.count():
        out = tmp_path / str(allowed)
        put(out, old if overwrite else {})
        with killed_after(monkeypatch, allowed) as deaths:
            pack_image_pairs(data, out, **options)
        if not deaths:
            break
        with contextlib.suppress(DataError, FileNotFoundError):
            ImagePairDataset(out)
            assert {file.name: file.read_bytes() for file in out.glob("*.tsv")} in (old, new)
        with contextlib.suppress(FileExistsError):  # It was only tidying up.
            pack_image_pairs(data, out, **options)
        assert contents(out) == new
    assert allowed > 8


@pytest.mark.parametrize(
    ("change", "options", "kept"),
    [
        ({}, {}, 3),
        ({}, {"on_error": "skip"}, 3),
        ({}, {"size": 8}, 0),
        ({}, {"max_image": 2}, 0),
        ({"data/0000001/100_0.jpg": picture(seed=99)}, {}, 2),
        ({"data/0000001/prompt.json": b'{"input": "", "edit": ""}'}, {}, 2),
        ({"data/seeds.json": json.dumps([["0000000", ["100"]]]).encode()}, {}, 1),
        ({"out/0002.tsv": b"damaged\n"}, {}, 2),
    ],
)
def test_a_rerun_keeps_only_shards_that_are_still_right(tmp_path, change, options, kept):
    data, out = tmp_path / "data", tmp_path / "out"
    files = make_pairs(data, 4)
    put(data, {"0000003/100_1.jpg": b""})
    with pytest.raises(DataError, match="0000003"):
        pack_image_pairs(data, out, size=16, max_image=1)
    assert sorted(file.name for file in out.glob("*.tsv")) == ["0000.tsv", "0001.tsv", "0002.tsv"]
    put(data, files)
    put(tmp_path, change)
    options = {"size": 16, "max_image": 1, **options}
    assert pack_image_pairs(data, out, **options).kept == kept
    pack_image_pairs(data, tmp_path / "plain", **options)
    assert contents(out) == contents(tmp_path / "plain")


def test_a_bad_item_on_dask_is_named_and_leaves_no_part(dask_client, tmp_path):
    make_pairs(tmp_path / "data", 30, seeds=2)
    (tmp_path / "data/0000003/100_0.jpg").unlink()
    executor = dask_client.get_executor(pure=False)
    with pytest.raises(DataError, match=r"0000003/100_0\.jpg"):
        pack_image_pairs(tmp_path / "data", tmp_path / "out", executor=executor)
    while any(dask_client.run(lambda dask_worker: dask_worker.state.executing_count).values()):
        time.sleep(0.02)
    assert contents(tmp_path / "out") == {}


def test_a_killed_overwrite_leaves_the_old_shards_readable_and_loses_no_work(tmp_path, monkeypatch):
    data, out = tmp_path / "data", tmp_path / "out"
    make_pairs(data, 4)
    pack_image_pairs(data, out, size=8)
    options = {"size": 16, "max_image": 1, "num_process": 1, "overwrite": True}
    with killed_after(monkeypatch, 3):
        pack_image_pairs(data, out, **options)
    assert [item["pairs"][0][0].height for item in ImagePairDataset(out)] == [8] * 4
    built, build = [], image_shards.build_row
    monkeypatch.setattr(image_shards, "build_row", lambda *row: built.append(row[1]) or build(*row))
    pack_image_pairs(data, out, **options)
    assert [entry.name for entry in built] == ["0000003"]
    assert [item["pairs"][0][0].height for item in ImagePairDataset(out)] == [16] * 4
