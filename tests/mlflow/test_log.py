import json
import shlex
import shutil
import subprocess
import sys
from importlib import metadata

import mlflow
import pytest
import yaml
from packaging.requirements import Requirement

from mistral_serve import LLM, Settings, SetupError, log_mlflow_model
from mistral_serve.checkpoint.hub import DEMO_MODEL
from mistral_serve.entrypoints.cli import build_parser, main
from mistral_serve.entrypoints.mlflow import stored
from mistral_serve.entrypoints.mlflow.log import PACKAGE, pinned_requirements
from mistral_serve.entrypoints.mlflow.names import check_model_name
from testbed import family
from tests.checkpoint.conftest import hub  # noqa: F401
from tests.mlflow.support import GREEDY, ask, folder_of, loaded

pytestmark = pytest.mark.usefixtures("store")


def logged_models():
    return {model.model_id: model for model in mlflow.search_logged_models(output_format="list")}


def test_by_default_the_weights_are_4_bit_and_nothing_of_this_machine_goes_along(miniature, monkeypatch, capsys):
    for name in ("MISTRAL_SERVE_HF_TOKEN", "MISTRAL_SERVE_API_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, "a-secret-of-the-tests")

    assert main(["mlflow", "log", "--model", str(miniature), "--dtype", "float32", "--device", "cpu"]) == 0

    (uri,) = capsys.readouterr().out.splitlines()
    folder = folder_of(uri)
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in files if path.suffix in (".pkl", ".bin", ".pt") or path.is_symlink()]
    for private in ("a-secret-of-the-tests", miniature, PACKAGE):
        assert not [path for path in files if str(private).encode() in path.read_bytes()]
    config = json.loads((folder / "artifacts" / "weights" / "config.json").read_text())
    assert config["quantization_config"]["bnb_4bit_quant_type"] == "nf4"
    with loaded(uri) as model, LLM(Settings(model=str(miniature), dtype="float32")) as llm:
        assert model.model_config == {
            "format_version": 1, "model": "miniature", "revision": None, "quantization": "nf4", "dtype": "float32",
        }  # fmt: skip
        assert model.predict({"messages": ask("Hi")}, params=GREEDY) == [llm.chat(ask("Hi"), **GREEDY).text]


@pytest.mark.slow
def test_an_adapter_is_logged_merged_into_its_fp8_base(miniature, tmp_path):
    base = shutil.copytree(family.relative("devstral-small-2"), tmp_path / "base")
    family.adapter(miniature, tmp_path / "tuned")
    family.edit_json(tmp_path / "tuned" / "adapter_config.json", base_model_name_or_path=str(base))
    settings = {name: Settings(model=str(tmp_path / name), dtype="float32") for name in ("base", "tuned")}
    answers = {}
    for name in settings:
        with LLM(settings[name]) as llm:
            answers[name] = llm.chat(ask("Hi"), **GREEDY).text

    uri = log_mlflow_model(settings["tuned"])

    shutil.rmtree(base)
    with loaded(uri) as model:
        assert model.predict({"messages": ask("Hi")}, params=GREEDY) == [answers["tuned"]] != [answers["base"]]


def test_without_weights_only_the_hub_id_and_its_commit_are_stored(demo):
    folder = folder_of(log_mlflow_model(Settings(model="demo"), weights=False))

    config = yaml.safe_load((folder / "MLmodel").read_text())["flavors"]["python_function"]["config"]
    settings = stored.read_settings(config, {})
    assert (settings.model, settings.revision) == (DEMO_MODEL, demo.name)
    assert not (folder / "artifacts").exists()


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_without_weights_an_adapter_keeps_the_base_that_it_was_logged_on(hub, tmp_path):  # noqa: F811
    family.adapter(family.TINY, tmp_path / "tuned")
    family.edit_json(tmp_path / "tuned" / "adapter_config.json", base_model_name_or_path="acme/base")
    commit = hub.publish("acme/base", family.TINY)
    hub.publish("acme/tuned", tmp_path / "tuned")
    settings = Settings(model="acme/tuned", dtype="float32")

    def answer():
        with LLM(settings) as llm:
            return llm.chat(ask("Hi"), **GREEDY).text

    before, uri = answer(), log_mlflow_model(settings, weights=False, chat=True, entrypoint=True)
    moved = shutil.copytree(family.TINY, tmp_path / "moved", ignore=shutil.ignore_patterns("model*"))
    family.adapter(family.TINY, tmp_path / "other", seed=1).merge_and_unload().save_pretrained(moved)
    hub.publish("acme/base", moved)

    with loaded(uri) as model:
        reply = model.predict({"messages": ask("Hi"), **GREEDY})
        command = shlex.split(model.metadata.metadata["entrypoint"])
    assert reply["choices"][0]["message"]["content"] == before != answer()
    assert build_parser().parse_args(command[3:]).base_revision == commit


def test_the_c_kernels_go_along_with_each_copy_of_the_code(chat_uri):
    def kernels_in(package):
        return {path.name: path.read_bytes() for path in (package / "kernels" / "cpu").glob("*.[ch]")}

    folder = folder_of(chat_uri)

    assert "packed_matmul.c" in kernels_in(PACKAGE)
    assert kernels_in(folder / "code" / "mistral_serve") == kernels_in(PACKAGE)
    assert kernels_in(folder / "artifacts" / "mistral_serve") == kernels_in(PACKAGE)  # the entrypoint's


def test_the_serving_place_decides_all_but_the_model(monkeypatch):
    for name, value in {"MODEL": "other", "QUANTIZATION": "none", "DTYPE": "float16", "MAX_IMAGES": "3"}.items():
        monkeypatch.setenv(f"MISTRAL_SERVE_{name}", value)
    config = {"format_version": 1, "model": "a/b", "revision": "c", "quantization": "nf4", "dtype": "auto"}

    settings = stored.read_settings(config, {"weights": "here"})

    assert (settings.model, settings.quantization, settings.dtype, settings.max_images) == ("here", "nf4", "float16", 3)


def test_a_newer_format_is_refused(table_uri):
    with pytest.raises(SetupError, match="format version 2"), loaded(table_uri, model_config={"format_version": 2}):
        pass


def test_only_the_chat_model_has_the_chat_task(table_model, chat_model):
    assert "task" not in (table_model.metadata.metadata or {})
    assert chat_model.metadata.metadata["task"] == "llm/v1/chat"


def test_the_requirements_are_exact_and_leave_out_the_extras(table_uri):
    lines = (folder_of(table_uri) / "requirements.txt").read_text().splitlines()

    pins = {requirement.name: str(requirement.specifier) for requirement in map(Requirement, lines)}
    assert pins == {name: f"=={metadata.version(name).partition('+')[0]}" for name in pins}
    assert {"mlflow", "torch", "transformers", "bitsandbytes", "pyarrow"} <= pins.keys()
    assert not {"mistral-serve", "ray", "pytest", "inferless"} & pins.keys()


def test_a_cpu_build_of_torch_does_not_bind_the_endpoint(tmp_path, monkeypatch):
    (tmp_path / "torch-2.9.0+cpu.dist-info").mkdir()
    (tmp_path / "torch-2.9.0+cpu.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.9.0+cpu\n")
    monkeypatch.syspath_prepend(tmp_path)

    assert "torch==2.9.0" in pinned_requirements()


def test_a_model_unfit_for_chat_is_refused_before_its_architecture_is_judged(miniature, tmp_path, capsys):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(miniature / name, tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    before = logged_models().keys()

    assert main(["mlflow", "log", "--chat", "--model", str(tmp_path)]) == 1

    assert "template" in capsys.readouterr().err
    assert logged_models().keys() == before


@pytest.mark.parametrize(
    ("options", "words"),
    [({"weights": False}, "cannot read the folder"), ({"entrypoint": True}, "--chat"), ({"register": "a/b"}, "a/b")],
)
def test_what_cannot_work_is_refused_before_anything_is_logged(exact, options, words):
    before = logged_models().keys()

    with pytest.raises(SetupError, match=words):
        log_mlflow_model(exact, **options)

    assert logged_models().keys() == before


def test_a_log_that_fails_is_marked_so(miniature, tmp_path):
    folder = shutil.copytree(miniature, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    before = logged_models()

    with pytest.raises(SetupError, match="safetensors"):
        log_mlflow_model(Settings(model=str(folder)))

    assert [str(model.status) for key, model in logged_models().items() if key not in before] == ["FAILED"]


def test_a_tracking_uri_that_mlflow_refuses_gives_its_reason(exact, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://")

    with pytest.raises(SetupError, match="nonsense"):
        log_mlflow_model(exact)


def test_a_unity_catalog_name_may_be_as_long_as_the_limit_and_in_any_script():
    check_model_name(f"Données.my-schema.{'m' * 255}", unity_catalog=True)
    with pytest.raises(SetupError, match="at most 255"):
        check_model_name(f"a.b.{'m' * 256}", unity_catalog=True)


def test_telemetry_is_off_before_mlflow_is_imported():
    # The import itself is stopped, so that MLflow never runs with its telemetry on.
    script = """
import os, sys
from mistral_serve import log_mlflow_model

def on_event(event, args):
    if event == "import" and args[0] == "mlflow":
        print(os.environ.get("MLFLOW_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)

assert "mlflow" not in sys.modules
del os.environ["MLFLOW_DISABLE_TELEMETRY"]
sys.addaudithook(on_event)
log_mlflow_model()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "true\n"
