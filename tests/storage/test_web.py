"""Files on a web server, which says little about them and may ignore ranges."""

import itertools

import pytest

from tests.support import servers
from torchdata_kit import DataError
from torchdata_kit.storage import reading
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import is_file, read, read_chunks, read_each, read_up_to, size
from torchdata_kit.storage.versions import version

DATA = bytes(range(250))


@pytest.mark.parametrize("header", ["ETag", "Last-Modified", "X-Says-Nothing"])
def test_a_version_changes_with_the_file_and_only_with_it(header):
    content, signatures, methods = b"one", itertools.count(), set()

    def answer(request):
        methods.add(request.command)
        if request.path == "/file":  # As a download service does.
            return 302, {"Location": f"/store?signature={next(signatures)}"}, b""
        return 200, {header: content.hex()}, content

    with servers.web(answer) as url:
        file = Location.of(f"{url}/file")
        before = version(file)
        assert version(file) == before
        content = b"two"
        assert version(file) != before
    assert ("GET" in methods) == (header == "X-Says-Nothing")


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
