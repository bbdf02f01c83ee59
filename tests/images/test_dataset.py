import base64
import contextlib
import pickle
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from tests.images.pairs import make_pairs, picture, pixels
from tests.support.files import put
from torchdata_kit import DataError, ImagePairDataset, pack_image_pairs
from torchdata_kit.images import lines as image_lines
from torchdata_kit.storage.location import Location

IMAGE = base64.b64encode(picture(format="PNG"))


def row(prompt, *images):
    return b"\t".join([prompt.encode(), b"edit", *(images or (IMAGE, IMAGE))]) + b"\n"


def prompts(source):
    return [item["input"] for item in ImagePairDataset(source)]


def test_items_are_the_packed_prompts_and_pairs_in_any_order(folder, tmp_path):
    files = make_pairs(tmp_path / "data", 5, seeds=2)
    pack_image_pairs(tmp_path / "data", folder, max_image=2, size=16, image_format="jpeg")
    dataset = pickle.loads(pickle.dumps(ImagePairDataset(folder)))
    assert (len(dataset), repr(dataset)) == (5, "ImagePairDataset(5 rows in 3 shards)")
    for index in (3, 0, -1):
        item, number = dataset[index], index % 5
        assert (item["input"], item["edit"]) == (f"café {number}", f'make it "{number}"')
        assert [tuple(map(pixels, pair)) for pair in item["pairs"]] == [
            tuple(pixels(files[f"{number:07d}/{seed}_{side}.jpg"]) for side in (0, 1))
            for seed in (100, 101)
        ]
    with pytest.raises(IndexError):
        dataset[5]


def test_a_worker_forked_after_the_parent_read_from_s3_reads_too(s3_folder):
    put(s3_folder, {"0000.tsv": row("a") + row("b")})
    dataset = ImagePairDataset(s3_folder)
    assert dataset[1]["input"] == "b"
    loader = DataLoader(dataset, None, num_workers=1, timeout=60, multiprocessing_context="fork")
    assert [item["input"] for item in loader] == ["a", "b"]


def test_a_source_is_a_folder_in_numeric_order_a_file_or_a_list(tmp_path):
    files = {"10000.tsv": row("b"), "9999.tsv": row("a"), "0000.tsv": b"", "my.tsv": row("c")}
    put(tmp_path, files)
    assert prompts(tmp_path) == ["a", "b"]
    assert prompts([tmp_path / "my.tsv", str(tmp_path)]) == ["c", "a", "b"]
    with pytest.raises(DataError, match="no rows"):
        ImagePairDataset(tmp_path / "0000.tsv")
    with pytest.raises(FileNotFoundError, match="elsewhere"):
        ImagePairDataset(tmp_path / "elsewhere")


def test_only_a_line_feed_ends_a_row_and_blank_lines_are_no_rows(tmp_path):
    odd = 'a\rb\u2028c\x0b"d'
    shard = b"\xef\xbb\xbf" + row(odd)[:-1] + b"\r\n \r\n\n\t\n" + row("")[:-1]
    put(tmp_path, {"0000.tsv": shard})
    items = [(item["input"], len(item["pairs"])) for item in ImagePairDataset(tmp_path)]
    assert items == [(odd, 1), ("", 0), ("", 1)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (row("a", IMAGE, IMAGE[:40] + b"!" + IMAGE[40:]), ", column 4: not valid base64"),
        (row("a", IMAGE[:-1], IMAGE), ", column 3: not valid base64"),
        (row("a", IMAGE, IMAGE[:400]), ", column 4: the image cannot be decoded"),
        (row("a", b"", IMAGE), ", column 3 is not a JPEG"),
        (row("a", IMAGE), " has 3 columns"),
        (b"a\t\xe9\n", ", column 2: the prompt is not valid UTF-8"),
    ],
    ids=range(6),
)
def test_a_bad_field_is_named_by_file_line_and_column(tmp_path, line, message):
    put(tmp_path, {"0007.tsv": row("good") + b"\n" + line})
    dataset = ImagePairDataset(tmp_path)
    assert dataset[0]["input"] == "good"
    with pytest.raises(DataError, match=f"0007.tsv, line 3{message}"):
        dataset[1]


def test_a_shard_in_utf16_is_refused(tmp_path):
    put(tmp_path, {"0000.tsv": row("a").decode().encode("utf-16")})
    with pytest.raises(DataError, match="UTF-16"):
        ImagePairDataset(tmp_path)


def test_a_line_over_the_item_limit_is_refused(tmp_path):
    with open(tmp_path / "0000.tsv", "wb") as file:
        file.truncate(8 << 30)
    with pytest.raises(DataError, match="line 1 is over the limit of 1 GiB"):
        ImagePairDataset(tmp_path)


@given(st.text("a\t \r\n").map(str.encode), st.integers(1, 5))
def test_rows_are_found_wherever_the_reads_are_cut(data, step):
    chunks = [data[start : start + step] for start in range(0, len(data), step)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(image_lines, "read_chunks", lambda _: chunks)
        found = image_lines.find_rows(Location.of("0000.tsv"))
    lines = [each for each in enumerate(data.split(b"\n"), 1) if each[1].strip(b" \r")]
    assert [(line, data[start:stop]) for line, start, stop in found] == lines


@given(st.lists(st.binary() | st.just(IMAGE) | st.binary().map(base64.b64encode)).map(b"\t".join))
def test_parsing_a_row_raises_only_data_errors(line):
    with contextlib.suppress(DataError):
        image_lines.parse_row(line, "line 1")


def test_the_shards_of_the_first_release_open():
    items = list(ImagePairDataset(Path(__file__).parents[1] / "frozen" / "image_pairs_v1"))
    assert [(item["input"], item["edit"]) for item in items] == [("a red café", "blue"), ("", "é")]
    [(red, blue)], [(jpeg, _)] = (item["pairs"] for item in items)
    assert pixels(red) == ("RGB", (3, 2), b"\xff\0\0" * 6)
    assert pixels(blue) == ("RGB", (3, 2), b"\0\0\xff" * 6)
    assert pixels(jpeg) == ("RGB", (3, 2), b"\x80" * 18)
