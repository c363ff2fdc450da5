"""Other people's clients, from the environment that `make test-slow` builds.

Each runs with the server in a namespace that has only loopback: they look things up by themselves, and schemathesis
invents image URLs.
"""

import os
import sys
from pathlib import Path

import pytest

from tests.support import namespace

QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


def run_client(model, folder, program, *arguments, context=640, **variables):
    """Returns what it printed. `{url}` in an argument stands for the server's."""
    if "CLIENTS_BIN" not in os.environ:
        pytest.skip("`make test-slow` builds the clients' environment")
    return run_beside_server(model, folder, [Path(os.environ["CLIENTS_BIN"]) / program, *arguments], context, variables)


def run_beside_server(model, folder, command, context, variables):
    server = [sys.executable, "-m", "tests.http.beside_server", model]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= QUIET | variables | {"PYTHONPATH": str(Path(__file__).parents[2]), "HOME": str(folder)}
    environment["MISTRAL_SERVE_KV_CACHE_TOKENS"] = str(context)
    result = namespace.run([*server, *command], timeout=1800, cwd=folder, env=environment)
    print(result.stdout, result.stderr)
    assert result.returncode == 0
    return result.stdout
