"""Google's, Azure's and the Hub's storage: their own clients and errors, on loopback."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from azure.core import exceptions as azure
from botocore import exceptions as boto
from gcsfs.core import GCSFileSystem
from gcsfs.retry import validate_response
from google.auth import exceptions as google
from huggingface_hub.errors import OfflineModeIsEnabled

from tests.merging.hub import Hub
from tests.support import servers
from torchdata_kit import ConfigError
from torchdata_kit.storage import reading
from torchdata_kit.storage.failures import MissingBucketError
from torchdata_kit.storage.location import Location
from torchdata_kit.storage.reading import read, read_chunks, read_ranges, read_up_to
from torchdata_kit.storage.requests import request

RETRIED = ConnectionError
DATA = bytes(range(250))


def from_gcsfs(status):
    try:
        validate_response(status, json.dumps({"error": {"message": "No."}}), "bucket/file")
    except Exception as error:
        return error


def from_azure(status, code, kind=azure.HttpResponseError):
    error = kind(response=SimpleNamespace(status_code=status, reason="No.", text=lambda: ""))
    error.error_code = code  # As azure-storage-blob adds it.
    return error


def caused_by(error, cause):
    error.__cause__ = cause
    return error


ERRORS = [
    (from_gcsfs(400), ConfigError),
    (from_gcsfs(401), PermissionError),
    (from_gcsfs(403), PermissionError),
    (from_gcsfs(404), FileNotFoundError),
    (from_gcsfs(412), FileExistsError),
    *((from_gcsfs(status), RETRIED) for status in (429, 502, 503)),
    (google.DefaultCredentialsError("None were found."), PermissionError),
    (google.RefreshError("invalid_grant"), PermissionError),
    (google.RefreshError("server_error", retryable=True), RETRIED),
    (caused_by(google.RefreshError(), google.TransportError()), RETRIED),
    (from_azure(400, "InvalidUri"), ConfigError),
    (from_azure(403, "AuthorizationPermissionMismatch"), PermissionError),
    (from_azure(404, "BlobNotFound", azure.ResourceNotFoundError), FileNotFoundError),
    (caused_by(FileNotFoundError(), from_azure(404, "ContainerNotFound")), MissingBucketError),
    (from_azure(409, "BlobAlreadyExists", azure.ResourceExistsError), FileExistsError),
    (from_azure(412, "ConditionNotMet", azure.ResourceModifiedError), RETRIED),
    (from_azure(503, "ServerBusy"), RETRIED),
    (caused_by(RuntimeError("Failed to upload block"), from_azure(403, "")), PermissionError),
    (azure.ClientAuthenticationError("No token."), PermissionError),
    (azure.ServiceRequestError("No route."), RETRIED),
    (boto.UnauthorizedSSOTokenError(), PermissionError),
    (boto.SSOTokenLoadError(error_msg="It does not exist."), PermissionError),
    (boto.TokenRetrievalError(provider="sso", error_msg="It has expired."), PermissionError),
    (OfflineModeIsEnabled("Offline."), ConfigError),
]


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setenv("TORCHDATA_KIT_RETRY_SECONDS", "0")


@pytest.mark.parametrize(("error", "kind"), ERRORS, ids=[type(e).__name__ for e, _ in ERRORS])
def test_an_error_has_the_right_type_and_only_an_outage_is_retried(error, kind):
    def fail(*_):
        raise error

    with pytest.raises(kind, match="memory://file"):
        request(Location.of("memory://file"), fail)


def test_no_read_from_google_passes_the_end_of_the_file(monkeypatch):
    stops = []

    def answer(request):
        if "alt=media" not in request.path:
            about = {"kind": "storage#object", "name": "file", "size": len(DATA)}
            return 200, {}, json.dumps(about).encode()
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"]).groups()
        stops.append(int(last) + 1 if last else len(DATA))
        return (206, {}, DATA[int(first) : stops[-1]]) if int(first) < len(DATA) else (416, {}, b"")

    monkeypatch.setattr(reading, "CHUNK_BYTES", 100)
    with servers.web(answer) as url:
        # The plain class, since the default one also asks Google about the bucket, over gRPC.
        client = GCSFileSystem(project="none", token="anon", endpoint_url=url)
        monkeypatch.setattr(Location, "_connect", lambda *_: client)
        file = Location.of("gs://bucket/file")
        assert read(file) == read(file, None) == b"".join(read_chunks(file)) == DATA
        assert read_up_to(file, 200, 1000) == read_ranges([(file, 200, 250)])[0] == DATA[200:]
        assert read_up_to(file, 300, 1000) == b""
    assert max(stops) == len(DATA)


@pytest.fixture
def hub(tmp_path, pytestconfig):
    """A stand-in for the Hub, whose ``run(name)`` runs a function of hub_client.py against it."""

    def run(name):
        command = [sys.executable, "-c", f"from tests.storage.hub_client import {name}; {name}()"]
        environment = {**os.environ, **hub.environment(tmp_path)}
        subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, check=True)

    with Hub() as hub:
        hub.commit("me/data", "main", {"refused": b"data"})
        hub.intercept = lambda _, path: 403 if path.endswith("/refused") else None
        hub.run = run
        yield hub


def test_a_large_file_is_published_to_the_hub_whole_or_not_at_all(hub):
    hub.run("publish_one_large_file_and_half_of_another")
    assert hub.commits[hub.branches["me/data"]["main"]] == {"refused": b"data", "large": DATA}


def test_a_missing_private_or_gated_repository_fails_at_once(hub):
    hub.run("be_refused")
