"""The image without Docker: its command, variables and probe are read from the Dockerfile, and run on this machine."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml

from tests.http.helpers import INVOCATIONS, PATIENCE, SHORT, http_client, refusal

ROOT = Path(__file__).parents[2]


def instructions(name):
    lines = (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{name} ")]


def variables(name):
    return dict(pair.split("=", 1) for line in instructions(name) for pair in shlex.split(line))


class Container:
    """As `docker run -v FOLDER:/data -e PORT=... IMAGE`, on a host that lends no GPU."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        [volume] = instructions("VOLUME")
        self.url = f"http://127.0.0.1:{port}"
        self.environment = {name: value.replace(volume, str(folder)) for name, value in variables("ENV").items()} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}",
            "PYTHONPATH": str(ROOT),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "PORT": str(port),
            "MISTRAL_SERVE_API_KEY": "sesame",
        }

    @contextlib.contextmanager
    def run(self, *arguments, **environment):
        [entrypoint] = instructions("ENTRYPOINT")
        command = [*json.loads(entrypoint), *arguments]
        hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a job in the background ignores it
        options = {"env": self.environment | environment, "preexec_fn": hear_ctrl_c}
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def is_healthy(self):
        [check] = instructions("HEALTHCHECK")
        command = json.loads(check.partition(" CMD ")[2])
        return subprocess.run(command, env=self.environment, timeout=PATIENCE).returncode == 0


@pytest.fixture
def container(tmp_path):
    return Container(tmp_path)


@pytest.mark.slow
def test_it_serves_as_sagemaker_runs_it_and_logs_json(container, miniature, tmp_path):
    settings = {"MODEL": str(miniature), "DEVICE": "cpu", "DTYPE": "float32", "KV_CACHE_TOKENS": "512"}
    settings |= {"LOG_FORMAT": "JSON", "CUSTOM_KERNELS": "false", "BEHIND_GATEWAY": "true"}
    del container.environment["MISTRAL_SERVE_API_KEY"]
    log = []

    with container.run("serve", **{f"MISTRAL_SERVE_{name}": value for name, value in settings.items()}) as process:
        while not (log and log[-1]["message"].startswith("Serving ")):
            log.append(json.loads(process.stderr.readline()))
        assert log[-1]["message"].endswith(f"http://0.0.0.0:{container.environment['PORT']}")
        assert container.is_healthy()
        with http_client(container.url) as http:
            assert http.get("/ping").status_code == 200
            answer = http.post(INVOCATIONS, json=SHORT)
        process.terminate()
        assert process.wait(PATIENCE) == 0
        log += map(json.loads, process.stderr)

    [engine] = [line for line in log if "kernels" in line]
    assert engine.items() >= {"device": "cpu", "dtype": "float32", "cache_tokens": 512, "context": 512}.items()
    assert "attention:torch" in engine["kernels"]
    stored = sum(path.stat().st_size for path in (tmp_path / "prepared").rglob("*.safetensors"))
    assert engine["weights_gib"] == pytest.approx(stored / 2**30, abs=0.01) != 0
    [request] = [line for line in log if line.get("request_id") == answer.headers["x-request-id"]]
    assert request.items() >= {"level": "info", "path": INVOCATIONS, "status": 200, "completion_tokens": 4}.items()


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_while_the_hub_keeps_it_waiting_it_answers_503_and_can_be_stopped(container, stop, status):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(PATIENCE)
        silent_hub = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HUB_ETAG_TIMEOUT": "600"}
        with container.run("--model", "demo", "--device", "cpu", **silent_hub) as process, hub.accept()[0]:
            with http_client(container.url) as http:
                assert "loading" in refusal(http.get("/ping"), 503)["message"]
            assert not container.is_healthy()

            process.send_signal(stop)

            assert process.wait(PATIENCE) == status
            assert "Traceback" not in process.stderr.read()


def test_with_no_key_it_stops_before_it_looks_for_the_model(container):
    del container.environment["MISTRAL_SERVE_API_KEY"]
    with container.run() as process:
        log = process.communicate(timeout=PATIENCE)[1]

    assert process.returncode == 1
    [line] = log.splitlines()
    assert "set MISTRAL_SERVE_API_KEY" in line


def test_with_no_gpu_it_stops_and_says_why(container, miniature):
    with container.run("--model", miniature) as process:
        log = process.communicate(timeout=PATIENCE)[1]

    assert process.returncode == 1
    assert log.splitlines()[-1].startswith("error: device: torch sees no CUDA GPU (")
    assert "MISTRAL_SERVE_DEVICE=cpu" in log
    assert "Traceback" not in log


def test_its_user_is_a_number_and_owns_the_volume():
    [user], [volume] = instructions("USER"), instructions("VOLUME")
    uid, gid = map(int, user.split(":"))

    assert 0 not in (uid, gid)
    assert any(f"--uid {uid} serve" in line and f"--owner serve {volume}" in line for line in instructions("RUN"))


def test_its_torch_is_the_inferless_apps_which_is_for_cuda_12():
    build = yaml.safe_load((ROOT / "inferless-runtime-config.yaml").read_text())["build"]

    assert build["cuda_version"].startswith("12.")
    assert variables("ARG")["TORCH"] in build["python_packages"]
    assert {'"$TORCH"' in line for line in instructions("RUN") if "pip install" in line} == {True}
