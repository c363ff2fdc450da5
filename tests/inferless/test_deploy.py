"""`mistral-serve deploy` up to where it would start the Inferless CLI. test_platform.py has the rest."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest

from mistral_serve.entrypoints.cli import main
from mistral_serve.entrypoints.inferless import deployment
from mistral_serve.entrypoints.inferless.client import redact
from mistral_serve.entrypoints.inferless.deploy import Record
from mistral_serve.settings import DEFAULT_MODEL, Settings
from testbed.family import FP8, MINISTRAL_8B
from testbed.models import mistral3_config
from tests.inferless.standin import ACCESS_TOKEN
from tests.inferless.world import ROOT, RUNTIME_FILE, World, read_pyproject

NO_CLI = "`inferless` command is not on PATH"  # the check that follows all others
APP_FILES = {"app.py", "inferless.yaml", RUNTIME_FILE}
LLAMA_70B = {
    "model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672,
    "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 131072,
}  # fmt: skip


@pytest.fixture
def dry_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def run(*flags):
        status = main(["deploy", "--dry-run", *flags])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="module")
def world(tmp_path_factory, miniature):
    def model_with(config, weights="model.safetensors", tokenizer=True):
        folder = tmp_path_factory.mktemp("model")
        for file in miniature.glob("*.json") if tokenizer else ():
            shutil.copy(file, folder)
        (folder / "config.json").write_text(json.dumps(config))
        (folder / weights).touch()
        return {"folder": str(folder)}

    def adapter_of(base):
        folder = tmp_path_factory.mktemp("adapter")
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": str(base)}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        (folder / "adapter_model.safetensors").touch()
        return {"folder": str(folder)}

    world = World(tmp_path_factory.mktemp("world"))
    with world.editing() as state:
        state["hub"] = {
            DEFAULT_MODEL: model_with(mistral3_config()) | {"token": "hf_right"},
            "acme/70b": model_with(LLAMA_70B),
            "acme/other": model_with({"model_type": "gpt2"}, tokenizer=False),
            "acme/fp8": model_with(mistral3_config(MINISTRAL_8B) | {"quantization_config": FP8}),
            "acme/tuned": adapter_of(DEFAULT_MODEL),
            "acme/tuned-here": adapter_of(miniature),
            "acme/mute": model_with(LLAMA_70B, tokenizer=False),
            "acme/pickled": model_with(LLAMA_70B, weights="pytorch_model.bin"),
            "acme/gguf": model_with(LLAMA_70B, weights="70b.gguf", tokenizer=False),
            "acme/native": model_with(LLAMA_70B, weights="consolidated.safetensors", tokenizer=False),
        }
    return world


def listed_from(folder):
    command = [sys.executable, "-m", "mistral_serve", "deploy", "--dry-run"]
    output = subprocess.run(command, cwd=folder, env={"HOME": folder}, capture_output=True, text=True, check=True)
    return {line.split()[1] for line in output.stdout.splitlines()[:-2]}


def sources_in(folder):
    sources = (path for path in (folder / "mistral_serve").rglob("*") if path.suffix in (".py", ".c", ".h"))
    return {path.relative_to(folder).as_posix() for path in sources}


def test_only_the_app_and_the_packages_sources_are_sent(world):
    expected = APP_FILES | sources_in(world.clone)
    for stray in (".env", ".git/config", "mistral_serve/.env", "mistral_serve/.venv/site.py", "notes.py"):
        (world.clone / stray).parent.mkdir(exist_ok=True)
        (world.clone / stray).write_text("private")

    listed = listed_from(world.clone)

    assert listed == expected
    assert "mistral_serve/kernels/cpu/packed_matmul.c" in listed


def test_an_installed_package_sends_the_same_files(tmp_path):
    shutil.copytree(ROOT / "mistral_serve", tmp_path / "mistral_serve")
    expected = APP_FILES | sources_in(tmp_path)
    for source, target in read_pyproject()["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"].items():
        (tmp_path / target).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / source, tmp_path / target)

    assert listed_from(tmp_path) == expected


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def copy(tmp_path):
    folder = tmp_path / "my app"
    assert main(["deploy", "--copy-to", str(folder)]) == 0
    return folder


def test_the_copy_is_the_clean_one_and_comes_with_the_command_that_carries_the_options(tmp_path, dry_run, capsys):
    folder, flags = tmp_path / "my app", ["--model", "demo", "--volume", "v"]

    assert main(["deploy", "--copy-to", str(folder), *flags]) == 0

    command = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert command == ["cd", str(folder), "&&", *dry_run(*flags)[1].splitlines()[-1].split()]
    assert contents(folder).keys() == APP_FILES | sources_in(ROOT) | {".mistral-serve.sha256"}


def test_a_refresh_follows_the_package_and_keeps_the_clis_id(copy, tmp_path, monkeypatch, capsys):
    config = (copy / "inferless.yaml").read_bytes() + b"model_import_id: i-7\n"
    (copy / "inferless.yaml").write_bytes(config)
    (copy / "__pycache__").mkdir()
    (copy / "__pycache__/app.cpython-310.pyc").touch()
    (tmp_path / "mistral_serve").mkdir()
    (tmp_path / "mistral_serve/llm.py").write_text("later = True")
    monkeypatch.setattr(deployment, "PACKAGE", tmp_path / "mistral_serve")

    assert main(["deploy", "--copy-to", str(copy), "--batch-size", "8"]) == 0

    files = contents(copy)
    assert files.keys() == APP_FILES | {"mistral_serve/llm.py", ".mistral-serve.sha256"}
    assert (files["inferless.yaml"], files["mistral_serve/llm.py"]) == (config, b"later = True")
    assert b"batch_size: int = 8" in files["app.py"]
    assert "inferless model rebuild" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("app.py", "mine"),
        (".env", "mine"),
        ("mistral_serve/mine.py", ""),
        ("inferless.yaml", "name: another"),
        ("inferless.yaml", "mine"),
        ("inferless.yaml", "{"),
    ],
)
def test_a_file_of_the_users_is_named_and_nothing_is_written(copy, tmp_path, capsys, name, content):
    for folder in (copy, tmp_path / "never a copy"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
        before = contents(folder)

        assert main(["deploy", "--copy-to", str(folder), "--batch-size", "8"]) == 1

        assert contents(folder) == before
        assert str(folder / name) in capsys.readouterr().err


@pytest.mark.parametrize("link", ["mistral_serve", "app.py", "inferless.yaml", ".mistral-serve.sha256"])
def test_nothing_is_written_through_a_link(tmp_path, link):
    for folder in ("copy", "elsewhere"):
        (tmp_path / folder).mkdir()
    (tmp_path / "copy" / link).symlink_to(tmp_path / "elsewhere" / ("" if link == "mistral_serve" else link))

    assert main(["deploy", "--copy-to", str(tmp_path / "copy")]) == 1
    assert contents(tmp_path / "elsewhere") == {}


def test_a_copy_that_was_cut_short_is_finished(copy):
    whole = contents(copy)
    shutil.rmtree(copy / "mistral_serve/documents")
    (copy / ".mistral-serve.sha256").unlink()

    assert main(["deploy", "--copy-to", str(copy)]) == 0
    assert contents(copy) == whole


def test_chosen_settings_go_along_but_not_secrets_or_this_machines(dry_run, monkeypatch):
    for name, value in {"MAX_IMAGES": "4", "API_KEY": "private", "DEVICE": "cpu", "PREPARED_DIR": "/here"}.items():
        monkeypatch.setenv(f"MISTRAL_SERVE_{name}", value)

    status, output = dry_run("--hf-token", "private", "--no-prefix-cache", "--batch-size", "8", "--volume", "v")

    assert status == 0
    assert output.splitlines()[-1].strip() == (
        f"inferless deploy --runtime {RUNTIME_FILE} --gpu A100 --max-replica 1 --container-concurrency 8 "
        "--volume v --volume-mount-path /var/nfs-mount/v --env MISTRAL_SERVE_PREFIX_CACHE=False "
        "--env MISTRAL_SERVE_MAX_IMAGES=4 --env MISTRAL_SERVE_PREPARED_DIR=/var/nfs-mount/v/prepared"
    )


@pytest.mark.parametrize(
    ("accepted", "refused", "error"),
    [
        ("--gpu a10", "--gpu t4", "on the T4: the weights need 15.0 GiB, and 14.0 GiB is free. Choose A10 or A100."),
        ("--gpu a10 --kv-cache-tokens 25000", "--gpu a10 --kv-cache-tokens 26000", "26,000 tokens needs 4.0 GiB"),
        ("--quantization none", "--quantization none --gpu A10", "Choose A100."),
        ("--quantization none", "--quantization none --dtype float32", "No GPU of the platform"),
        ("--batch-size 1", "--batch-size 0", "--batch-size: must be from 1 to 100"),
        ("--batch-size 100", "--batch-size 101", "--batch-size: must be from 1 to 100"),
        ("--max-replicas 1", "--max-replicas 0", "--max-replicas: must be at least 1"),
        ("--min-replicas 1", "--min-replicas 2", "--min-replicas: must be from 0 to --max-replicas, which is 1"),
        ("--min-replicas 0", "--min-replicas -1", "--min-replicas: must be from 0"),
        ("--timeout 7200", "--timeout 7201", "--timeout: must be from 1 to 7200 seconds"),
        ("--timeout 1", "--timeout 0", "--timeout: must be from 1"),
        (f"--name {'a' * 32}", f"--name {'a' * 33}", "--name: must be 1 to 32"),
        ("--volume a_b", "--volume ../b", "--volume: must be"),
        ("--model /var/nfs-mount/v/m --volume v", "--model /var/nfs-mount/v/m", "only code is uploaded"),
    ],
)
def test_what_cannot_work_is_refused_at_once(dry_run, accepted, refused, error):
    assert dry_run(*accepted.split())[0] == 0
    status, output = dry_run(*refused.split())
    assert status == 1
    assert error in output


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--secret s", "set HF_TOKEN to a read token"),
        pytest.param("--secret s --hf-token hf_wrong", "set HF_TOKEN to a read token", marks=pytest.mark.slow),
        ("--hf-token hf_right", "pass that secret's name as --secret"),
        ("--secret s --hf-token hf_right", NO_CLI),
        pytest.param("--model acme/misspelt", "the hub has no such model", marks=pytest.mark.slow),
        ("--model acme/70b --gpu A10", "the weights need 39.9 GiB"),
        pytest.param("--model acme/mute", "acme/mute is unfit for chat", marks=pytest.mark.slow),
        ("--model acme/gguf", "only in GGUF"),
        pytest.param("--model acme/native", "only in Mistral's own layout", marks=pytest.mark.slow),
        pytest.param("--model acme/pickled", "has no model*.safetensors files", marks=pytest.mark.slow),
        pytest.param("--model acme/other", "gpt2, is not supported", marks=pytest.mark.slow),
        pytest.param("--model acme/fp8 --gpu T4", NO_CLI, marks=pytest.mark.slow),
        pytest.param(
            "--model acme/tuned --hf-token hf_right",
            f"{DEFAULT_MODEL} needs a Hugging Face token",
            marks=pytest.mark.slow,
        ),
        pytest.param("--model acme/tuned --hf-token hf_right --secret s", NO_CLI, marks=pytest.mark.slow),
        pytest.param("--model acme/tuned-here", "only code is uploaded", marks=pytest.mark.slow),
    ],
)
def test_the_hub_is_asked_about_the_token_and_the_model(world, flags, error):
    result = world.deploy(*flags.split())

    assert result.returncode == 1
    assert error in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (
            {"format_version": 1, "model_import_id": "i-7", "options": [], "variables": [], "runtime_sha256": ""},
            "update mine (i-7)",
        ),
        ({"format_version": 2}, "has format version 2; upgrade mistral-serve"),
        ([], "cannot be read; delete it"),
    ],
)
def test_the_record_of_an_earlier_deploy_is_read_or_refused(dry_run, content, said):
    Record.path("mine").parent.mkdir(parents=True)
    Record.path("mine").write_text(json.dumps(content))

    assert said in dry_run("--name", "mine")[1]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("", "serves acme/tuned; give that as --model again"),
        ("--model acme/tuned", "is at v2; give that as --revision again"),
        ("--model acme/tuned --revision main", "update mine"),
        (f"--model {DEFAULT_MODEL}", "update mine"),
    ],
)
def test_an_update_changes_the_model_only_when_told_to(dry_run, flags, said):
    first = deployment.Deployment(Settings(model="acme/tuned", revision="v2"), "mine", "A100", None, 1, None, None)
    Record.of(first, "i-7").save("mine")

    assert said in dry_run("--name", "mine", *flags.split())[1]


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        (f"token = '{ACCESS_TOKEN[:80]}'+120", "token = '[token]'+120"),
        ("Authorization: Bearer opaque", "Authorization: Bearer [token]"),
        ("Command 'INFERLESS_ACCESS_TOKEN=opaque python3'", "Command 'INFERLESS_ACCESS_TOKEN=[token] python3'"),
    ],
)
def test_the_access_token_is_hidden(line, shown):
    assert redact(line) == shown
