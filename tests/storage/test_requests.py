"""Requests to S3: how many there are, and what happens when the server misbehaves."""

import asyncio
import gc
import logging
import math
import multiprocessing
import random
import re
import socket
import threading
import time
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from types import SimpleNamespace

import fsspec
import pytest

from tests.storage.faults import wait_until
from tests.support.proxy import _Handler
from torchdata_kit import ConfigError, DataError
from torchdata_kit.storage import publishing, requests, s3_client
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import create, publish, remove, write
from torchdata_kit.storage.reading import (
    is_file,
    listing,
    read,
    read_chunks,
    read_each,
    read_ranges,
    size,
)

DATA = random.Random(0).randbytes(1000)
# Each action on a file that holds DATA, and its result.
ACTIONS = {
    "read": (read, DATA),
    "read all": (lambda file: read(file, None), DATA),
    "ranges": (lambda file: read_ranges([(file, 1, 5), (file, 9, 20)]), [DATA[1:5], DATA[9:20]]),
    "each": (lambda file: read_each([file], read), [DATA]),
    "size": (size, 1000),
    "is_file": (is_file, True),
    "listing": (lambda file: listing(file.parent), {"file": 1000}),
    "write": (lambda file: write(file, DATA), None),
    "create": (lambda file: create(file.parent / "new", DATA), None),
    "remove": (remove, None),
}
each_action = pytest.mark.parametrize(("action", "result"), ACTIONS.values(), ids=list(ACTIONS))


@pytest.fixture
def file(s3_folder, proxy):
    file = Location.of(s3_folder) / "file"
    write(file, DATA)
    proxy.requests.clear()
    return file


@pytest.fixture
def upload(monkeypatch):
    """Publishes a file in two parts, and gives its bytes."""
    monkeypatch.setattr(publishing, "_SPOOL_BYTES", 5 << 20)

    def upload(location):
        with publish(location) as stream:
            stream.write(DATA * 5500)
        return DATA * 5500

    return upload


@each_action
def test_an_action_is_one_request_and_a_failure_adds_one(action, result, file, proxy, caplog):
    proxy.fail(500)
    proxy.fail(503)
    state = random.getstate()
    assert action(file) == result
    assert len(proxy.requests) == 3
    assert random.getstate() == state
    assert not caplog.records


def test_only_ranges_that_are_far_apart_take_requests_of_their_own(file, proxy):
    write(file, bytes(1 << 20))
    read_ranges([(file, 900_000, 900_010), (file, 0, 10), (file, 500, 600), (file, 5, 5)])
    asked = sorted(request.range for request in proxy.requests[1:])
    assert asked == ["bytes=0-599", "bytes=900000-900009"]


def test_the_requests_of_a_batch_are_in_flight_together(file, proxy, monkeypatch):
    def wait_for_all(seconds):
        wait_until(lambda: len(proxy.requests) >= 32, 12)  # Sooner than a retry could add one.

    monkeypatch.setattr("tests.support.proxy.time", SimpleNamespace(sleep=wait_for_all))
    assert read_each([file] * 32, read) == [DATA] * 32
    assert len(proxy.requests) == 32


def test_listing_a_missing_folder_does_not_list_its_parent(file, proxy):
    assert listing(file.parent / "missing") == {}
    assert len(proxy.requests) == 1


def test_a_listing_of_many_pages_goes_on_from_the_page_that_failed(file, proxy, monkeypatch):
    for name in "abcd":
        write(file.parent / name, b"")
    filesystem, path = file.parent.open_filesystem()
    filesystem.call_s3("put_object", Bucket=path.split("/")[0], Key=f"{file.parent.name}/")
    monkeypatch.setattr(filesystem, "call_s3", partial(filesystem.call_s3, MaxKeys=2))
    proxy.requests.clear()
    proxy.fail(503, when=lambda request: "continuation" in request.query)
    assert list(listing(file.parent)) == ["a", "b", "c", "d", "file"]
    assert sum("continuation" not in request.query for request in proxy.requests) == 1


@pytest.mark.parametrize("fault", ["cut", "drop", 429])
def test_a_broken_answer_is_asked_for_again(fault, file, proxy):
    for name in ("read", "ranges", "listing"):
        action, result = ACTIONS[name]
        proxy.fail(fault)
        assert action(file) == result
    assert len(proxy.requests) == 6


def test_a_restart_is_waited_out_with_one_warning(file, proxy, caplog):
    proxy.down()
    restart = threading.Thread(target=lambda: (wait_until(lambda: caplog.records), proxy.up()))
    restart.start()
    assert read(file) == DATA
    restart.join()
    assert len(caplog.records) == 1
    assert str(file) in caplog.text


@pytest.mark.parametrize("name", ["each", "is_file", "listing", "write"])
def test_a_lasting_outage_is_an_error_not_a_missing_file(name, file, proxy, monkeypatch):
    monkeypatch.setenv("TORCHDATA_KIT_RETRY_SECONDS", "0.1")
    proxy.down()
    with pytest.raises(ConnectionError, match=f"{file.parent}.*after 0.1 s"):
        ACTIONS[name][0](file)


@each_action
@pytest.mark.timeout(60)
def test_a_server_that_never_answers_is_an_outage_not_a_hang(action, result, monkeypatch):
    monkeypatch.setenv("TORCHDATA_KIT_RETRY_SECONDS", "0")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        options = {"endpoint_url": endpoint, "config_kwargs": {"read_timeout": 0.1}}
        with pytest.raises(ConnectionError, match=r"still failing.*(timeout|not taken within)"):
            action(Location.of("s3://bucket/folder/file", options))


@pytest.mark.parametrize("invites_the_body", [False, True])
@pytest.mark.timeout(120)
def test_a_part_that_the_server_stops_taking_is_sent_again(
    invites_the_body, file, upload, monkeypatch
):
    monkeypatch.setattr(s3_client, "_SLOWEST_BYTES_PER_SECOND", math.inf)
    invite, stalled, done = _Handler.handle_expect_100, threading.Event(), threading.Event()

    def stall_once(handler):
        if "partNumber=1" not in handler.path or stalled.is_set():
            return invite(handler)
        stalled.set()
        if invites_the_body:
            invite(handler)
        done.wait(120)
        raise ConnectionResetError

    monkeypatch.setattr(_Handler, "handle_expect_100", stall_once)
    data = upload(Location.of(file.url, {"config_kwargs": {"read_timeout": 5}}))
    done.set()
    assert stalled.is_set()
    assert read(file) == data


@pytest.mark.parametrize("client_is_replaced", [False, True])
def test_a_larger_upload_is_given_more_time(client_is_replaced, file, monkeypatch):
    if client_is_replaced:
        file.open_filesystem()[0].connect(refresh=True)
    limits = []

    def noting_the_limit(upload, seconds):
        limits.append(seconds)
        return upload

    monkeypatch.setattr(s3_client, "asyncio", SimpleNamespace(wait_for=noting_the_limit))
    write(file, b"")
    write(file, bytes(1 << 20))
    assert limits == [15, 15 + 32]


def test_a_request_that_fails_late_still_gets_its_retries(monkeypatch):
    monkeypatch.setenv("TORCHDATA_KIT_RETRY_SECONDS", "0.2")
    failures = [TimeoutError()]

    def slow(*_):
        if failures:
            time.sleep(0.3)
            raise failures.pop()
        return "done"

    assert requests.request(Location.of("memory://a"), slow) == "done"


@pytest.mark.parametrize("step", ["POST uploads", "PUT .*partNumber=2", "POST uploadId"])
@pytest.mark.parametrize("fault", [500, "drop"])
def test_an_upload_survives_a_fault_at_any_step(step, fault, file, proxy, upload):
    def is_step(request):
        return bool(re.match(step, f"{request.method} {request.query}"))

    proxy.fail(fault, when=is_step)
    assert upload(file) == read(file)
    assert sum(map(is_step, proxy.requests)) == 2


def test_a_failed_upload_leaves_the_old_file_and_no_parts(file, proxy, upload):
    proxy.fail(403, when=lambda request: "partNumber=2" in request.query)
    with pytest.raises(PermissionError):
        upload(file)
    assert read(file) == DATA
    filesystem, path = file.open_filesystem()
    bucket, key, _ = filesystem.split_path(path)
    assert key not in [each["Key"] for each in filesystem.list_multipart_uploads(bucket)]


@pytest.mark.parametrize("name", ["write", "create"])
def test_an_upload_whose_sender_dies_leaves_no_empty_file(name, file, proxy, monkeypatch):
    monkeypatch.setenv("TORCHDATA_KIT_RETRY_SECONDS", "0")
    proxy.fail("abandon", math.inf, when=lambda request: request.method == "PUT")
    with pytest.raises(ConnectionError):
        ACTIONS[name][0](file)
    assert listing(file.parent) == {"file": len(DATA)}
    assert read(file) == DATA


@pytest.mark.parametrize("client_is_replaced", [False, True])
def test_an_upload_has_an_md5_and_no_second_checksum(client_is_replaced, file, upload, monkeypatch):
    if client_is_replaced:  # As s3fs 2026.2 to 2026.4 do at the first request.
        file.open_filesystem()[0].connect(refresh=True)
    relay, checksums = _Handler.relay, []

    def noting_the_checksums(handler):
        names = [name for name in handler.headers if re.search("(?i)md5|checksum", name)]
        checksums.append(names)
        relay(handler)

    monkeypatch.setattr(_Handler, "do_PUT", noting_the_checksums)
    write(file, DATA)
    upload(file)
    assert checksums == 3 * [["Content-MD5"]]


def test_a_directory_bucket_is_sent_no_md5():
    parameters = {"Bucket": "name--usw2-az1--x-s3", "Body": DATA}
    s3_client._add_md5(parameters)
    assert "ContentMD5" not in parameters


@pytest.mark.parametrize("fault", ["drop", 409])
def test_a_retried_create_knows_its_own_file_from_anothers(fault, file, proxy):
    proxy.fail(fault)
    create(file.parent / "new", DATA)
    assert read(file.parent / "new") == DATA
    proxy.fail(fault)
    with pytest.raises(FileExistsError):
        create(file.parent / "new", DATA)


@pytest.mark.parametrize("name", ["read", "each", "size", "is_file", "listing"])
def test_a_missing_bucket_is_named_at_once(name, proxy):
    with pytest.raises(FileNotFoundError, match=r"s3://no-such-bucket/a.*no such bucket"):
        ACTIONS[name][0](Location.of("s3://no-such-bucket/a/file"))
    assert len(proxy.requests) <= 2


@each_action
def test_a_refused_key_fails_at_once(action, result, file, proxy):
    proxy.fail(403)
    with pytest.raises(PermissionError, match="Check your keys"):
        action(file)
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("status", [403, 400, 500])
def test_secrets_reach_no_message_log_or_traceback(status, file, proxy, monkeypatch, caplog):
    monkeypatch.setenv("TORCHDATA_KIT_RETRY_SECONDS", "0.1")
    caplog.set_level(logging.DEBUG, "torchdata_kit")
    secrets = {"key": "hidden-one", "secret": "hidden/two", "token": "hidden+three"}
    location = Location.of(file.url, secrets)
    proxy.fail(status, math.inf, message=f"You sent {secrets} and dummy-secret-key.")
    with pytest.raises((OSError, ConfigError), match="You sent") as caught:
        read(location)
    shown = [*traceback.format_exception(caught.value), caplog.text, repr(location)]
    assert "hidden" not in "".join(shown)
    assert "dummy-secret-key" not in "".join(shown)
    assert caught.value.__context__ is None


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("nowhere://a/b", None),
        ("s3://not a bucket/b", None),
        ("s3://name:hidden/part@bucket/b", None),
        ("s3://bucket/b", {"sceret": "hidden"}),
        ("s3://bucket/b", {"profile": "no-such-profile"}),
        ("s3://bucket/b", {"endpoint_url": "not a URL"}),
    ],
)
def test_a_mistake_in_the_settings_is_not_retried(url, options, proxy, monkeypatch):
    monkeypatch.setenv("TORCHDATA_KIT_RETRY_SECONDS", "0")
    with pytest.raises(ConfigError, match="Check the URL and storage_options") as caught:
        read(Location.of(url, options))
    assert "hidden" not in str(caught.value)
    assert not proxy.requests


def test_a_fork_while_a_thread_connects_does_not_hang(file, monkeypatch):
    connect, connecting = fsspec.url_to_fs, threading.Event()

    def slowly(*args, **options):
        connecting.set()
        time.sleep(0.2)
        return connect(*args, **options)

    monkeypatch.setattr(fsspec, "url_to_fs", slowly)
    fresh = Location.of(file.url, {"max_concurrency": 3})
    thread = threading.Thread(target=read, args=(fresh,))
    worker = multiprocessing.get_context("fork").Process(target=read, args=(fresh,))
    thread.start()
    connecting.wait()
    worker.start()
    worker.join(60)
    worker.kill()
    thread.join()
    assert worker.exitcode == 0


def test_a_fork_leaves_the_users_own_connections_working(s3_folder, proxy):
    def write_with_s3fs():  # fsspec alone holds on to this instance.
        filesystem = fsspec.filesystem("s3", endpoint_url=proxy.endpoint)
        filesystem.pipe_file(f"{s3_folder}/theirs", DATA, timeout=10)

    async def collect():  # As may happen at any time on the event loop of a child that reads.
        gc.collect()
        await asyncio.sleep(0.1)

    write_with_s3fs()
    worker = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(collect()))
    worker.start()
    worker.join()
    write_with_s3fs()
    assert [request.method for request in proxy.requests] == ["PUT", "PUT"]


def test_a_web_server_that_ignores_ranges_gives_the_right_bytes(tmp_path, monkeypatch):
    (tmp_path / "a b").write_bytes(DATA)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        site = Location.of(f"http://127.0.0.1:{server.server_port}")
        assert read(site / "a b") == read(site / "a b", None) == DATA
        assert read_ranges([(site / "a b", 10, 20)]) == [DATA[10:20]]
        monkeypatch.setattr("torchdata_kit.storage.reading.CHUNK_BYTES", len(DATA))
        assert list(islice(read_chunks(site / "a b"), 2)) == [DATA]
        assert isinstance(read_each([site / "missing"], read)[0], DataError)
        server.shutdown()
