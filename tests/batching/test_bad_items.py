import numpy as np
import pytest

from tests.codec.data import batch_of, items_of
from torchdata_kit import CodecMaskDataset, DataError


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


def test_a_hundred_failures_in_a_row_raise():
    lengths = range(50, 200)
    assert dataset_of(lengths, bad=range(99))[0]["id"] == "n99"
    with pytest.raises(DataError, match="100 failures in a row"):
        dataset_of(lengths, bad=range(100))[0]
    with pytest.raises(DataError, match="'n0' cannot be used"):
        dataset_of([50], bad={0})[0]
