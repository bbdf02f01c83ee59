"""A large index is kept once for a machine, in its cache, and that changes no batch."""

import pickle
import shutil
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.cluster.test_remote_batches import batches, copies_in
from tests.pack.packs import edit_header, files_in, put
from torchdata_kit import Cache, CodecMaskDataset, DataError, MelSpecDataset, pack_codec, pack_mels
from torchdata_kit.batching import selection
from torchdata_kit.pack import opening
from torchdata_kit.pack.format import File
from torchdata_kit.storage.cache import sharing
from torchdata_kit.storage.reading import read


def write(kind, folder, count=30):
    """Validation items lie between the others, and a column has gaps."""
    rng = np.random.default_rng(0)
    rows = [
        {"split": "validation" if n % 7 == 3 else "train", "score": n if n % 2 else None}
        for n in range(count)
    ]
    for number, row in enumerate(rows):
        frames = rng.integers(100, 300)
        if kind is MelSpecDataset:
            row.update(name=f"c{number}", caption=f"é {number}", mel=rng.random((2, frames), "f"))
        else:
            row.update(id=f"c{number}", codes=rng.integers(2048, size=(4, frames)), text=[1] * 9)
    (pack_mels if kind is MelSpecDataset else pack_codec)(rows, folder)
    return folder


def count_as_large(monkeypatch):
    monkeypatch.setattr(opening, "LARGE_INDEX_BYTES", 0)
    monkeypatch.setattr(sharing, "MANY_ROWS", 1)


def facts(dataset):
    arrays = dataset.lengths, dataset.frames, dataset.groups, dataset.shards
    table = dataset.table.dtypes.to_dict(), dataset.table.to_csv()
    return batches(dataset), list(dataset.ids), table, [(a.dtype, a.tolist()) for a in arrays]


@pytest.mark.parametrize("kind", [CodecMaskDataset, MelSpecDataset])
@pytest.mark.parametrize("cache", ["roomy", "off", "tiny", "not writable"])
def test_a_dataset_is_the_same_with_any_cache(kind, cache, tmp_path, monkeypatch):
    sources = [write(kind, tmp_path / "pack")] * 2
    expected = facts(kind(sources, "train"))
    count_as_large(monkeypatch)
    (tmp_path / "file").touch()
    folder = tmp_path / ("file/cache" if cache == "not writable" else "cache")
    for _ in range(2):
        limit = {"off": 0, "tiny": 10}.get(cache, 1e9)
        assert facts(kind(sources, "train", cache=Cache(folder, limit))) == expected
    assert bool(copies_in(tmp_path / "cache")) == (cache == "roomy")


def test_a_second_opening_reads_no_index_unless_the_copy_is_damaged(tmp_path, monkeypatch):
    put(url := f"memory://{tmp_path}", files_in(write(CodecMaskDataset, tmp_path / "pack")))
    expected, names = facts(CodecMaskDataset(tmp_path / "pack")), []
    count_as_large(monkeypatch)
    monkeypatch.setattr(opening, "read", lambda at, **how: names.append(at.name) or read(at, **how))
    for _ in range(2):
        assert facts(CodecMaskDataset(url, cache=Cache(tmp_path / "cache"))) == expected
    assert names.count("index.parquet") == 1
    for copy in copies_in(tmp_path / "cache"):
        content = copy.read_bytes()
        copy.unlink()
        copy.write_bytes(bytes(byte ^ 1 for byte in content))
    assert facts(CodecMaskDataset(url, cache=Cache(tmp_path / "cache"))) == expected
    assert names.count("index.parquet") == 2


def test_a_large_index_that_is_wrong_is_refused_every_time(tmp_path, monkeypatch):
    file = write(CodecMaskDataset, tmp_path / "pack") / "index.parquet"
    table = pq.read_table(file)
    place = table.column_names.index("codes.offset")
    pq.write_table(table.set_column(place, "codes.offset", [np.full(30, 1 << 40)]), file)
    edit_header(file.parent, lambda header: header.update(index=vars(File.of(file.read_bytes()))))
    count_as_large(monkeypatch)
    for _ in range(2):
        with pytest.raises(DataError, match="outside its shard"):
            CodecMaskDataset(file.parent, cache=Cache(tmp_path / "cache"))


@pytest.mark.parametrize("kind", [CodecMaskDataset, MelSpecDataset])
def test_a_spawned_worker_is_sent_nothing_for_an_item(kind, tmp_path, monkeypatch):
    count_as_large(monkeypatch)
    cache = Cache(tmp_path / "cache")
    few, more = (kind(write(kind, tmp_path / f"{n:04}", n), "train", cache=cache) for n in (9, 999))
    monkeypatch.setattr(selection, "get_spawning_popen", object)
    sent = [bytes(ForkingPickler.dumps(dataset)) for dataset in (few, more)]
    assert len(sent[1]) - len(sent[0]) < len(more) / 2
    assert facts(pickle.loads(sent[0])) == facts(few)


def test_pickles_and_workers_outlast_an_emptied_cache(tmp_path, monkeypatch):
    count_as_large(monkeypatch)
    pack = write(CodecMaskDataset, tmp_path / "pack")
    dataset = CodecMaskDataset(pack, cache=Cache(tmp_path / "cache"))
    expected, saved = batches(dataset), pickle.dumps(dataset)
    assert batches(dataset, num_workers=1, multiprocessing_context="spawn") == expected
    shutil.rmtree(tmp_path / "cache")
    assert batches(pickle.loads(saved)) == expected
    monkeypatch.setattr(selection, "get_spawning_popen", object)
    assert batches(pickle.loads(ForkingPickler.dumps(dataset))) == expected
