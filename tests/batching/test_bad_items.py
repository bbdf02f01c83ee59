import numpy as np
import pytest

from tests.codec.data import batch_of, items_of
from torchdata_kit import CodecMaskDataset, DataError

pytestmark = pytest.mark.filterwarnings("ignore:.*its index shows")


def dataset_of(lengths, bad):
    records = [
        {"id": f"n{n}", "codes": np.full((4, frames), 5000 if n in bad else 1)}
        for n, frames in enumerate(lengths)
    ]
    return CodecMaskDataset(records, columns=["id"], on_error="skip")


def test_a_skipped_item_is_left_out_and_logged_once(caplog):
    dataset = dataset_of([50, 60, 70], bad={1})
    for _ in range(3):
        assert batch_of(dataset)["id"] == ["n0", "n2"]
    (message,) = caplog.messages
    assert "'n1': the code 5000 is not below" in message


def test_the_nearest_readable_item_by_length_stands_in_for_an_empty_batch():
    dataset = dataset_of([50, 100, 101, 99, 104, 95], bad={1, 2, 3})
    assert items_of(dataset, [1, 2], epoch=3) == items_of(dataset, [4], epoch=3)
    assert dataset[3]["id"] == dataset[-3]["id"] == "n5"


def test_a_stand_in_is_found_beyond_a_long_run_of_bad_items():
    lengths = range(50, 750)
    assert dataset_of(lengths, bad=range(99))[0]["id"] == "n99"
    assert 300 <= int(dataset_of(lengths, bad=range(300))[0]["id"][1:]) < 310


def test_a_dataset_of_only_bad_items_raises_after_a_bounded_search():
    with pytest.raises(DataError, match=r"1\d\d failures in a row"):
        dataset_of(range(50, 750), bad=range(700))[0]
    with pytest.raises(DataError, match="'n0' cannot be used"):
        dataset_of([50], bad={0})[0]
