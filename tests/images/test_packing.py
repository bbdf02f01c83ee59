import contextlib
import json
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from tests.images.pairs import make_pairs, picture, pixel_table, pixels, table
from tests.support.files import AS_SAVED, contents, put
from torchdata_kit import ConfigError, DataError, ImagePairDataset, pack_image_pairs
from torchdata_kit.images import rows as image_rows
from torchdata_kit.images.rows import parse_prompt, parse_seeds


@pytest.fixture
def data(tmp_path):
    make_pairs(tmp_path / "data", 5)
    return tmp_path / "data"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


def test_shards_hold_each_entrys_prompts_and_pixels_in_order(folder):
    data, out = f"{folder}/data [1]*", f"{folder}/new/out é?"
    files = make_pairs(data, 5, seeds=2)
    report = pack_image_pairs(data, out, max_image=2, size=16)
    rows = []
    for row in range(5):
        images = [files[f"{row:07d}/{name}.jpg"] for name in ("100_0", "100_1", "101_0", "101_1")]
        rows.append([f"café {row}", f'make it "{row}"', *map(pixels, images)])
    shards = {name: pixel_table(shard) for name, shard in contents(out).items()}
    assert shards == {"0000.tsv": rows[:2], "0001.tsv": rows[2:4], "0002.tsv": rows[4:]}
    assert (report.shards, report.rows, report.images, report.skipped) == (3, 5, 20, ())


def test_names_columns_and_pixels_are_the_original_scripts(tmp_path, out):
    script = reference.path("reference/scripts/image_pairs.py")
    data, theirs = tmp_path / "data", tmp_path / "theirs"
    make_pairs(data, 3, shapes=[(512, 512), (30, 47), (700, 600)])
    theirs.mkdir()
    flags = ["--data-dir", data, "--output-dir", theirs, "--max-image", "2"]
    subprocess.run([sys.executable, "-Xutf8", script, *flags], check=True, capture_output=True)
    pack_image_pairs(data, out, max_image=2)
    expected = {name: pixel_table(shard) for name, shard in contents(theirs).items()}
    assert {name: pixel_table(shard) for name, shard in contents(out).items()} == expected
    items = [[i["input"], i["edit"], *map(pixels, i["pairs"][0])] for i in ImagePairDataset(theirs)]
    assert items == expected["0000.tsv"] + expected["0001.tsv"]


def test_jpegs_are_passed_through_untouched(data, out):
    pack_image_pairs(data, out, size=16, image_format="jpeg")
    assert table(contents(out)["0000.tsv"])[3][3] == (data / "0000003/100_1.jpg").read_bytes()


@pytest.mark.parametrize("separator", [*"\t\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029", "\t\r\n\t"])
def test_a_run_of_separators_becomes_one_space_and_an_empty_prompt_is_kept(separator):
    prompt = json.dumps({"input": separator, "edit": f" a{separator}b  c{separator}"})
    assert parse_prompt(prompt.encode(), "file") == [b"", b"a b  c"]


@pytest.mark.parametrize("text", ["cafe\u0301\xa0noir", '"a", b', "👨\u200d🔧 <b>", "NA", "0100"])
def test_any_other_text_is_kept_as_it_is(data, out, text):
    put(data, {"0000000/prompt.json": json.dumps({"input": text, "edit": text}).encode()})
    pack_image_pairs(data, out, size=16)
    item = ImagePairDataset(out)[0]
    assert item["input"] == item["edit"] == text


def test_repeated_entries_numeric_seeds_and_no_seeds_are_kept(data, out):
    seeds = [["0000001", [100]], ["0000001", ["100"]], ["0000002", []]]
    put(data, {"seeds.json": json.dumps(seeds).encode()})
    pack_image_pairs(data, out, size=16, max_image=1)
    first, second, third = contents(out).values()
    assert (first, table(third)) == (second, [["café 2", 'make it "2"']])


@pytest.mark.parametrize("form", AS_SAVED)
def test_json_as_people_save_it_gives_the_clean_shards(data, tmp_path, form):
    pack_image_pairs(data, tmp_path / "clean", size=16)
    for file in data.rglob("*.json"):
        file.write_bytes(AS_SAVED[form](file.read_text("utf-8")))
    pack_image_pairs(data, tmp_path / "saved", size=16)
    assert contents(tmp_path / "saved") == contents(tmp_path / "clean")


@pytest.mark.parametrize("image_format", ["png", "jpeg"])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("100_1.jpg", None, "missing"),
        ("100_1.jpg", picture()[:-40], "cut short"),
        ("100_0.jpg", b"", "not a JPEG"),
        ("prompt.json", None, "missing"),
        ("prompt.json", b'{"input": "a"}', 'no "edit"'),
        ("prompt.json", b'{"input": null, "edit": ""}', '"input" is None'),
        ("prompt.json", rb'{"input": "\ud83d", "edit": ""}', "surrogate"),
        ("prompt.json", b'{"input": "caf\xe9", "edit": ""}', "UTF-8"),
        ("prompt.json", 17 << 20, "16 MiB"),
        ("100_0.jpg", 2 << 30, "1 GiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_item_is_named_or_skipped(data, out, caplog, name, content, message, image_format):
    file = data / "0000003" / name
    if content is None:
        file.unlink()
    elif isinstance(content, int):
        os.truncate(file, content)
    else:
        file.write_bytes(content)
    options = {"size": 16, "image_format": image_format}
    with pytest.raises(DataError, match=f"0000003/{name}.*{message}"):
        pack_image_pairs(data, out, **options)
    assert contents(out) == {}
    report = pack_image_pairs(data, out, on_error="skip", max_image=4, **options)
    rows = [[row[0][-1] for row in table(shard)] for shard in contents(out).values()]
    assert (rows, report.rows, report.images) == ([["0", "1", "2"], ["4"]], 4, 8)
    assert f"0000003/{name}" in report.skipped[0]
    assert report.skipped[0] in caplog.text


def test_a_row_over_the_item_limit_is_refused(data, out, monkeypatch):
    monkeypatch.setattr(image_rows, "MAX_ITEM_BYTES", 5000)
    with pytest.raises(DataError, match="0000000: its images are over the limit"):
        pack_image_pairs(data, out, size=64)


def test_skipping_every_row_is_an_error(data, out):
    put(data, {"seeds.json": b'[["a", ["1"]], ["b", ["1"]]]'})
    with pytest.raises(DataError, match=r"Every row.*a/prompt\.json"):
        pack_image_pairs(data, out, on_error="skip", max_image=1)
    assert contents(out) == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "not a list of entries"),
        ('{"0000000": ["100"]}', "not a list of entries"),
        ('[["a", []], ["0000000", "100"]]', "entry 2: found"),
        ("[[0, [100]]]", "entry 1: found"),
        ('[["a", [1.0]]]', "entry 1: found"),
        ('[["../a", []]]', "not a path inside"),
        ('[["/etc", []]]', "not a path inside"),
        ('[["a", ["../../b"]]]', "not a path inside"),
        ('[["a", []],]', "not valid JSON"),
        pytest.param("[" * 5000, "100 levels", id="deep"),
        pytest.param(f'[["{"a" * (17 << 20)}", []]]', "16 MiB", id="long"),
    ],
)
def test_a_malformed_seeds_file_is_refused_even_when_skipping(data, out, text, message):
    put(data, {"seeds.json": text.encode()})
    with pytest.raises(DataError, match=f"seeds.json.*{message}"):
        pack_image_pairs(data, out, on_error="skip")
    assert not out.exists()


VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.fixed_dictionaries({"input": inner, "edit": inner})
    ),
)


@given(st.binary() | VALUES.map(lambda value: json.dumps(value).encode()))
def test_the_parsers_raise_only_data_errors(data):
    for parse in (parse_seeds, parse_prompt):
        with contextlib.suppress(DataError):
            parse(data, "file")


@pytest.mark.parametrize(
    "options",
    [
        {"max_image": 0},
        {"size": 1.5},
        {"image_format": "gif"},
        {"on_error": "ignore"},
        {"num_process": 0},
        {"executor": "dask"},
        {"num_process": 2, "executor": ThreadPoolExecutor(1)},
    ],
)
def test_bad_settings_are_refused(data, out, options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        pack_image_pairs(data, out, **options)


def test_a_missing_source_is_named(tmp_path, out):
    with pytest.raises(FileNotFoundError, match=r"seeds\.json"):
        pack_image_pairs(tmp_path, out)


def test_finished_shards_are_replaced_only_with_overwrite_and_leave_no_stale_one(data, out):
    pack_image_pairs(data, out, size=16, max_image=1)
    put(out, {"notes.tsv": b"mine"})
    with pytest.raises(FileExistsError, match=r"0000\.tsv.*overwrite"):
        pack_image_pairs(data, out, size=8)
    pack_image_pairs(data, out, size=8, overwrite=True)
    assert list(contents(out)) == ["0000.tsv", "notes.tsv"]
    assert [item["pairs"][0][0].size for item in ImagePairDataset(out)] == [(12, 8)] * 5


def test_an_overwrite_that_meets_a_bad_item_leaves_the_old_shards(data, out):
    pack_image_pairs(data, out, size=16, max_image=1)
    before = contents(out)
    (data / "0000004/100_1.jpg").unlink()
    with pytest.raises(DataError, match="0000004"):
        pack_image_pairs(data, out, size=8, max_image=1, overwrite=True)
    assert contents(out) == before


def test_memory_does_not_grow_with_a_shard(tmp_path):
    def peak(rows):
        make_pairs(tmp_path / "data", 1, shapes=[(256, 256)])
        put(tmp_path / "data", {"seeds.json": json.dumps([["0000000", ["100"]]] * rows).encode()})
        tracemalloc.start()
        try:
            out = tmp_path / str(rows)
            pack_image_pairs(tmp_path / "data", out, size=256, image_format="jpeg", num_process=1)
            return tracemalloc.get_traced_memory()[1], (out / "0000.tsv").stat().st_size
        finally:
            tracemalloc.stop()

    (small, _), (large, shard_bytes) = peak(30), peak(300)
    assert large < min(1.5 * small, shard_bytes / 5)
