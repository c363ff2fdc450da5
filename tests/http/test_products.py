"""No request costs the product of two things that are limited only apart. Work is counted, and never timed."""

import asyncio
import json

import pytest
from pydantic import TypeAdapter, ValidationError

from mistral_serve import ChatRequest, InvalidRequest, Settings, admission
from mistral_serve.chat.grammar import lark
from mistral_serve.entrypoints.http import costs
from mistral_serve.protocols.chat import ChatCompletionRequest
from mistral_serve.protocols.flat_fields import FlatFields
from mistral_serve.protocols.formats import FORMATS
from mistral_serve.protocols.messages import Messages
from mistral_serve.protocols.responses import Responses
from mistral_serve.protocols.responses.request import ResponsesRequest
from mistral_serve.protocols.tables import Table
from tests.http.helpers import CHAT, HELLO, INVOCATIONS, SHORT, events, refusal, schema_format, served
from tests.support.sharing import variant

WRONG = [[0]] * 50


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (ChatCompletionRequest, {"messages": HELLO, "logit_bias": dict.fromkeys(range(50), "x")}),
        (ChatCompletionRequest, {"messages": WRONG}),
        (ChatCompletionRequest, {"messages": [{"role": "user", "content": WRONG}] * 50}),
        (ChatCompletionRequest, {"messages": HELLO, "tools": WRONG}),
        (ResponsesRequest, {"input": "a", "include": WRONG}),
        (FlatFields, {f"unknown{number}": 1 for number in range(50)}),
    ],
)
def test_only_the_first_of_many_wrong_values_is_described(model, body):
    with pytest.raises(ValidationError) as caught:
        model.model_validate(body)
    assert caught.value.error_count() == 1


def collections_in(schema):
    """Those in one of Pydantic's core schemas whose items can be wrong."""
    if isinstance(schema, list | tuple):
        for inner in schema:
            yield from collections_in(inner)
    elif isinstance(schema, dict):
        if schema.get("items_schema", schema.get("values_schema", {"type": "any"})) != {"type": "any"}:
            yield schema
        for key in schema.keys() - {"metadata", "default", "json_schema_input_schema"}:
            yield from collections_in(schema[key])


@pytest.mark.parametrize("wire", [wire for wire in FORMATS if wire.takes])
def test_every_list_of_every_format_stops_at_its_first_mistake(wire):
    collections = list(collections_in(TypeAdapter(wire.takes).core_schema))

    assert collections
    assert [each for each in collections if not each.get("fail_fast")] == []


UNREAD = [{"type": "unknown"}] * 11  # which would be refused for that, if any were looked at
FOUND = {"type": "search_result", "title": "", "source": "", "content": UNREAD}
SPACE = {"type": "namespace", "name": "a", "tools": UNREAD}


@pytest.mark.parametrize(
    ("wire", "field", "value"),
    [
        (Messages, "system", WRONG),
        (Messages, "messages", [{"role": "user", "content": [{"type": "tool_result", "content": [FOUND]}]}]),
        (Responses, "input", WRONG),
        (Responses, "tools", WRONG),
        (Responses, "input", [{"type": "additional_tools", "tools": [SPACE]}]),
        (Responses, "tools", [SPACE]),
    ],
)
def test_parts_are_counted_at_any_depth_before_they_are_rewritten(wire, field, value):
    body = {"input": "Q"} if wire is Responses else {"messages": HELLO, "max_tokens": 1}

    with pytest.raises(InvalidRequest, match=f"^{field}: .*max_parts"):
        wire(body | {field: value}, Settings(max_parts=10))


def test_choices_share_one_bias(miniature_llm):
    llm, sequences = variant(miniature_llm), []
    llm._engine.add = sequences.append

    asyncio.run(llm.submit_choices(ChatRequest(messages=HELLO, logit_bias={5: 1}), 8))

    assert len({id(sequence.sampling.bias) for sequence in sequences}) == 1
    assert len({sequence.sampling.seed for sequence in sequences}) == 8


@pytest.mark.parametrize(
    ("name", "value"),
    [("logit_bias", {"5": 1}), ("json_schema", '{"const": 1}'), ("tool_choice", {"name": "f"})],
)
def test_rows_hold_one_copy_of_what_they_share(name, value):
    body = {"inputs": {"messages": [HELLO] * 3, name: value}, "params": {"stop": ["."]}}

    first, *others = Table(body, Settings()).requests

    assert getattr(first, name) != ChatRequest.model_fields[name].default
    assert all(getattr(row, name) is getattr(first, name) and row.stop is first.stop for row in others)


def test_a_tool_that_is_allowed_many_times_counts_once():
    choice = {"type": "allowed_tools", "tools": [{"name": "f"}, {"name": "g"}] * 50}

    assert [tool.name for tool in ChatRequest(messages=HELLO, tool_choice=choice).tool_choice.tools] == ["f", "g"]


def test_a_bias_counts_once_for_each_prompt_or_row(miniature_llm):
    options = {"logit_bias": dict.fromkeys(range(1000, 1050), 1), "max_tokens": 1}
    with served(miniature_llm, max_body_values=100) as http:
        for path, body in (
            ("/v1/completions", lambda count: {"prompt": ["a"] * count, **options}),
            (INVOCATIONS, lambda count: {"inputs": {"messages": [HELLO] * count, **options}}),
        ):
            assert http.post(path, json=body(2)).status_code == 200
            assert refusal(http.post(path, json=body(3)))["param"] == "logit_bias"


def test_a_schema_counts_once_for_each_row(miniature_llm):
    def table(rows):
        return {"inputs": {"messages": [HELLO] * rows, "json_schema": {"const": 1, "description": "a " * 200}}}

    with served(miniature_llm, max_body_bytes=1000) as http:
        assert http.post(INVOCATIONS, json=table(2)).json() == {"predictions": ["1", "1"]}
        assert refusal(http.post(INVOCATIONS, json=table(3)))["param"] == "json_schema"


def test_choices_times_the_prompt_and_its_schemas(http, monkeypatch):
    large = SHORT | {"n": 256, "tools": [{"name": "f", "parameters": {"description": "-" * 40_000}}]}
    assert refusal(http.post(CHAT, json=large))["param"] == "n"

    schema = {"const": 1}
    body = SHORT | {"response_format": schema_format(schema)}
    each = http.post(CHAT, json=body).json()["usage"]["prompt_tokens"] + len(json.dumps(schema))
    monkeypatch.setattr(admission, "MAX_COPIED", 2 * each)
    assert http.post(CHAT, json=body | {"n": 2}).status_code == 200
    assert "at most 2 at a time" in refusal(http.post(CHAT, json=body | {"n": 3}))["message"]


def test_choices_times_tokens_times_alternatives(http, monkeypatch):
    monkeypatch.setattr(costs, "MAX_SCORES", 2 * 25 * 21)
    body = SHORT | {"n": 2, "max_tokens": 25, "logprobs": True, "top_logprobs": 20}
    longer = body | {"max_tokens": 26}

    choices = http.post(CHAT, json=body).json()["choices"]

    assert [len(choice["logprobs"]["content"]) for choice in choices] == [25, 25]
    assert refusal(http.post(CHAT, json=longer))["param"] == "logprobs"
    assert events(http.post(CHAT, json=longer | {"stream": True}))[-1]["error"]["param"] == "logprobs"


def test_the_tools_of_a_request_share_one_time_to_compile(miniature_llm, monkeypatch):
    monkeypatch.setattr(lark, "MAX_TOOL_SECONDS", -1)

    with pytest.raises(InvalidRequest, match=r"tools: they take over"):
        variant(miniature_llm).chat(HELLO, tools=[{"name": "f"}], max_tokens=1)
