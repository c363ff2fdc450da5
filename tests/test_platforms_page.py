"""docs/platforms.md, held to the settings and the commands that it relies on."""

import ast
import re
import shlex

import pytest
import yaml

from mistral_serve import Settings
from mistral_serve.entrypoints.cli import build_parser
from tests.http.test_container import variables
from tests.test_docs import text_of

PAGE = text_of("platforms.md")


def block(heading, language):
    return re.search(rf"(?s)## {heading}\n.*?```{language}\n(.*?)```", PAGE)[1]


def test_every_variable_is_a_setting():
    named = {name.lower() for name in re.findall(r"MISTRAL_SERVE_(\w+)", PAGE)}

    assert {"model"} < named <= Settings.model_fields.keys()


def test_the_start_commands_listen_where_their_platforms_look():
    baseten, modal = yaml.safe_load(block("Baseten", "yaml"))["docker_server"], block("Modal", "python")
    ports = [baseten["server_port"], int(re.search(r"web_server\((\d+)", modal)[1])]
    commands = [shlex.split(baseten["start_command"])[2].split(), ast.literal_eval(re.search(r"Popen(.*)", modal)[1])]

    for command, port in zip(commands, ports, strict=True):
        args = build_parser().parse_args(command[command.index("mistral-serve") + 1 :])
        assert (args.host, int(args.port)) == ("0.0.0.0", port)


@pytest.mark.parametrize("platform", re.findall(r"^## (.*)", PAGE, re.MULTILINE))
def test_a_recipe_has_a_key_unless_its_platform_checks_one(platform):
    section = PAGE.split(f"## {platform}\n")[1].split("\n## ")[0]
    opened = re.search(r'--behind-gateway|MISTRAL_SERVE_BEHIND_GATEWAY(=|": ")true', section)

    assert bool(opened) == (platform in ("Baseten", "Hugging Face Endpoints", "RunPod", "SageMaker"))
    assert opened or "MISTRAL_SERVE_API_KEY" in section


def test_on_sagemaker_all_that_the_image_stores_goes_to_the_large_disk():
    given = ast.literal_eval(re.search(r"(?s)variables = (\{.*?\})", block("SageMaker", "python"))[1])
    stored = [name for name, value in variables("ENV").items() if value.startswith("/data/")]

    assert {given[name].split("/")[1] for name in stored} == {"tmp"}


def test_kubernetes_lets_the_server_drain():
    pod = next(yaml.safe_load_all(block("Kubernetes", "yaml")))["spec"]["template"]["spec"]

    assert pod["terminationGracePeriodSeconds"] > Settings().drain_seconds
