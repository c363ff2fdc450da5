"""/v1/messages through the anthropic client, whose own types and stream reader are the oracle."""

import base64
import re
from pathlib import Path

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter

from mistral_serve import Settings
from mistral_serve.errors import InvalidRequest
from mistral_serve.model.runner import Runner
from mistral_serve.protocols.chat import Chat
from mistral_serve.protocols.messages import Messages
from mistral_serve.protocols.responses import Responses
from mistral_serve.protocols.rewriting import arguments_so_far
from testbed import pictures, scripted
from tests.agents.test_responses import Weather
from tests.http.helpers import HELLO, http_client, served

ROOT = Path(__file__).parents[2]
TOOL = {"name": "weather", "description": "Looks.", "input_schema": Weather.model_json_schema()}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
THINK = {"type": "enabled", "budget_tokens": 1024}
EVENT = TypeAdapter(RawMessageStreamEvent)
SETTINGS = Settings()


def messages_of(other_client, key="none"):
    """Anthropic's client for the server that another client talks to."""
    url = str(other_client.base_url).removesuffix("/").removesuffix("/v1")
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, http_client=http_client(url)).messages


def ask(client, messages=HELLO, max_tokens=40, **body):
    """The message, once it has proved valid, and the same as its stream adds up to."""

    def gist(message):
        blocks = [block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, prompt_tokens(message), message.usage.output_tokens

    body |= {"model": "any", "messages": messages, "max_tokens": max_tokens, "extra_body": {"temperature": 0}}
    api = messages_of(client)
    whole = Message.model_validate(api.with_raw_response.create(**body).http_response.json(), strict=True)
    with api.stream(**body) as stream:
        raw = [event for event in stream if event.type.startswith(("message_", "content_block_"))]
        streamed = stream.get_final_message()

    names = " ".join(EVENT.validate_python(event.model_dump()).type for event in raw)
    blocks = r"( content_block_start( content_block_delta)* content_block_stop)+"
    assert re.fullmatch(f"message_start{blocks} message_delta message_stop", names)
    assert gist(streamed) == gist(whole)
    return whole


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def text(words):
    return {"type": "text", "text": words}


def file(kind, data, **more):
    return {"type": kind, "source": {"type": "base64", "data": base64.b64encode(data).decode()}, **more}


def test_the_answer_and_the_counts_are_those_of_chat_completions(client):
    picture, pdf = pictures.encoded(pictures.noise(40, 30)), (ROOT / "examples/receipts/invoice.pdf").read_bytes()
    shown, document = file("image", picture), file("document", pdf, title="Invoice")
    note = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Paid."}}
    body = {"system": [text("Be brief.") | {"cache_control": {"type": "ephemeral"}}], "tools": [TOOL]}
    failed = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True, "content": [text("No."), shown]}
    body["messages"] = [
        {"role": "user", "content": [document, note, text("Q")]},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": ""}, text("So."), CALL]},
        {"role": "user", "content": [failed, text("Again.")]},
    ]
    as_file = {"type": "file", "file": {"file_data": document["source"]["data"], "filename": "Invoice"}}
    as_image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{shown['source']['data']}"}}
    calls = [{"id": "toolu_1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [as_file, text("Document: Note"), text("Paid."), text("Q")]},
        {"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "toolu_1", "content": [text("Error:"), text("No."), as_image]},
        {"role": "user", "content": "Again."},
    ]
    tools = [{"type": "function", "function": TOOL | {"parameters": TOOL["input_schema"]}}]

    message = ask(client, **body, max_tokens=6)
    chat = client.chat.completions.create(model="any", messages=messages, tools=tools, max_tokens=6, temperature=0)

    assert (message.content[0].text, message.stop_reason) == (chat.choices[0].message.content, "max_tokens")
    assert prompt_tokens(message) == chat.usage.prompt_tokens
    assert messages_of(client).count_tokens(model="any", **body).input_tokens == chat.usage.prompt_tokens
    assert chat.usage.prompt_tokens - chat.usage.prompt_tokens_details.cached_tokens <= 16  # so the ids are the same


def test_a_streams_first_event_has_the_prompts_counts(client):
    question = [{"role": "user", "content": "Count these. " * 20}]
    ask(client, question, max_tokens=1)

    first, *_, last, _ = messages_of(client).create(model="any", max_tokens=2, messages=question, stream=True)

    assert first.message.usage.cache_read_input_tokens == last.usage.cache_read_input_tokens > 0
    assert first.message.usage.input_tokens == last.usage.input_tokens > 0


def test_a_tool_loop(caller):
    asked = ask(caller, tools=[TOOL])
    [call] = asked.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Snow."}
    history = [*HELLO, {"role": "assistant", "content": asked.content}, {"role": "user", "content": [result]}]

    answer = ask(caller, history, tools=[TOOL], max_tokens=20_000, thinking={"type": "adaptive"})

    assert (call.name, asked.stop_reason) == ("weather", "tool_use")
    Weather.model_validate(call.input)
    assert ([block.text for block in answer.content], answer.stop_reason) == ([scripted.ANSWER], "end_turn")


def test_tool_choice(caller, reasoner):
    tools = [TOOL, {"name": "other", "input_schema": {"type": "object"}}]

    [forced] = ask(caller, tools=tools, tool_choice={"type": "tool", "name": "other"}).content

    assert (forced.name, forced.input) == ("other", {})
    assert [block.type for block in ask(caller, tools=tools, tool_choice={"type": "none"}).content] == ["text"]
    assert ask(reasoner, tools=tools, tool_choice={"type": "any"}).stop_reason == "tool_use"


def test_a_deferred_tool_is_offered_from_when_the_conversation_loads_it_until_it_removes_it():
    def offered(*blocks):
        tools = [TOOL | {"name": "search"}, TOOL | {"defer_loading": True}]
        body = {"max_tokens": 1, "tools": tools, "messages": [{"role": "user", "content": [*blocks]}]}
        return [tool.name for tool in Messages(body, SETTINGS).chat.tools]

    found = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "weather"}}

    assert offered(found) == offered(added) == ["search", "weather"]
    assert offered() == offered(found, added | {"type": "tool_removal"}) == ["search"]


def test_a_system_turn_may_be_cleared_by_the_next_user_turn():
    reminder = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}

    chat = Messages({"max_tokens": 1, "messages": [*HELLO, reminder, *HELLO, reminder]}, SETTINGS).chat

    assert [message.role for message in chat.messages if message.content] == ["user", "user", "system"]


def test_thoughts_are_shown_to_a_caller_who_asks_for_them(reasoner):
    thinking, answer = ask(reasoner, thinking=THINK).content
    asked, unasked = (ask(reasoner, system="Be brief.", **options) for options in ({"thinking": THINK}, {}))

    assert (thinking.thinking, answer.text) == (scripted.THOUGHT, scripted.ANSWER)
    assert [block.text for block in unasked.content] == [scripted.ANSWER]
    assert prompt_tokens(asked) > prompt_tokens(unasked)  # by the model's own prompt, which makes it think
    assert [block.type for block in ask(reasoner, thinking={"type": "disabled"}).content] == ["text"]


def test_the_stop_sequence_that_ended_the_answer_is_named(reasoner):
    message = ask(reasoner, stop_sequences=["rain", "now", "."])

    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("It s", "stop_sequence", "now")


def test_a_last_assistant_turn_is_continued_and_a_schema_is_enforced(reasoner, client):
    parsed = messages_of(client).parse(model="any", max_tokens=40, messages=HELLO, output_format=Weather)

    assert ask(reasoner, [*HELLO, {"role": "assistant", "content": "It"}]).content[0].text == " snows."
    assert isinstance(parsed.parsed_output, Weather)


def test_a_full_context_is_told_from_the_callers_limit(caller):
    message = messages_of(caller).create(
        model="any", max_tokens=99, messages=[{"role": "user", "content": "a " * 1010}], extra_body={"ignore_eos": True}
    )

    assert message.stop_reason == "model_context_window_exceeded"
    assert prompt_tokens(message) + message.usage.output_tokens == 1024


def test_arguments_that_are_cut_off_anywhere_are_an_object():
    whole = '{"a": [-1.5e999, true, null, {"b": "é\\n\\"x"}], "c": 2}'

    assert all(isinstance(arguments_so_far(whole[:end]), dict) for end in range(len(whole)))
    assert arguments_so_far(whole) == {"a": ["-Infinity", True, None, {"b": 'é\n"x'}], "c": 2}


@pytest.mark.parametrize("repeated", ["1", "["])
def test_arguments_from_a_model_in_a_loop_are_handed_over_as_text(repeated):
    written = '{"a": ' + repeated * 5000

    assert arguments_so_far(written) == {"INVALID_JSON": written}


@pytest.mark.parametrize("model", ["client", "caller"])
def test_turn_five_of_a_conversation_like_claude_codes_is_over_90_percent_cached(request, model):
    api, history = messages_of(request.getfixturevalue(model)), []
    for turn in range(5):
        system = [text(f"x-anthropic-billing-header: cc_version=2.1.{turn}; cch={turn};"), text("Be exact. " * 200)]
        if model == "caller" and turn:  # a tool loop
            result = {"type": "tool_result", "tool_use_id": history[-1]["content"][0].id, "content": "Snow."}
            history.append({"role": "user", "content": [result]})
        else:
            history.append({"role": "user", "content": f"Question {turn}"})
        history.append({"role": "system", "content": f"Turn {turn}."})
        options = {"tools": [TOOL], "tool_choice": {"type": "any"}} if model == "caller" else {}
        message = api.create(model="any", system=system, messages=history, max_tokens=24 if options else 4, **options)
        history.append({"role": "assistant", "content": message.content})

    assert message.usage.cache_read_input_tokens > 0.9 * prompt_tokens(message)


def said(*blocks):
    return {"messages": [*HELLO, {"role": "user", "content": [text("Q"), *blocks]}]}


@pytest.mark.parametrize(
    ("body", "start"),
    [
        ({"max_tokens": None}, "max_tokens: field required"),
        ({"stop_sequences": ["x" * 1001]}, "stop_sequences[0]: "),
        ({"stop_sequence": ["."]}, "stop_sequence: no such option; did you mean `stop_sequences`"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers: is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management: is not supported"),
        ({"tools": [TOOL, {"type": "web_search_20250305", "name": "web_search"}]}, "tools[1].type: is not supported"),
        ({"tools": [TOOL | {"strict": True, "input_schema": {"not": {"a": 1}}}]}, "tools[0].input_schema: "),
        ({"tools": [TOOL], "tool_choice": {"type": "tool", "name": "f"}}, "tool_choice: `tools` has no function"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"not": {}}}}}, "output_config.format: "),
        ({"messages": [{"role": "tool", "content": "Q"}]}, "messages[0].role: "),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, "prompt is too long: messages: "),
        (said({"type": "container_upload"}), "messages[1].content[1]: it must be"),
        (said({"type": "image", "source": {"type": "file", "file_id": "f"}}), "messages[1].content[1].source: "),
        (said(file("document", b"%PDF", citations={"enabled": True})), "messages[1].content[1].citations: "),
        (said({"type": "tool_result", "content": [file("image", b"\0\1")]}), "messages[1].content[1].content[0]: "),
    ],
)
def test_a_refusal_names_the_field_as_it_was_sent(http, body, start):
    response = http.post("/v1/messages", json={"messages": HELLO, "max_tokens": 4, "stream": True} | body)

    error = response.json()["error"]
    assert (response.status_code, response.json()["type"], error["type"]) == (400, "error", "invalid_request_error")
    assert error["message"].startswith(start)


@pytest.mark.parametrize("wire", [Messages, Responses])
def test_no_option_of_chat_is_ignored(wire):
    plain = {"messages": HELLO, "max_tokens": 1} if wire is Messages else {"input": "Q"}
    changed = {
        "confidence": True, "continue_final_message": True, "json_schema": {"const": 1}, "logprobs": True,
        "max_completion_tokens": 2, "messages": HELLO * 2, "n": 2, "parallel_tool_calls": False, "random_seed": 1,
        "reasoning_effort": "none", "response_format": {"type": "json_object"}, "think": False, "top_logprobs": 1,
        "verbosity": "low",
    }  # fmt: skip
    foreign = Chat.takes.model_fields.keys() - wire.takes.model_fields.keys() - {"model", "stream_options"}

    def outcome(body):
        try:
            return dict(wire(body, SETTINGS).chat)
        except InvalidRequest as error:
            return error.field

    for name in foreign:
        got = outcome(plain | {name: changed[name]})
        assert got == name if isinstance(got, str) else got != outcome(plain), name


KEYS = ["type", "role", "content", "source", "text", "data", "name", "tools", "input", "output", "format", "tool"]
WORDS = [
    "user", "assistant", "text", "document", "tool_use", "tool_result", "thinking", "namespace", "custom", "function",
    "custom_tool_call", "function_call_output", "tool_search_output", "allowed_tools", "reasoning",
]  # fmt: skip
JUNK = st.recursive(
    st.sampled_from([None, 1, *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)
TYPED = st.builds(
    lambda kind, rest: rest | {"type": kind},
    st.sampled_from(WORDS),
    st.dictionaries(st.sampled_from(KEYS), JUNK, max_size=3),
)


@given(TYPED, st.sampled_from(["user", "assistant"]))
def test_any_block_item_or_tool_is_taken_or_refused_by_a_field_that_was_sent(junk, role):
    plain = {Messages: {"messages": HELLO, "max_tokens": 1}, Responses: {"input": "Q"}}
    for wire, name, value in [
        (Messages, "messages", [{"role": role, "content": [junk]}]),
        (Messages, "system", [junk]),
        (Responses, "input", [junk]),
        *((wire, name, value) for wire in plain for name, value in (("tools", [junk]), ("tool_choice", junk))),
    ]:
        try:
            wire(plain[wire] | {name: value}, SETTINGS)
        except InvalidRequest as error:
            blamed = error.path[0]
        else:
            blamed = name
        assert blamed == name


def test_the_docs_snippet_runs_and_a_wrong_key_is_refused_in_anthropics_shape(reasoner_llm, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    page = (ROOT / "docs" / "server.md").read_text(encoding="utf-8")
    snippet = re.search(r"(?s)```python\n(from anthropic.*?)```", page)[1]

    with served(reasoner_llm, api_key="sesame") as http:
        exec(snippet.replace("http://127.0.0.1:8000", str(http.base_url)), {})
        with pytest.raises(anthropic.AuthenticationError) as wrong:
            messages_of(http, key="wrong").count_tokens(model="any", messages=HELLO)

    assert capsys.readouterr().out == scripted.ANSWER + "\n"
    assert wrong.value.body["error"]["type"] == "authentication_error"


def test_a_failure_in_a_stream_is_an_event_on_which_the_client_raises(client, monkeypatch):
    def fail(runner, spans):
        raise MemoryError

    monkeypatch.setattr(Runner, "forward", fail)

    with pytest.raises(anthropic.APIStatusError, match="memory ran out") as failure:
        list(messages_of(client).create(model="any", max_tokens=4, messages=HELLO, stream=True))

    assert failure.value.body["error"]["type"] == "api_error"
