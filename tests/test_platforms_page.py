"""docs/platforms.md, held to the settings and the commands that it relies on."""

import ast
import re
import shlex

import yaml

from mistral_serve import Settings
from mistral_serve.entrypoints.cli import build_parser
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


def test_kubernetes_lets_the_server_drain():
    pod = next(yaml.safe_load_all(block("Kubernetes", "yaml")))["spec"]["template"]["spec"]

    assert pod["terminationGracePeriodSeconds"] > Settings().drain_seconds
