import json
import logging
import os
import subprocess
import sys
from dataclasses import dataclass, field

import numpy as np
import pytest

import torchdata_kit
from tests.images.pairs import make_pairs
from tests.merging.test_splits import MERGED, SHARDS
from tests.support.files import contents, put
from torchdata_kit.cli import main
from torchdata_kit.cli.commands import build_parser
from torchdata_kit.cli.printing import as_json


@pytest.fixture
def run(capsys):
    return lambda *argv: (main([str(each) for each in argv]), *capsys.readouterr())


def test_merge_splits_takes_the_original_flags(run, folder):
    put(folder, SHARDS)
    flags = ["--num_splits", 3, "--out_name=a_b.json", "--stats-out-name", "c", "--delete_shards"]
    status, out, err = run("merge", "splits", folder, *flags)
    assert (status, out[:15], err) == (0, "Merged 3 splits", "")
    assert contents(folder) == {"a_b.json": MERGED["split_all.json"], "c": MERGED["stats_all.txt"]}


def test_a_merge_runs_as_a_module_without_importing_torch(tmp_path):
    put(tmp_path, SHARDS)
    command = [sys.executable, "-Ximporttime", "-m", "torchdata_kit", "merge", "splits", tmp_path]
    done = subprocess.run([*command, "--json"], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "torchdata_kit.merging.split_files" in imported
    assert "torch" not in imported
    assert json.loads(done.stdout)["num_files"] == 4


def test_pack_image_pairs_takes_the_original_flags_or_positions(run, tmp_path):
    data = tmp_path / "data"
    make_pairs(data, 3)
    options = ["--max-image", 2, "--num_process", 1, "--size", 16, "--json"]
    run("pack", "image-pairs", "--data-dir", data, "--output_dir", tmp_path / "a", *options)
    status, out, _ = run("pack", "image-pairs", data, tmp_path / "b", *options)
    assert (status, json.loads(out)["shards"], json.loads(out)["rows"]) == (0, 2, 3)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_a_scheduler_runs_the_tasks(run, tmp_path, dask_client):
    make_pairs(tmp_path / "data", 3)
    command = ["pack", "image-pairs", tmp_path / "data"]
    run(*command, tmp_path / "here", "--size=16")

    def tasks_run():
        return sum(dask_client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    before, address = tasks_run(), dask_client.scheduler.address
    assert run(*command, tmp_path / "there", "--size=16", "--scheduler", address)[0] == 0
    assert tasks_run() > before
    assert contents(tmp_path / "there") == contents(tmp_path / "here")


def test_a_missing_extra_gives_its_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    status, _, err = run("pack", "image-pairs", "a", "b", "--scheduler", "tcp://127.0.0.1:1")
    assert (status, 'pip install ".[dask]"' in err) == (1, True)


def test_storage_options_reach_the_storage(run, s3_folder, s3_endpoint, proxy):
    put(s3_folder, SHARDS)
    proxy.requests.clear()
    options = json.dumps({"endpoint_url": s3_endpoint})
    assert run("merge", "splits", s3_folder, "--storage-options", options)[0] == 0
    assert proxy.requests == []


def test_bad_data_exits_1_with_a_short_message_and_no_output(run, tmp_path):
    files = SHARDS | {"split_all_1.json": b"{"}
    put(tmp_path, files)
    status, out, err = run("merge", "splits", tmp_path, "--json")
    assert (status, out, contents(tmp_path)) == (1, "", files)
    assert f"{tmp_path}/split_all_1.json" in err
    assert len(err.splitlines()) == 2
    assert run("merge", "splits", tmp_path / "nothing")[0] == 1


@pytest.mark.parametrize(
    "line",
    [
        "",
        "merge",
        "merge splits",
        "merge splits a --num-splits two",
        "merge splits a --delete",
        "merge splits a --out_name split_all_0.json",
        "merge splits a --storage-options {'secret':'hunter2'}",
        'merge splits a --storage-option={"secret":"hunter2"}',
        "pack image-pairs a",
        "pack image-pairs a b --data-dir c",
        "pack mels a b --path-map old",
        "show a -o picture.txt",
    ],
)
def test_bad_usage_exits_2_without_repeating_a_secret(run, line):
    status, out, err = run(*line.split())
    assert (status, out, "error:" in err, "hunter2" in err) == (2, "", True, False)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("pack codec a b", {"source": "a", "dest": "b"}),
        ("merge packs a b c", {"sources": ["a", "b"], "dest": "c"}),
        (
            "check a --path_map x=y=z --path-map=u_v=",
            {"source": "a", "path_map": {"x": "y=z", "u_v": ""}},
        ),
        ("merge splits -- --a_b", {"prefix": "--a_b"}),
        (
            "merge revisions a/b --hub_dataset_private False",
            {"dataset_name": "a/b", "hub_dataset_private": False},
        ),
    ],
)
def test_only_the_options_given_are_passed_on(line, expected):
    options = build_parser().options(line.split())
    del options["function"], options["parser"]
    assert options == expected


def test_an_errors_advice_is_a_flag_that_works(run, tmp_path):
    make_pairs(tmp_path / "data", 2)
    (tmp_path / "data/0000001/prompt.json").unlink()
    command = ["pack", "image-pairs", tmp_path / "data", tmp_path / "out", "--size=8"]
    for advice in ("--on-error skip", "--overwrite"):
        assert run(*command)[2].endswith(f"pass {advice}.\n")
        command += advice.split()
        assert run(*command)[0] == 0


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass path_map, or storage_options.", "Pass --path-map, or --storage-options."),
        ('Pack with dtype="float32".', "Pack with --dtype float32."),
        ("Pass recipe=.", "Pass --recipe."),
        ("Name a recipe.", None),
        ("Pass a smaller valid_size.", None),  # No flag of this command.
        ("/data/path_map has 'on_error' and path_map.tsv in overwrite=True/a", None),
    ],
)
def test_only_keywords_of_the_command_become_flags(message, expected):
    parser = build_parser().options(["pack", "mels", "a", "b"])["parser"]
    assert parser.with_flags(message) == (expected or message)


def test_control_characters_never_reach_the_terminal(run, tmp_path):
    folder = tmp_path / "é\x1b[2J\x9b\r\u202e"
    put(folder, SHARDS)
    make_pairs(folder, 2)
    (folder / "0000001/prompt.json").unlink()
    skipping = ["pack", "image-pairs", folder, tmp_path / "out", "--size=8", "--on-error=skip"]
    for argv in (
        ["merge", "splits", folder],
        ["merge", "splits", folder, "--num-splits=1"],
        ["merge", "splits", "a", f"--{folder.name}"],
        skipping,
    ):
        _, out, err = run(*argv)
        assert r"é\x1b[2J\x9b\r\u202e" in out + err
        assert (out + err).replace("\n", "").isprintable()
    assert not logging.getLogger("torchdata_kit").handlers


def test_json_is_strict_and_leaves_out_bulky_fields():
    @dataclass
    class Report:
        counts: dict
        ratio: float = float("nan")
        dataset: object = field(default=None, repr=False)

    text = as_json(Report({np.int64(1): (np.arange(2), np.float32(0.5))}))
    assert json.loads(text) == {"counts": {"1": [[0, 1], 0.5]}, "ratio": None}


def test_help_and_version_exit_0(run):
    assert run("--version") == (0, f"torchdata-kit {torchdata_kit.__version__}\n", "")
    status, out, _ = run("merge", "revisions", "--help")
    assert (status, "--filter-strings" in out) == (0, True)


def test_a_report_prints_on_an_ascii_terminal(tmp_path):
    put(tmp_path / "é", SHARDS)
    command = [sys.executable, "-m", "torchdata_kit", "merge", "splits", tmp_path / "é"]
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    assert rb"\xe9/split_all.json" in subprocess.check_output(command, env=environment)
