"""Any order of messages reaches the model whole."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mistral_common.protocol.instruct.validator import MistralRequestValidatorV5, ValidationMode

from mistral_serve.chat.encoders.tekken import _message
from mistral_serve.chat.turns import to_turns
from mistral_serve.errors import InvalidRequest
from testbed.pictures import image_part, noise
from tests.chat.support import assistant, call, encode, request, result, shown, system, user

PICTURE = image_part(noise(8, 8))
IDS = st.sampled_from(["", "abc123XYZ", "call_1", "toolu_01A"])


@st.composite
def conversations(draw, pictures):
    """Messages in which each text is a word of its own, with the words and the number of pictures."""
    numbers, words, messages = itertools.count(), [], []

    def word():
        words.append(f"word{next(numbers)}z")
        return words[-1]

    for role in draw(st.lists(st.sampled_from(["system", "user", "assistant", "tool"]), min_size=1, max_size=7)):
        kinds = draw(st.lists(st.sampled_from([word, word, "", " ", *[PICTURE] * pictures]), max_size=3))
        message = {"role": role, "content": [kind() if kind is word else kind for kind in kinds]}
        if role == "assistant":
            message["tool_calls"] = [call(id_, arguments=word()) for id_ in draw(st.lists(IDS, max_size=2))]
        messages.append(message | {"tool_call_id": draw(IDS)})
    return messages, words, sum(message["content"].count(PICTURE) for message in messages)


@pytest.mark.parametrize("model", ["miniature", "transplant", "sentencepiece"])
@given(data=st.data())
def test_no_order_loses_a_text_or_a_picture(codecs, model, data):
    messages, words, pictures = data.draw(conversations(pictures=model != "sentencepiece"))

    prompt = encode(codecs[model], *messages)

    assert sorted(re.findall(r"word\d+z", shown(codecs[model], prompt.token_ids))) == sorted(words)
    assert len(prompt.images) == pictures


@settings(max_examples=400)
@given(conversations(pictures=True))
def test_every_order_becomes_one_that_mistrals_own_validator_takes(conversation):
    turns = to_turns(request(*conversation[0]).messages, 200)

    messages = [_message(turn, last=turn is turns[-1]) for turn in turns]
    MistralRequestValidatorV5(ValidationMode.serving).validate_messages(messages)


CALLED = '[TOOL_CALLS][{"name": "f", "arguments": %s, "id": "abc123XYZ"}]</s>[TOOL_RESULTS]abc123XYZ[TOOL_CONTENT]'
FIRST, LATER = "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT]", "<system>\nT\n</system>"


def called(arguments):
    return assistant(calls=[call("abc123XYZ", "f", arguments)])


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([user("U"), system("S")], "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]"),
        (
            [user("U"), assistant("A"), system("S"), user("V")],
            "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST]U[/INST]A</s>[INST]V[/INST]",
        ),
        ([system("S"), user("U"), system("T")], f"{FIRST}[INST]U\n\n{LATER}[/INST]"),
        ([system("S"), user("U"), assistant("A"), system("T")], f"{FIRST}[INST]U[/INST]A</s>[INST]{LATER}[/INST]"),
        (
            [system("S"), user("U"), called("{}"), result("abc123XYZ", "R"), system("T")],
            f"{FIRST}[INST]U[/INST]{CALLED % '{}'}R\n\n{LATER}[/TOOL_RESULTS]",
        ),
        ([system(" \n"), user("U")], "[INST]U[/INST]"),
        ([system("S")], "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST][/INST]"),
        ([user("U"), assistant(""), user("V")], "[INST]U\n\nV[/INST]"),
        ([user("U"), assistant("A")], "[INST]U[/INST]A"),
        ([system("S", PICTURE), user("U")], "[SYSTEM_PROMPT]S[/SYSTEM_PROMPT][INST][IMG][IMG_END]U[/INST]"),
        ([user("U"), result("gone", "R")], "[INST]U\n\nResult of a tool call:\n\nR[/INST]"),
        ([user("U"), called(None), result("abc123XYZ")], f"[INST]U[/INST]{CALLED % '{}'}[/TOOL_RESULTS]"),
        ([user("U"), called("null"), result("", "R")], f"[INST]U[/INST]{CALLED % '{}'}R[/TOOL_RESULTS]"),
        ([user("U"), called("oops")], "[INST]U[/INST]" + CALLED % '"oops"' + "(no result)[/TOOL_RESULTS]"),
        (
            [user("U"), called("{}"), result("abc123XYZ", "R", PICTURE)],
            f"[INST]U[/INST]{CALLED % '{}'}R[/TOOL_RESULTS][INST][IMG][IMG_END][/INST]",
        ),
    ],
)
def test_what_mistral_would_refuse_is_moved_to_a_sensible_place(codecs, messages, expected):
    assert shown(codecs["miniature"], encode(codecs["miniature"], *messages).token_ids) == "<s>" + expected


@given(data=st.data())
@pytest.mark.parametrize("model", ["miniature", "transplant", "demo", "sentencepiece"])
def test_a_later_system_message_leaves_the_prompt_before_it_as_it_was(codecs, model, data):
    def prompt(*messages):
        return shown(codecs[model], encode(codecs[model], system("S"), user("U"), *messages).token_ids)

    steps = [[user("V")], [assistant("A")], [system("T")], [called("{}"), result("abc123XYZ", "R")]]
    before, after = (sum(data.draw(st.lists(st.sampled_from(steps), max_size=4)), []) for _ in "ab")  # noqa: RUF017
    before += data.draw(st.sampled_from([[user("Mark")], [assistant("Mark")], [called("{}"), result("", "Mark")]]))

    start, mark, _ = prompt(*before).partition("Mark")
    assert prompt(*before, system("New"), *after).startswith(start + mark)


@pytest.mark.parametrize("ids", [("call_7Qw3rT9yU1iO5pA2", "toolu_01"), ("", ""), ("abc123XYZ", "abc123XYZ")])
def test_foreign_ids_become_valid_ones_that_pair_each_call_with_its_result(codecs, ids):
    codec = codecs["miniature"]
    history = [user("U"), assistant(calls=[call(ids[0], "f"), call(ids[1], "g")]), *map(result, ids, "FG")]

    prompt = shown(codec, encode(codec, *history).token_ids)

    first, second = re.findall(r'"id": "([a-zA-Z0-9]{9})"', prompt)
    assert first != second
    assert re.findall(r"(\w{9})\[TOOL_CONTENT\](.)", prompt) == [(first, "F"), (second, "G")]
    assert shown(codec, encode(codec, *history, assistant("A"), user("V")).token_ids).startswith(prompt)


def test_arguments_in_the_history_have_the_limit_on_nesting(codecs):
    assert encode(codecs["miniature"], user("U"), called("[" * 200 + "]" * 200))
    with pytest.raises(InvalidRequest, match=r"messages\[1\].tool_calls\[0\].arguments: JSON is nested"):
        encode(codecs["miniature"], user("U"), called("[" * 201 + "]" * 201))
