"""A stand-in for the hub on loopback, which the real client talks to. It can fail in the ways that a hub does."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_right"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.files, self.branches, self.gated = {}, {}, set()
        self.fault = lambda request: False  # true if it has dealt with the request
        self.requests = []
        self.closing = threading.Event()

    def publish(self, name, files, branch="main", commit=None, gated=False):
        """`files` is a folder, or bytes by name. Returns the commit."""
        if not isinstance(files, dict):
            files = {path.name: path.read_bytes() for path in files.iterdir()}
        commit = commit or _digest(repr(files).encode())
        self.files[name, commit], self.branches[name, branch] = files, commit
        self.gated |= {name} if gated else set()
        return commit


def _digest(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    """Like the real hub, it lists a gated model's files to anyone and serves them only for a token."""

    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        if hub.fault(self):
            return None
        owner, model, *rest = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/", 5)[1:]
        name, (verb, revision, *file) = f"{owner}/{model}", rest or ("revision", "main")
        commit = hub.branches.get((name, revision), revision)
        if (name, commit) not in hub.files:
            known = any(name == other for other, _ in hub.files)
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound" if known else "RepoNotFound"})
        files = hub.files[name, commit]
        if verb == "revision":
            return self.answer(200, json.dumps({"id": name, "sha": commit}).encode())
        if verb == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": _digest(data)} for path, data in files.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if name in hub.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(403 if self.headers["Authorization"] else 401, b"{}", {"X-Error-Code": "GatedRepo"})
        return self.answer(200, files[file[0]], {"ETag": f'"{_digest(files[file[0]])}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=()):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        with contextlib.suppress(ConnectionError):  # the client may have given up
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)
        return True

    def log_message(self, *arguments):
        pass


PAGE = b"<html>Sign in to the guest network</html>"
FAULTS = {
    "an outage": lambda request: request.answer(503, PAGE),
    "a rate limit": lambda request: request.answer(429, b"{}"),
    "a bad request": lambda request: request.answer(400, b"{}"),
    "a dropped connection": lambda request: True,
    "silence": lambda request: request.server.closing.wait(60),
    "a proxy's page": lambda request: request.answer(200, PAGE),
    "an empty object": lambda request: request.answer(200, b"{}"),
    "a list of the wrong things": lambda request: request.answer(200, b'[{"type": "file"}, 3]'),
    "half a body": lambda request: request.answer(200, b'{"id', {"Content-Length": 99}),
    "a false encoding": lambda request: request.answer(200, PAGE, {"Content-Encoding": "gzip"}),
    "a circle of redirects": lambda request: request.answer(302, b"", {"Location": request.path}),
}
