"""Plain reads and maps give the same arrays, and a process maps only so many files."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from tests.pack.packs import clips, files_in, plain, put, write_pack
from torchdata_kit import Cache, DataError, Pack
from torchdata_kit.pack import store
from torchdata_kit.storage import mapping

ITEMS = clips(0, 12)
on_linux = pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="it looks at Linux's own state")


@pytest.fixture(autouse=True)
def _no_file_is_small(monkeypatch):
    monkeypatch.setattr(store, "_BYTES_PER_WARM_READ", 0)


@pytest.fixture
def local(tmp_path, small_shards):
    return write_pack(tmp_path / "pack", ITEMS)


def held(pack):
    return plain({item["id"]: item for item in pack})


def maps_under(folder):
    return Path("/proc/self/maps").read_text().count(str(folder))


@on_linux
def test_files_in_memory_come_to_be_mapped(local):
    pack = Pack(local)
    assert (held(pack), maps_under(local)) == (plain(ITEMS), 0)
    for _ in range(store._WARM_READS):
        assert held(pack) == plain(ITEMS)
    assert maps_under(local) == len(list(local.glob("shard-*")))


@on_linux
def test_a_small_file_in_memory_is_mapped_at_once(local, monkeypatch):
    monkeypatch.setattr(store, "_BYTES_PER_WARM_READ", 1 << 20)
    (pack := Pack(local))[0]
    assert (maps_under(local), held(pack)) == (2, plain(ITEMS))


@on_linux
def test_all_packs_share_one_cap_on_maps_and_read_on_past_it(local, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_WARM_READS", 1)
    monkeypatch.setattr(mapping, "_maps", type(mapping._maps)())
    monkeypatch.setattr(mapping, "MAX_MAPS", 5)
    put(url := f"memory://{tmp_path}", files_in(local))
    packs = [Pack(local), Pack(local), Pack(url, cache=Cache(tmp_path / "cache"))]
    assert [held(pack) for pack in packs * 2] == [plain(ITEMS)] * 6
    assert maps_under(tmp_path) == 5
    del packs[0]
    assert (held(packs[1]), maps_under(tmp_path / "cache")) == (plain(ITEMS), 5)


@on_linux
@pytest.mark.parametrize("answer", ["not in memory", "half in memory", "cannot tell"])
def test_a_cold_file_is_read_right_and_is_not_mapped(answer, local, monkeypatch):
    def preadv(descriptor, buffers, start, flags):
        if answer == "half in memory":
            return len(buffers[0]) // 2
        raise OSError(errno.EAGAIN if answer == "not in memory" else errno.EOPNOTSUPP, "")

    monkeypatch.setattr(store, "_WARM_READS", 1)
    monkeypatch.setattr(store, "_IN_ORDER_BYTES", 0)
    monkeypatch.setattr(os, "preadv", preadv)
    pack, descriptors = Pack(local), len(os.listdir("/proc/self/fd"))
    assert held(pack) == held(pack) == plain(ITEMS)
    assert bool(maps_under(local)) == (answer == "cannot tell")
    assert len(os.listdir("/proc/self/fd")) == descriptors


@on_linux
@pytest.mark.parametrize("step", [1, -1])
def test_a_cold_file_is_mapped_if_it_is_read_in_order(step, tmp_path, monkeypatch):
    pack = Pack(write_pack(tmp_path / "pack", clips(0, store._WARM_READS + 2)))
    monkeypatch.setattr(os, "preadv", lambda *arguments: 0)
    for row in range(len(pack))[::step]:
        pack[row]
    assert maps_under(tmp_path) == (2 if step == 1 else 0)


@pytest.mark.parametrize(("damage", "message"), [("cut", "is cut short"), ("deleted", "is gone")])
def test_a_shard_that_is_lost_after_opening_is_a_data_error(damage, message, local):
    pack = Pack(local)
    pack[0]
    for file in local.glob("shard-*"):
        os.truncate(file, 130) if damage == "cut" else file.unlink()
    with pytest.raises(DataError, match=f"{local}.*{message}"):
        pack[0]


def test_a_cache_that_is_emptied_between_two_reads_is_filled_again(local, tmp_path):
    put(url := f"memory://{tmp_path}", files_in(local))
    pack = Pack(url, cache=Cache(tmp_path / "cache"))
    held(pack)
    shutil.rmtree(tmp_path / "cache")
    assert held(pack) == plain(ITEMS)
    assert len(list(tmp_path.glob("cache/*/files/*"))) == len(list(local.glob("shard-*")))
