"""Downloads, by the real hub client from a stand-in on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from mistral_serve import Settings, SetupError
from mistral_serve.settings import DEFAULT_MODEL
from mistral_serve.weights.checkpoint import PINNED_REVISIONS, find_checkpoint

COMMIT = PINNED_REVISIONS[DEFAULT_MODEL]
SMALL = {"config.json", "tekken.json", "SYSTEM_PROMPT.txt", "model.safetensors.index.json"}
SHARDS = {"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"}
FILES = SMALL | SHARDS | {"consolidated.safetensors", "README.md", "onnx/config.json"}


class GatedHub(BaseHTTPRequestHandler):
    """Like the real hub, it lists a gated model's files to anyone and serves them only for a token."""

    def do_GET(self):
        if DEFAULT_MODEL not in self.path:
            return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if COMMIT not in self.path:
            return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if "/tree/" in self.path:
            tree = [{"type": "file", "path": name, "size": len(name), "oid": self.digest(name)} for name in FILES]
            return self.answer(200, json.dumps(tree).encode())
        if self.path.startswith("/api/"):
            info = {"id": DEFAULT_MODEL, "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            return self.answer(200, json.dumps(info).encode())
        if self.headers["Authorization"] != "Bearer hf_right":
            return self.answer(403 if self.headers["Authorization"] else 401, b"{}", {"X-Error-Code": "GatedRepo"})
        name = self.path.partition(f"{COMMIT}/")[2]
        self.answer(200, name.encode(), {"ETag": f'"{self.digest(name)}"', "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def digest(self, name):
        return hashlib.sha1(name.encode()).hexdigest()

    def answer(self, status, body, headers=()):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), GatedHub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield
        server.shutdown()


def files_of(checkpoint):
    return {str(path.relative_to(checkpoint.folder)) for path in checkpoint.folder.rglob("*")}


def test_only_the_needed_files_of_the_pinned_revision_are_downloaded(monkeypatch):
    assert files_of(find_checkpoint(Settings(hf_token="hf_right"), weights=False)) == SMALL
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    checkpoint = find_checkpoint(Settings(), weights=True)
    assert (files_of(checkpoint), checkpoint.revision) == (SMALL | SHARDS, COMMIT)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"HTTP 401.*Accept its terms.*HF_TOKEN"),
        ({"hf_token": "hf_wrong"}, r"HTTP 403.*Accept its terms"),
        ({"revision": "v9"}, "has no revision v9"),
        ({"model": "nobody/nothing"}, "no such model"),
        ({"model": "not a name"}, "neither a folder nor a hub id"),
        ({"model": "./missing"}, "no folder ./missing"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(settings, message):
    with pytest.raises(SetupError, match=message):
        find_checkpoint(Settings(**settings), weights=False)


def test_a_folder_that_is_no_model_says_what_it_lacks(tmp_path):
    with pytest.raises(SetupError, match=r"no config\.json"):
        find_checkpoint(Settings(model=str(tmp_path)), weights=False)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(SetupError, match="safetensors"):
        find_checkpoint(Settings(model=str(tmp_path)), weights=True)
