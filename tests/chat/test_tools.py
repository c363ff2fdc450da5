"""Tool calls, in Mistral's format and as text."""

import json

import jsonschema
import pytest

from mistral_serve.errors import InvalidRequest
from tests.chat.realistic import BOOLEAN, SCHEMAS, among, record
from tests.chat.support import (
    accepts,
    allowed,
    assistant,
    call,
    calls_in,
    constraint_for,
    encode,
    read,
    request,
    result,
    shown,
    tool,
    user,
    wander,
)

PARAMETERS = {"pay": SCHEMAS["payment"], "pay_later": SCHEMAS["ticket"], "fly": SCHEMAS["shared_defs"], "ping": {}}
TOOLS = [tool(name, parameters) for name, parameters in PARAMETERS.items()]
NAMED = {"type": "function", "function": {"name": "fly"}}
PING = '{"name": "ping", "arguments": {}}'


def marker(codec):
    return 9 if codec.vocabulary.tokens[9] == b"[TOOL_CALLS]" else "<tool_calls>"


@pytest.mark.parametrize(
    ("options", "names", "counts"),
    [
        ({"tool_choice": "required"}, set(PARAMETERS), {1, 2}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, set(PARAMETERS), {1}),
        ({"tool_choice": NAMED}, {"fly"}, {1}),
    ],
)
def test_every_way_through_a_forced_call_fits_its_tool(codec, grammars, options, names, counts):
    chat = request(tools=TOOLS, **options)

    replies = [read(codec.reader(chat), wander(codec, grammars, chat, seed)) for seed in range(25)]

    calls = [calls_in(pieces) for pieces in replies]
    assert not any(piece.text for pieces in replies for piece in pieces)
    assert {min(len(made), 2) for made in calls} == counts
    assert {one["name"] for made in calls for one in made} == names
    for one in (one for made in calls for one in made):
        jsonschema.validate(json.loads(one["arguments"]), PARAMETERS[one["name"]] or {"const": {}})


def test_with_auto_the_model_may_talk_or_call_but_a_call_is_held_to_its_tool(codec, grammars):
    def may_write(*pieces):
        return accepts(codec, grammars, request(tools=TOOLS), *pieces)

    assert may_write("Any words, <b> 🦒\n[1]")
    assert may_write("<tool")
    assert may_write()
    assert may_write(marker(codec), f"[{PING}, {PING}]")
    assert not may_write(marker(codec), "Any words")
    assert not may_write(marker(codec), "[]")
    assert not may_write(marker(codec), '[{"name": "unknown", "arguments": {}}]')
    assert not may_write(marker(codec), '[{"name": "fly", "arguments": {}}]')


@pytest.mark.parametrize("words", ["", " ", "\n", " One moment.\n\n"])
def test_with_auto_a_model_with_no_tool_format_can_finish_a_call_that_it_starts(codecs, grammars, words):
    codec, chat = codecs["demo"], request(tools=TOOLS)
    constraint = constraint_for(codec, grammars, chat)
    token_ids = [*codec.vocabulary.encode(f"{words}<tool_calls>[{PING}]"), *codec.vocabulary.stop_ids]

    for token_id in token_ids:
        assert allowed(codec, constraint)[token_id], shown(codec, [token_id])
        constraint.advance(token_id)

    pieces = read(codec.reader(chat), token_ids)
    assert "".join(piece.text for piece in pieces) == words.removeprefix(" ")
    assert [one["name"] for one in calls_in(pieces)] == ["ping"]


def test_the_marker_inside_a_json_answer_is_text(codecs, grammars):
    codec, chat, reply = codecs["demo"], request(tools=TOOLS, json_schema={"type": "string"}), '"<tool_calls>[]"'

    assert accepts(codec, grammars, chat, reply)
    assert "".join(piece.text for piece in read(codec.reader(chat), codec.vocabulary.encode(reply))) == reply


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrows_the_calls_and_leaves_mistrals_prompt_as_it_is(codecs, grammars, mode):
    codec = codecs["miniature"]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool("ping"), tool("fly")]}}
    chat, ticket = request(tools=TOOLS, tool_choice=choice), '{"title": "a", "priority": "low"}'

    assert accepts(codec, grammars, chat, 9, f"[{PING}, {PING}]")
    assert not accepts(codec, grammars, chat, 9, f'[{{"name": "pay_later", "arguments": {ticket}}}]')
    assert accepts(codec, grammars, chat, "Words") == (mode == "auto")
    assert encode(codec, tools=TOOLS, tool_choice=choice).token_ids == encode(codec, tools=TOOLS).token_ids


def test_mistral_may_speak_first_and_write_a_call_as_mistral_common_does(codecs, grammars):
    codec, chat = codecs["miniature"], request(tools=TOOLS)
    arguments = '{"title": "Żółw", "priority": "low"}'
    history = encode(codec, user(""), assistant("One moment.", calls=[call("abc123XYZ", "pay_later", arguments)]))
    token_ids = history.token_ids[3 : history.token_ids.index(2)]

    pieces = read(codec.reader(chat), [*token_ids, 2])

    assert accepts(codec, grammars, chat, *token_ids)
    assert "".join(piece.text for piece in pieces) == "One moment."
    assert [(one["name"], one["arguments"]) for one in calls_in(pieces)] == [("pay_later", arguments)]


def test_with_none_no_call_can_start(codecs, grammars):
    chat = request(tools=TOOLS, tool_choice="none")

    assert accepts(codecs["miniature"], grammars, chat, "Words")
    assert not accepts(codecs["miniature"], grammars, chat, 9, f"[{PING}]")
    assert codecs["demo"].encode(chat, {}, 999).token_ids == encode(codecs["demo"]).token_ids


def test_with_a_schema_too_a_reply_is_either_valid_json_or_calls(codec, grammars):
    chat = request(tools=TOOLS, json_schema={"type": "array"})

    assert accepts(codec, grammars, chat, f"[{PING}]")
    assert accepts(codec, grammars, chat, marker(codec), f"[{PING}]")
    assert not accepts(codec, grammars, chat, "Words")
    assert not accepts(codec, grammars, request(tools=TOOLS, json_schema=BOOLEAN, tool_choice="required"), "true")


def test_a_model_with_no_tool_format_reads_tools_calls_and_results_as_text(codecs):
    history = [user("Ping it."), assistant(calls=[call("call_1", "ping", "{}")]), result("call_1", "pong")]

    prompt = shown(codecs["demo"], encode(codecs["demo"], *history, tools=[tool("ping", {}, "Pings.")]).token_ids)

    assert '{"name": "ping", "description": "Pings.", "parameters": {}}' in prompt.partition("User:")[0]
    assert f"Assistant: <tool_calls>[{PING}]<end_of_utterance>\nUser: Result of ping:\npong<end" in prompt


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"tool_choice": "required"}, "tool_choice: `required` needs"),
        ({"tools": TOOLS[:2], "tool_choice": NAMED}, "tool_choice: `tools` has no function named 'fly'"),
        ({"tools": [*TOOLS, tool("pay")]}, r"tools\[4\].name: two tools"),
        ({"tools": [tool("f", {"type": "string"}, strict=True)]}, r"tools\[0\].parameters: its `type` must be object"),
        ({"tools": [*TOOLS, tool("f", record(a={"not": {}}), strict=True)]}, r'tools\[4\].parameters: .*"not"'),
    ],
)
def test_a_mistake_in_the_tools_is_named(miniature_llm, options, error):
    with pytest.raises(InvalidRequest, match=error):
        miniature_llm.stream([user("Hi")], **options)


@pytest.mark.parametrize("model", ["miniature_llm", "demo_llm"])
def test_a_round_trip(request, model):
    llm, parameters = request.getfixturevalue(model), record(room=among("hall", "kitchen"), on=BOOLEAN)
    options = {"tools": [tool("set_lamp", parameters)], "temperature": 0}
    question = user("Turn on the kitchen lamp.")

    reply = llm.chat([question], tool_choice="required", parallel_tool_calls=False, max_tokens=80, **options)

    (made,) = reply.tool_calls
    assert (reply.finish_reason, reply.text, made.name) == ("tool_calls", "", "set_lamp")
    jsonschema.validate(json.loads(made.arguments), parameters)
    history = [question, assistant(calls=[made.model_dump()]), result(made.id, "The bulb is broken.")]
    answer = llm.chat(history, tool_choice="none", max_tokens=2, **options)
    assert "The bulb is broken." in shown(llm._codec, answer.prompt_token_ids)
    assert not answer.tool_calls
