"""As much of the Hugging Face hub's HTTP interface as pushing and downloading use."""

import hashlib
import json
import re
import socket
from base64 import b64decode
from contextlib import contextmanager
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit


def commit_of(repo):
    return hashlib.sha1(repr(sorted(repo.files.items()) if repo else None).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, content, status=200, error_code=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("X-Repo-Commit", commit_of(self.place()[1]))
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.send_header("ETag", f'"{hashlib.sha1(data).hexdigest()}"')
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data)

    def place(self):
        found = re.fullmatch(
            r"(?:/api/\w+)?/(\w+/[\w-]+)/?(\w*)(?:/(\w+)/?(.*))?", urlsplit(self.path).path
        )
        if not found:
            return [None] * 4
        name, action, revision, path = found.groups()
        if repo := self.server.repos.get(name):
            self.server.history[name, commit_of(repo)] = deepcopy(repo)
        return name, self.server.history.get((name, revision), repo), action, path

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.server.refusal:
            return self.reply({"error": self.server.refusal[1]}, self.server.refusal[0])
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked['organization']}/{asked['name']}"
            private = asked.get("private") or asked.get("visibility") == "private"
            self.server.repos.setdefault(name, SimpleNamespace(private=private, files={}))
            return self.reply(
                {"url": f"{self.server.url}/{'spaces/' * (asked.get('type') == 'space')}{name}"}
            )
        name, repo, action, _ = self.place()
        if action == "preupload":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(
                {"files": [{"path": f["path"]} | plain for f in json.loads(body)["files"]]}
            )
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "deletedFile":
                del repo.files[line["value"]["path"]]
            if line["key"] == "file":
                repo.files[line["value"]["path"]] = b64decode(line["value"]["content"])
        commit = commit_of(repo)
        return self.reply(
            {"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit}
        )

    def do_GET(self):
        name, repo, action, path = self.place()
        if repo is None:
            return self.reply({"error": "not found"}, 404, "RepoNotFound")
        if action == "resolve" and getattr(repo, "gated", False):
            return self.reply({"error": "restricted"}, 401, "GatedRepo")
        if action == "resolve" and unquote(path) not in repo.files:
            return self.reply({"error": "not found"}, 404, "EntryNotFound")
        if action == "resolve":
            return self.reply(repo.files[unquote(path)])
        if action == "tree":
            return self.reply(
                [
                    {
                        "type": "file",
                        "path": path,
                        "size": len(data),
                        "oid": hashlib.sha1(data).hexdigest(),
                    }
                    for path, data in repo.files.items()
                ]
            )
        siblings = [{"rfilename": path} for path in repo.files]
        return self.reply(
            {"id": name, "sha": commit_of(repo), "private": repo.private, "siblings": siblings}
        )

    do_HEAD = do_GET


class DatasetHandler(Handler):
    """What `datasets` asks for when it streams."""

    def do_GET(self):
        self.path = re.sub("^/datasets", "", self.path)
        return super().do_GET()

    do_HEAD = do_GET

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.reply([])

    def reply(self, content, status=200, error_code=None):
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            content, status = content[int(wanted[1]) : int(wanted[2]) + 1], 206
        super().reply(content, status, error_code)


@contextmanager
def running_hub(handler=Handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.repos, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        server.history = {}
        server.refusal = None  # the status and message with which to answer every change
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@contextmanager
def serving_datasets(monkeypatch, cache, repos, handler=DatasetHandler):
    """The real `datasets` and hub client find the files of `repos`, and nothing else."""
    import datasets
    import huggingface_hub

    def connect(address, *arguments, real=socket.create_connection, **keys):
        assert address == server.server_address
        return real(address, *arguments, **keys)

    with running_hub(handler) as server:
        for name, files in repos.items():
            server.repos[name] = SimpleNamespace(private=False, files={"README.md": b""} | files)
        real = huggingface_hub.constants.ENDPOINT
        for module in (datasets.config, huggingface_hub.constants):  # each has several copies
            for name, value in list(vars(module).items()):
                if isinstance(value, str) and value.startswith(real):
                    monkeypatch.setattr(module, name, value.replace(real, server.url))
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(socket, "create_connection", connect)
        yield server
