"""The recipe's payloads, and ways to load and serve a logged model."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx2

from testbed import pictures

GREEDY = {"max_tokens": 6, "temperature": 0}


def ask(text):
    return [{"role": "user", "content": text}]


def recipe_conversation(picture, question="What is in this picture?"):
    """As Databricks' recipe writes it and `ai_query` sends it: each part has every key, and the system turn is last."""
    image = {"type": "image", "url": pictures.data_url(picture), "text": None}
    return [
        {"role": "user", "content": [image, {"type": "text", "url": None, "text": question}]},
        {"role": "system", "content": [{"type": "text", "url": None, "text": "Answer briefly."}]},
    ]


def plain_conversation(picture, question="What is in this picture?"):
    """The same conversation in OpenAI's form."""
    return [
        {"role": "system", "content": "Answer briefly."},
        {"role": "user", "content": [pictures.image_part(picture), {"type": "text", "text": question}]},
    ]


def folder_of(uri):
    import mlflow

    return Path(mlflow.artifacts.download_artifacts(uri))


@contextlib.contextmanager
def loaded(uri, **options):
    import mlflow

    path = sys.path
    try:
        model = mlflow.pyfunc.load_model(str(uri), suppress_warnings=True, **options)
    finally:
        sys.path = path  # MLflow puts the model's copy of our package first
    with model.unwrap_python_model().llm:
        yield model


def invoke(model, body, content_type="application/json"):
    """What MLflow's scoring server does with a body, without its socket."""
    from mlflow.pyfunc.scoring_server import invocations

    data = body if isinstance(body, bytes) else json.dumps(body)
    return json.loads(invocations(data, content_type, model, model.metadata.get_input_schema()).response)


def environment_of(python):
    """As in an activated environment, with no way to the checkout."""
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return kept | {"PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"}


@contextlib.contextmanager
def running(command, folder, python=sys.executable):
    """Start a server on loopback, and yield a client of it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    # In a session of its own, since `mlflow models serve` starts the server as its grandchild.
    process = subprocess.Popen(command, cwd=folder, env=environment_of(python), start_new_session=True)
    try:
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client:
            deadline = time.monotonic() + 600
            while not _healthy(client):
                assert process.poll() is None, "the server has exited"
                assert time.monotonic() < deadline, "the server did not come up"
                time.sleep(0.2)
            yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def scoring_server(uri, folder, python=sys.executable, workers=1):
    command = [str(python), "-m", "mlflow", "models", "serve", "-m", uri, "--env-manager", "local", "--timeout", "600"]
    return running([*command, "--workers", str(workers)], folder, python)


def _healthy(client):
    with contextlib.suppress(httpx2.TransportError):
        return client.get("/health").status_code == 200
