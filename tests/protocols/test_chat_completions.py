"""The wire formats as pure functions, with the openai package's own types and stream reader as the oracle."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from mistral_serve import Delta, InvalidRequest, Reply, Settings
from mistral_serve.entrypoints.http import responses
from mistral_serve.protocols import tensors
from mistral_serve.protocols.chat import Chat
from mistral_serve.protocols.unsupported import THINKING_OFF, UNSUPPORTED
from mistral_serve.schemas import Logprob, ToolCall, ToolCallDelta
from tests.http.helpers import HELLO, inputs

SETTINGS = Settings()
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FIELDS = list(Chat.takes.model_fields)
WORDS = st.sampled_from(
    ["type", "text", "role", "user", "content", "function", "name", "json_schema", "schema", "data"]
)
SCALARS = st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5) | WORDS
JSON = st.recursive(
    st.none() | SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner), max_leaves=6
)


def parse(**body):
    call = Chat({"messages": HELLO, **body}, SETTINGS)
    return SimpleNamespace(chat=call.chat, n=call.choices, stream=call.stream, usage="usage" in call.opening()[0])


@given(st.dictionaries(st.sampled_from([*FIELDS, *UNSUPPORTED]), JSON, max_size=3))
def test_any_body_is_taken_or_refused_by_a_field_that_it_has(body):
    try:
        parse(**body)
    except InvalidRequest as error:
        blamed = error.path[0]
    else:
        return
    assert blamed in body


@given(
    st.sets(st.sampled_from([*sorted(set(FIELDS) - {"messages"}), *UNSUPPORTED])),
    st.dictionaries(st.text().map(lambda name: f"x_{name}"), JSON, max_size=3),
)
def test_nulls_and_unknown_keys_change_nothing(nulls, unknown):
    assert parse(**dict.fromkeys(nulls), **unknown) == parse()


@pytest.mark.parametrize(
    ("name", "neutral", "active"),
    [
        ("prompt_logprobs", False, 0),
        ("prompt_logprobs", None, True),
        ("chat_template_kwargs", {"enable_thinking": True}, {"persona": "pirate"}),
        ("reasoning_effort", "", "huge"),
        ("add_generation_prompt", True, False),
        ("n_predict", -1, 5),
        ("modalities", ["text"], ["text", "audio"]),
        ("functions", [], [{"name": "f"}]),
        ("best_of", 1, 2),
        ("guided_regex", "", "a+"),
        ("web_search_options", None, {}),
        ("top_logprobs", 0, 2),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_unless_it_is_neutral(name, neutral, active):
    assert parse(**{name: neutral}) == parse()
    with pytest.raises(InvalidRequest, match=f"^{name}: "):
        parse(**{name: active})


@pytest.mark.parametrize(
    ("response_format", "schema"),
    [
        ({"type": "text"}, None),
        ({"type": "json_object"}, {"type": "object"}),
        ({"type": "json_object", "schema": SCHEMA}, SCHEMA),
        ({"type": "json_schema", "json_schema": {"name": "a", "strict": False, "schema": SCHEMA}}, SCHEMA),
        ({"type": "json_schema", "json_schema": {"name": "a", "schema": {}}}, {}),
    ],
)
def test_response_format_becomes_a_schema(response_format, schema):
    assert parse(response_format=response_format).chat.json_schema == schema


@pytest.mark.parametrize("name", THINKING_OFF)
def test_each_way_to_turn_thinking_off(name):
    assert [parse(**{name: value}).chat.think for value in [None, *THINKING_OFF[name]]][:2] == [
        True,
        False,
    ]


def test_the_newer_names_win():
    chat = parse(max_tokens=-1, max_completion_tokens=3, random_seed=0).chat
    assert (chat.max_tokens, chat.seed) == (3, 0)


LOGPROBS = st.builds(Logprob, st.binary(max_size=3), st.floats(max_value=0))


@st.composite
def answers(draw, with_logprobs):
    """A reply, and deltas that add up to it."""
    text = draw(st.lists(st.text(max_size=3), min_size=1, max_size=4))
    arguments = draw(st.lists(st.lists(st.text(max_size=3), min_size=1, max_size=3), max_size=3))
    steps = [(piece, []) for piece in text]
    for index, pieces in enumerate(arguments):
        for piece in [ToolCallDelta(index, f"id{index}", "f"), *(ToolCallDelta(index, arguments=p) for p in pieces)]:
            if draw(st.booleans()):  # else one token brings several pieces
                steps.append(("", []))
            steps[-1][1].append(piece)
    reason = "tool_calls" if arguments else draw(st.sampled_from(["stop", "length"]))
    logprobs = [draw(LOGPROBS) if with_logprobs else None for _ in steps]
    deltas = [
        Delta(piece, 7, tuple(calls), logprobs[at], reason if at == len(steps) - 1 else None)
        for at, (piece, calls) in enumerate(steps)
    ]
    calls = [ToolCall.model_construct(id=f"id{i}", name="f", arguments="".join(p)) for i, p in enumerate(arguments)]
    return Reply(
        "".join(text), reason, [7] * len(deltas), [1, 2], 1, calls, logprobs if with_logprobs else None
    ), deltas


@given(st.booleans().flatmap(lambda logprobs: st.lists(answers(logprobs), min_size=1, max_size=3)), st.randoms())
def test_the_client_adds_a_stream_up_to_the_unstreamed_answer(choices, random):
    replies, pending = [reply for reply, _ in choices], [iter(deltas) for _, deltas in choices]
    turns = [index for index, (_, deltas) in enumerate(choices) for _ in deltas]
    random.shuffle(turns)
    body = {"messages": HELLO, "n": len(choices), "stream_options": {"include_usage": True}}
    call = Chat(body, SETTINGS, model_name="m")
    chunks = call.opening() + [chunk for index in turns for chunk in call.of_delta(next(pending[index]), index)]

    reader = ChatCompletionStreamState()
    for line in filter(None, responses.events(chunks + call.closing(replies)).decode().splitlines()):
        reader.handle_chunk(ChatCompletionChunk.model_validate_json(line.removeprefix("data: ")))

    def gist(choice):
        calls = [(call.id, call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        return choice.message.content or "", calls, choice.finish_reason, choice.logprobs and choice.logprobs.content

    streamed = reader.current_completion_snapshot
    whole = ChatCompletion.model_validate_json(json.dumps(call.whole([replies]), allow_nan=False))
    assert [gist(choice) for choice in streamed.choices] == [gist(choice) for choice in whole.choices]
    assert [gist(choice)[0] for choice in whole.choices] == [reply.text for reply in replies]
    assert streamed.usage == whole.usage
    assert whole.usage.total_tokens == 2 + len(turns)


@given(st.dictionaries(st.text(max_size=20), SCALARS), st.booleans())
def test_fields_survive_the_trip_as_tensors(fields, batched):
    body = inputs(**fields)
    for tensor in body["inputs"]:
        tensor.update({"shape": [1, 1], "data": [tensor["data"]]} if batched else {"optional": True})
    assert tensors.read_inputs(body) == (fields, None)
    assert tensors.read_inputs({"inputs": tensors.write_outputs(fields, "m")["outputs"], "id": "7"}) == (fields, "7")


@given(JSON | st.lists(st.fixed_dictionaries({"name": WORDS, "data": JSON})))
def test_any_inputs_give_flat_fields_or_are_refused(value):
    try:
        fields, _ = tensors.read_inputs({"inputs": value})
    except InvalidRequest:
        return
    assert len(fields) == len(value)
    assert not any(isinstance(field, list | dict) for field in fields.values())
