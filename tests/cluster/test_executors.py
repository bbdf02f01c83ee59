"""A pack's bytes do not depend on who does the work."""

import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from tests.cluster.jobs import job_of
from tests.cluster.kills import losing_a_worker
from tests.pack.packs import clips, files_in, held_by, plain, write_corpus, write_pack
from torchdata_kit import DataError, Pack, jobs, merge_packs, pack_codec
from torchdata_kit.cli import main

pytestmark = pytest.mark.usefixtures("small_shards")


def in_one_process(job, dest):
    with ThreadPoolExecutor(1) as thread:
        assert job(dest, executor=thread).shards > 4
    return files_in(dest)


def tasks_run(client):
    return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.mark.parametrize("kind", ["corpus", "records", "mels"])
def test_one_process_several_and_dask_write_the_same_bytes(
    kind, tmp_path, dask_client, monkeypatch
):
    job = job_of(kind, tmp_path / "source")
    expected = in_one_process(job, tmp_path / "one")

    monkeypatch.setattr(jobs, "_WARM_UP_SECONDS", -1)
    job(tmp_path / "default")
    assert files_in(tmp_path / "default") == expected
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        job(tmp_path / "three", executor=pool)
    assert files_in(tmp_path / "three") == expected
    job(tmp_path / "dask", executor=dask_client.get_executor(pure=False))
    assert files_in(tmp_path / "dask") == expected


@pytest.mark.parametrize("when", ["in mid-write", "before it answers"])
def test_a_dask_worker_that_is_killed_changes_no_byte(when, tmp_path, dask_client):
    job = job_of("corpus", tmp_path / "source")
    expected = in_one_process(job, tmp_path / "one")
    with losing_a_worker(dask_client, 2, when, tmp_path / "marker") as executor:
        job(tmp_path / "dask", executor=executor)
    assert files_in(tmp_path / "dask") == expected


def test_dask_workers_read_and_write_s3_themselves(s3_folder, tmp_path, dask_client, proxy):
    expected = in_one_process(job_of("corpus", tmp_path / "source"), tmp_path / "one")
    job, executor = job_of("corpus", f"{s3_folder}/source"), dask_client.get_executor(pure=False)
    other = write_pack(f"{s3_folder}/other", clips(1))
    proxy.requests.clear()  # Only this process goes through the proxy.
    job(f"{s3_folder}/pack", executor=executor)
    Pack(f"{s3_folder}/pack").verify(executor=executor)
    merge_packs([other], f"{s3_folder}/merged", executor=executor)
    names = {request.path.rpartition("/")[2] for request in proxy.requests}
    assert {"train.txt", "pack.json"} < names
    assert not [name for name in names if name.startswith("shard-")]
    # It looks at the first clips, to see how many of them make a shard.
    assert {name for name in names if "utt" in name} == {f"utt0_{n}.txt" for n in range(8)}
    assert files_in(f"{s3_folder}/pack") == expected
    assert held_by(f"{s3_folder}/merged") == plain(clips(1))


@pytest.mark.parametrize(("kind", "command"), [("corpus", "codec"), ("mels", "mels")])
def test_the_command_line_packs_on_a_scheduler(kind, command, tmp_path, dask_client, capsys):
    job = job_of(kind, tmp_path / "source")
    expected, before = in_one_process(job, tmp_path / "one"), tasks_run(dask_client)
    flags = ["--json", "--scheduler", dask_client.scheduler.address]
    assert main(["pack", command, str(job.args[0]), str(tmp_path / "dask"), *flags]) == 0
    assert tasks_run(dask_client) - before == json.loads(capsys.readouterr().out)["shards"]
    assert files_in(tmp_path / "dask") == expected


def test_a_bad_item_on_a_worker_is_named_or_skipped(tmp_path, dask_client):
    corpus = write_corpus(tmp_path / "source", items := clips(0, 12))
    (corpus / "encodec/utt0_10.txt").write_text("1 2\n3")
    executor = dask_client.get_executor(pure=False)
    with pytest.raises(DataError, match=r"utt0_10\.txt: row 2 has 1 codes"):
        pack_codec(corpus, tmp_path / "pack", executor=executor)
    with pytest.raises(DataError, match="unfinished"):
        Pack(tmp_path / "pack")
    assert (
        len(pack_codec(corpus, tmp_path / "pack", executor=executor, on_error="skip").skipped) == 1
    )
    del items["utt0_10"]
    assert held_by(tmp_path / "pack") == plain(items)
