"""/v1/responses through the openai client, whose own types and stream reader are the oracle."""

import json
import re
from typing import Literal, Union

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from mistral_serve import Settings
from mistral_serve.model.runner import Runner
from mistral_serve.protocols.responses import Compact
from testbed import pictures, scripted
from tests.http.helpers import refusal


class Weather(BaseModel):
    city: Literal["Oslo", "Lima"]


TOOL = {"type": "function", "name": "weather", "description": "Looks.", "parameters": Weather.model_json_schema()}
CALL = {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": '{"city": "Oslo"}'}
HOSTED = {"type": "web_search"}
EDITS = 'start: "Say \\"" ("é" | "ü") "\\\\\\"" LF "end"\n%import common.LF'
CUSTOM = {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": EDITS}}
GREEDY = {"model": "any", "temperature": 0}
EVENT = TypeAdapter(ResponseStreamEvent)


def stock(*tools):
    return {"type": "namespace", "name": "mcp__stock", "description": "The warehouse.", "tools": [*tools]}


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
    *blocks, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    for block in blocks:
        name, data = block.split("\n")
        names.append(name.removeprefix("event: "))
        events.append(EVENT.validate_json(data.removeprefix("data: "), strict=True))

    assert names == [event.type for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert gist(events[-1].response) == gist(whole)
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    for index, item in enumerate(whole.output):
        added = "".join(e.delta for e in events if e.type.endswith(".delta") and e.output_index == index)
        texts = {"function_call": "arguments", "custom_tool_call": "input"}
        if item.type != "tool_search_call":
            assert added == (getattr(item, texts[item.type]) if item.type in texts else item.content[0].text)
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


def test_a_call_to_a_tool_in_a_namespace_names_both_and_a_hosted_tool_is_left_out(caller):
    choice = {"type": "function", "name": "weather", "namespace": "mcp__stock"}

    response = respond(caller, input="Q", tools=[HOSTED, TOOL, stock(TOOL)], tool_choice=choice)

    assert [(call.namespace, call.name) for call in response.output] == [("mcp__stock", "weather")]
    assert [tool.type for tool in response.tools] == ["function", "namespace"]


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        (CUSTOM["format"], r'Say "[éü]\\"\nend'),
        ({"type": "grammar", "syntax": "regex", "definition": "^ab|cd$"}, "ab|cd"),
    ],
)
def test_a_custom_tool_gets_plain_text_that_fits_its_grammar(caller, form, pattern):
    question, tools = [{"role": "user", "content": "Q"}], [CUSTOM | {"format": form}]

    [call] = respond(caller, input=question, tools=tools).output
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done."}

    assert (call.type, call.name) == ("custom_tool_call", "edit")
    assert re.fullmatch(pattern, call.input)
    assert respond(caller, input=[*question, call, result], tools=tools).output_text == scripted.ANSWER


def test_tools_that_the_clients_search_finds_or_that_an_item_adds_can_be_called(caller):
    tools = [{"type": "tool_search", "execution": "client", "parameters": TOOL["parameters"]}]
    history = [{"role": "user", "content": "Q"}]

    [search] = respond(caller, input=history, tools=tools).output
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [stock(TOOL)]}
    history += [search, found, {"type": "additional_tools", "role": "developer", "tools": [stock(TOOL), CUSTOM]}]

    assert (search.type, search.execution, [*search.arguments]) == ("tool_search_call", "client", ["city"])
    for choice in (
        {"type": "function", "name": "weather", "namespace": "mcp__stock"},
        {"type": "custom", "name": "edit"},
    ):
        [call] = respond(caller, input=history, tools=tools, tool_choice=choice).output
        assert call.name == choice["name"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_and_its_events_fit_the_open_responses_specification(caller, reasoner, stream):
    spec = pytest.importorskip("openresponses_types.types")  # which needs Python 3.11
    kinds = [kind for name, kind in vars(spec).items() if name.endswith("StreamingEvent")]
    event = TypeAdapter(Union[tuple(kinds)])  # noqa: UP007
    allowed = {"type": "allowed_tools", "tools": [{"type": "function", "name": "bare"}]}

    for client, body in [
        (caller, {"tools": [TOOL, {"type": "function", "name": "bare"}, HOSTED], "tool_choice": allowed}),
        (reasoner, {"reasoning": {"summary": "auto"}}),
        (reasoner, {"reasoning": {"summary": "auto"}, "max_output_tokens": 3}),
    ]:
        raw = client.responses.with_raw_response.create(**GREEDY, input="Q", stream=stream, **body)
        text = raw.http_response.read().decode()
        events = [event.validate_json(data) for data in re.findall(r"data: (\{.*)", text)]
        response = events[-1].response if stream else spec.ResponseResource.model_validate_json(text)
        assert (response.completed_at is not None) == (response.status == "completed")
    spec.CompactResource.model_validate_json(caller.responses.with_raw_response.compact(model="any", input="Q").text)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # the client's types have no user's message in an output
def test_a_compacted_history_keeps_the_callers_words_and_gives_the_model_its_summary(reasoner, reasoner_llm, http):
    said = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Weather?"}]
    history = [*said, CALL, {"type": "function_call_output", "call_id": "call_1", "output": "word " * 200}]
    summed_up = {"role": "user", "content": "Your own summary of the conversation so far:\n" + "." * 3}

    compacted = reasoner.responses.compact(
        model="any", input=history, extra_body={"max_output_tokens": 3, "logit_bias": {1046: 100}}
    )
    response = reasoner.responses.create(model="any", input=compacted.output)

    assert (compacted.object, compacted.output[-1].type) == ("response.compaction", "compaction")
    assert [item.content[0].text for item in compacted.output[:-1]] == ["Be brief.", "Weather?"]
    assert response.usage.input_tokens == len(reasoner_llm.chat([*said, summed_up]).prompt_token_ids)
    assert refusal(http.post("/v1/responses/compact", json={"input": history}))["param"] == "model"


def test_only_the_caller_bounds_a_summary_since_nothing_would_show_that_it_was_cut():
    body = {"model": "any", "input": "Q"}

    assert Compact(body, Settings()).chat.max_tokens is None
    assert Compact(body | {"max_output_tokens": 9}, Settings()).chat.max_tokens == 9


def test_a_summary_that_the_context_cuts_off_is_refused(caller):
    with pytest.raises(openai.BadRequestError, match="no room left for its whole summary"):
        caller.responses.compact(model="any", input="word " * 950, extra_body={"logit_bias": {1046: 100}})


def test_an_effort_or_a_summary_keeps_a_model_thinking_under_the_callers_instructions(reasoner, caller):
    def ask(client, **reasoning):
        return respond(client, instructions="Be brief.", input="Q", reasoning=reasoning, max_output_tokens=20)

    plain, high, summed_up = ask(reasoner), ask(reasoner, effort="high"), ask(reasoner, summary="auto")

    assert plain.usage.input_tokens < high.usage.input_tokens == summed_up.usage.input_tokens
    assert (high.reasoning.effort, high.output[0].summary) == ("high", [])
    assert [part.text for part in summed_up.output[0].summary] == [scripted.THOUGHT]
    assert ask(caller, effort="high").reasoning.effort == "none"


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
        ({"tools": [TOOL, {"type": "local_shell"}]}, "tools[1].type", "function that your code runs: 'local_shell'"),
        ({"tools": [HOSTED, stock(TOOL, TOOL | {"name": "a b"})]}, "tools[1].tools[1].name", "pattern"),
        ({"tools": [HOSTED, TOOL, TOOL]}, "tools[2].name", "two tools"),
        ({"tools": [CUSTOM | {"format": {"type": "yacc"}}]}, "tools[0].format.type", "grammar"),
        ({"tools": [HOSTED], "tool_choice": "required"}, "tool_choice", "at least one function"),
        ({"tools": [TOOL | {"strict": True, "parameters": {"not": {"a": 1}}}]}, "tools[0].parameters", "not"),
        ({"tools": [HOSTED], "tool_choice": HOSTED}, "tool_choice", "hosted tool cannot run here"),
        ({"input": [{"type": "compaction", "encrypted_content": "gAAA"}]}, "input[0].encrypted_content", "wrote it"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "`store: false`"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type", "computer_call"),
        ({"input": [CALL | {"name": None}]}, "input[0].name", "string"),
        ({"input": []}, "input", "at least 1"),
        ({"input": "word " * 9000}, "input", "maximum context length"),
        ({"max_output_tokens": 10**6}, "max_output_tokens", "maximum context length"),
        ({"text": {"format": {"type": "json_schema", "schema": {"uniqueItems": True}}}}, "text.format", "uniqueItems"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort", "'high'"),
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


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        ("", "metadata", '{"score": NaN}'),
        ("", "text", '{"format": {"type": "text", "x": NaN}}'),
        ("", "tools", '[{"name": "f", "x": 1e999}]'),
        ("/compact", "input", '[{"role": "user", "content": "Q", "x": -Infinity}]'),
    ],
)
def test_a_number_that_could_not_be_sent_back_is_refused(http, path, field, value):
    body = f'{{"model": "any", "input": "Q", "max_output_tokens": 1, "{field}": {value}}}'

    assert refusal(http.post(f"/v1/responses{path}", content=body))["param"] == field


def test_a_failure_in_a_stream_is_an_event_on_which_the_client_raises(client, monkeypatch):
    def fail(runner, spans):
        raise MemoryError

    monkeypatch.setattr(Runner, "forward", fail)
    events = []

    with pytest.raises(openai.APIError, match="memory ran out"):
        events.extend(client.responses.create(**GREEDY, input="Q", stream=True))

    assert events[-1].type == "response.failed"
    assert "memory ran out" in json.dumps(events[-1].response.error.model_dump())
