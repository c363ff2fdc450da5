"""Requests that agent frameworks and their tools really send, against the demo model.

Each line of cases.jsonl has a `request` and what to `expect`. A twin is the request with some fields replaced.
"""

import json
from pathlib import Path

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from testbed.server import serving
from tests.http.helpers import openai_client
from tests.support.sharing import variant


def expand(value):
    return value["$repeat"][0] * value["$repeat"][1] if "$repeat" in value else value


LINES = Path(__file__).with_name("cases.jsonl").read_text(encoding="utf-8").splitlines()
CASES = [json.loads(line, object_hook=expand) for line in LINES]


@pytest.fixture(scope="module")
def ask(demo_llm):
    def ask(request):
        stream = request.get("stream", False)
        answer = client.chat.completions.create(model="any", messages=[], stream=stream, extra_body=request)
        if not stream:
            return answer
        state = ChatCompletionStreamState()
        for chunk in answer:
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    with serving(variant(demo_llm)) as url, openai_client(url) as client:
        yield ask


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(ask, case):
    request, expect = case["request"], dict(case["expect"])
    if expect.pop("status") == 400:
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(request)
        assert any(words in refusal.value.body["message"] for words in expect["error_names"])
        return

    answer = ask(request)

    [choice] = answer.choices
    for check, expected in expect.items():
        match check:
            case "finish_reason":
                assert choice.finish_reason == expected
            case "completion_tokens":
                assert answer.usage.completion_tokens == expected
            case "same_as":
                assert choice.message.content == ask(request | expected).choices[0].message.content
            case "longer_prompt_than":
                assert answer.usage.prompt_tokens >= ask(request | expected).usage.prompt_tokens + expected["by"]
            case "valid_json":
                schema = request["response_format"]["json_schema"]["schema"]
                jsonschema.validate(json.loads(choice.message.content), schema)
            case "calls_one_of":
                [call] = choice.message.tool_calls
                schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in request["tools"]}
                assert call.id
                assert call.function.name in expected
                jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
            case _:
                pytest.fail(f"no such check: {check}")
