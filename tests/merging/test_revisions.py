"""The real clients, from listing branches to pushing, against a stand-in Hub."""

import io
import json
import multiprocessing
import uuid
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest

from tests.merging import hub_client
from tests.merging.hub import Hub
from torchdata_kit import ConfigError, DataError
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import read

CONFIG = "owner_tasks--T-0.8--n-4--seed-1"


@pytest.fixture(scope="module")
def hub():
    with Hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def run(hub, tmp_path_factory, s3_endpoint):
    environment = hub.environment(tmp_path_factory.mktemp("hub"))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, hub_client.start, (environment,)) as process:
        yield lambda *call, **options: process.submit(*call, **options).result()


@pytest.fixture
def repository(hub):
    hub.intercept = lambda method, path: None
    return f"owner/runs-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def merge(run, repository):
    return partial(run, hub_client.merge, repository)


@pytest.fixture
def add(hub, repository):
    def add(start, stop, columns=None, config=CONFIG, **options):
        branch = f"{config}--chunk-{start}_{stop}"
        return hub.add_rows(repository, branch, columns or rows(start, stop), **options)

    return add


@pytest.fixture
def refuses(hub, repository, merge):
    def refuses(message, error=DataError, **options):
        before = dict(hub.branches[repository]), dict(hub.blobs)
        with pytest.raises(error, match=message):
            merge(**options)
        assert (hub.branches[repository], hub.blobs) == before

    return refuses


def rows(start, stop):
    numbers = range(start, stop)
    return {"problem": [f"problem {i}" for i in numbers], "scores": [[i, 0.5] for i in numbers]}


def test_the_pushed_config_loads_back_in_row_order(add, merge, run, hub, repository):
    commits = [add(start, start + 50) for start in (0, 50, 100)]
    add(0, 50, config=f"{CONFIG}0")
    report = merge(filter_strings=["T-0.8", "seed-1"])
    assert not run(hub_client.has_imported, "torch")
    assert run(hub_client.load, repository, CONFIG) == rows(0, 150) == report.dataset.to_dict()
    assert (report.config, report.rows, list(report.revisions.values())) == (CONFIG, 150, commits)
    assert report.destination.endswith(hub.branches[repository]["main"])


def test_a_second_config_and_a_repeated_merge_keep_the_first(add, merge, run, repository):
    add(0, 3, split="test")
    add(0, 2, config="other", split="test")
    for wanted in (CONFIG, "other", "other"):
        merge(filter_strings=wanted, dataset_split="test")
    assert run(hub_client.load, repository, CONFIG, "test") == rows(0, 3)
    assert run(hub_client.load, repository, "other", "test") == rows(0, 2)


def test_a_dry_run_shows_the_branches_and_changes_nothing(add, merge, hub, repository, tmp_path):
    commit = add(0, 2)
    add(2, 4)
    before = dict(hub.branches[repository])
    merge(dry_run=True, output=tmp_path / "merged.parquet")
    report = merge(dry_run=True)
    assert "Would merge 2 branches" in str(report)
    assert f"{commit[:8]}  {CONFIG}--chunk-0_2" in str(report)
    assert (hub.branches[repository], list(tmp_path.iterdir())) == (before, [])


def test_output_writes_parquet_instead_of_pushing(add, merge, hub, repository, s3_folder):
    import pyarrow.parquet as pq

    add(0, 2)
    add(2, 4)
    before = dict(hub.branches[repository])
    report = merge(output=f"{s3_folder}/merged [1].parquet")
    table = pq.read_table(io.BytesIO(read(Location.of(report.destination))))
    assert (table.to_pydict(), hub.branches[repository]) == (rows(0, 4), before)


def test_a_branch_that_moves_during_the_merge_is_read_as_it_was_listed(add, merge, hub):
    add(0, 2)

    def move_the_branch(method, path):
        if not path.endswith("/refs") and "/datasets/" in path:
            add(0, 2, rows(7, 9))

    hub.intercept = move_the_branch
    assert merge(dry_run=True).dataset.to_dict() == rows(0, 2)
    assert merge(dry_run=True).dataset.to_dict() == rows(7, 9)


@pytest.mark.parametrize(
    ("ranges", "message"),
    [
        ([(0, 2), (4, 6)], "a gap: no chunk has rows 2_4. Its chunks are 0_2, 4_6"),
        ([(2, 4)], "a gap: no chunk has rows 0_2"),
        ([(0, 4), (2, 6)], "an overlap: rows 2_4"),
    ],
)
def test_gaps_and_overlaps_are_refused(add, refuses, ranges, message):
    for start, stop in ranges:
        add(start, stop)
    refuses(message)


def test_no_match_and_several_configs_are_refused_with_what_was_found(add, refuses):
    add(0, 2)
    add(0, 2, config="other")
    refuses(f"(?s)No branch.*other--chunk-0_2.*{CONFIG}--chunk-0_2", filter_strings=["seed-7"])
    refuses(f"(?s)2 configs.*other\n  {CONFIG}")


def test_duplicates_are_refused(add, refuses, merge):
    add(0, 2)
    add(2, 4, rows(1, 3))
    refuses("'problem 1', is in .*chunk-0_2 and .*chunk-2_4")
    refuses(r"'scores'. The first, \[1.0, 0.5\]", unique_column="scores")
    refuses("unique_column is 'id'", ConfigError, unique_column="id")
    assert merge(unique_column=None, dry_run=True).rows == 4


@pytest.mark.parametrize(("config", "size"), [("H4_MATH-500--n-4", 500), ("lighteval_MATH", 5000)])
def test_known_benchmarks_must_be_complete(add, refuses, merge, config, size):
    add(0, size - 1, config=config)
    refuses(f"should have {size:,}")
    add(size - 1, size, config=config)
    assert merge(dry_run=True).rows == size


def test_a_chunk_must_fill_its_range_unless_it_ends_the_data(add, refuses, merge):
    add(0, 4)
    add(4, 8, rows(4, 6))
    refuses("chunk-4_8 has 2 rows, not 4")
    assert merge(expected_rows=6, dry_run=True).rows == 6
    add(0, 4, rows(0, 3))
    refuses("chunk-0_4 has 3 rows, not 4", expected_rows=5)


def test_differing_columns_are_refused(add, refuses, merge):
    add(0, 2)
    add(2, 4, {**rows(2, 4), "extra": [1, 2]})
    refuses("columns differ.*chunk-2_4 has .*'extra'")
    add(2, 4, {**rows(2, 4), "scores": ["a", "b"]})
    refuses("columns differ: 'scores' is .*float64.*string")
    add(2, 4, {"scores": [None, None], "problem": ["a", "b"]})
    assert merge(dry_run=True).dataset.to_dict()["scores"] == [[0, 0.5], [1, 0.5], None, None]


def test_a_missing_split_or_a_damaged_file_names_the_branch(add, refuses):
    add(0, 2)
    refuses("chunk-0_2.*test", dataset_split="test")
    add(0, 2, files={"data/train-00000-of-00001.parquet": b"PAR1 and no more"})
    refuses("branch .*chunk-0_2")


def test_a_repositorys_script_is_not_run(add, refuses, repository, tmp_path):
    script = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    add(0, 2, files={f"{repository.partition('/')[2]}.py": script})
    refuses("chunk-0_2.*scripts")
    assert not (tmp_path / "ran").exists()


def test_a_cached_chunk_never_stands_in_for_one_that_failed_to_load(add, refuses, hub):
    add(0, 2)
    broken = add(2, 4)
    hub.intercept = lambda method, path: 400 if broken in path else None
    refuses("chunk-2_4", (ConnectionError, DataError), unique_column=None)


def test_a_local_folder_never_stands_in_for_the_repository(add, run, repository, tmp_path):
    add(0, 1)
    (tmp_path / repository).mkdir(parents=True)
    (tmp_path / repository / "train.jsonl").write_text('{"problem": "local"}\n')
    with pytest.raises(ConnectionError, match="local copy"):
        run(hub_client.merge_in, tmp_path, repository)


def test_a_missing_repository_and_a_refused_push_are_named(add, merge, refuses, hub, repository):
    with pytest.raises(FileNotFoundError, match=repository):
        merge()
    add(0, 2)
    hub.intercept = lambda method, path: 403 if "/preupload/" in path else None
    refuses(f"Pushing {CONFIG} to {repository}", PermissionError)


def test_the_command_takes_the_original_flags(add, run, repository):
    add(0, 2)
    flags = ["--dataset_name", repository, "--dataset_split", "train", "--hub_dataset_private"]
    command = partial(run, hub_client.command, "merge", "revisions", *flags, "--filter_strings")
    status, out, _ = command("T-0.8", "seed-1", "--json")
    assert (status, json.loads(out)["rows"], "dataset" in json.loads(out)) == (0, 2, False)
    assert run(hub_client.load, repository, CONFIG) == rows(0, 2)
    status, out, err = command("seed-2")
    assert (status, out) == (1, "")
    assert err.startswith(f"torchdata-kit: error: No branch of {repository}")
