"""S3 logins that expire, that are slow to come, and that may only read."""

import json
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support import servers
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.publishing import write
from torchdata_kit.storage.reading import is_file, listing, read, read_each, read_ranges, size
from torchdata_kit.storage.versions import version

KEY, SECRET = (
    servers.DUMMY_LOGIN[f"AWS_{each}"] for each in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY")
)


@pytest.fixture
def file(s3_folder, proxy):
    file = Location.of(s3_folder) / "clips.tsv"
    write(file, b"data")
    proxy.requests.clear()
    return file


@pytest.fixture
def credentials_file(file, tmp_path, monkeypatch):
    """Leaves no keys anywhere, and gives the path where botocore looks for some."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))
    return tmp_path / "AWS_SHARED_CREDENTIALS_FILE"


def store_key(path, key):
    path.write_text(f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET}\n")


@pytest.fixture
def instance(credentials_file, monkeypatch):
    """A loopback stand-in for a machine's credential server. It fails ``failures`` fetches."""
    state = SimpleNamespace(failures=0)
    keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": ""}

    def answer(request):
        if not request.path.endswith("/security-credentials/role"):
            return 200, {}, b"role"  # A session token, or the role's name.
        if state.failures:
            state.failures -= 1
            return 503, {}, b""
        return 200, {}, json.dumps({**keys, "Expiration": "2999-01-01T00:00:00Z"}).encode()

    with servers.web(answer) as url, monkeypatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", url)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        yield state


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_new_worker_asks_again_for_credentials_that_have_worked(start, file, instance):
    assert read(file) == b"data"
    instance.failures = 2
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as worker:
        assert worker.submit(read, file).result() == b"data"
    assert instance.failures == 0


def test_credentials_that_never_worked_fail_at_once_and_are_found_later(
    file, credentials_file, monkeypatch
):
    monkeypatch.setenv("TORCHDATA_KIT_RETRY_SECONDS", "0")
    with pytest.raises(PermissionError, match="Unable to locate credentials"):
        read(file)
    store_key(credentials_file, KEY)
    assert read(file) == b"data"


@pytest.mark.parametrize(("action", "result"), [(size, 4), (read, b"data")], ids=["HEAD", "GET"])
def test_an_expired_token_is_read_again_once(action, result, file, credentials_file, proxy):
    proxy.fail(400, math.inf, lambda request: request.key_id == "old", code="ExpiredToken")
    store_key(credentials_file, "old")
    with pytest.raises(PermissionError, match="token may have expired"):
        action(file)
    assert sum(request.path.endswith(file.name) for request in proxy.requests) == 2
    store_key(credentials_file, KEY)
    assert action(file) == result


def test_a_batch_that_meets_an_expired_token_connects_once(file, proxy, monkeypatch):
    connect, connections = Location._connect, []
    monkeypatch.setattr(Location, "_connect", lambda *at: connections.append(at) or connect(*at))
    proxy.latency = 0.5  # So that all the first attempts are made before any fails.
    proxy.fail(400, 8, code="ExpiredToken")
    assert read_each([file] * 8, read) == [b"data"] * 8
    assert len(connections) == 1


def test_a_login_that_may_only_read_tells_files_from_what_is_not_one(file, proxy):
    write(file.parent / "empty", b"")
    proxy.allow_only_get_object()
    assert is_file(file)
    assert is_file(file.parent / "empty")
    bucket = file.parent.parent
    assert not any(map(is_file, [file / "pack.json", file.parent / "missing", file.parent, bucket]))
    assert (read(file), size(file), read_ranges([(file, 1, 3)])) == (b"data", 4, [b"at"])
    assert version(file) != version(file.parent / "empty")


def test_a_refusal_is_never_an_empty_folder_or_a_bad_item(file, proxy):
    proxy.allow_only_get_object()
    with pytest.raises(PermissionError, match="may not list"):
        listing(file.parent)
    with pytest.raises(PermissionError, match=r"missing: Access Denied.*for a missing one"):
        read_each([file, file.parent / "missing"], read)


def test_a_file_that_is_listed_but_refused_is_not_called_missing(file, proxy):
    proxy.fail(403, math.inf, lambda request: not request.query, code="AccessDenied")
    with pytest.raises(PermissionError, match=file.name):
        is_file(file)
    assert not is_file(file.parent / "missing")
