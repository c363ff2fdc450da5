"""The real Inferless CLI against the stand-in, which unpacks what was uploaded and runs it on the container's pins."""

import ast
import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

pytest.importorskip("inferless", reason="the SDK does not install on Python 3.13")

from mistral_serve.checkpoint.hub import DEMO_MODEL
from mistral_serve.documents.data_urls import data_url
from schemas.generate import payload
from tests.inferless.standin import ACCESS_TOKEN
from tests.inferless.world import ROOT, RUNTIME_FILE, World

pytestmark = pytest.mark.runtime

HF_TOKEN = "hf_opens_the_gate"
FRANCE = {"prompt": "What is the capital of France?", "system_prompt": "", "max_tokens": 10}
PINS = (ROOT / RUNTIME_FILE).read_text()
REMOTE_RUN = ("inferless", "remote-run", "app.py", "-c", RUNTIME_FILE)


@pytest.fixture(scope="module")
def cli_bin():
    return Path(os.environ["INFERLESS_CLI_BIN"])  # set by `make test-runtime`


@pytest.fixture(scope="module")
def logged_in_home(tmp_path_factory, cli_bin):
    world = World(tmp_path_factory.mktemp("login"), cli_bin)
    world.log_in()
    return world.home


@pytest.fixture
def logged_out(tmp_path, cli_bin, demo, miniature):
    world = World(tmp_path, cli_bin)
    (world.clone / ".env").write_text("PASSWORD=private")
    with world.editing() as state:
        state["hub"] = {
            DEMO_MODEL: {"folder": str(demo)},
            "acme/gated": {"folder": str(miniature), "token": HF_TOKEN},
        }
        state["secrets"] = {"hugging-face": {"HF_TOKEN": HF_TOKEN}}
    return world


@pytest.fixture
def world(logged_out, logged_in_home):
    shutil.copytree(logged_in_home, logged_out.home, dirs_exist_ok=True)
    return logged_out


def succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def downloaded_weights(world):
    return any(name.endswith(".safetensors") for name in world.state["downloads"])


def shows_token(result):
    """Any piece of it, since a terminal library may fold it or cut it short."""
    pieces = (ACCESS_TOKEN[start : start + 16] for start in range(len(ACCESS_TOKEN) - 16))
    return any(piece in result.stdout + result.stderr for piece in pieces)


def test_remote_run_carries_the_model_the_token_and_typed_flags(world):
    flags = ["--model", "acme/gated", "--hf_token", HF_TOKEN, "--prompt", "word " * 200, "--system_prompt", ""]

    result = world.run(
        *REMOTE_RUN, *flags, "--max-tokens", "7", "--do_sample", "false", "--top_k=5", "--timeout", "900"
    )

    assert "generated_text" in result.stdout, result.stdout + result.stderr
    response = ast.literal_eval(result.stdout.splitlines()[-1])
    assert 200 < response["prompt_tokens"] < 210
    assert (response["completion_tokens"], response["finish_reason"]) == (7, "length")
    (run,) = world.state["remote_runs"]
    assert ".env" not in run["files"]
    assert yaml.safe_load(run["runtime"]) == yaml.safe_load(PINS) | {"gpu": "A100", "timeout": 900}


def test_remote_run_with_no_flags_asks_for_the_default_model(world):
    result = world.run(*REMOTE_RUN, COLUMNS="1000")

    assert "SetupError: There is no GPU to run on, and the default model" in result.stdout  # the stand-in has none


def test_remote_run_names_a_bad_flag_before_it_calls_the_platform(world):
    result = world.run(*REMOTE_RUN, "--max-tokens", "many")

    assert "error: max_tokens: input should be a valid integer" in result.stdout
    assert world.state["remote_runs"] == []
    assert not shows_token(result)


def test_the_clis_own_deploy_answers_the_example_payloads(world):
    world.run("inferless", "deploy", "--gpu", "A100", "--runtime", RUNTIME_FILE, "--env", "MISTRAL_SERVE_MODEL=demo")
    examples = [json.loads((ROOT / f"schemas/examples/{name}.json").read_text()) for name in ("image", "conversation")]

    image, conversation, bad, good = world.answers([*examples, payload(top_p=2.0), payload(**FRANCE)])

    assert (world.model["configuration"]["machine_type"], world.built_runtime()) == ("A100", PINS)
    assert "red" in image["generated_text"].lower()
    assert "Rome" in conversation["generated_text"]
    assert bad["error"].startswith("top_p: ")
    assert "Paris" in good["generated_text"]


def test_the_clis_own_commands_work_in_the_copy_and_send_nothing_else(world):
    copy, flags = world.home / "mistral-app", ["--model", "acme/gated", "--secret", "hugging-face", "--batch-size", "2"]

    def copy_and_run_what_it_prints():
        command = succeeded(world.deploy("--copy-to", copy, *flags)).stdout.splitlines()[-1]
        world.run("sh", "-c", command.replace("--model-id ID", "--model-id model-1"))

    copy_and_run_what_it_prints()
    sent = world.built_files().keys()
    assert {name.split("/")[0] for name in sent} == {
        *(".mistral-serve.sha256", "app.py", "inferless.yaml", RUNTIME_FILE, "mistral_serve")
    }
    photo = data_url((ROOT / "tests/documents/sideways.heic").read_bytes())
    (answer,) = world.answers([payload(batched=True, prompt="What is this?", image_urls=photo, max_tokens=2)])
    assert answer["finish_reason"] == "length"

    result = world.run(*REMOTE_RUN, "--model", "demo", "--prompt", FRANCE["prompt"], "--max_tokens", "10", cwd=copy)
    assert "Paris" in result.stdout, result.stdout + result.stderr
    assert set(world.state["remote_runs"][0]["files"]) == sent

    (world.clone / "mistral_serve" / "added.py").write_text("")
    copy_and_run_what_it_prints()
    assert world.built_files().keys() == {*sent, "mistral_serve/added.py"}
    assert (list(world.state["imports"]), world.built_runtime()) == (["import-1"], PINS)


def test_the_bare_deploy_completes_and_its_start_names_the_missing_flag(world):
    world.run("inferless", "deploy", "--gpu", "A100")
    assert "model_import_id" in yaml.safe_load((world.clone / "inferless.yaml").read_text())

    last_line = world.start_replica([]).stderr.splitlines()[-1]

    assert "SetupError: This container lacks accelerate" in last_line
    assert f"--runtime {RUNTIME_FILE}" in last_line


def test_deploy_with_a_secret_a_volume_and_batching(world):
    config = (ROOT / "inferless.yaml").read_text() + "model_import_id: left-by-the-clis-own-deploy\n"
    (world.clone / "inferless.yaml").write_text(config)
    flags = ["--model", "acme/gated", "--secret", "hugging-face", "--volume", "weights", "--batch-size", "4"]
    result = succeeded(world.deploy(*flags, HF_TOKEN=HF_TOKEN))

    assert "inferless log -i import-1" in result.stdout
    assert (world.model["configuration"]["container_concurrency"], world.built_runtime()) == (4, PINS)
    assert ".env" not in world.built_files()
    assert HF_TOKEN not in json.dumps(world.model)
    assert (world.clone / "inferless.yaml").read_text() == config

    batch = [payload(batched=True, **fields) for fields in (FRANCE, {"image_urls": "data:image/png;base64,AAAA"})]
    good, bad = world.answers(batch)

    assert (good["completion_tokens"], good["finish_reason"]) == (10, "length")
    assert bad["finish_reason"] == "error"
    assert bad["generated_text"].startswith("image_urls[0]: ")
    assert downloaded_weights(world)

    with world.editing() as state:
        state["downloads"].clear()
    assert world.answers(batch) == [good, bad]
    assert not downloaded_weights(world)  # the second start read the volume


def test_later_runs_update_the_code_the_options_and_the_pins_of_the_same_deployment(world):
    succeeded(world.deploy("--model", "demo", "--max-images", "2"))

    (world.clone / "mistral_serve" / "added.py").write_text("")
    succeeded(world.deploy("--model", "demo", "--gpu", "A10", "--batch-size", "8", "--volume", "weights"))

    configuration = world.model["configuration"]
    assert (configuration["machine_type"], configuration["container_concurrency"]) == ("A10", 8)
    assert configuration["custom_volume_mount"] == "/var/nfs-mount/weights"
    assert world.model["variables"]["MISTRAL_SERVE_MAX_IMAGES"] == ""
    assert "mistral_serve/added.py" in world.built_files()
    assert b"batch_size: int = 8" in world.built_files()["app.py"]

    (world.clone / RUNTIME_FILE).write_text(PINS + "    - extra==1.0\n")
    succeeded(world.deploy("--model", "demo", "--gpu", "A10", "--batch-size", "8", "--volume", "weights"))

    assert "extra==1.0" in world.built_runtime()
    assert list(world.state["imports"]) == ["import-1"]


def test_the_timeout_the_region_and_the_least_replicas_reach_the_platform(world):
    def settled():
        return [str(world.model["configuration"][name]) for name in ("inference_time", "min_replica", "region")]

    succeeded(world.deploy("--model", "demo", "--timeout", "900", "--min-replicas", "1", "--region", "region-2"))
    assert settled() == ["900", "1", "AWS"]

    succeeded(world.deploy("--model", "demo", "--timeout", "600"))
    assert settled() == ["600", "0", "AWS"]

    assert "was made in region-2" in world.deploy("--model", "demo", "--region", "region-1").stderr


def test_a_failure_that_the_cli_exits_0_on_fails_and_hides_the_token(world):
    with world.editing() as state:
        state["refuse"] = "model_import/validate_model"
    alone = world.run("inferless", "deploy", "--gpu", "A100")
    assert alone.returncode == 0
    assert shows_token(alone)

    result = world.deploy("--model", "demo", FORCE_COLOR="1", COLUMNS="40")

    assert result.returncode == 1
    assert "not today" in result.stderr
    assert not shows_token(result)
    assert not list(world.home.rglob("deployments/*"))


def test_a_failed_update_fails(world):
    succeeded(world.deploy("--model", "demo"))

    for route, flags in (("model_import/rebuild_model", []), ("models/config/update", ["--gpu", "A10"])):
        with world.editing() as state:
            state["refuse"] = route
        result = world.deploy("--model", "demo", *flags)

        assert result.returncode == 1
        assert "mistral-small-3-1" in result.stderr.splitlines()[-1]


def test_an_unfinished_build_is_left_alone_and_a_failed_one_is_replaced(world):
    succeeded(world.deploy("--model", "demo"))
    with world.editing() as state:
        del state["imports"]["import-1"]["model_id"]

    result = world.deploy("--model", "demo")
    assert result.returncode == 1
    assert "still being built" in result.stderr

    with world.editing() as state:
        state["imports"]["import-1"]["status"] = "FAILURE"
    assert "import-2" in succeeded(world.deploy("--model", "demo")).stdout


@pytest.mark.parametrize(("newest_cli", "advice"), [("2.0.22", "inferless login"), ("9.0.0", "--upgrade")])
def test_a_cli_that_is_logged_out_or_too_old_stops_the_deploy(logged_out, newest_cli, advice):
    with logged_out.editing() as state:
        state["newest_cli"] = newest_cli

    result = logged_out.deploy("--model", "demo")

    assert result.returncode == 1
    assert advice in result.stderr
    assert logged_out.state["uploads"] == {}
