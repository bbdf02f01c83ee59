import uuid

import pytest
from hypothesis import HealthCheck, settings

from tests.support import servers
from tests.support.proxy import Proxy

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Whatever the developer's own settings are, no test can reach beyond loopback.
servers.use_endpoint(f"http://127.0.0.1:{servers.free_port()}")


@pytest.fixture(scope="session")
def s3_endpoint():
    """moto, or SeaweedFS if TORCHDATA_KIT_WEED names its binary."""
    with servers.s3() as endpoint:
        servers.use_endpoint(endpoint)
        yield endpoint


@pytest.fixture(scope="session")
def bucket(s3_endpoint):
    return servers.new_bucket()


@pytest.fixture
def s3_folder(bucket):
    """The URL of an empty folder on S3."""
    return f"{bucket}/{uuid.uuid4().hex}"


@pytest.fixture(params=["local", "memory", pytest.param("s3", marks=pytest.mark.s3)])
def folder(request, tmp_path):
    """The path or URL of an empty folder, on each kind of storage in turn."""
    if request.param == "s3":
        return request.getfixturevalue("s3_folder")
    return str(tmp_path / "folder") if request.param == "local" else f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def proxy(s3_endpoint, bucket, monkeypatch):
    """A Proxy that this test's S3 requests pass through, and those of processes it starts."""
    with Proxy(s3_endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture(scope="module")
def dask_client(s3_endpoint):
    """A client of two real worker processes, which talk straight to the S3 server.

    Its scheduler logs and allocates in this process, so it ends with the module that needs it.
    """
    with servers.dask_cluster(AWS_ENDPOINT_URL=s3_endpoint) as client:
        yield client


@pytest.fixture
def caplog(caplog):
    """pytest's own, without what event loops in other threads log at times of their choosing."""

    def is_the_tests(record):
        return record.name.partition(".")[0] not in ("asyncio", "distributed", "tornado")

    caplog.handler.addFilter(is_the_tests)
    yield caplog
    caplog.handler.removeFilter(is_the_tests)


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "s3_endpoint" in item.fixturenames:
            item.add_marker(pytest.mark.s3)
        if item.get_closest_marker("s3") or item.path.parent.name == "cluster":
            item.add_marker(pytest.mark.slow)
