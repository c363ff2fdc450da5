"""A logged model in processes of its own, away from the checkout."""

import json
import shlex
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from mlflow.models import Model

from mistral_serve import Settings, log_mlflow_model
from testbed import pictures
from tests.mlflow.support import (
    GREEDY,
    ask,
    environment_of,
    folder_of,
    plain_conversation,
    recipe_conversation,
    running,
    scoring_server,
)

SIGN, QUESTION = pictures.word("STOP"), "What word is written here?"
FRANCE = ask("What is the capital of France?")
RECIPE, PLAIN = [recipe_conversation(SIGN, QUESTION), FRANCE], [plain_conversation(SIGN, QUESTION), FRANCE]
TABLE = {"dataframe_records": [{"messages": messages} for messages in RECIPE], "params": GREEDY}

LOAD = """
import json, sys
import mlflow

model = mlflow.pyfunc.load_model(sys.argv[1])
conversations, params = json.load(sys.stdin)
print(json.dumps([model.predict({"messages": conversations}, params=params), sys.modules["mistral_serve"].__file__]))
"""


def answers(llm):
    return [llm.chat(messages, **GREEDY).text for messages in PLAIN]


def predict_in_new_process(uri, folder, python=sys.executable):
    printed = subprocess.check_output(
        [python, "-c", LOAD, uri], input=json.dumps([RECIPE, GREEDY]), cwd=folder, env=environment_of(python), text=True
    )
    texts, package = json.loads(printed)
    assert package.endswith("/code/mistral_serve/__init__.py")  # the copy that the model carries
    return texts


def workers():
    """This test's, and whether each has loaded a model."""
    found = [child for child in psutil.Process().children(recursive=True) if "spawn_main" in " ".join(child.cmdline())]
    return {worker: any("libtorch" in region.path for region in worker.memory_maps()) for worker in found}


@pytest.mark.slow
def test_mlflows_server_answers_as_the_python_api_does_from_one_worker(table_uri, miniature_llm, tmp_path):
    with scoring_server(table_uri, tmp_path, workers=2) as client:
        reply = client.post("/invocations", json=TABLE)
        refusal = client.post("/invocations", json=TABLE | {"params": {"top_p": 2}})
        assert sorted(workers().values()) == [False, True]

    assert reply.json() == {"predictions": answers(miniature_llm)}
    assert refusal.status_code == 400
    assert "params.top_p" in refusal.text
    assert "Traceback" not in refusal.text


@pytest.mark.slow
def test_a_worker_that_stands_by_takes_over_and_ends_when_it_is_told_to(table_uri, miniature_llm, tmp_path, capfd):
    with scoring_server(table_uri, tmp_path, workers=2) as client:
        [serving] = [worker for worker, loaded in workers().items() if loaded]
        serving.kill()
        psutil.wait_procs([serving])
        reply = client.post("/invocations", json=TABLE, headers={"Connection": "close"})
        printed, deadline = "", time.monotonic() + 600
        while (printed := printed + capfd.readouterr().err).count("stands by") < 2:  # the server starts another
            assert time.monotonic() < deadline
            time.sleep(0.2)
        [waiting] = [worker for worker, loaded in workers().items() if not loaded]
        waiting.terminate()
        waiting.wait(60)

    assert reply.json() == {"predictions": answers(miniature_llm)}


@pytest.mark.slow
def test_the_entrypoint_is_opt_in_and_serves_from_the_artifacts_folder(table_uri, chat_uri, miniature_llm, tmp_path):
    assert not Model.load(table_uri).metadata
    command = shlex.split(Model.load(chat_uri).metadata["entrypoint"])
    assert {"--host=0.0.0.0", "--port=8080", "--behind-gateway"} <= set(command)  # `running` moves it to loopback
    artifacts = shutil.copytree(folder_of(chat_uri) / "artifacts", tmp_path / "artifacts")
    assert (artifacts / "mistral_serve" / "__main__.py").is_file()

    with running(command, artifacts) as client:
        table = client.post("/invocations", json=TABLE).json()
        stream = client.post("/invocations", json={"messages": FRANCE, "stream": True, **GREEDY}).text

    *chunks, done = [line.removeprefix("data: ") for line in stream.split("\n") if line.startswith("data: ")]
    text = "".join(json.loads(chunk)["choices"][0]["delta"].get("content", "") for chunk in chunks)
    expected = answers(miniature_llm)
    assert (table, text, done) == ({"predictions": expected}, expected[1], "[DONE]")


@pytest.fixture(scope="module")
def demo_uri(store):
    command = [sys.executable, "-m", "mistral_serve", "mlflow", "log", "--model", "demo", "--register", "demo"]
    return subprocess.check_output(command, text=True).strip()


@pytest.fixture(scope="module")
def expected(demo_llm):
    word, _ = texts = answers(demo_llm)
    assert "stop" in word.lower()
    return texts


@pytest.fixture
def like_demo_llm(store, monkeypatch):
    monkeypatch.setenv("MISTRAL_SERVE_KV_CACHE_TOKENS", "8192")


@pytest.mark.slow
@pytest.mark.usefixtures("like_demo_llm")
def test_the_demo_loads_from_the_registry_with_no_hub(demo_uri, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))

    assert demo_uri == "models:/demo/1"
    assert predict_in_new_process(demo_uri, tmp_path) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("like_demo_llm")
def test_the_demos_chat_model_is_served_from_its_hub_id(expected, tmp_path):
    with scoring_server(log_mlflow_model(Settings(model="demo"), chat=True, weights=False), tmp_path) as client:
        replies = [client.post("/invocations", json={"messages": turns, **GREEDY}).json() for turns in RECIPE]

    assert [reply["choices"][0]["message"]["content"] for reply in replies] == expected


@pytest.mark.slow
@pytest.mark.usefixtures("like_demo_llm")
def test_the_demo_is_served_in_an_environment_built_from_its_requirements_alone(demo_uri, expected, tmp_path):
    python = tmp_path / "venv" / "bin" / "python"
    try:
        subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
        requirements = folder_of(demo_uri) / "requirements.txt"
        subprocess.run([python, "-m", "pip", "install", "--no-compile", "-qr", requirements], check=True)
        with scoring_server(demo_uri, tmp_path, python) as client:
            assert client.post("/invocations", json=TABLE).json() == {"predictions": expected}
    finally:
        shutil.rmtree(tmp_path / "venv")  # 6 GB, and pytest keeps the folders of its last runs
