"""SIGKILL for a whole pack job, workers and all, at random moments."""

import contextlib
import multiprocessing
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.jobs import job_of
from tests.pack.packs import files_in, put
from torchdata_kit import DataError, Pack, jobs
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import is_file

KILLS = 20


def run_for(seconds, job, dest, **settings):
    """Run a job in a process group of its own. Gives how long it took, or ``None`` if killed."""
    fork = multiprocessing.get_context("fork")
    begun = fork.Event()

    def run():
        os.setsid()
        is_file(Location.of(dest))  # Connects, so that the kills are not spent on that.
        begun.set()
        job(dest, **settings)

    (process := fork.Process(target=run)).start()
    assert begun.wait(60)
    started = time.monotonic()
    process.join(seconds)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return None if process.exitcode else time.monotonic() - started


def ids_in(dest):
    """A pack's ids once every checksum is verified, or ``None`` if it does not claim to be one."""
    try:
        pack = Pack(dest)
    except (DataError, FileNotFoundError) as error:
        if "unfinished pack" in str(error) or "no pack at" in str(error):
            return None
        raise
    with ThreadPoolExecutor(8) as threads:
        pack.verify(executor=threads)
    return pack.index["id"].tolist()


@pytest.mark.parametrize(
    ("kind", "storage"),
    [
        *[(kind, "local") for kind in ("corpus", "records", "mels")],
        pytest.param("corpus", "s3", marks=pytest.mark.s3),
    ],
)
def test_a_killed_job_leaves_no_half_pack_and_its_rerun_keeps_finished_shards(
    kind, storage, request, tmp_path, small_shards, monkeypatch
):
    root = request.getfixturevalue("s3_folder") if storage == "s3" else tmp_path
    job = job_of(kind, tmp_path / "source", count=12 if storage == "s3" else 60)
    job(tmp_path / "new")
    job_of(kind, tmp_path / "old-source", seed=1, count=2)(tmp_path / "old")
    new, old = (files_in(tmp_path / name) for name in ("new", "old"))
    new_ids, old_ids = (ids_in(tmp_path / name) for name in ("new", "old"))

    monkeypatch.setattr(jobs, "_WARM_UP_SECONDS", -1)
    duration = run_for(300, job, f"{root}/timed")
    rng, kept, attempt = random.Random(0), [], 0
    while len(kept) < KILLS:
        dest, overwrite, attempt = f"{root}/{attempt}", len(kept) % 2 == 1, attempt + 1
        put(dest, old if overwrite else {})
        if took := run_for(rng.uniform(0, duration), job, dest, overwrite=overwrite):
            duration = took
            continue
        found = ids_in(dest)
        assert found in (old_ids if overwrite else None, new_ids)
        receipts = sum(name.startswith("unfinished/task-") for name in files_in(dest))

        with ThreadPoolExecutor(4) as threads:
            report = job(dest, overwrite=overwrite or found == new_ids, executor=threads)
        assert report.kept_shards >= receipts
        assert files_in(dest) == new
        kept.append(receipts)
    assert len(set(kept)) > 2  # The kills fell at different stages.
