"""/v1/responses through the openai client, whose own types and stream reader are the oracle."""

import json
from typing import Literal

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from mistral_serve.model.runner import Runner
from testbed import pictures, scripted
from tests.http.helpers import refusal


class Weather(BaseModel):
    city: Literal["Oslo", "Lima"]


TOOL = {"type": "function", "name": "weather", "description": "Looks.", "parameters": Weather.model_json_schema()}
CALL = {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": '{"city": "Oslo"}'}
GREEDY = {"model": "any", "temperature": 0}
EVENT = TypeAdapter(ResponseStreamEvent)


def respond(client, **body):
    """The response, once it has proved valid, and the same as its stream adds up to."""

    def gist(response):
        ids = {"id", "call_id", "parsed", "parsed_arguments"}
        items = [item.model_dump(exclude={*ids, "content"}, exclude_none=True) for item in response.output]
        parts = [part for item in response.output for part in getattr(item, "content", None) or []]
        parts = [(part.text, [each.token for each in getattr(part, "logprobs", [])]) for part in parts]
        return response.status, items, parts, response.usage.total_tokens

    whole = Response.model_validate_json(client.responses.with_raw_response.create(**GREEDY, **body).text, strict=True)
    text = client.responses.with_raw_response.create(**GREEDY, **body, stream=True).http_response.read().decode()
    names, events = [], []
    for block in text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        names.append(name.removeprefix("event: "))
        events.append(EVENT.validate_json(data.removeprefix("data: "), strict=True))

    assert names == [event.type for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert gist(events[-1].response) == gist(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    for index, item in enumerate(whole.output):
        added = "".join(e.delta for e in events if e.type.endswith(".delta") and e.output_index == index)
        assert added == (item.arguments if item.type == "function_call" else item.content[0].text)
    return whole


def test_the_answer_and_the_counts_are_those_of_chat_completions(client):
    url = pictures.data_url(pictures.noise(40, 30))
    function = {name: value for name, value in TOOL.items() if name != "type"}
    items = [
        {"role": "developer", "content": "Use metres."},
        {"role": "user", "content": [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Q"}]},
        {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hmm."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        CALL,
        {"type": "function_call_output", "call_id": "call_1", "output": [{"type": "input_text", "text": "Snow."}]},
    ]
    calls = [{"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": CALL["arguments"]}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "system", "content": "Use metres."},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Q"}]},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hmm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": "Snow."},
    ]

    response = respond(
        client, instructions="Be brief.", input=items, tools=[TOOL], max_output_tokens=12, top_logprobs=2
    )
    chat = client.chat.completions.create(
        **GREEDY, messages=messages, tools=[{"type": "function", "function": function}], max_tokens=12, logprobs=True
    )

    assert response.output_text == chat.choices[0].message.content
    assert (response.usage.input_tokens, response.usage.output_tokens) == (chat.usage.prompt_tokens, 12)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    scores = [
        [each.logprob for each in part]
        for part in (response.output[0].content[0].logprobs, chat.choices[0].logprobs.content)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-3)


def test_a_tool_loop(caller):
    question = [{"role": "user", "content": "Weather?"}]

    [call] = respond(caller, input=question, tools=[TOOL]).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow."}
    answer = respond(caller, input=[*question, call, result], tools=[TOOL])

    assert (call.name, call.status) == ("weather", "completed")
    Weather.model_validate_json(call.arguments)
    assert (answer.output_text, answer.status) == (scripted.ANSWER, "completed")


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "other"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "other"}]},
    ],
)
def test_tool_choice(caller, choice):
    response = respond(caller, input="Q", tools=[TOOL, {"type": "function", "name": "other"}], tool_choice=choice)

    assert [(call.name, call.arguments) for call in response.output] == [("other", "{}")]


def test_parse_and_stream(client):
    parsed = client.responses.parse(**GREEDY, input="Q", text_format=Weather).output_parsed
    with client.responses.stream(**GREEDY, input="Q", text_format=Weather) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        final = stream.get_final_response()

    assert parsed == final.output_parsed == Weather.model_validate_json(text)


def test_thinking_is_an_item_of_its_own(reasoner):
    response = respond(reasoner, input="Weather?", top_logprobs=1)

    thinking, _ = response.output
    assert (thinking.type, thinking.content[0].text) == ("reasoning", scripted.THOUGHT)
    assert response.output_text == scripted.ANSWER
    assert response.usage.output_tokens_details.reasoning_tokens == 5
    assert [item.type for item in respond(reasoner, input="Q", reasoning={"effort": "none"}).output] == ["message"]
    assert [item.status for item in respond(reasoner, input="Q", max_output_tokens=3).output] == ["incomplete"]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation"),
        ({"conversation": "conv_1"}, "conversation", "send the whole conversation"),
        ({"background": True}, "background", "not supported"),
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools[1].type", "function that your code runs: 'web_search'"),
        ({"tools": [TOOL | {"strict": True, "parameters": {"not": {"a": 1}}}]}, "tools[0].parameters", "not"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "must be"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "send the item itself"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type", "computer_call"),
        ({"input": [CALL | {"name": None}]}, "input[0].name", "string"),
        ({"input": []}, "input", "at least 1"),
        ({"input": "word " * 9000}, "input", "maximum context length"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "maximum context length"),
        ({"text": {"format": {"type": "json_schema", "schema": {"uniqueItems": True}}}}, "text.format", "uniqueItems"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", "not supported"),
        (
            {"instructions": "S", "input": [{"role": "user", "content": [{"type": "input_file", "file_id": "f"}]}]},
            "input[0].content[0]",
            "file_data",
        ),
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent(http, body, param, words):
    error = refusal(http.post("/v1/responses", json={"input": "Q", "stream": True} | body))

    assert error["param"] == param
    assert words in error["message"]


def test_a_failure_in_a_stream_is_an_event_on_which_the_client_raises(client, monkeypatch):
    def fail(runner, spans):
        raise MemoryError

    monkeypatch.setattr(Runner, "forward", fail)
    events = []

    with pytest.raises(openai.APIError, match="memory ran out"):
        events.extend(client.responses.create(**GREEDY, input="Q", stream=True))

    assert events[-1].type == "response.failed"
    assert "memory ran out" in json.dumps(events[-1].response.error.model_dump())
