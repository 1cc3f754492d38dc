"""A Hugging Face Hub on loopback, with one repository."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

NAME = "someone/tiny"
ADVICE = "Access to this model is restricted. Ask its authors for it."


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.requests = []
        # The files that were sent whole.
        self.sent = []
        self.failing = set()
        self.gated = False

    def push(self, folder, changes=None):
        """Moves main to a commit of the folder's files. A change to None leaves the file out."""
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()} | (changes or {})
        self.main = hashlib.sha1(f"{self.url} {len(self.commits)}".encode()).hexdigest()
        self.commits[self.main] = {name: content for name, content in files.items() if content is not None}
        return self.main


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        route = re.fullmatch(rf"(?:/api/models)?/{NAME}(?:/(\w+)/(\w+)/?(.*))?", path)
        if route is None:
            return self.refuse(404, "RepoNotFound")
        kind, revision, name = route.groups()
        commit = hub.main if revision in (None, "main") else revision
        if commit not in hub.commits:
            return self.refuse(404, "RevisionNotFound")
        files = hub.commits[commit]
        if kind == "resolve":
            return self.send_file(commit, name, files.get(name))
        if kind == "tree":
            below = {file: content for file, content in files.items() if file.startswith(name)}
            answer = [{"type": "file", "path": f, "size": len(c), "oid": _tag(c)} for f, c in below.items()]
        else:
            answer = {"id": NAME, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        return self.answer(200, json.dumps(answer).encode(), {})

    do_HEAD = do_GET

    def send_file(self, commit, name, content):
        if self.server.gated:
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo", "X-Error-Message": ADVICE})
        if name in self.server.failing:
            return self.refuse(400, "Unknown")  # The client would wait and try again after a 500.
        if content is None:
            return self.answer(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"ETag": f'"{_tag(content)}"', "X-Repo-Commit": commit}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.answer(206, content[int(part[1]) : int(part[2]) + 1], headers)
        if self.command == "GET":
            self.server.sent.append(name)
        return self.answer(200, content, headers)

    def refuse(self, status, code):
        self.answer(status, b"", {"X-Error-Code": code})

    def answer(self, status, body, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _tag(content):
    return hashlib.sha1(content).hexdigest()
