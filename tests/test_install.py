"""The base install, from a wheel and from a git URL, in a new environment away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.mlflow.support import running

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )


def succeed(*command, cwd):
    done = run(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_commands_work_from_a_base_install(source, tmp_path, request):
    if source == "wheel":
        succeed(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    requirement = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    request.addfinalizer(lambda: shutil.rmtree(tmp_path / "env"))  # with torch, it is 6 GB
    succeed(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/mistral-serve"
    succeed(python, "-m", "pip", "install", "--no-compile", requirement, cwd=tmp_path)

    installed = {
        line.split("=")[0].lower() for line in succeed(python, "-m", "pip", "freeze", cwd=tmp_path).splitlines()
    }
    assert "torch" in installed
    assert not {"mlflow", "mlflow-skinny", "ray", "inferless"} & installed

    question = [
        "What does the sign say?",
        "--image",
        ROOT / "examples/sign.png",
        "--temperature",
        0,
        "--max-tokens",
        20,
    ]
    assert "welcome" in succeed(command, "ask", *question, "--model", "demo", cwd=tmp_path).lower()
    assert "app.py" in succeed(command, "deploy", "--dry-run", cwd=tmp_path)

    with running([command, "serve", "--model", "demo"], tmp_path, python) as client:
        assert [client.get(path).status_code for path in ("/", "/page.js", "/page.css", "/openapi.json")] == [200] * 4
        body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 12}
        assert "Paris" in client.post("/v1/chat/completions", json=body | {"temperature": 0}).text

    (tmp_path / "in.csv").write_text("prompt\nHello\n")
    for extra, arguments in {"mlflow": ["mlflow", "log"], "ray": ["batch", "in.csv", "out.csv", "--ray"]}.items():
        done = run(command, *arguments, "--model", "demo", cwd=tmp_path)
        assert (done.returncode, f"`{extra}` extra" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
