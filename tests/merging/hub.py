"""A stand-in for the Hugging Face Hub on loopback, with just what the real clients ask of it."""

import base64
import contextlib
import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq


class Hub(ThreadingHTTPServer):
    """``with Hub() as hub``. Set ``hub.environment(folder)`` before importing the clients."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.branches = {}  # repository -> branch -> commit
        self.commits = {}  # commit -> path -> bytes
        self.blobs = {}  # what was uploaded through LFS
        self.intercept = lambda method, path: None  # may return a status to fail with

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def environment(self, home):
        """Variables that keep the clients on this server, and their files in ``home``."""
        return {
            "HF_ENDPOINT": self.endpoint,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": f"{home}/hub",
            "HF_DATASETS_CACHE": f"{home}/datasets",
            "HF_TOKEN": "dummy-token",
            "HF_HUB_OFFLINE": "0",
            "HF_DATASETS_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "NO_PROXY": "127.0.0.1",
        }

    def commit(self, repository, branch, files):
        """Point a branch at a new commit that holds these files."""
        commit = hashlib.sha1(repr((repository, branch, files)).encode()).hexdigest()
        self.commits[commit] = files
        self.branches.setdefault(repository, {})[branch] = commit
        return commit

    def add_rows(self, repository, branch, columns, split="train", files=()):
        """Push a table as a branch, as a generation job does."""
        if repository not in self.branches:
            self.commit(repository, "main", {".gitattributes": b"*.parquet filter=lfs\n"})
        parquet = io.BytesIO()
        pq.write_table(pa.table(columns), parquet)
        data = {f"data/{split}-00000-of-00001.parquet": parquet.getvalue()}
        return self.commit(repository, branch, {**data, **dict(files)})


class _Handler(BaseHTTPRequestHandler):
    def respond(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, _, query = self.path.partition("?")
        self.extra = {}
        status = self.server.intercept(self.command, unquote(path))
        try:
            answer = {"error": "injected"} if status else self.route(unquote(path), query, body)
        except KeyError as missing:
            status, answer = 404, {"error": f"{missing} was not found"}
        data = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(status or 200)
        for name, value in {**self.extra, "Content-Length": len(data)}.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(b"" if self.command == "HEAD" else data)

    do_GET = do_HEAD = do_POST = do_PUT = respond

    def route(self, path, query, body):
        hub = self.server
        if path == "/api/validate-yaml":
            return {}
        if path.startswith("/lfs/"):
            hub.blobs[path.removeprefix("/lfs/")] = body
            return {}
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            for each in objects:
                each["actions"] = {"upload": {"href": f"{hub.endpoint}/lfs/{each['oid']}"}}
            return {"transfer": "basic", "objects": objects}

        parts = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)/?([^/]*)/?([^/]*)/?(.*)", path)
        repository, action, revision, name = parts.groups() if parts else (path, "", "", "")
        branches = self.find(hub.branches, repository, "RepoNotFound")
        commit = branches.get(revision or "main", revision)
        files = self.find(hub.commits, commit, "RevisionNotFound")
        self.extra["X-Repo-Commit"] = commit
        if action == "refs":
            refs = [
                {"name": name, "ref": f"refs/heads/{name}", "targetCommit": target}
                for name, target in sorted(branches.items())
            ]
            return {"branches": refs, "tags": [], "converts": []}
        if action == "resolve":
            data = self.find(files, name, "EntryNotFound")
            self.extra["ETag"] = hashlib.sha256(data).hexdigest()
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            return data[int(span[1]) : int(span[2]) + 1] if span else data
        if action == "tree":
            tree = _tree(files)
            self.find({"": None, **tree}, name, "EntryNotFound")
            below = rf"{re.escape(name + '/') if name else ''}"
            below += ".+" if "recursive=true" in query.lower() else "[^/]+"
            return [entry for each, entry in tree.items() if re.fullmatch(below, each)]
        if action == "paths-info":
            return [entry for each, entry in _tree(files).items() if each in unquote(body)]
        if action == "preupload":
            asked = json.loads(body)["files"]
            for each in asked:
                mode = "lfs" if each["path"].endswith(".parquet") else "regular"
                each.update(uploadMode=mode, shouldIgnore=False)
            return {"files": asked}
        if action == "commit":
            commit = hub.commit(repository, revision, self.changed(dict(files), body))
            url = f"{hub.endpoint}/datasets/{repository}/commit/{commit}"
            return {"commitOid": commit, "commitUrl": url}
        return {"id": repository, "sha": commit, "siblings": [{"rfilename": f} for f in files]}

    def changed(self, files, body):
        for operation in map(json.loads, body.splitlines()):
            kind, value = operation["key"], operation["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        return files

    def find(self, things, key, error_code):
        if key not in things:
            self.extra["X-Error-Code"] = error_code
        return things[key]

    def log_message(self, *_):
        pass


def _tree(files):
    tree = {}
    for path, data in files.items():
        oid = hashlib.sha1(data).hexdigest()
        tree[path] = {"type": "file", "path": path, "size": len(data), "oid": oid}
        while path := path.rpartition("/")[0]:
            tree[path] = {"type": "directory", "path": path, "oid": oid}
    return tree
