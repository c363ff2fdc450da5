"""The key, the metrics and the spec."""

import json
import re

import openai
import pytest
from jsonschema import Draft202012Validator

from mistral_serve import ChatRequest
from mistral_serve.entrypoints.http.app import attach_model, create_loading_app
from mistral_serve.entrypoints.http.server import Server
from mistral_serve.protocols.flat_fields import FlatFields
from testbed import pictures
from testbed.server import running
from tests.chat.support import call, tool
from tests.http.helpers import CHAT, SHORT, http_client, metric, openai_client, refusal, served, user
from tests.support.sharing import variant

KEY = "sésame-0123"
LOCKED = (
    CHAT, "/v1/responses", "/v1/completions", "/tokenize", "/v1/models", "/v1/models/{name}", "/invocations",
    "/v2/models/{name}/infer", "/v2/models/{name}/versions/1/infer", "/v1/responses/compact", "/v1/messages",
    "/v1/messages/count_tokens",
)  # fmt: skip


def bearer(key, scheme="Bearer"):
    return {"Authorization": f"{scheme} {key}".encode()}


@pytest.fixture(scope="module")
def locked(miniature_llm):
    with served(miniature_llm, api_key=f"{KEY}\n") as http:
        yield http


def test_only_health_metrics_and_the_pages_need_no_key(locked):
    for path in (*LOCKED, "/not/yet/a/route"):
        assert (locked.get(path).status_code, locked.post(path).status_code) == (401, 401)
    for path in ("/", "/page.css", "/page.js", "/docs", "/openapi.json", "/health", "/ping", "/metrics"):
        assert locked.get(path).status_code == 200
    assert locked.head("/health").status_code == locked.head("/ping").status_code == 200


def test_while_the_model_loads_the_pages_open_and_all_else_is_told_so(miniature_llm):
    llm = variant(miniature_llm, api_key=KEY)
    app = create_loading_app(llm.settings)

    with running(Server(app, llm.settings)) as url, http_client(url, headers=bearer(KEY)) as http:

        def responses():
            return [http.get("/health"), http.get("/ping"), http.get("/metrics"), http.post(CHAT, json=SHORT)]

        for response in responses():
            assert refusal(response, 503)["code"] == "model_loading"
            assert int(response.headers["retry-after"]) > 0
        assert [http.get(path).status_code for path in ("/", "/docs", "/openapi.json")] == [200] * 3
        assert http.post(CHAT, json=SHORT, headers=bearer("wrong")).status_code == 401

        attach_model(app, llm)

        assert [response.status_code for response in responses()] == [200] * 4


@pytest.mark.parametrize("headers", [{}, bearer(KEY[:-1]), bearer(KEY + "4"), bearer("ключ"), bearer(KEY, "Basic")])
def test_a_wrong_key_gets_401(locked, headers):
    response = locked.post(CHAT, json=SHORT, headers=headers)

    assert refusal(response, 401)["code"] == "invalid_api_key"
    assert response.headers["www-authenticate"] == "Bearer"


def test_the_right_key_passes(locked):
    for scheme in ("Bearer", "bearer"):
        assert locked.post(CHAT, json=SHORT, headers=bearer(KEY, scheme)).status_code == 200
    with pytest.raises(openai.AuthenticationError):
        openai_client(str(locked.base_url).rstrip("/"), "wrong").models.list()


@pytest.mark.parametrize(
    ("as_bearer", "own", "status"), [(None, KEY, 200), ("none", KEY, 200), (KEY, "none", 200), ("a", "b", 401)]
)
def test_the_key_may_come_in_anthropics_header_on_any_route(locked, as_bearer, own, status):
    headers = {"X-Api-Key": own.encode()} | (bearer(as_bearer) if as_bearer else {})

    assert locked.get("/v1/models", headers=headers).status_code == status


def test_a_page_may_send_anthropics_headers(miniature_llm):
    names, origin = "x-api-key,anthropic-version,anthropic-beta", "https://app.example.com"
    asked = {"Origin": origin, "Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": names}
    with served(miniature_llm, api_key=KEY, allowed_origins=origin) as http:
        preflight = http.options(CHAT, headers=asked)

    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (200, names)


def test_a_wrong_path_or_method_is_told_the_right_one(http):
    assert CHAT in refusal(http.post("/chat/completions", json=SHORT), 404)["message"]
    assert "POST" in refusal(http.get(CHAT), 405)["message"]
    assert http.get(CHAT).headers["allow"] == "POST"


def test_metrics_agree_with_what_the_clients_were_told(miniature_llm):
    body = SHORT | {"messages": user("Counted twice. " * 20)}
    with served(miniature_llm) as http:
        usages = [http.post(CHAT, json=body).json()["usage"] for _ in range(2)]
        http.post(CHAT, json=body | {"temperature": -1})
        expected = {
            "prompt_tokens_total": 2 * usages[0]["prompt_tokens"],
            "request_prompt_tokens_sum": 2 * usages[0]["prompt_tokens"],
            "prefix_cache_queries_total": 2 * usages[0]["prompt_tokens"],
            "prefix_cache_hits_total": usages[1]["prompt_tokens_details"]["cached_tokens"],
            "generation_tokens_total": 8,
            "request_generation_tokens_sum": 8,
            "inter_token_latency_seconds_count": 6,
            "time_to_first_token_seconds_count": 2,
        }

        assert {name: metric(http, name, model_name=miniature_llm.model_name) for name in expected} == expected
        assert metric(http, "request_success_total", finished_reason="length") == 2
        assert metric(http, "http_requests_total", status="400") == 1
        stages = ("request_queue_time", "time_to_first_token", "e2e_request_latency")
        queued, first, last = (metric(http, f"{stage}_seconds_sum") for stage in stages)
        assert 0 <= queued < first < last
        assert re.findall(r"(?m)^\S+:cuda_graphs{.*} (.*)", http.get("/metrics").text) == ["0.0"]  # a CPU has none
        kernels = miniature_llm.stats().kernels
        assert metric(http, "kernel_info", operation="attention", kernel=kernels["attention"]) == 1
        assert metric(http, "kernel_info", operation="attention", kernel="triton") == 0


def test_the_spec_has_every_route_and_field_and_no_loose_reference(http):
    spec = http.get("/openapi.json").json()
    schemas = spec["components"]["schemas"]
    chat = schemas["ChatCompletionRequest"]["properties"]

    assert spec["paths"].keys() == {*LOCKED, "/health", "/metrics"}
    assert set(schemas["InputTensor"]["properties"]["name"]["enum"]) == FlatFields.model_fields.keys()
    for name, field in ChatRequest.model_fields.items():
        assert field.is_required() or chat[name].get("default") == field.default
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(spec))) == schemas.keys()
    secured = {path for path, item in spec["paths"].items() if any("security" in each for each in item.values())}
    assert secured == spec["paths"].keys() - {"/health", "/metrics"}


def fits(spec, content, value):
    schema = content["content"]["application/json"]["schema"]
    return Draft202012Validator(schema | {"components": spec["components"]}).is_valid(value)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, "ChatCompletionRequest"),
        ("/invocations", "ChatCompletionRequest"),
        ("/invocations", "TableRequest"),
        ("/v2/models/{name}/infer", "InferRequest"),
        ("/v2/models/{name}/versions/1/infer", "InferRequest"),
    ],
)
def test_the_specs_examples_work_and_are_answered_as_it_says(http, path, body):
    spec = http.get("/openapi.json").json()
    operation, [example] = spec["paths"][path]["post"], spec["components"]["schemas"][body]["examples"]

    answer, refused = (http.post(path.format(name="any"), json=sent).json() for sent in (example, {}))

    assert fits(spec, operation["requestBody"], example)
    assert fits(spec, operation["responses"]["200"], answer)
    assert fits(spec, operation["responses"]["default"], refused)
    assert not fits(spec, operation["responses"]["200"], refused)


def test_the_spec_takes_what_openais_clients_send_and_states_the_ranges(http):
    spec = http.get("/openapi.json").json()
    body = spec["paths"][CHAT]["post"]["requestBody"]
    picture = pictures.image_part(pictures.noise(8, 8))
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [picture, {"type": "text", "text": "Weather?"}]},
        {"role": "assistant", "content": None, "tool_calls": [call("a")]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain."},
    ]
    sent = {"messages": messages, "tools": [tool("f")], "tool_choice": tool("f"), "stop": "x", "max_tokens": 1}

    assert fits(spec, body, sent)
    assert http.post(CHAT, json=sent).status_code == 200
    for mistake in ({"temperature": -1}, {"n": 0}, {"tools": [tool("no spaces")]}, {"messages": [{"role": "x"}]}):
        assert not fits(spec, body, sent | mistake)
        assert http.post(CHAT, json=sent | mistake).status_code == 400


def test_null_stands_for_any_field_that_may_be_left_out_in_the_spec_as_on_the_server(http):
    spec = http.get("/openapi.json").json()

    def nulls(kind, **given):
        return dict.fromkeys(spec["components"]["schemas"][kind]["properties"]) | given

    messages = [nulls("Message", role="user", content="Hello")]
    tools = [{"type": "function", "function": nulls("Tool", name="f")}]
    named = nulls("ResponseFormat", type="json_schema", json_schema=nulls("NamedSchema", schema={}))
    chat = nulls("ChatCompletionRequest", messages=messages, max_tokens=1)
    rows, params = [nulls("RowRequest", messages=messages)], nulls("TableParams", max_tokens=1)
    nested = {"text": nulls("TextOptions"), "reasoning": nulls("Reasoning")}
    tensors = [{"name": "max_tokens", "data": [1]}, {"name": "seed", "data": [None]}]

    for path, body in [
        (CHAT, chat),
        (CHAT, chat | {"tools": tools, "stream_options": nulls("StreamOptions")}),
        (CHAT, chat | {"response_format": named}),
        ("/v1/responses", nulls("ResponsesRequest", input="Hello", max_output_tokens=1, **nested)),
        ("/v1/completions", nulls("CompletionRequest", prompt="Hello")),
        ("/tokenize", nulls("TokenizeText", prompt="Hello")),
        ("/invocations", nulls("TableRequest", dataframe_records=rows, params=params)),
        ("/v2/models/{name}/infer", nulls("InferRequest", inputs=tensors)),
    ]:
        operation = spec["paths"][path]["post"]
        assert fits(spec, operation["requestBody"], body), path
        assert http.post(path.format(name="any"), json=body).status_code == 200, path
    assert not fits(spec, spec["paths"][CHAT]["post"]["requestBody"], chat | {"messages": None})
