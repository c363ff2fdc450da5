"""Weights that are only in GGUF or in Mistral's own layout are refused by name, through every way in, unread."""

import json

import pytest

from mistral_serve import Settings, SetupError
from mistral_serve.checkpoint.locate import find_checkpoint
from mistral_serve.entrypoints.cli import main
from testbed.family import TINY

WHOLE = {path.name: path.read_bytes() for path in TINY.iterdir()}
SMALL = {name: content for name, content in WHOLE.items() if not name.startswith("model")}
LAYOUTS = [
    ({"tiny-Q4_K_M.gguf": b"GGUF"}, "only in GGUF"),
    (SMALL | {"Q8_0/tiny-00001-of-00002.gguf": b"GGUF"}, "only in GGUF"),
    ({"consolidated.safetensors": b"", "params.json": b"{}"}, "Mistral's own layout (consolidated.safetensors)"),
    (SMALL | {"consolidated-00001-of-00002.safetensors": b""}, "Mistral's own layout"),
]
COMMANDS = ["ask Hi", "check", "plan --gpu A100", "prepare out", "mlflow log", "mlflow log --no-weights"]


def adapter_of(base):
    config = json.dumps({"peft_type": "LORA", "base_model_name_or_path": base})
    return {"adapter_config.json": config.encode(), "adapter_model.safetensors": b""}


@pytest.mark.parametrize(("files", "cause"), LAYOUTS)
def test_every_command_names_the_format(hub, tmp_path, monkeypatch, capsys, files, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name, content in files.items():
        (tmp_path / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "folder" / name).write_bytes(content)
    hub.publish("acme/other", files)
    hub.publish("acme/tuned", adapter_of("acme/other"))

    for model in ("folder", "acme/other", "acme/tuned"):
        for command in COMMANDS:
            assert main([*command.split(), "--model", model]) == 1
            assert cause in capsys.readouterr().err, (command, model)
    assert not [path for path in hub.requests if path.endswith((".safetensors", ".gguf"))]


def test_a_gguf_file_is_named_too(tmp_path):
    (tmp_path / "tiny.GGUF").touch()
    with pytest.raises(SetupError, match="only in GGUF"):
        find_checkpoint(Settings(model=str(tmp_path / "tiny.GGUF")), weights=False)


@pytest.mark.parametrize("files", [WHOLE, adapter_of("acme/tiny")], ids=["weights", "an adapter"])
def test_other_formats_beside_ours_do_no_harm(hub, files):
    hub.publish("acme/tiny", WHOLE)
    commit = hub.publish("acme/all", files | {"tiny.gguf": b"", "consolidated.safetensors": b""})
    assert find_checkpoint(Settings(model="acme/all"), weights=True).revision == commit


def test_a_repository_with_no_weights_to_read_is_not_logged_by_name(hub, capsys):
    hub.publish("acme/pickled", SMALL | {"pytorch_model.bin": b"", "models/old.safetensors": b""})
    assert main(["mlflow", "log", "--no-weights", "--model", "acme/pickled"]) == 1
    assert "has no model*.safetensors" in capsys.readouterr().err
