import datetime
import decimal
import os
import pickle
import resource
import tracemalloc
import uuid
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from tests.pack.packs import clips, files_in, held_by, plain, put, shard_names, write_pack
from tests.storage.faults import file_size_limit
from torchdata_kit import Cache, ConfigError, DataError, Pack, PackWriter
from torchdata_kit.pack import rows, shards

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", ">i4", ">f4"]
COLUMNS = {
    "caption": st.text(max_size=5),
    "count": st.integers(-(2**63), 2**63 - 1),
    "snr": st.floats(allow_nan=False),
    "is_clean": st.booleans(),
    "words": st.lists(st.text(max_size=2), max_size=3),
    "when": st.datetimes(),
    "raw": st.binary(max_size=3),
}
ONE = {"codes": np.arange(6).reshape(2, 3)}


@st.composite
def items(draw):
    """``(arrays, split, columns)`` for several items that have the same fields."""
    forms = st.tuples(st.sampled_from(DTYPES), st.integers(1, 3))
    fields = draw(st.dictionaries(st.sampled_from(["codes", "a.b", "é /"]), forms, min_size=1))
    arrays = {
        name: npst.arrays(
            dtype,
            npst.array_shapes(min_dims=ndim, max_dims=ndim, min_side=0, max_side=4),
            elements={"max_value": 2**63 - 1} if dtype == "u8" else None,
        ).flatmap(lambda array: st.sampled_from([array, array.T, array[..., ::-1]]))
        for name, (dtype, ndim) in fields.items()
    }
    splits = st.sampled_from(["train", "test", "extra"])
    item = st.tuples(
        st.fixed_dictionaries(arrays), splits, st.fixed_dictionaries({}, optional=COLUMNS)
    )
    return draw(st.lists(item, min_size=1, max_size=6))


@settings(max_examples=150)
@given(items(), st.sampled_from([1, 1500, 1 << 20]), st.sampled_from(["mapped", "by range"]))
def test_every_array_and_column_comes_back(tmp_path_factory, items, shard_bytes, reading):
    is_local = reading == "mapped"
    dest = tmp_path_factory.mktemp("pack") if is_local else f"memory://{uuid.uuid4().hex}"
    with (
        mock.patch.object(shards, "SHARD_BYTES", shard_bytes),
        mock.patch.object(rows, "_CHUNK_ROWS", 2),
        PackWriter(dest) as writer,
    ):
        for number, (arrays, split, columns) in enumerate(items):
            writer.add(number, arrays, split, **columns)

    absent = dict.fromkeys(name for _, _, columns in items for name in columns)
    pack = Pack(dest, cache=Cache(limit=0))
    for number, (found, (arrays, split, columns)) in enumerate(zip(pack, items, strict=True)):
        for name, array in arrays.items():
            copy = found.pop(name)
            assert (copy.shape, copy.dtype.name) == (array.shape, array.dtype.name)
            assert copy.tobytes() == array.astype(copy.dtype).tobytes()
        assert found == {"id": str(number), "split": split, **absent, **columns}


def test_a_pack_of_several_shards_comes_back_from_any_storage(folder, small_shards):
    dest = write_pack(f"{folder}/my [pack] é*", clips(0))
    assert held_by(dest) == plain(clips(0))
    assert len(shard_names(folder)) > 2
    pack = pickle.loads(pickle.dumps(Pack(dest)))
    assert (len(pack), pack.kind, pack[-1]["id"]) == (6, "arrays", "utt0_5")
    assert pack.index["codes.length"].tolist() == [c["codes"].shape[1] for c in clips(0).values()]
    with pytest.raises(IndexError, match="no item 6 in a pack of 6"):
        pack[6]


def test_the_same_items_give_the_same_bytes_on_any_storage(folder, tmp_path, small_shards):
    here = write_pack(tmp_path / "here", clips(0))
    assert files_in(write_pack(folder, clips(0))) == files_in(here)


@pytest.mark.parametrize(
    ("low", "high", "stored"),
    [
        *[(0, 255, "u1"), (-1, 127, "i1"), (-1, 128, "i2"), (0, 2047, "i2"), (0, 32768, "u2")],
        *[(-1, 32768, "i4"), (0, 2**31, "u4"), (-(2**63), 2**63 - 1, "i8")],
    ],
)
def test_integers_are_stored_in_the_narrowest_dtype(tmp_path, low, high, stored):
    write_pack(tmp_path, {"low": {"x": [low]}, "high": {"x": [high]}})
    values = np.load(tmp_path / shard_names(tmp_path)[0])
    assert (values.dtype, values.tolist()) == (np.dtype(stored), [low, high])


def test_tensors_lists_and_empty_lists_are_arrays_too(tmp_path):
    items = {
        "a": {"text": [], "f0": torch.tensor([1.5], dtype=torch.bfloat16, requires_grad=True)},
        "b": {"text": torch.tensor([7, 300], dtype=torch.int16), "f0": []},
    }
    found = [(i["text"].tolist(), i["f0"].tolist()) for i in Pack(write_pack(tmp_path, items))]
    assert found == [([], [1.5]), ([7, 300], [])]


def test_columns_take_numpy_values_and_widen_as_needed(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "_CHUNK_ROWS", 1)
    when = np.datetime64("2020-01-02T03:04:05", "ns")
    with PackWriter(tmp_path) as writer:
        writer.add("a", ONE, "val", n=np.int8(1), price=decimal.Decimal("1.5"), late=None)
        writer.add("b", ONE, n=torch.tensor(2.5), price=decimal.Decimal("100.25"), late=when)
    index = Pack(tmp_path).index
    assert index["split"].tolist() == ["validation", "train"]
    assert index["n"].tolist() == [1, 2.5]
    assert index["price"].tolist() == [decimal.Decimal("1.5"), decimal.Decimal("100.25")]
    assert index["late"][1] == datetime.datetime(2020, 1, 2, 3, 4, 5)


def test_the_caller_may_reuse_its_buffers_and_change_what_it_reads(tmp_path):
    codes, mel, words = np.zeros(3, np.uint8), np.zeros(3, np.float32), ["a"]
    with PackWriter(tmp_path) as writer:
        writer.add("a", {"codes": codes, "mel": mel}, words=words)
        codes[:], mel[:], words[0] = 9, 9, "z"
    pack = Pack(tmp_path)
    pack[0]["codes"][:] = pack[0]["mel"][:] = 5
    assert (pack[0]["codes"].sum(), pack[0]["mel"].sum(), pack[0]["words"]) == (0, 0, ["a"])


@pytest.mark.parametrize("chunk_rows", [1, 100])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"id": "first"}, "'first' is repeated"),
        *[({"id": id}, "id must be") for id in ("", None, 1.5, True, "a\udcff")],
        *[({"split": split}, "split must be") for split in (" ", 3, "\udcff")],
        *[({"arrays": arrays}, "must be a dict") for arrays in ({}, np.zeros(3))],
        ({"arrays": {"other": [[1]]}}, r"\['other'\].*\['codes'\]"),
        ({"arrays": {"codes": [1]}}, "with 1 axes"),
        ({"arrays": {"codes": [[1.5]]}}, "float64"),
        ({"arrays": {"codes": [[1], [1, 2]]}}, "differ in length"),
        *[({"arrays": {"codes": bad}}, "real numbers") for bad in (3, [["a"]], [[1j]], [[2**70]])],
        ({"arrays": {"codes": np.array([[2**63]], np.uint64)}}, "int64 cannot"),
        ({"arrays": {"codes": np.broadcast_to(1, (2, 2**26 + 1))}}, "limit of 1 GiB"),
        *[({name: 1}, "taken by an array") for name in ("codes", "codes.length", "codes.dim0")],
        ({"pack.shard": 1}, "reserved"),
        *[({"caption": bad}, "'caption' cannot hold") for bad in (1, b"a", "\udcff", object())],
        *[({"count": bad}, "'count' cannot hold") for bad in ("1", 2**64, 0.5)],
        ({"snr": 2**60 + 1}, "'snr' cannot hold"),
        *[({"new": bad}, "'new' cannot hold") for bad in ({}, {"a", "b"}, [1, "a"])],
    ],
)
def test_a_bad_item_is_refused_at_once_and_leaves_no_trace(
    tmp_path, monkeypatch, change, message, chunk_rows
):
    monkeypatch.setattr(rows, "_CHUNK_ROWS", chunk_rows)
    for name in ("clean", "tried"):
        with PackWriter(tmp_path / name) as writer:
            writer.add("first", ONE, caption="a", count=2**60 + 1, snr=0.5, small=1)
            writer.add("second", ONE, snr=1)
            if name == "tried":
                with pytest.raises(DataError, match=message):
                    writer.add(**{"id": "bad", "arrays": ONE, "small": 0.5, "odd": 1, **change})
            writer.add("bad", ONE)
    assert files_in(tmp_path / "tried") == files_in(tmp_path / "clean")


def test_a_block_that_fails_leaves_no_pack(folder, small_shards):
    def items():
        yield from clips(0).items()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_pack(folder, mock.Mock(items=items))
    with pytest.raises(DataError, match="unfinished pack"):
        Pack(folder)
    assert held_by(write_pack(folder, clips(1))) == plain(clips(1))


def test_a_pack_needs_an_item_and_a_with_block(tmp_path):
    with pytest.raises(DataError, match="no item was added"):
        write_pack(tmp_path, {})
    with pytest.raises(ConfigError, match="with PackWriter"):
        PackWriter(tmp_path).add("a", ONE)
    assert files_in(tmp_path) == {}


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_swallowed_write_error_never_gives_a_pack_with_holes(tmp_path, small_shards, error):
    writer = PackWriter(tmp_path).__enter__()
    writer.add("a", ONE)
    with mock.patch.object(shards, "write", side_effect=error), pytest.raises(error):
        writer.add("b", {"codes": np.zeros((2, 4000), int)})
    with pytest.raises(DataError, match="writing failed"):
        writer.__exit__(None, None, None)


def test_a_finished_pack_is_replaced_only_on_request(folder, tmp_path, small_shards):
    old = files_in(write_pack(folder, clips(0)))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        PackWriter(folder)
    with PackWriter(folder, overwrite=True) as writer:
        for id, arrays in clips(1).items():
            writer.add(id, arrays)
        assert held_by(folder) == plain(clips(0))
        assert files_in(folder).items() > old.items()
    assert files_in(folder) == files_in(write_pack(tmp_path / "new", clips(1)))


@pytest.mark.parametrize("damage", [b"", b"{", b'{"format": "torchdata_kit.pack", "version": 9}'])
def test_a_pack_that_no_longer_opens_can_be_replaced(tmp_path, damage):
    put(write_pack(tmp_path, clips(0)), {"pack.json": damage})
    assert held_by(write_pack(tmp_path, clips(1), overwrite=True)) == plain(clips(1))


@pytest.mark.parametrize("pattern", ["shard-*", "index.parquet"])
def test_overwriting_repairs_a_damaged_file(tmp_path, pattern):
    sound = files_in(write_pack(tmp_path, clips(0)))
    name = min(tmp_path.glob(pattern)).name
    put(tmp_path, {name: sound[name][::-1]})
    assert files_in(write_pack(tmp_path, clips(0), overwrite=True)) == sound


def test_files_that_the_library_did_not_write_are_never_deleted(folder):
    names = ["README", "shard-00000.npy", "mine.npy", "unfinished/task-list.json", ".x.draft"]
    names += [f"backup/shard-{'0' * 32}.npy", f".README.{'0' * 16}.draft", "unfinished/commit-x"]
    foreign = {name: name.encode() for name in names}
    put(folder, foreign)
    write_pack(folder, clips(0))
    with pytest.raises(FileExistsError):
        PackWriter(folder)
    write_pack(folder, clips(1), overwrite=True)
    assert foreign.items() <= files_in(folder).items()
    assert len(files_in(folder)) == len(foreign) + 4


@pytest.mark.parametrize("name", ["pack.json", "index.parquet", ""])
def test_a_foreign_file_in_the_way_is_not_overwritten(folder, name):
    put(folder, {f"p/{name}".rstrip("/"): b"{}"})
    with pytest.raises(FileExistsError, match="Choose another"):
        PackWriter(f"{folder}/p", overwrite=True)


def test_a_full_disk_is_named_and_leaves_the_old_pack_whole(tmp_path):
    old = files_in(write_pack(tmp_path, clips(0)))
    with file_size_limit(2000), pytest.raises(OSError, match="No room to write"):
        write_pack(tmp_path, clips(1), overwrite=True)
    assert files_in(tmp_path) == old


def test_memory_does_not_grow_with_the_arrays(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 20)
    write_pack(tmp_path / "warm", clips(0))
    tracemalloc.start()
    try:
        with PackWriter(tmp_path) as writer:
            for number in range(100):
                writer.add(number, {"mel": np.full((80, 1000), number, np.float32)})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 << 20  # of 32 MB


def test_thousands_of_shards_need_few_file_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, before[1]))
    try:
        pack = Pack(write_pack(tmp_path, {number: {"x": [number]} for number in range(2000)}))
        assert [item["x"].item() for item in pack] == list(range(2000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert len(shard_names(tmp_path)) == 2000
