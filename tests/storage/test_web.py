"""Files on a web server, which says little about them and may ignore ranges."""

import io
import itertools

import numpy as np
import pytest

from tests.support import servers
from torchdata_kit import DataError, Pack, pack_mels
from torchdata_kit.storage import reading
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import is_file, read, read_chunks, read_each, read_up_to, size
from torchdata_kit.storage.versions import version

DATA = bytes(range(250))


@pytest.mark.parametrize("header", ["ETag", "Content-MD5", "X-Says-Nothing"])
def test_a_version_changes_with_the_file_and_only_with_it(header):
    content, signatures, methods = b"one", itertools.count(), set()

    def answer(request):
        methods.add(request.command)
        if request.path == "/file":  # As a download service does.
            return 302, {"Location": f"/store?signature={next(signatures)}"}, b""
        same_second = {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
        return 200, {**same_second, header: content.hex()}, content

    with servers.web(answer) as url:
        file = Location.of(f"{url}/file")
        before = version(file)
        assert version(file) == before
        content = b"two"
        assert version(file) != before
    assert ("GET" in methods) == (header == "X-Says-Nothing")


@pytest.mark.parametrize("has_changed", [False, True])
def test_a_resumed_pack_job_keeps_only_shards_of_unchanged_files(has_changed, tmp_path):
    def npy(value):
        np.save(file := io.BytesIO(), np.full((80, 2000), value, np.float32))
        return file.getvalue()

    files, values = {}, list(range(7))

    def answer(request):
        data = files.get(request.path)
        return (200, {"ETag": hash(data)}, data) if data else (404, {}, b"")

    with servers.web(answer) as url:
        rows = [f"{n}\t{url}/{n}.npy\t2000\n" for n in values]
        (manifest := tmp_path / "clips.tsv").write_text(
            "".join(["name\tmel_path\tframes\n", *rows])
        )
        files.update({f"/{n}.npy": npy(n) for n in values[:-1]})
        with pytest.raises(DataError, match=r"6\.npy"):
            pack_mels(manifest, tmp_path / "pack")
        values[0] = 99 if has_changed else 0
        files.update({f"/{n}.npy": npy(values[n]) for n in (0, 6)})
        report = pack_mels(manifest, tmp_path / "pack")
    assert report.kept_shards == report.shards - 1 - has_changed > 0
    assert Pack(tmp_path / "pack")[0]["mel"][0, 0] == values[0]


@pytest.mark.parametrize("headers", [{}, {"Content-Length": None}], ids=["sized", "unsized"])
def test_a_server_that_ignores_ranges_gives_the_right_bytes_up_to_the_end(headers, monkeypatch):
    monkeypatch.setattr(reading, "CHUNK_BYTES", 100)
    with servers.web(lambda _: (200, headers, DATA)) as url:
        file = Location.of(f"{url}/file")
        assert size(file) == len(DATA)
        assert read_up_to(file, 10, 1000) == DATA[10:]
        assert read(file) == b"".join(read_chunks(file)) == DATA


@pytest.mark.parametrize("action", [size, is_file, version])
def test_an_outage_is_not_a_missing_file(action, monkeypatch):
    monkeypatch.setenv("TORCHDATA_KIT_RETRY_SECONDS", "0")
    with servers.web(lambda _: (503, {}, b"")) as url, pytest.raises(ConnectionError, match="503"):
        action(Location.of(f"{url}/file"))
    with pytest.raises(ConnectionError, match="Cannot connect"):
        action(Location.of(f"{url}/file"))


@pytest.mark.parametrize("action", [size, read, version])
def test_only_a_missing_file_is_a_bad_item(action):
    with servers.web(lambda request: (int(request.path[1:]), {}, b"")) as url:
        assert isinstance(read_each([Location.of(f"{url}/404")], action)[0], DataError)
        for status in (401, 403):
            with pytest.raises(PermissionError):
                read_each([Location.of(f"{url}/{status}")], action)
