"""The base install, from a wheel and from a git URL, and the small one, in new environments away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from testbed.server import serving
from tests.batch.files import read_xlsx, values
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


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built by way of the source archive, so that a file which either leaves out is missing."""
    folder = tmp_path_factory.mktemp("dist")
    succeed(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_the_wheel_has_the_c_kernels(wheel):
    sources = {path.relative_to(ROOT).as_posix() for path in (ROOT / "mistral_serve").rglob("*.[ch]")}

    assert "mistral_serve/kernels/cpu/packed_matmul.c" in sources
    with zipfile.ZipFile(wheel) as archive:
        assert sources <= set(archive.namelist())


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_commands_work_from_a_base_install(source, tmp_path, request):
    requirement = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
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


@pytest.mark.slow
def test_the_small_install_takes_under_200_mb_and_runs_the_document_job(demo_llm, tmp_path):
    succeed(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    python, command = tmp_path / "env/bin/python", tmp_path / "env/bin/mistral-serve"
    succeed(python, "-m", "pip", "install", ROOT / "client", cwd=tmp_path)

    succeed(python, "-m", "pip", "check", cwd=tmp_path)
    megabytes = int(succeed("du", "-sk", "env", cwd=tmp_path).split()[0]) * 1024 / 1e6  # with pip and the bytecode
    print(f"{megabytes:.0f} MB")
    assert megabytes < 200

    job = ["batch", ROOT / "examples/receipts/invoice.pdf", "out.xlsx", "--prompt", "Read this receipt."]
    job += ["--json-schema", ROOT / "examples/receipts.schema.json", "--confidence", "--temperature", 0]
    with serving(demo_llm) as url:
        succeed(command, *job, "--max-tokens", 150, "--endpoint", url, cwd=tmp_path)
        assert "Paris" in succeed(
            command,
            "ask",
            "What is the capital of France?",
            "--temperature=0",
            "--max-tokens=12",
            "--endpoint",
            url,
            cwd=tmp_path,
        )
    [row] = values(read_xlsx(tmp_path / "out.xlsx")["results"])
    assert (row["total"], 0 < row["total_confidence"] <= 1) == (43.87, True)

    lacking = {
        "--endpoint": [["ask", "Hi", "--model", "demo"], ["serve", "--model", "demo"]],
        "pip install pyarrow": [[*job[:2], "out.parquet", *job[3:], "--endpoint", url]],
    }
    for way_out, commands in lacking.items():
        for arguments in commands:
            done = run(command, *arguments, cwd=tmp_path)
            assert (done.returncode, way_out in done.stderr, "Traceback" in done.stderr) == (1, True, False), (
                done.stderr
            )
