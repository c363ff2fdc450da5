import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mistral_serve import ChatRequest, InvalidRequest, Settings
from mistral_serve.entrypoints.inferless import read_flags
from mistral_serve.protocols.flat_fields import FlatFields, FlatRequest

SETTINGS = Settings()
TURNS = [
    {"role": "user", "content": "One"},
    {"role": "assistant", "content": "Two"},
    {"role": "user", "content": "Three"},
    {"role": "system", "content": "Four"},
]


def to_chat_request(fields, settings):
    return FlatRequest(fields, settings).chat


def outline(**fields):
    request = to_chat_request(fields, SETTINGS)
    return [(message.role, [part.url or part.text for part in message.content]) for message in request.messages]


@pytest.mark.parametrize("fields", [{}, dict.fromkeys(FlatFields.model_fields), {"messages": "", "image_urls": " "}])
def test_a_missing_null_or_blank_field_has_the_default_of_every_other_way_in(fields):
    messages = [
        {"role": "system", "content": "You are a conversational agent that always answers straight to the point."},
        {"role": "user", "content": "Give me 5 non-formal ways to say 'See you later' in French."},
    ]
    request = to_chat_request(fields, SETTINGS)

    assert request.model_dump() == ChatRequest(messages=messages, temperature=0, max_tokens=3072).model_dump()
    assert (request.repetition_penalty, request.top_p, request.top_k) == (1, 1, 0)


def test_a_client_that_sends_every_field_gets_what_it_asks_for():
    tutorials = {"temperature": 0.7, "top_p": 0.1, "top_k": 40, "repetition_penalty": 1.18, "max_tokens": 100}

    assert to_chat_request({**tutorials, "do_sample": True}, SETTINGS).model_dump(include=set(tutorials)) == tutorials


@pytest.mark.parametrize(
    ("fields", "temperature"),
    [({"temperature": 1.3}, 1.3), ({"temperature": 1.3, "do_sample": False}, 0), ({"do_sample": True}, 0.15)],
)
def test_a_temperature_takes_effect_unless_do_sample_is_false(fields, temperature):
    assert to_chat_request(fields, SETTINGS).temperature == temperature


@pytest.mark.parametrize(("fields", "parts"), [({"image_urls": "a"}, ["a", ""]), ({"json_schema": "{}"}, [""])])
def test_a_picture_or_a_schema_is_not_given_the_sample_question(fields, parts):
    assert outline(**fields)[-1] == ("user", parts)


def test_messages_take_the_place_of_both_prompts_and_images_join_the_last_user_turn():
    assert outline(messages=json.dumps(TURNS), prompt="no", system_prompt="no", image_urls='["a", "b"]') == [
        ("user", ["One"]),
        ("assistant", ["Two"]),
        ("user", ["a", "b", "Three"]),
        ("system", ["Four"]),
    ]


@pytest.mark.parametrize("urls", ["data:,a,b", " data:,a,b\n", '"data:,a,b"', ' ["data:,a,b"]', ["data:,a,b"]])
def test_one_url_may_be_written_in_several_ways(urls):
    assert outline(prompt="Look", system_prompt="", image_urls=urls) == [("user", ["data:,a,b", "Look"])]


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"temperature": -1}, "temperature: input should be greater than or equal to 0"),  # even though it is greedy
        ({"temperature": float("nan")}, "temperature: input should be a finite number"),
        ({"max_tokens": 0}, "max_tokens: "),
        ({"max_tokens": True}, "max_tokens: input should be a number"),
        ({"prompt": 5}, "prompt: input should be a valid string"),
        ({"promt": "Hi"}, "promt: no such option"),
        ({"messages": "Hi"}, "messages: not valid JSON"),
        ({"messages": "[]"}, "messages: "),
        ({"messages": '[{"role": "robot"}]'}, "messages[0].role: "),
        ({"messages": '[{"role": "system"}]', "image_urls": "a"}, "image_urls: `messages` has no user turn"),
        ({"image_urls": "['a']"}, "image_urls: not valid JSON"),
        ({"image_urls": "[1]"}, "image_urls: must be one URL"),
        ({"image_urls": ["a"] * 33}, "image_urls[32]: there are 33 images, and the limit is 32"),
        ({"json_schema": "[]"}, "json_schema: "),
    ],
)
def test_a_mistake_is_named_by_its_field(fields, error):
    with pytest.raises(InvalidRequest, match=f"^{re.escape(error)}"):
        to_chat_request(fields, SETTINGS)


@pytest.mark.parametrize("encode", [json.dumps, dict])
def test_json_is_held_to_the_depth_limit(encode):
    schema = {"items": {"items": {}}}

    assert to_chat_request({"json_schema": encode(schema)}, Settings(max_json_depth=3)).json_schema == schema
    with pytest.raises(InvalidRequest, match="json_schema: JSON is nested more than 2 deep"):
        to_chat_request({"json_schema": encode(schema)}, Settings(max_json_depth=2))


@pytest.mark.parametrize(
    ("fields", "place", "name"),
    [
        ({}, ("messages",), "prompt"),
        ({}, ("messages", 0, "content", 0), "system_prompt"),
        ({"image_urls": '["a", "b"]'}, ("messages", 1, "content", 1), "image_urls[1]"),
        ({"image_urls": '["a", "b"]'}, ("messages", 1, "content", 2), "prompt"),
        ({"image_urls": "a", "system_prompt": ""}, ("messages", 0, "content", 0), "image_urls[0]"),
        ({"image_urls": "a", "messages": TURNS}, ("messages", 2, "content", 0), "image_urls[0]"),
        ({"image_urls": "a", "messages": TURNS}, ("messages", 2, "content", 1), "messages[2].content[0]"),
        ({"messages": TURNS}, ("messages", 1, "tool_calls", 0), "messages[1].tool_calls[0]"),
        ({}, ("json_schema",), "json_schema"),
    ],
)
def test_a_later_error_names_what_the_caller_sent(fields, place, name):
    error = FlatRequest(fields, SETTINGS).rename_error(InvalidRequest(place, "why", "code"))

    assert (error.field, error.cause, error.code) == (name, "why", "code")


@given(st.text(min_size=1), st.text(min_size=1))
def test_prompts_stay_text(prompt, system_prompt):
    assert outline(prompt=prompt, system_prompt=system_prompt) == [("system", [system_prompt]), ("user", [prompt])]


KEYS = st.sampled_from(["role", "content", "type", "text", "url", "user"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | KEYS | st.text(max_size=5),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(KEYS, values, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from(list(FlatFields.model_fields)), VALUES | VALUES.map(json.dumps), max_size=2))
def test_any_values_give_a_request_or_an_error_about_a_field_that_was_sent(fields):
    try:
        outcome = to_chat_request(fields, SETTINGS)
    except InvalidRequest as error:
        outcome = error.path[0]

    assert isinstance(outcome, ChatRequest) or outcome in fields


def test_remote_run_flags_become_settings_and_typed_fields():
    flags = {"model": "demo", "hf-token": "t", "max-tokens": "5", "prompt=a=b": "app.py", "do_sample": None}

    settings, fields = read_flags(flags | {"runtime": "r.yaml", "gpu=A10": None, "timeout": "9"})

    assert settings == {"model": "demo", "hf_token": "t"}
    assert fields == {"max_tokens": 5, "prompt": "a=b", "do_sample": True}


@pytest.mark.parametrize(
    ("flags", "error"), [({"promt": "Hi"}, "--promt: no such flag"), ({"model": None}, "--model: needs a value")]
)
def test_a_bad_remote_run_flag_is_refused(flags, error):
    with pytest.raises(InvalidRequest, match=error):
        read_flags(flags)
