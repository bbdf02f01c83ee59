"""S3 servers, a web server and a Dask cluster on loopback, for the tests and the benchmarks."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

DUMMY_LOGIN = {
    "AWS_ACCESS_KEY_ID": "dummy-key-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
WEED = "TORCHDATA_KIT_WEED"
_WEED_PARTS = ("master", "volume", "filer", "s3")
_WEED_FLAGS = (
    "-ip=127.0.0.1",
    "-ip.bind=127.0.0.1",
    "-master.telemetry=false",
    "-master.peers=none",
    "-master.volumeSizeLimitMB=256",
    "-volume.max=100",
    "-s3.port.iceberg=0",
)


def free_port():
    return free_ports(1)[0]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


def s3():
    """Run SeaweedFS if TORCHDATA_KIT_WEED names its binary, or else moto, and give its endpoint."""
    return seaweedfs(binary) if (binary := os.environ.get(WEED)) else moto()


@contextlib.contextmanager
def moto():
    """Run moto, and give its endpoint."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with _serve(command, lambda: _connect(port)):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def seaweedfs(binary):
    """Run SeaweedFS, a real S3 server, on a temporary folder, and give its endpoint."""
    with seaweedfs_starter(binary) as start, start() as endpoint:
        yield endpoint


@contextlib.contextmanager
def seaweedfs_starter(binary):
    """Gives ``start``. Each ``with start() as endpoint`` has the same files and ports."""
    names = [f"{part}.port{kind}" for part in _WEED_PARTS for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))

    endpoint = f"http://127.0.0.1:{ports['s3.port']}"

    def stores_a_file():
        _connect(ports["s3.port"])
        client = filesystem(endpoint)
        client.makedirs("ready", exist_ok=True)
        client.pipe_file("ready/file", bytes(1 << 16))

    @contextlib.contextmanager
    def start():
        command = [binary, "server", "-s3", f"-dir={folder}", *_WEED_FLAGS]
        command += [f"-{name}={port}" for name, port in ports.items()]
        command += [f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3")]
        try:
            # It takes the keys in its environment for its own, and checks every signature.
            with _serve(command, stores_a_file, env={**os.environ, **DUMMY_LOGIN}):
                yield endpoint
        finally:
            for part in _WEED_PARTS:  # No flag moves these.
                port = ports[f"{part}.port.grpc"]
                Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)

    with tempfile.TemporaryDirectory() as folder:
        yield start


@contextlib.contextmanager
def web(answer):
    """Run a web server on a thread, and give its URL.

    ``answer(request)`` returns a status, a dict of headers and a body. A header that is ``None``
    is left out.
    """

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            status, headers, body = answer(self)
            self.send_response_only(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_PUT = respond

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def dask_cluster(workers=2, **environment):
    """Run single-threaded Dask worker processes, and give their client."""
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    # Even without a dashboard, the scheduler serves HTTP, by default on a fixed port.
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=workers, env=environment, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def use_endpoint(endpoint):
    """Point this process, and those it starts, at a loopback server."""
    for name in list(os.environ):  # Profiles, tokens and other endpoints would take precedence.
        if name.startswith(("AWS_", "FSSPEC_S3")):
            del os.environ[name]
    os.environ.update(DUMMY_LOGIN, AWS_ENDPOINT_URL=endpoint)


def new_bucket():
    """Create a bucket on the server in use, and give its URL."""
    name = f"bucket-{uuid.uuid4().hex[:12]}"
    client = filesystem(os.environ["AWS_ENDPOINT_URL"])
    client.mkdir(name)
    # SeaweedFS makes a bucket's volumes at its first write, and none in its first 15 seconds.
    client.pipe_file(f"{name}/first", bytes(1 << 16))
    client.rm_file(f"{name}/first")
    return f"s3://{name}"


def filesystem(endpoint):
    """An s3fs client with the dummy login."""
    import s3fs

    key, secret = DUMMY_LOGIN["AWS_ACCESS_KEY_ID"], DUMMY_LOGIN["AWS_SECRET_ACCESS_KEY"]
    return s3fs.S3FileSystem(
        key=key, secret=secret, endpoint_url=endpoint, skip_instance_cache=True
    )


def _connect(port):
    socket.create_connection(("127.0.0.1", port), 1).close()


@contextlib.contextmanager
def _serve(command, probe, seconds=90, **options):
    """Run a server, from when ``probe`` stops raising ``OSError`` until the block ends."""
    deadline = time.monotonic() + seconds
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, **options) as server,
    ):
        try:
            while True:
                with contextlib.suppress(OSError):
                    probe()
                    break
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    ending = log.read()[-2000:].decode(errors="replace")
                    raise RuntimeError(f"{command} did not start:\n{ending}")
                time.sleep(0.1)
            yield
        finally:
            server.kill()
