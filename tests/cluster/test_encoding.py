"""A job with an encoder, on any executor, and killed."""

import contextlib
import multiprocessing
import re
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from tests.cluster.kills import count_steps, kill_at
from tests.codec.conftest import short_tasks  # noqa: F401
from tests.codec.encoders import Loudness, events, write_speech
from tests.codec.models import tiny_model
from tests.pack.packs import files_in
from torchdata_kit import PretrainedCodec, pack_codec
from torchdata_kit.pack.destination import Destination

pytestmark = pytest.mark.usefixtures("short_tasks")

CLIPS, KILLS = 8, 20


@pytest.fixture
def speech(tmp_path):
    return write_speech(tmp_path / "speech", range(CLIPS))


def test_any_executor_gives_the_same_bytes_with_one_model_and_one_thread_in_each_worker(
    speech, tmp_path, dask_client
):
    with (
        ThreadPoolExecutor(1) as one,
        ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as two,
    ):
        dask = dask_client.get_executor(pure=False)
        for name, executor in {"one": one, "default": None, "two": two, "dask": dask}.items():
            diary = tmp_path / f"{name}.txt"
            pack_codec(speech, tmp_path / name, encoder=Loudness(diary), executor=executor)
            assert files_in(tmp_path / name) == files_in(tmp_path / "one")
            processes, threads, _ = zip(*events(diary), strict=True)
            assert sorted(event[0] for event in events(diary, "load")) == sorted(set(processes))
            assert threads == ("1",) * CLIPS


def test_a_pretrained_codec_gives_the_same_bytes_on_any_executor(speech, tmp_path, dask_client):
    tiny_model("mimi").save_pretrained(tmp_path / "model")
    codec, dask = PretrainedCodec(tmp_path / "model"), dask_client.get_executor(pure=False)
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as two:
        for name, executor in {"two": two, "default": None, "dask": dask}.items():
            pack_codec(speech, tmp_path / name, encoder=codec, executor=executor)
            assert files_in(tmp_path / name) == files_in(tmp_path / "two")


@pytest.mark.parametrize("append", [False, True])
def test_a_killed_job_encodes_only_its_unfinished_tasks_again(speech, tmp_path, append):
    def job(dest, diary=None):
        pack_codec(speech, dest, encoder=Loudness(diary), append=append)

    def start(name):
        return shutil.copytree(tmp_path / "start", tmp_path / name)

    (tmp_path / "start").mkdir()
    if old := 2 * append:
        pack_codec(
            write_speech(tmp_path / "old", range(old)), tmp_path / "start", encoder=Loudness()
        )
    steps, counts = count_steps(job, start("unbroken")), set()
    expected = files_in(tmp_path / "unbroken")
    for number in range(KILLS):
        dest, diary = start(str(number)), tmp_path / f"{number}.txt"
        kill_at((2 * number + 1) * steps // (2 * KILLS), job, dest)
        left = files_in(dest)
        is_committed = left.get("pack.json") == expected["pack.json"]
        finished = sum(name.startswith("unfinished/task-") for name in left)
        with contextlib.suppress(*[FileExistsError] * (is_committed and not append)):
            job(dest, diary)
        assert len(events(diary)) == (0 if is_committed else CLIPS - old - finished)
        counts.add(len(events(diary)))
        found = files_in(dest)
        if append:  # It leaves what may be another writer's: half-written files, and a commit's.
            spared = re.compile(r".*\.draft|unfinished/(commit|index)-.*")
            found = {name: data for name, data in found.items() if not spared.fullmatch(name)}
        assert found == expected
    assert len(counts) > 3


def test_a_rerun_after_the_commit_says_that_the_pack_is_complete(speech, tmp_path, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    pack_codec(speech, tmp_path / "unbroken", encoder=Loudness())
    dest, encoder = tmp_path / "pack", Loudness(tmp_path / "diary")
    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(Destination, "_clean", killed)
        pack_codec(speech, dest, encoder=Loudness())
    with pytest.raises(FileExistsError, match="complete and ready to use"):
        pack_codec(speech, dest, encoder=encoder)
    with pytest.raises(FileExistsError, match=r"it is finished.*append=True"):
        pack_codec(speech, dest, encoder=encoder)
    report = pack_codec(speech, dest, encoder=encoder, append=True)
    assert (report.appended, report.already_packed, events(encoder.diary)) == (0, CLIPS, [])
    assert files_in(dest) == files_in(tmp_path / "unbroken")
