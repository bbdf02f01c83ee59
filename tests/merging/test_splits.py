import contextlib
import itertools
import json
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tests.support.files import AS_SAVED, contents, put
from torchdata_kit import ConfigError, DataError, merge_split_manifests
from torchdata_kit.merging import splits as merge_splits
from torchdata_kit.merging.split_files import parse_manifest, parse_stats
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import remove

MANIFESTS = [
    {"sequences": {"b": ["2.tar", "1.tar"]}, "info": {"num_files": 2, "by": "é"}, "version": 1},
    {"sequences": {"b": ["1.tar", "3.tar"], "a": ["1.tar"]}, "version": 2},
    {"sequences": {"c": []}},
]
SHARDS = {
    **{
        f"split_all_{i}.json": json.dumps(each, indent=1, ensure_ascii=False).encode()
        for i, each in enumerate(MANIFESTS)
    },
    "stats_all_0.txt": "naïve\nfiles: 12\n\n".encode(),
    "stats_all_1.txt": b"",
    "stats_all_2.txt": b"  files: 3",
}
MERGED = {
    "split_all.json": rb"""{
    "sequences": {
        "a": [
            "1.tar"
        ],
        "b": [
            "2.tar",
            "1.tar",
            "3.tar"
        ],
        "c": []
    },
    "info": {
        "num_files": 4,
        "by": "\u00e9",
        "num_sequences": 3,
        "source_manifests": [
            "split_all_0.json",
            "split_all_1.json",
            "split_all_2.json"
        ]
    },
    "version": 1
}""",
    "stats_all.txt": "naïve\nfiles: 12\n\n  files: 3\n".encode(),
}


def without(files, *names):
    return {name: data for name, data in files.items() if name not in names}


def assert_refused(folder, files, message, error=DataError, **options):
    put(folder, files)
    with pytest.raises(error, match=f"(?s){message}"):
        merge_split_manifests(folder, delete_shards=True, **options)
    assert contents(folder) == files


def test_the_outputs_are_those_worked_out_by_hand(folder):
    folder += "/jobs [0-9]* é"
    put(folder, SHARDS)
    report = merge_split_manifests(folder)
    assert contents(folder) == SHARDS | MERGED
    assert (report.num_splits, report.num_sequences, report.num_files) == (3, 3, 4)
    assert merge_split_manifests(folder, 3, delete_shards=True).deleted == 6
    assert contents(folder) == MERGED


@pytest.mark.parametrize("first", [{}, {"info": {"x": 1e-7}, "z": None, "sequences": {"é": [1]}}])
def test_the_bytes_are_the_original_scripts(folder, tmp_path, first):
    script = reference.path("reference/scripts/merge_splits.py")
    files = {}
    for i in range(12):
        sequences = {f"s{i * j % 7}": [f"{i % 3}.tar", f"{j}.tar"] for j in range(4)}
        files[f"split_all_{i}.json"] = json.dumps({"sequences": sequences} if i else first).encode()
        files[f"stats_all_{i}.txt"] = f"job {i} ü\r\n\x0cdone\t\n".encode() * (i % 3)
    for each in (folder, tmp_path / "original"):
        put(each, files)
    command = [sys.executable, "-Xutf8", script, tmp_path / "original", "--num_splits", "12"]
    subprocess.run(command, check=True, capture_output=True)
    merge_split_manifests(folder)
    assert contents(folder) == contents(tmp_path / "original")


@pytest.mark.parametrize("form", AS_SAVED)
def test_files_as_people_save_them_give_the_clean_result(tmp_path, form):
    put(tmp_path, {name: AS_SAVED[form](data.decode()) for name, data in SHARDS.items()})
    merge_split_manifests(tmp_path, delete_shards=True)
    assert contents(tmp_path) == MERGED


def test_remote_shards_are_read_together(s3_folder, monkeypatch):
    put(s3_folder, SHARDS)
    everyone, read = threading.Barrier(len(SHARDS), timeout=60), merge_splits.read

    def read_once_all_have_started(shard):
        everyone.wait()
        return read(shard)

    monkeypatch.setattr(merge_splits, "read", read_once_all_have_started)
    assert merge_split_manifests(s3_folder, dry_run=True).num_files == 4


def test_a_dry_run_changes_nothing(tmp_path):
    put(tmp_path, SHARDS)
    report = merge_split_manifests(tmp_path, delete_shards=True, dry_run=True)
    assert str(report).startswith("Would merge 3 splits (3 sequences, 4 files)")
    assert contents(tmp_path) == SHARDS


class Killed(BaseException):
    pass


@contextlib.contextmanager
def watching_changes(monkeypatch, allowed=100):
    """List each write and delete, and kill the job in place of those past ``allowed``."""
    changes, lock = [], threading.Lock()

    def watched(change):
        def run(location, *data):
            with lock:
                if len(changes) == allowed:
                    raise Killed
                changes.append(location.name)
            change(location, *data)

        return run

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        for name in ("write", "remove"):
            patch.setattr(merge_splits, name, watched(getattr(merge_splits, name)))
        yield changes


@pytest.mark.parametrize("num_splits", [None, 3])
def test_a_rerun_after_a_kill_at_any_write_or_delete_ends_the_same(folder, monkeypatch, num_splits):
    for allowed in range(len(MERGED) + len(SHARDS) + 1):
        prefix = f"{folder}/{allowed}"
        put(prefix, SHARDS)
        with watching_changes(monkeypatch, allowed) as changes:
            merge_split_manifests(prefix, num_splits, delete_shards=True)
        assert len(changes) == allowed
        assert changes[:3] == ["stats_all.txt", "split_all.json", "split_all_0.json"][:allowed]
        with watching_changes(monkeypatch) as changes:
            report = merge_split_manifests(prefix, num_splits, delete_shards=True)
        assert contents(prefix) == MERGED
        assert report.already_merged == (allowed > 2) == MERGED.keys().isdisjoint(changes)


def test_whichever_shards_are_left_the_rerun_finishes_deleting(tmp_path):
    for count in range(len(SHARDS)):
        for left in itertools.combinations(SHARDS, count):
            put(tmp_path, MERGED | {name: SHARDS[name] for name in left})
            assert merge_split_manifests(tmp_path).deleted == 0
            assert merge_split_manifests(tmp_path, delete_shards=True).deleted == count
            assert contents(tmp_path) == MERGED


def test_the_draft_of_a_killed_write_is_removed_and_other_files_stay(tmp_path):
    others = {".notes.0123456789abcdef.draft": b"", "split_all_0.json.bak": b""}
    put(tmp_path, SHARDS | others | {".split_all.json.0123456789abcdef.draft": b"{"})
    merge_split_manifests(tmp_path, delete_shards=True)
    assert contents(tmp_path) == MERGED | others


@pytest.mark.parametrize("damaged", MERGED)
def test_nothing_is_deleted_unless_both_outputs_read_back(tmp_path, monkeypatch, damaged):
    put(tmp_path, SHARDS)
    write = merge_splits.write
    monkeypatch.setattr(
        merge_splits, "write", lambda to, data: write(to, data[:-1] if to.name == damaged else data)
    )
    with pytest.raises(DataError, match=f"{damaged} does not read back"):
        merge_split_manifests(tmp_path, delete_shards=True)
    assert SHARDS.items() <= contents(tmp_path).items()


def test_a_cut_output_is_replaced_if_every_shard_is_there(tmp_path):
    put(tmp_path, SHARDS | {"split_all.json": MERGED["split_all.json"][:40]})
    merge_split_manifests(tmp_path, delete_shards=True)
    assert contents(tmp_path) == MERGED


def test_a_shard_written_after_an_earlier_listing_is_found(folder):
    put(folder, without(SHARDS, "split_all_2.json", "stats_all_2.txt"))
    assert merge_split_manifests(folder).num_splits == 2
    put(folder, SHARDS)
    merge_split_manifests(folder, delete_shards=True)
    assert contents(folder) == MERGED


@pytest.mark.parametrize(
    "names",
    [
        {"out_name": "split_all_0.json"},
        {"out_name": "Split_All_0.JSON"},
        {"out_name": "./split_all_0.json"},
        {"out_name": "split_all_9.json"},
        {"out_name": "stats_all.txt"},
        {"out_name": ""},
        {"stats_out_name": "stats_all_1.txt"},
        {"stats_out_name": "../stats.txt"},
        {"num_splits": 0},
    ],
)
def test_an_output_cannot_be_a_shard_or_the_other_output(tmp_path, names):
    assert_refused(tmp_path, SHARDS, next(iter(names)), ConfigError, **names)


def test_shards_beyond_num_splits_are_refused(folder):
    assert_refused(folder, SHARDS, "split_all_2.json is beyond.*stats_all_2.txt", num_splits=2)


def test_every_missing_or_malformed_shard_is_named(folder):
    files = without(SHARDS, "stats_all_1.txt") | {"split_all_2.json": b"", "stats_all_02.txt": b""}
    message = "split_all_3.json, stats_all_1.txt, stats_all_3.txt.*02.txt.*2.json is not valid"
    assert_refused(folder, files, message, num_splits=4)


def test_a_long_gap_is_named_by_its_ends(tmp_path):
    files = SHARDS | {f"split_all_{10**15}.json": b"{}"}
    assert_refused(tmp_path, files, f"split_all_3.json to split_all_{10**15 - 1}.json")


def test_a_folder_without_shards_is_a_missing_source(folder):
    assert_refused(folder, {}, "no shards", FileNotFoundError, num_splits=2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"sequences": {"a": "x.tar"}}', "'a' maps to 'x.tar', not to a list"),
        (b'{"sequences": {"a": {"x.tar": 1}}}', "not to a list"),
        (b'{"sequences": {"a": [["x.tar"]]}}', "not to a list"),
        (b'{"sequences": {"a": ["x.tar"], "a": []}}', "appears twice"),
        (b'{"Sequences": {"a": ["x.tar"]}}', "would be ignored"),
        (b'{"sequence": {"a": ["x.tar"]}}', "would be ignored"),
        (b'{"sequences": null}', '"sequences" is None'),
        (b'{"info": []}', '"info" is'),
        (b"[]", "not a JSON object"),
        (b'{"sequences": {"\xe9": []}}', "line 1: byte 0xe9"),
        pytest.param(b"[" * 101 + b"]" * 101, "100 levels", id="deep"),
    ],
)
def test_a_malformed_manifest_is_named_with_its_fault(tmp_path, data, message):
    assert_refused(tmp_path, SHARDS | {"split_all_1.json": data}, f"split_all_1.json.*{message}")


HALF_DELETED = MERGED | without(SHARDS, "split_all_0.json")


@pytest.mark.parametrize(
    ("files", "num_splits", "message"),
    [
        (without(HALF_DELETED, "stats_all.txt"), None, "stats_all.txt is missing"),
        (without(HALF_DELETED, "split_all.json"), None, "Missing: split_all_0.json"),
        (HALF_DELETED, 4, "merged from 3 splits, not these 4"),
        (MERGED | without(SHARDS, "split_all_2.json", "stats_all_2.txt"), 2, "from 3 splits"),
        (HALF_DELETED | {"split_all_3.json": b"{}"}, None, "split_all_3.json is not among"),
        (
            HALF_DELETED
            | {"stats_all_0.txt": b"na\xc3\xafve\nfiles: 1"}
            | {"split_all_1.json": b'{"sequences": {"a": ["new.tar"]}}'}
            | {"split_all_2.json": b'{"sequences": {"new": []}}'},
            3,
            "stats_all_0.txt holds data.*split_all_1.json holds data.*split_all_2.json holds data",
        ),
        (MERGED | {"split_all_0.json": b'{"version": 7}'}, None, "split_all_0.json holds data"),
        (MERGED | {"split_all_0.json": b'{"info": {"by": "x"}}'}, None, "_0.json holds data"),
    ],
)
def test_leftover_shards_are_kept_unless_the_outputs_hold_them(
    tmp_path, files, num_splits, message
):
    assert_refused(tmp_path, files, message, num_splits=num_splits)


def test_an_earlier_output_reveals_a_missing_last_job(tmp_path):
    put(tmp_path, MERGED | SHARDS)
    for name in ("split_all_2.json", "stats_all_2.txt"):
        remove(Location.of(tmp_path / name))
    assert merge_split_manifests(tmp_path, delete_shards=True).already_merged
    assert contents(tmp_path) == MERGED


KEYS = st.sampled_from(["sequences", "info", "a"])
VALUES = st.recursive(
    st.none() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
)


@given(st.binary() | VALUES.map(lambda value: json.dumps(value).encode()))
def test_the_parsers_raise_only_data_errors(data):
    for parse in (parse_manifest, parse_stats):
        with contextlib.suppress(DataError):
            parse(data, "file")
