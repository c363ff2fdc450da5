"""Inferless's API and the Hugging Face hub on loopback, for as long as one command runs.

    python standin.py FOLDER COMMAND...

The CLI's hosts are constants, so this is an HTTPS proxy that answers every tunnel itself and forwards nothing. What
it knows and what it is sent stay in FOLDER between commands. Its replies are those that the CLI's source expects;
the real service was never asked.
"""

import base64
import functools
import hashlib
import io
import json
import os
import re
import ssl
import subprocess
import sys
import tempfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TELEMETRY_HOSTS = ("us.i.posthog.com", "app.glitchtip.com")
MACHINE_VARIABLES = ("HF_ENDPOINT", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")
CLI_VERSION = "2.0.22"
GPUS = ("A100", "A10", "T4")
REGIONS = {"region-1": "AZURE", "region-2": "AWS"}
COMMIT = "c0ffee" + "0" * 34
ACCESS_TOKEN = ".".join(
    base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=")
    for part in ({"alg": "HS256", "typ": "JWT"}, {"exp": 2**33, "user": "x" * 200}, "the signature")
)


class Refusal(Exception):
    """An HTTP status, and the reason."""


class Platform:
    """Inferless's side. Imports, models and runtimes have ids of their own, so that mixing them up fails."""

    def __init__(self, folder):
        self.folder = folder
        self.state = json.loads((folder / "state.json").read_text())

    def save(self):
        (self.folder / "state.json").write_text(json.dumps(self.state))

    def details(self, route, body):
        imports, runtimes = self.state["imports"], self.state["runtimes"]
        if route == self.state["refuse"]:
            raise Refusal(400, f"not today, bearer of {ACCESS_TOKEN}")
        match route.split("/"):
            case ["cli-tokens", "exchange"]:
                return {"access": ACCESS_TOKEN, "refresh": ACCESS_TOKEN, "user": {"id": "user-1", "last_state": {}}}
            case ["workspace", "list"]:
                return [{"id": "workspace-1", "name": "test", "allow_containers": True, "allow_serverless": False}]
            case [*_, "machines", "get"]:
                machine = {"machine_type": "DEDICATED", "deploy_type": "CONTAINER"}
                return [machine | {"name": name, "region_name": region} for region in REGIONS for name in GPUS]
            case [*_, "region-wise"]:
                return [{"region_name": name, "region_id": region_id} for name, region_id in REGIONS.items()]
            case ["users", "secrets", "id", "get"]:
                _find(self.state["secrets"], body["secret_name"])
                return {"id": body["secret_name"]}
            case ["volumes", *_]:
                name = body.get("volume_name") or body["volume_id"]
                return {"volume_id": name, "volume_name": name, "region": "AZURE"}

            case ["users", "presigned-url"]:
                return f"https://uploads.test/{body['file_name']}"
            case [*_, "initializeMultipartUpload"]:
                return {"upload_id": "upload-1"}
            case [*_, "getMultipartPreSignedUrls"]:
                return {"urls": [{"signed_url": f"https://uploads.test/{body['key']}"}]}

            case [*_, "templates", "default", "list"]:
                return [{"id": "default", "name": "Inferless Default", "is_latest_version": True}]
            case [*_, "templates", "create_update"]:
                runtime_id = body.get("template_id") or f"runtime-{len(runtimes) + 1}"
                runtimes[runtime_id] = body | {"id": runtime_id, "current_version": 1}
                return runtimes[runtime_id]
            case [*_, "templates", "list"]:
                # The CLI uploads a runtime with no region, and a patch looks for it in the model's.
                return [runtime | {"region": region} for runtime in runtimes.values() for region in REGIONS.values()]
            case [*_, "template", "id", "get"]:
                return {"template_id": _find({r["name"]: r for r in runtimes.values()}, body["template_name"])["id"]}

            case ["model_import", "create_update"]:
                import_id = body.get("id") or f"import-{len(imports) + 1}"
                new = {"id": import_id, "name": body["name"], "status": "FILE_STRUCTURE_VALIDATED"}
                imports.setdefault(import_id, new | {"configuration": {}, "variables": {}, "secrets": []})
                imports[import_id]["upload"] = body["details"].get("model_url")
                return {"model_import": imports[import_id]}
            case ["model_import", "get", "model_info"]:
                return {"model_id": _find(_find(imports, body["model_import_id"]), "model_id")}
            case ["model_import", import_id, "get"]:
                return {"model_import": _find(imports, import_id)}
            case ["model_import", "model_configuration"]:
                imports[body["id"]]["configuration"] = body["configuration"]
            case ["model_import", "enviornment", "update"]:  # the platform's spelling
                entry = imports[body["model_import_id"]]
                entry["variables"] = (entry["variables"] if body["patch"] else {}) | body["variables"]
                entry["secrets"] = body["credential_ids"]
            case ["model_import", "validate_model" | "rebuild_model"]:
                self._build(imports[body["id"]])

            case ["workspace", "models", "list"]:
                times = dict.fromkeys(("created_at", "updated_at"), "2025-01-01T00:00:00")
                models = [
                    {"id": model_id, "name": entry["name"], "is_serverless": False, "status": "ACTIVE", **times}
                    for model_id, entry in self._models().items()
                ]
                return {"models": {"models": models, "total_models": len(models), "total_models_deployed": len(models)}}
            case ["workspace", "models", "details"]:
                entry = _find(self._models(), body["model_id"])
                return {"models": {"model_import": entry["id"], "configuration": entry["configuration"]}}
            case ["models", "config", "update"]:
                entry = _find(self._models(), body["model_id"])
                entry["configuration"] |= body
                self._build(entry)
        return {}

    def _models(self):
        return {entry["model_id"]: entry for entry in self.state["imports"].values() if "model_id" in entry}

    def _build(self, entry):
        """Fix the code and the pins that replicas start from. An upload alone changes nothing."""
        entry["model_id"] = entry["id"].replace("import", "model")
        runtime = self.state["runtimes"].get(entry["configuration"].get("custom_docker_template"))
        entry["built"] = {
            "zip": self.state["uploads"][entry["upload"].removeprefix("https://uploads.test/")],
            "runtime": runtime and self.state["uploads"][runtime["template_url"]],
        }

    def upload(self, key, content):
        name = hashlib.sha256(content).hexdigest()
        (self.folder / name).write_bytes(content)
        self.state["uploads"][key] = name

    def remote_run(self, body):
        """Unpack the working directory, and run the pickled call there with none of the caller's variables."""
        payload = json.loads(body["rpc_payload"])
        with tempfile.TemporaryDirectory() as scratch:
            archive = zipfile.ZipFile(io.BytesIO(base64.b64decode(payload["working_dir"])))
            archive.extractall(f"{scratch}/app")
            self.state["remote_runs"].append({"files": archive.namelist(), "runtime": body["configuration_yaml"]})
            result = subprocess.run(
                [sys.executable, "-I", Path(__file__).with_name("container.py"), "remote-run"],
                input=payload["execution_data"],
                cwd=f"{scratch}/app",
                env={"HOME": scratch} | {name: os.environ[name] for name in MACHINE_VARIABLES},
                capture_output=True,
                text=True,
            )
        failure = {"error": result.stderr, "error_msg": "The run failed"}
        output = failure if result.returncode else {"result": json.loads(result.stdout)}
        return f"event:INFERENCE_COMPLETED\nresult:{json.dumps({'result': json.dumps(output)})}\n"


def _oid(file):
    return hashlib.sha1(file.encode()).hexdigest()


def _find(table, key):
    if key not in table:
        raise Refusal(404, f"{key} not found")
    return table[key]


@functools.cache
def _tls_context(folder, host):
    """With a certificate for `host`, signed by the throwaway authority in `folder`."""
    signing = "openssl req -x509 -key key.pem -CA certificate.pem -CAkey key.pem -subj /CN=host -addext"
    with tempfile.NamedTemporaryFile() as certificate:
        command = [*signing.split(), f"subjectAltName=DNS:{host}", "-out", certificate.name]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate.name, folder / "key.pem")
    return context


class Handler(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        context = _tls_context(self.server.folder, self.path.partition(":")[0])
        with context.wrap_socket(self.connection, server_side=True) as tunnel:
            Handler(tunnel, self.client_address, self.server)

    def do_PUT(self):
        self.server.platform.upload(self.path.lstrip("/"), self._body())
        self._send(200, b"", ETag='"part"')

    def do_GET(self):
        try:
            if self.headers["Host"] in TELEMETRY_HOSTS:  # dropped, since a refusal is retried for seconds
                self._body()
                self._send(200, {})
            elif isinstance(self.connection, ssl.SSLSocket):  # through the proxy; the hub is asked directly
                self._inferless(json.loads(self._body() or "{}"))
            else:
                self._hub()
        except Refusal as refusal:
            self._send(refusal.args[0], {"reason": refusal.args[1]})

    do_POST = do_HEAD = do_GET

    def _inferless(self, body):
        platform, route = self.server.platform, self.path.removeprefix("/api").strip("/")
        if route == "pypi/inferless-cli/json":
            self._send(200, {"info": {"version": platform.state["newest_cli"]}})
        elif route != "cli-tokens/exchange" and self.headers["Authorization"] != f"Bearer {ACCESS_TOKEN}":
            raise Refusal(401, "not logged in")
        elif route == "v1/rpc/start":
            self._send(200, platform.remote_run(body).encode())
        else:
            self._send(200, {"status": "success", "details": platform.details(route, body)})

    def _hub(self):
        """A model has a `folder`, and if it is gated, the `token` that opens it."""
        api, name, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/?]+)([^?]*).*", self.path).groups()
        model = _find(self.server.platform.state["hub"], name)
        files = {path.name: path for path in Path(model["folder"]).iterdir()}
        pinned = re.search("[0-9a-f]{40}", rest)
        commit = pinned[0] if pinned else COMMIT
        if api and (not rest or rest.startswith("/revision/")):
            info = {"id": name, "sha": commit, "private": False, "gated": "auto" if "token" in model else False}
            info["siblings"] = [{"rfilename": file} for file in files]
            self._send(200, info)
        elif "token" in model and self.headers["Authorization"] != f"Bearer {model['token']}":
            raise Refusal(401, "gated")
        elif rest == "/auth-check":
            self._send(200, {})
        elif api:
            sizes = {file: path.stat().st_size for file, path in files.items()}
            self._send(
                200, [{"type": "file", "path": file, "oid": _oid(file), "size": size} for file, size in sizes.items()]
            )
        else:
            path = _find(files, rest.rpartition("/")[2])
            self.server.platform.state["downloads"].append(path.name)
            self._send(200, path.read_bytes(), **{"ETag": _oid(path.name), "X-Repo-Commit": commit})

    def _body(self):
        return self.rfile.read(int(self.headers.get("Content-Length", 0)))

    def _send(self, status, content, **headers):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def main(folder, command):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.platform = folder, Platform(folder)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        os.environ.update(https_proxy=url, HF_ENDPOINT=url, REQUESTS_CA_BUNDLE=str(folder / "certificate.pem"))
        status = subprocess.run(command).returncode
        server.platform.save()
        return status


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
