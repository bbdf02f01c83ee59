import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import reference
from torchdata_kit import ConfigError, DataError, DictCollate, PadCollate, TileCollate


def plain_loop(items, mode, min_len, max_len, multiple_of):
    width = max(item.shape[-1] for item in items)
    width = max(min(width, max_len or width), min_len or 0)
    while width % (multiple_of or 1):
        width += 1
    batch = np.full((len(items), *items[0].shape[:-1], width), -5, items[0].dtype)
    for row, item in zip(batch, items, strict=True):
        length = min(item.shape[-1], width)
        for t in range(width if mode == "tile" else length):
            row[..., t + (width - length if mode == "left" else 0)] = item[..., t % length]
    return batch


limit = st.none() | st.integers(1, 12)


@given(
    st.lists(st.integers(1, 15), min_size=1, max_size=4),
    st.lists(st.integers(1, 3), max_size=2),
    st.sampled_from(["right", "left", "tile"]),
    st.tuples(limit, limit, limit),
    st.sampled_from([np.float32, np.float16, np.int16]),
    st.sampled_from([np.asarray, torch.as_tensor]),
    st.integers(0, 2),
)
def test_batches_equal_a_plain_loop(lengths, lead, mode, limits, dtype, kind, axis):
    rng, axis = np.random.default_rng(0), min(axis, len(lead))
    items = [rng.integers(0, 999, (*lead, length)).astype(dtype) for length in lengths]
    options = dict(zip(("min_len", "max_len", "multiple_of"), limits, strict=True), axis=axis)
    collate = TileCollate(**options) if mode == "tile" else PadCollate(-5, side=mode, **options)
    batch = pickle.loads(pickle.dumps(collate))([kind(np.moveaxis(x, -1, axis)) for x in items])
    expected = np.moveaxis(plain_loop(items, mode, *limits), -1, axis + 1)
    assert batch.is_contiguous()
    np.testing.assert_array_equal(batch.numpy(), expected, strict=True)


def test_the_known_good_batches_are_matched():
    for case in reference.cases("collate"):
        options = dict(case["params"])
        pad_value, options["multiple_of"] = options.pop("pad_value"), options.pop("min_factor")
        pad = case["mode"] == "pad"
        collate = PadCollate(pad_value, **options) if pad else TileCollate(**options)
        assert collate(case["items"]).tolist() == case["expected"], case["name"]


@pytest.mark.filterwarnings("error")
def test_any_kind_of_array_is_taken_and_no_value_is_lost():
    locked = np.array([1, 2], np.int8)
    locked.flags.writeable = False
    items = [locked, np.array([300, 4], ">i2"), np.arange(3)[::-1], torch.tensor([7]), []]
    batch = PadCollate(-1)(items)
    assert batch.dtype == torch.int64
    assert batch.tolist() == [[1, 2, -1], [300, 4, -1], [2, 1, 0], [7, -1, -1], [-1, -1, -1]]


@pytest.mark.parametrize(("collate", "uses"), [(PadCollate(), [1, 1]), (TileCollate(), [3, 2])])
def test_gradients_reach_the_items(collate, uses):
    short = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    collate([short, torch.ones(5, dtype=torch.bfloat16)]).sum().backward()
    assert short.grad.tolist() == uses


def test_a_batch_stays_on_its_items_device():
    assert PadCollate()([torch.empty(2, device="meta"), torch.empty(3, device="meta")]).is_meta


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([np.ones((2, 3)), np.ones((3, 2))], r"Item 1 .* \[3, 2\], but item 0 has \[2, 3\]"),
        ([np.ones(3), np.ones((1, 3))], "Item 1"),
        ([np.ones(3), None], "Item 1 .* not an array"),
        ([[[1, 2], [3]]], "Item 0 .* different lengths"),
        ([{"mel": 1}], "DictCollate"),
        ([1.0], "no axis"),
        ([np.ones(3), np.ones(0)], "Item 1 .* empty"),
        ([], "at least one"),
    ],
)
def test_items_that_cannot_be_joined_are_named(items, message):
    with pytest.raises(DataError, match=message):
        TileCollate()(items)


@pytest.mark.parametrize(
    ("value", "dtype"), [(-5, "u1"), (0.5, "i8"), (np.nan, "i4"), (2, "?"), (-1e9, "f2")]
)
def test_a_pad_value_that_the_type_would_change_is_refused(value, dtype):
    with pytest.raises(ConfigError, match="pad_value"):
        PadCollate(value)([np.ones(1, dtype), np.ones(2, dtype)])


@pytest.mark.parametrize(
    "options", [{"side": "up"}, {"max_len": 0}, {"multiple_of": 1.5}, {"pad_value": "0"}]
)
def test_bad_settings_are_refused_at_construction(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        PadCollate(**options)


def test_dict_items_gain_real_lengths_and_other_keys_collate_as_in_torch():
    collate = DictCollate({"mel": PadCollate(-5, max_len=2), "tags": list})
    batch = pickle.loads(pickle.dumps(collate))(
        [
            {"mel": [1, 2, 3], "name": "a", "speaker": 3, "tags": ["x"]},
            {"mel": [4], "name": "b", "speaker": 5, "tags": []},
        ]
    )
    assert {key: v.tolist() if torch.is_tensor(v) else v for key, v in batch.items()} == {
        "mel": [[1, 2], [4, -5]],
        "mel_lens": [2, 1],
        "name": ["a", "b"],
        "speaker": [3, 5],
        "tags": [["x"], []],
    }


def test_dict_items_that_cannot_be_joined_name_the_key():
    collate = DictCollate({"mel": PadCollate()})
    with pytest.raises(DataError, match=r"Item 1 .* keys \['mel', 'x'\]"):
        collate([{"mel": [1]}, {"mel": [1], "x": 2}])
    with pytest.raises(DataError, match=r"'x'.* collate of its own"):
        collate([{"mel": [1], "x": np.ones(2)}, {"mel": [1], "x": np.ones(3)}])
    with pytest.raises(ConfigError, match="no key 'mel'"):
        collate([{"image": [1]}])
