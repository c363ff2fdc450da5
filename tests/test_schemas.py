import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mistral_serve import ChatRequest, InvalidRequest
from mistral_serve.schemas.json_text import parse_json

WORDS = ["role", "user", "assistant", "content", "type", "text", "image", "image_url", "url", "function", "name"]
WORDS += ["arguments", "tool_calls", "function_call", "refusal", "id", "parameters", "\ud83d"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=4),
    max_leaves=12,
)


@given(st.sampled_from(list(ChatRequest.model_fields)), VALUES, VALUES)
def test_any_json_is_a_request_or_a_named_mistake(name, value, part):
    for data in (
        {"messages": [{"role": "user", "content": "Hi"}], name: value},
        {"messages": [{"role": "assistant", "content": [part], "tool_calls": value}]},
    ):
        try:
            request = ChatRequest.parse(data)
        except InvalidRequest as error:
            named = error.path[0]
            assert named in data
        else:
            assert request.messages


def test_the_spellings_of_a_message_are_one_request():
    def parsed(*content, role="system"):
        return ChatRequest.parse({"messages": [{"role": role, "content": list(content)}]})

    openai = parsed({"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "u", "detail": "low"}})
    assert parsed("Hi", {"type": "image_url", "image_url": "u"}, role="developer") == openai
    assert parsed({"type": "text", "text": "Hi", "url": None}, {"type": "image", "url": "u", "text": None}) == openai


@pytest.mark.parametrize("limit", [3, 200])
def test_json_may_be_nested_up_to_the_limit(limit):
    assert json.dumps(parse_json("[" * limit + "]" * limit, "body", limit)).count("[") == limit
    for depth in (limit + 1, 100_000):
        with pytest.raises(InvalidRequest, match=f"body: JSON is nested more than {limit} deep"):
            parse_json("[" * depth + "]" * depth, "body", limit)


def test_an_error_has_its_field_as_data_and_as_text():
    with pytest.raises(InvalidRequest) as caught:
        ChatRequest.parse({"messages": [{"role": "user", "content": ["Hi", {"type": "audio"}]}]})
    error = pickle.loads(pickle.dumps(caught.value))
    by_name = InvalidRequest(field="a[0].b", cause="why", code="code")

    assert (error.path, error.field) == (("messages", 0, "content", 1), "messages[0].content[1]")
    assert (by_name.field, by_name.cause, by_name.code, str(by_name)) == ("a[0].b", "why", "code", "a[0].b: why")


def test_a_byte_order_mark_and_half_an_emoji_are_taken():
    assert parse_json(b'\xef\xbb\xbf{"\\ud83d": "\\ud83d\\ude00 \\ude00"}', "body") == {"\ufffd": "😀 \ufffd"}
