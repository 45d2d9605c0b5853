"""As much of the Hugging Face hub's HTTP interface as pushing and downloading use."""

import hashlib
import json
import re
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


@contextmanager
def running_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.url = {}, f"http://127.0.0.1:{server.server_port}"
        server.history = {}
        server.refusal = None  # the status and message with which to answer every change
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
