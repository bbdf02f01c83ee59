"""A loopback proxy in front of the S3 server: it adds latency, records requests, and fails."""

import contextlib
import http.client
import math
import re
import socket
import socketserver
import threading
import time
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from tests.support import servers

_CODES = {403: "InvalidAccessKeyId", 409: "ConditionalRequestConflict", 503: "SlowDown"}
_OWN_HEADERS = ("connection", "content-length", "expect", "keep-alive", "transfer-encoding")


class Request(NamedTuple):
    method: str
    path: str  # /bucket/key, decoded
    range: str | None  # such as "bytes=0-99"
    query: str
    key_id: str = ""  # the access key that signed it


class Proxy:
    """``with Proxy(endpoint) as proxy``, then point clients at ``proxy.endpoint``.

    ``latency`` is the seconds added to each request, and ``requests`` lists every one that
    arrived. It runs on threads of this process, and serves other processes too. With ``tls``, a
    server's ``SSLContext``, it speaks HTTPS.
    """

    def __init__(self, upstream, latency=0.0, tls=None):
        self.latency = latency
        self._tls = tls
        self.requests = []
        self._upstream = urlsplit(upstream).netloc
        self._faults = []
        self._lock = threading.Lock()
        self._connections = set()
        self._server = None
        self._port = 0

    def __enter__(self):
        self.up()
        return self

    def __exit__(self, *_):
        self.down()

    @property
    def endpoint(self):
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self._port}"

    def fail(self, fault, times=1, when=lambda request: True, message="Injected.", code=None):
        """Spoil the next ``times`` requests (``math.inf`` for all) that ``when`` accepts.

        ``fault`` is a status such as 500, 503 or 403, which the server never sees; "abandon" (the
        server gets an upload's headers, and then the sender is gone); or, once the server has
        done its work, "cut" (half of the body), "flip" (one bit of the body changed) or "drop"
        (no answer at all). ``code`` is S3's name for the error, where the usual one will not do.
        """
        code = code or _CODES.get(fault, "InternalError")
        error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
        with self._lock:
            self._faults.append({"fault": fault, "times": times, "when": when, "error": error})

    def allow_only_get_object(self):
        """Answer as Amazon does to a login that has ``s3:GetObject`` and no other right."""

        def is_denied(request):
            if request.method not in ("GET", "HEAD") or request.query:
                return True
            return request.path.count("/") < 2 or not self._has_object(request.path)

        self.fail(403, math.inf, is_denied, "Access Denied", code="AccessDenied")

    def heal(self):
        """Forget the faults that have not happened yet."""
        with self._lock:
            self._faults.clear()

    def down(self):
        """Break every connection, and refuse new ones."""
        server, self._server = self._server, None
        if server:
            server.shutdown()
            # Unlike close, shutdown also acts on the copies that forked children hold.
            for connection in (server.socket, *self._connections.copy()):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            server.server_close()

    def up(self):
        """Listen, on the same port as before."""
        self._server = _Server(("127.0.0.1", self._port), _Handler)
        self._server.proxy = self
        if self._tls:
            self._server.socket = self._tls.wrap_socket(self._server.socket, server_side=True)
        self._port = self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def _has_object(self, path):
        return servers.filesystem(f"http://{self._upstream}").isfile(path.lstrip("/"))

    def _arrive(self, request):
        with self._lock:
            self.requests.append(request)
            for rule in self._faults:
                if rule["times"] > 0 and rule["when"](request):
                    rule["times"] -= 1
                    return rule["fault"], rule["error"]
        return None, None


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 256

    def process_request(self, request, address):
        self.proxy._connections.add(request)
        super().process_request(request, address)

    def close_request(self, request):
        self.proxy._connections.discard(request)
        super().close_request(request)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = http.client.HTTPConnection(self.server.proxy._upstream)
        with contextlib.closing(self.upstream), contextlib.suppress(OSError):
            super().handle()

    def relay(self):
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if len(body) < length:  # The client was killed.
            raise ConnectionResetError
        path, _, query = self.path.partition("?")
        key_id = "".join(re.findall("Credential=([^/]*)", self.headers.get("Authorization", "")))
        request = Request(self.command, unquote(path), self.headers.get("Range"), query, key_id)
        fault, error = self.server.proxy._arrive(request)
        time.sleep(self.server.proxy.latency)
        if isinstance(fault, int):
            self.answer(fault, [], len(error), error)
            return

        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        if fault == "abandon":
            self.upstream.request(self.command, self.path, b"", headers)
            self.upstream.sock.shutdown(socket.SHUT_WR)
            self.upstream.getresponse().read()
            raise ConnectionResetError
        self.upstream.request(self.command, self.path, body, headers)
        response = self.upstream.getresponse()
        data = response.read()
        length = response.getheader("Content-Length", len(data))
        if fault in ("cut", "drop"):
            self.close_connection = True
            data = data[: len(data) // 2]
        elif fault == "flip" and data:
            data = data[:-1] + bytes([data[-1] ^ 1])
        if fault != "drop":
            self.answer(response.status, response.getheaders(), length, data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def answer(self, status, headers, length, data):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in _OWN_HEADERS:
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass
