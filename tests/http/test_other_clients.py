"""schemathesis, LangChain, LiteLLM and guidellm."""

import json
from functools import partial

import pytest

from tests.support import clients

pytestmark = pytest.mark.slow


@pytest.fixture
def run_client(miniature, tmp_path):
    return partial(clients.run_client, miniature, tmp_path)


@pytest.mark.parametrize("name", ["langchain", "litellm"])
def test_text_images_streams_schemas_and_tools_work_in(run_client, name):
    run_client("python", "-m", "tests.http.other_clients", name, "{url}")


def test_schemathesis_finds_no_5xx_and_no_answer_outside_the_spec(run_client):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--checks", checks, "--max-examples", "100", "--seed", "0", "--request-timeout", "300"]
    options += ["--header", "Authorization: Bearer sesame"]  # one worker: 3.11's ast.parse is not thread-safe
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
