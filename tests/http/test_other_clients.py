"""schemathesis, LangChain, LiteLLM and guidellm, from the environment that `make test-slow` builds.

Each runs with the server in a namespace that has only loopback: they look things up by themselves, and schemathesis
invents image URLs.
"""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.support import namespace

pytestmark = pytest.mark.slow

QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
}


@pytest.fixture
def run_client(miniature, tmp_path, pytestconfig):
    if "CLIENTS_BIN" not in os.environ:
        pytest.skip("`make test-slow` builds the clients' environment")

    def run(program, *arguments, context=640):
        server = [sys.executable, "-m", "tests.http.beside_server", miniature]
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= QUIET | {"PYTHONPATH": str(pytestconfig.rootpath), "HOME": str(tmp_path)}
        environment["MISTRAL_SERVE_KV_CACHE_TOKENS"] = str(context)
        command = [*server, Path(os.environ["CLIENTS_BIN"]) / program, *arguments]
        result = namespace.run(command, timeout=1800, cwd=tmp_path, env=environment)
        print(result.stdout, result.stderr)
        assert result.returncode == 0

    return run


@pytest.mark.parametrize("name", ["langchain", "litellm"])
def test_text_images_streams_schemas_and_tools_work_in(run_client, name):
    run_client("python", "-m", "tests.http.other_clients", name, "{url}")


def test_schemathesis_finds_no_5xx_and_no_answer_outside_the_spec(run_client):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--checks", checks, "--max-examples", "100", "--seed", "0", "--request-timeout", "300"]
    options += ["--header", "Authorization: Bearer sesame", "--workers", "4"]
    # Most of its requests have no token limit, and only the context stops the miniature.
    run_client("schemathesis", "run", "{url}/openapi.json", *options, context=144)


def test_guidellm_gets_the_tokens_that_it_asks_for(run_client, miniature, tmp_path):
    run_client(
        *("guidellm", "run", "--backend", "kind=openai_http,target={url},api_key=sesame"),
        *("--tokenizer", f"kind=huggingface_auto,model={miniature}"),
        *("--data", "kind=synthetic_text,prompt_tokens=32,output_tokens=16"),
        *("--profile", "kind=concurrent,streams=4", "--constraint", "kind=max_requests,count=20"),
    )

    [benchmark] = json.loads((tmp_path / "benchmarks.json").read_bytes())["benchmarks"]
    assert benchmark["requests"]["errored"] == []
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] == [16] * 20
