"""What only the local disk can do to a write."""

import errno
import multiprocessing
import os
import signal

import pytest

from tests.storage.faults import file_size_limit
from torchdata_kit.storage import publishing
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import create, drafted_name, publish, write
from torchdata_kit.storage.reading import is_file, listing, read


@pytest.mark.parametrize("size", [2000, 200_000])  # Fails when it is flushed; when it is written.
@pytest.mark.parametrize("action", [write, create])
def test_a_full_disk_is_explained_and_damages_nothing(action, size, tmp_path):
    file = Location.of(tmp_path / "file")
    write(file, b"old")
    with file_size_limit(1000), pytest.raises(OSError, match=f"No room to write {file}"):
        action(file, bytes(size))
    assert os.listdir(tmp_path) == ["file"]
    assert read(file) == b"old"


def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(publishing, "_SPOOL_BYTES", 100)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    file = Location.of(f"memory://{tmp_path}/file")
    with file_size_limit(1000), pytest.raises(OSError, match=f"No room.*by way of {tmp_path}"):
        write(file, bytes(2000))
    assert not is_file(file)


def test_a_killed_write_leaves_only_a_draft_that_can_be_recognised(tmp_path):
    def die():
        with publish(Location.of(tmp_path / "é.npy")) as stream:
            stream.write(bytes(100_000))
            os.kill(os.getpid(), signal.SIGKILL)

    victim = multiprocessing.get_context("fork").Process(target=die)
    victim.start()
    victim.join()
    assert list(map(drafted_name, os.listdir(tmp_path))) == ["é.npy"]
    assert drafted_name(".notes.draft") is drafted_name("é.npy") is None


def test_create_is_exclusive_without_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    create(Location.of(tmp_path / "file"), b"first")
    with pytest.raises(FileExistsError):
        create(Location.of(tmp_path / "file"), b"second")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


def test_a_file_in_place_of_the_folder_is_not_a_lost_race(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError):
        create(Location.of(tmp_path / "file" / "below"), b"")


def test_pipes_and_broken_links_are_not_files(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "broken").symlink_to("gone")
    assert not any(is_file(Location.of(path)) for path in tmp_path.iterdir())
    assert {"loop", "broken"}.isdisjoint(listing(Location.of(tmp_path)))
