"""SIGKILL for a whole pack job, workers and all, at random points."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.jobs import job_of
from tests.cluster.kills import count_steps, kill_at
from tests.pack.packs import files_in, put
from torchdata_kit import DataError, Pack, jobs

KILLS = 20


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
    steps = count_steps(job, f"{root}/counted")
    rng, kept, outcomes = random.Random(0), set(), []
    for number in range(KILLS):
        dest, overwrite = f"{root}/{number}", number % 2 == 1
        put(dest, old if overwrite else {})
        # One kill in each of as many equal stretches of the job.
        kill_at(int((number + rng.random()) * steps / KILLS), job, dest, overwrite=overwrite)
        found = ids_in(dest)
        assert found in (old_ids if overwrite else None, new_ids)
        receipts = sum(name.startswith("unfinished/task-") for name in files_in(dest))

        with ThreadPoolExecutor(4) as threads:
            report = job(dest, overwrite=overwrite or found == new_ids, executor=threads)
        assert report.kept_shards >= receipts
        assert files_in(dest) == new
        kept.add(receipts)
        outcomes.append(found)
    # The kills fell at different stages, and on both sides of the commit.
    assert len(kept) > 2
    assert all(ids in outcomes for ids in (None, old_ids, new_ids))
