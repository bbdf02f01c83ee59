"""What holds alike for a local folder, memory:// and S3."""

import multiprocessing
import os
import pickle
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from torchdata_kit import DataError
from torchdata_kit.storage import publishing, reading
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import create, publish, remove, write
from torchdata_kit.storage.reading import (
    is_file,
    listing,
    read,
    read_chunks,
    read_each,
    read_ranges,
    read_up_to,
    size,
)
from torchdata_kit.storage.versions import version

DATA = random.Random(0).randbytes(1000)
ODD_NAMES = ["a b", " a", "é 音", "a[1]", "a*", "a?", "a?b=c", "a#b", "a%20b", "a+b", "a&b", "a::b"]
ODD_NAMES += ["a@b:c", "~a", "{a,b}", "音" * 80]
fork = multiprocessing.get_context("fork")


@pytest.fixture
def root(folder):
    return Location.of(folder)


@pytest.fixture
def file(root):
    write(root / "file", DATA)
    return root / "file"


@pytest.fixture
def small_parts(monkeypatch):
    """A size that takes a multipart upload."""
    monkeypatch.setattr(publishing, "_SPOOL_BYTES", 5 << 20)
    return (5 << 20) + 1000


def test_what_is_written_is_what_fsspec_finds(root):
    write(root / "deep/er/file", b"ab", memoryview(b"cd"))
    filesystem, path = fsspec.url_to_fs(f"{root}/deep/er/file", skip_instance_cache=True)
    assert filesystem.cat_file(path) == b"abcd"
    assert read(pickle.loads(pickle.dumps(root / "deep" / "er" / "file"))) == b"abcd"


@pytest.mark.parametrize("length", [0, 1, 99, 100, 101, 200, 250])
def test_a_file_of_any_length_comes_back_whole(length, root, monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_BYTES", 100)
    file, data = root / "file", DATA[:length]
    with publish(file) as stream:
        stream.write(data)
    assert read(file) == read(file, None) == read(file, length) == data
    assert b"".join(read_chunks(file)) == data
    assert size(file) == length


def test_a_file_of_several_parts_comes_back_whole(root, small_parts):
    data = random.Random(1).randbytes(small_parts)
    with publish(root / "file") as stream:
        stream.write(b"?" + data[1:])
        stream.seek(0)  # As a writer does that fills in its header last.
        stream.write(data[:1])
    assert read(root / "file") == data


def test_a_file_over_the_limit_is_refused(file):
    with pytest.raises(DataError, match="file has 1,000 bytes, which is over the limit"):
        read(file, limit=999)


@pytest.mark.parametrize("large", [False, True])
def test_an_error_while_writing_publishes_nothing(large, root, file, small_parts):
    def fail(location):
        with publish(location) as stream:
            stream.write(bytes(small_parts if large else 10))
            assert listing(root).get("new") is None
            raise KeyboardInterrupt

    for location in (file, root / "new"):
        with pytest.raises(KeyboardInterrupt):
            fail(location)
    assert listing(root) == {"file": 1000}
    assert read(file) == DATA


def test_a_reader_sees_the_old_file_or_the_new_one(file):
    versions = [DATA, bytes(2000)]
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(lambda: [write(file, versions[i % 2]) for i in range(20)])
        while not writing.done():
            assert read(file) in versions
        writing.result()


def test_of_racing_creators_exactly_one_wins(root):
    start = threading.Barrier(8)

    def claim(location, number):
        start.wait()
        try:
            create(location, b"%d" % number)
        except FileExistsError:
            return None
        return b"%d" % number

    with ThreadPoolExecutor(8) as threads:
        for name in "abc":
            winners = list(filter(None, threads.map(claim, [root / name] * 8, range(8))))
            assert winners == [read(root / name)]
    assert list(listing(root)) == list("abc")


def test_create_refuses_an_existing_file_even_with_the_same_bytes(file):
    with pytest.raises(FileExistsError, match="file already exists"):
        create(file, DATA)


def test_odd_characters_in_a_name_are_ordinary(root):
    names = sorted([*ODD_NAMES, "a", "a1", "ab"])  # What the patterns would match.
    for name in names:
        write(root / name, name.encode())
    assert listing(root) == {name: len(name.encode()) for name in names}
    for name in ODD_NAMES:
        assert (root / name).name == name
        assert read(Location.of(f"{root.url}/{name}")) == name.encode()
        remove(root / name)
        assert not is_file(root / name)
    assert list(listing(root)) == ["a", "a1", "ab"]


def test_odd_characters_in_a_folder_are_ordinary(root):
    for name in ODD_NAMES:
        write(root / name / "file", b"x")
        assert listing(root / name) == {"file": 1}
        assert (root / name / "file").parent == root / name
    assert listing(root) == dict.fromkeys(sorted(ODD_NAMES))


def test_a_listing_has_one_level_and_only_its_own_folder(root):
    for name in ("a/y", "a/x", "a/sub/z", "ab/w", "a.txt"):
        write(root / name, b"12")
    assert list(listing(root / "a").items()) == [("sub", None), ("x", 2), ("y", 2)]
    assert listing(root / "missing") == listing(root / "a.txt") == {}


def test_changes_by_others_are_seen_at_once(root, file):
    assert listing(root) == {"file": 1000}
    assert not is_file(root / "new")

    def change():
        write(root / "new", b"new")
        write(file, b"12")

    other = (threading.Thread if root.is_private else fork.Process)(target=change)
    other.start()
    other.join()
    assert listing(root) == {"file": 2, "new": 3}
    assert (read(root / "new"), size(file)) == (b"new", 2)


def test_workers_forked_amid_reads_read_the_right_bytes(file):
    def work():
        ranges = [(file, start, start + 7) for start in range(0, 900, 90)]
        assert all(read_up_to(*each) == DATA[each[1] : each[2]] for each in ranges)

    def keep_busy():
        while not done.is_set():
            work()

    done = threading.Event()
    workers = [fork.Process(target=work) for _ in range(3)]
    with ThreadPoolExecutor(2) as threads:
        busy = [threads.submit(keep_busy) for _ in range(2)]
        try:
            work()
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join(60)
            assert [worker.exitcode for worker in workers] == [0, 0, 0]
        finally:
            done.set()
            for worker in workers:
                worker.kill()
    assert [each.result() for each in busy] == [None, None]


@pytest.mark.parametrize("gap", [0, 1000])
def test_ranges_equal_slices(gap, root, file, monkeypatch):
    monkeypatch.setattr(reading, "_GAP_BYTES", gap)
    write(root / "other", DATA[::-1])
    contents = {file: DATA, root / "other": DATA[::-1]}
    spans = [(900, 1000), (0, 0), (0, 1), (5, 50), (10, 20), (5, 50), (50, 60), (70, 70)]
    ranges = [(location, *span) for span in spans for location in contents]
    assert read_ranges(ranges) == [contents[location][a:b] for location, a, b in ranges]
    assert read_ranges([]) == []


@pytest.mark.parametrize("span", [(990, 1001), (1000, 1001), (5000, 6000)])
def test_a_range_past_the_end_is_never_silently_short(span, file):
    with pytest.raises(DataError, match="file is cut short"):
        read_ranges([(file, 0, 1), (file, *span)])
    assert read_up_to(file, *span) == DATA[slice(*span)]


@pytest.mark.parametrize(
    "name", ["missing", "folder", "file/below", "n" * 2000], ids=lambda n: n[:9]
)
def test_what_is_not_a_file_is_not_found(name, root, file):
    write(root / "folder/file", b"")
    location = root / name
    for action in (read, size, lambda _: read_ranges([(file, 0, 1), (location, 0, 1)])):
        if action is size and len(name) > 1024 and root.is_s3:
            continue  # The answer to a HEAD has no body to give the cause.
        with pytest.raises(FileNotFoundError, match=name):
            action(location)
    assert not is_file(location)


def test_a_version_changes_with_the_file_and_only_with_it(file):
    before = version(file)
    read(file)
    assert version(file) == before
    write(file, DATA[::-1])
    assert version(file) != before


def test_removing_is_idempotent(root, file):
    remove(file)
    remove(file)
    publishing.remove_if_empty(root)
    assert not is_file(file)
    assert not os.path.exists(root.url)


def test_one_bad_file_does_not_fail_the_others(root, file):
    write(root / "large", DATA * 2)
    locations = [root / "missing", file, root / "large"]
    missing, found, large = read_each(locations, lambda location: read(location, 1000))
    assert found == DATA
    assert (type(missing), type(large)) == (DataError, DataError)
    assert str(root / "missing") in str(missing)
