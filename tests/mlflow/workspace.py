"""A loopback stand-in for a Databricks workspace: Unity Catalog, and endpoints that run what was uploaded."""

import contextlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml
from mlflow.exceptions import MlflowException

from tests.mlflow.support import invoke, loaded

TOKEN = "a-token-of-the-tests"
UC, SE = "/api/2.0/mlflow/unity-catalog", "/api/2.0/serving-endpoints"
SDK_UPLOADS = "is-databricks-sdk-models-artifact-repository-enabled"


class Refusal(Exception):
    pass


class Workspace:
    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        self.calls = []  # (method, path)
        self.versions = {}  # a registered model's latest
        self.configs = {}  # each endpoint's, as it was last sent
        self.answer_seconds = 0  # that a query takes, at the least
        self.progress = []  # the (config_update, message) that the next looks at a changing endpoint get
        self._changing, self._models = False, {}

    @property
    def entities(self):
        return {name: config["served_entities"][0] for name, config in self.configs.items()}

    def answer(self, method, path, data):
        self.calls.append((method, path))
        for pattern, route in {
            f"POST {UC}/registered-models/create": self._create_model,
            f"POST {UC}/model-versions/create": self._create_version,
            f"POST {UC}/model-versions/finalize": lambda body: self._version(body["name"]),
            f"GET {UC}/registered-models:{SDK_UPLOADS}": lambda body: {SDK_UPLOADS.replace("-", "_"): True},
            "PUT /api/2.0/fs/files/Models/(.+)": self._upload,
            f"POST {SE}": lambda body: self._configure(body["config"], body["name"]),
            f"PUT {SE}/([^/]+)/config": self._configure,
            f"GET {SE}/([^/]+)": self._describe,
            "POST /serving-endpoints/([^/]+)/invocations": self._invoke,
        }.items():
            if match := re.fullmatch(pattern, f"{method} {path}"):
                return route(data if route == self._upload else json.loads(data or "{}"), *match.groups())
        raise Refusal(404, "ENDPOINT_NOT_FOUND", f"no route {path}")

    def _create_model(self, body):
        name = body["name"].lower()
        if not name.startswith("main."):
            raise Refusal(404, "CATALOG_DOES_NOT_EXIST", "Catalog does not exist.")
        if name in self.versions:
            raise Refusal(400, "RESOURCE_ALREADY_EXISTS", "Model already exists.")
        self.versions[name] = 0
        return {"registered_model": {"name": name}}

    def _create_version(self, body):
        self.versions[body["name"].lower()] += 1
        return self._version(body["name"])

    def _version(self, name):
        version = str(self.versions[name.lower()])
        return {"model_version": {"name": name.lower(), "version": version, "status": "READY"}}

    def _upload(self, data, path):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        return {}

    def _files(self, entity):
        return self.folder.joinpath(*entity["entity_name"].lower().split("."), entity["entity_version"])

    def _configure(self, config, name):
        (entity,) = config["served_entities"]
        if not self._files(entity).is_dir():
            raise Refusal(404, "RESOURCE_DOES_NOT_EXIST", "Model version does not exist.")
        self.configs[name], self._changing = config, True  # whole, so what is not sent again is lost
        return {"name": name}

    def _describe(self, body, name):
        if name not in self.entities:
            raise Refusal(404, "RESOURCE_DOES_NOT_EXIST", "Endpoint does not exist.")
        if self._changing and self.progress:
            update, message = self.progress.pop(0)
            pending = {"served_entities": [self.entities[name] | {"state": {"deployment_state_message": message}}]}
            return {"name": name, "state": {"ready": "NOT_READY", "config_update": update}, "pending_config": pending}
        self._changing = False
        state = {"ready": "READY", "config_update": "NOT_UPDATING"}
        return {"name": name, "state": state, "config": self.configs[name], "task": self._task(self.entities[name])}

    def _task(self, entity):
        if "entity_name" in entity and (file := self._files(entity) / "MLmodel").exists():
            return (yaml.safe_load(file.read_text()).get("metadata") or {}).get("task")
        return None

    def _invoke(self, body, name):
        time.sleep(self.answer_seconds)
        files = self._files(self.entities[name])
        if files not in self._models:
            self._models[files] = self.cleanup.enter_context(loaded(files))
        try:
            return invoke(self._models[files], body)
        except MlflowException as error:
            raise Refusal(error.get_http_status_code(), error.error_code, error.message) from None


class Handler(BaseHTTPRequestHandler):
    def respond(self):
        data, path = self.rfile.read(int(self.headers.get("Content-Length", 0))), unquote(urlsplit(self.path).path)
        try:
            if self.headers["Authorization"] != f"Bearer {TOKEN}" and not path.startswith("/.well-known"):
                raise Refusal(403, "PERMISSION_DENIED", "Invalid access token.")
            status, answer = 200, self.server.workspace.answer(self.command, path, data)
        except Refusal as refusal:
            status, code, message = refusal.args
            answer = {"error_code": code, "message": message}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        with contextlib.suppress(ConnectionError):  # a client may have given up
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = do_PUT = respond

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def standing_in(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, contextlib.ExitStack() as cleanup:
        server.workspace = Workspace(folder, cleanup)
        server.workspace.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        cleanup.callback(server.shutdown)
        yield server.workspace
