"""`mlflow log --register` and `mlflow deploy`, with Databricks' and MLflow's own clients, against the stand-in."""

import logging
import os

import pytest
from databricks.sdk import WorkspaceClient, _base_client
from databricks.sdk.errors import InvalidParameterValue
from mlflow.deployments import get_deploy_client

from mistral_serve import Settings, SetupError, log_mlflow_model
from mistral_serve.entrypoints.cli import main
from testbed import pictures
from tests.mlflow.support import GREEDY, ask, plain_conversation, recipe_conversation
from tests.mlflow.workspace import SE, TOKEN, standing_in

FRANCE = ask("What is the capital of France?")
ONE_WORKER = {"MLFLOW_MODELS_WORKERS": "1"}


@pytest.fixture(scope="module")
def workspace(store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workspace")
    (folder / "empty.cfg").touch()
    with standing_in(folder) as workspace, pytest.MonkeyPatch.context() as patch:
        # No login of the person who runs the tests may be found, and no other way to log in tried.
        for name in [name for name in os.environ if name.startswith("DATABRICKS_")]:
            patch.delenv(name)
        patch.setenv("DATABRICKS_CONFIG_FILE", str(folder / "empty.cfg"))
        patch.setenv("DATABRICKS_AUTH_TYPE", "pat")
        patch.setenv("DATABRICKS_HOST", workspace.url)
        patch.setenv("DATABRICKS_TOKEN", TOKEN)
        patch.setenv("MLFLOW_REGISTRY_URI", "databricks-uc")
        yield workspace


@pytest.fixture(scope="module")
def uri(workspace, exact):
    return log_mlflow_model(exact, register="Main.Vision.Small")


def deploy(*arguments):
    return main(["mlflow", "deploy", *arguments])


def run_printed_python(capsys):
    python, _, sql = capsys.readouterr().out.partition("-- From SQL:")
    exec(python, {})
    return capsys.readouterr().out, sql


def test_the_recipe_from_registering_to_querying(workspace, uri, miniature_llm, capsys, caplog):
    assert uri == "models:/main.vision.small/1"
    workspace.progress = [("IN_PROGRESS", "Building the container")]

    with caplog.at_level(logging.INFO, "mistral_serve"):
        assert deploy(uri) == 0

    assert "Building the container" in caplog.text
    assert workspace.entities["small"] == {
        "entity_name": "main.vision.small", "entity_version": "1", "workload_type": "GPU_MEDIUM",
        "workload_size": "Small", "scale_to_zero_enabled": True, "environment_vars": ONE_WORKER,
    }  # fmt: skip
    printed, sql = run_printed_python(capsys)
    assert printed.strip()
    assert "ai_query(\n  'small'" in sql

    picture = pictures.noise(56, 56)
    expected = [miniature_llm.chat(messages, **GREEDY).text for messages in (plain_conversation(picture), FRANCE)]
    rows = [{"messages": messages, **GREEDY} for messages in (recipe_conversation(picture), FRANCE)]
    endpoints = WorkspaceClient().serving_endpoints
    assert endpoints.query("small", dataframe_records=rows).predictions == expected
    reply = get_deploy_client("databricks").predict(endpoint="small", inputs={"dataframe_records": rows})
    assert reply["predictions"] == expected
    with pytest.raises(InvalidParameterValue, match=r"rows\[0\].temperature"):
        endpoints.query("small", dataframe_records=[{"messages": FRANCE, "temperature": -1}])


def test_a_second_deploy_updates_the_endpoint(workspace, uri, exact, capsys):
    assert deploy(uri, "--endpoint", "twice") == 0
    chat = log_mlflow_model(exact, chat=True, register="main.vision.small")
    options = ["--workload-type", "GPU_LARGE_RTX", "--no-scale-to-zero", "--env", "HF_TOKEN={{secrets/hub/token}}"]
    capsys.readouterr()

    assert deploy(chat, "--endpoint", "twice", *options, "--env", "A=b=c") == 0

    assert ("PUT", f"{SE}/twice/config") in workspace.calls
    assert workspace.entities["twice"] == {
        "entity_name": "main.vision.small", "entity_version": "2", "workload_type": "GPU_LARGE_RTX",
        "workload_size": "Small", "scale_to_zero_enabled": False,
        "environment_vars": ONE_WORKER | {"HF_TOKEN": "{{secrets/hub/token}}", "A": "b=c"},
    }  # fmt: skip
    printed, sql = run_printed_python(capsys)
    assert printed.strip()
    assert "modelParameters" in sql


OURS = {"entity_name": "main.vision.small", "entity_version": "1"}
THEIRS = {"entity_name": "main.fraud.score", "entity_version": "7"}
DEFAULTS = {"workload_type": "GPU_MEDIUM", "workload_size": "Small", "scale_to_zero_enabled": True}
REPLICAS = {"min_replicas": 1, "max_replicas": 3}
TUNED = {
    "workload_type": "GPU_THAT_THE_SDK_LACKS", "scale_to_zero_enabled": False, "instance_profile_arn": "arn:reader",
    "environment_vars": {"HF_TOKEN": "{{secrets/hub/token}}", "A": "1"},
}  # fmt: skip
TABLES = {"catalog_name": "main", "schema_name": "logs", "enabled": True}


@pytest.mark.parametrize(
    ("old", "flags", "new"),
    [
        (OURS | TUNED | REPLICAS | {"name": "live", "creator": "ann"}, "", TUNED | REPLICAS | {"name": "live"}),
        (OURS | TUNED | REPLICAS, "--workload-size medium", TUNED | {"workload_size": "Medium"}),
        (OURS | TUNED, "--env HF_TOKEN= --env B=2", TUNED | {"environment_vars": {"A": "1", "B": "2"}}),
        (OURS | DEFAULTS | {"entity_version": "9", "name": "small-9"}, "", DEFAULTS),
        (THEIRS | TUNED | REPLICAS | {"name": "live"}, "--replace", TUNED | REPLICAS),
        (THEIRS | {"workload_type": "CPU", "workload_size": "Large"}, "--replace", DEFAULTS),
        ({"name": "gpt", "external_model": {"provider": "openai"}}, "--replace", DEFAULTS),
    ],
    ids=[
        "no flags",
        "a size",
        "variables",
        "a made-up name",
        "another on a GPU",
        "another on a CPU",
        "an external one",
    ],
)
def test_an_endpoint_keeps_the_settings_that_are_left_out(workspace, uri, old, flags, new):
    workspace.configs["tuned"] = {"served_entities": [old], "auto_capture_config": TABLES}

    assert deploy(uri, "--endpoint", "tuned", *flags.split()) == 0

    new = new | {"environment_vars": ONE_WORKER | new.get("environment_vars", {})}
    assert workspace.configs["tuned"] == {"served_entities": [OURS | new], "auto_capture_config": TABLES}


@pytest.mark.parametrize(
    ("serving", "words"),
    [
        ([THEIRS], "serves main.fraud.score version 7. Add --replace"),
        ([{"name": "gpt", "external_model": {"provider": "openai"}}], "serves gpt. Add --replace"),
        ([OURS, THEIRS], "version 1 and main.fraud.score version 7"),
        ([OURS, OURS | {"entity_version": "2"}], "version 1 and main.vision.small version 2"),
    ],
)
def test_nothing_else_on_an_endpoint_is_replaced_unasked(workspace, uri, capsys, serving, words):
    workspace.configs["taken"] = {"served_entities": serving}
    before = len(workspace.calls)

    assert deploy(uri, "--endpoint", "taken") == 1

    assert words in capsys.readouterr().err
    assert {method for method, _ in workspace.calls[before:]} == {"GET"}


@pytest.mark.parametrize(("cloud", "card"), [("AWS", "GPU_MEDIUM"), ("GCP", "GPU_MEDIUM"), ("AZURE", "GPU_LARGE")])
def test_the_default_card_is_one_that_the_cloud_offers(workspace, uri, monkeypatch, cloud, card):
    monkeypatch.setenv("DATABRICKS_CLOUD", cloud)

    assert deploy(uri, "--endpoint", cloud) == 0

    assert workspace.entities[cloud]["workload_type"] == card


def test_the_printed_call_outwaits_the_sdks_default(workspace, uri, monkeypatch, capsys):
    assert deploy(uri, "--endpoint", "patient") == 0
    monkeypatch.setattr(_base_client, "_DEFAULT_HTTP_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr(workspace, "answer_seconds", 0.2)

    assert run_printed_python(capsys)[0].strip()


@pytest.mark.parametrize(
    ("progress", "options", "words"),
    [
        (("UPDATE_FAILED", "Out of memory"), [], "did not come up: Out of memory"),
        (("NOT_UPDATING", "It crashed"), [], "did not come up: It crashed"),
        (("IN_PROGRESS", "Waiting for a GPU"), ["--timeout", "0.01"], "stopped waiting for slow (Waiting for a GPU)"),
    ],
)
def test_an_endpoint_that_is_not_ready_gives_databricks_reason(workspace, uri, capsys, progress, options, words):
    assert deploy(uri, "--endpoint", "slow") == 0
    workspace.progress = [progress]
    capsys.readouterr()

    assert deploy(uri, "--endpoint", "slow", *options) == 1

    out, err = capsys.readouterr()
    assert words in err
    assert not out


@pytest.mark.parametrize(
    ("token", "version", "words"),
    [("", 1, "DATABRICKS_TOKEN"), ("wrong", 1, "Invalid access token"), (TOKEN, 99, "version does not exist")],
)
def test_a_refusal_by_databricks_is_an_error_with_its_cause(uri, monkeypatch, capsys, token, version, words):
    monkeypatch.setenv("DATABRICKS_TOKEN", token)

    assert deploy(f"main.vision.small/{version}", "--endpoint", "refused") == 1
    assert words in capsys.readouterr().err


def test_an_endpoints_name_may_be_as_long_as_the_limit(uri):
    assert deploy(uri, "--endpoint", "e" * 63) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["models:/m-0123"], "--register"),
        (["main.vision.small"], "models:/catalog.schema.model/1"),
        (["models:/small/1"], "three parts"),
        (["a.b.c/1", "--endpoint", "it's"], "cannot name an endpoint"),
        (["a.b.c/1", "--endpoint", "e" * 64], "cannot name an endpoint"),
        (["a.b.c/1", "--env", "HF_TOKEN=hf_in_the_clear"], "HF_TOKEN={{secrets/SCOPE/KEY}}"),
    ],
)
def test_a_wrong_deploy_is_refused_before_any_call(workspace, capsys, arguments, words):
    before = len(workspace.calls)

    assert deploy(*arguments) == 1

    error = capsys.readouterr().err
    assert words in error
    assert "hf_in_the_clear" not in error
    assert len(workspace.calls) == before


@pytest.mark.parametrize("name", ["small", "a.b", "a..c", "main.vision.small-3.1", "a.b.c d", "a.b/c.d", "a.b.c\n", ""])
def test_a_wrong_unity_catalog_name_is_refused_before_any_call(workspace, exact, name):
    before = len(workspace.calls)

    with pytest.raises(SetupError, match="not a Unity Catalog name"):
        log_mlflow_model(exact, register=name)

    assert len(workspace.calls) == before


def test_a_missing_login_is_found_before_the_weights_are_quantized(workspace, exact, monkeypatch):
    monkeypatch.delenv("DATABRICKS_TOKEN")

    with pytest.raises(SetupError, match=r"^no Databricks login"):
        log_mlflow_model(exact, register="main.vision.small")


def test_an_entrypoint_is_refused_where_its_environment_cannot_be_packed(workspace, exact):
    with pytest.raises(SetupError, match="serverless"):
        log_mlflow_model(exact, chat=True, entrypoint=True, register="main.vision.small")


def test_a_model_that_cannot_be_registered_stays_logged(workspace, demo):
    with pytest.raises(SetupError, match=r"logged as models:/m-\w+, but .* Catalog does not exist"):
        log_mlflow_model(Settings(model="demo"), weights=False, register="missing.vision.small")
