import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mistral_serve import ChatRequest, InvalidRequest, Settings
from mistral_serve.protocols import tables
from mistral_serve.protocols.chat import Chat
from mistral_serve.protocols.tensors import Tensors
from tests.mlflow.support import ask

SETTINGS = Settings()
HELLO = ask("Hello")

texts = st.text(max_size=12)
parts = st.one_of(
    st.fixed_dictionaries({"type": st.just("text"), "text": texts}, optional={"url": st.none()}),
    st.fixed_dictionaries({"type": st.just("image"), "url": st.just("data:,")}, optional={"text": st.none()}),
)
messages = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "system", "assistant"]), "content": texts | st.lists(parts, max_size=2)}
)
OPTIONS = {
    "max_tokens": st.integers(1, 999),
    "temperature": st.sampled_from([0, 0.5, 2]),
    "seed": st.integers(-5, 2**31),
    "stop": st.lists(st.text(min_size=1, max_size=3), max_size=3),
    "ignore_eos": st.booleans(),
}
rows = st.fixed_dictionaries({"messages": st.lists(messages, min_size=1, max_size=3)}, optional=OPTIONS)

KEYS = [*tables.FORMATS, *ChatRequest.model_fields, "params", "columns", "data", "role", "content", "type"]
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(KEYS) | st.just(HELLO),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=10,
)


def read_rows(body):
    return tables.Table(body, SETTINGS).requests


@given(st.lists(rows, min_size=1, max_size=4), st.fixed_dictionaries({}, optional=OPTIONS))
def test_every_way_that_pandas_writes_a_table_gives_each_rows_own_request(rows, params):
    frame = pd.DataFrame(rows).assign(id=range(len(rows)))  # gaps become NaN, and their columns' integers floats
    expected = [ChatRequest.parse({"max_tokens": 3072} | params | row).model_dump() for row in rows]

    for form, table in [
        ("dataframe_records", json.loads(frame.to_json(orient="records"))),
        ("dataframe_records", frame.to_dict("records")),
        ("dataframe_split", json.loads(frame.to_json(orient="split"))),
        ("inputs", frame.to_dict("list")),
        ("inputs", rows),
        ("instances", rows),
    ]:
        requests = read_rows({form: table, "params": params})
        assert [request.model_dump() for request in requests] == expected


@settings(max_examples=300)
@given(st.sampled_from(tables.FORMATS), anything, anything)
def test_any_json_gives_requests_or_a_refusal(form, table, params):
    row = {"messages": HELLO} | (table if isinstance(table, dict) else {})
    for body in (table if isinstance(table, dict) else {}, {form: table}, {form: [row], "params": params}):
        try:
            result = read_rows(body)
        except InvalidRequest as error:
            result = error
        assert result.field if isinstance(result, InvalidRequest) else all(request.messages for request in result)


def test_a_dict_may_hold_one_conversation_or_share_a_scalar_among_several():
    (one,) = read_rows({"inputs": {"messages": HELLO, "stop": ["a", "b"]}})
    several = read_rows({"inputs": {"messages": [HELLO, HELLO], "stop": "a"}})

    assert one.stop == ["a", "b"]
    assert [request.stop for request in several] == [["a"], ["a"]]


def test_a_schema_may_be_a_string_as_sql_sends_it():
    body = {"dataframe_records": [{"messages": HELLO, "json_schema": '{"type": "integer"}'}]}

    assert read_rows(body)[0].json_schema == {"type": "integer"}


def test_only_bare_messages_are_a_chat(miniature_llm):
    assert isinstance(tables.Table.read({"messages": HELLO}, miniature_llm), Chat)
    assert isinstance(tables.Table.read({"inputs": {"messages": HELLO}}, miniature_llm), tables.Table)


def second_row(**row):
    return {"dataframe_records": [{"messages": HELLO}, {"messages": HELLO} | row]}


@pytest.mark.parametrize(
    ("body", "field", "cause"),
    [
        ({}, "request", "dataframe_records"),
        ({"inputs": [], "instances": []}, "request", "just one"),
        ({"dataframe_records": {"messages": HELLO}}, "dataframe_records", "list of rows"),
        ({"dataframe_split": {"data": [[HELLO]]}}, "dataframe_split", "columns"),
        ({"dataframe_split": {"columns": ["messages"], "data": [[HELLO], []]}}, "rows[1]", "0 cells for 1 columns"),
        ({"inputs": {"messages": [HELLO] * 3, "seed": [1, 2]}}, "seed", "2 values for 3 conversations"),
        (second_row(messages=None), "rows[1].messages", "required"),
        (second_row(messages=json.dumps(HELLO)), "rows[1].messages", "json.loads"),
        (second_row(messages=ask([{"type": "image"}])), "rows[1].messages[0].content[0]", "url"),
        (second_row(max_tokens=1.5), "rows[1].max_tokens", "integer"),
        (second_row(json_schema="{"), "rows[1].json_schema", "not valid JSON"),
        (second_row(tools=[{"name": "f"}]), "rows[1].tools", "chat request"),
        (second_row(logprobs=True), "rows[1].logprobs", "chat request"),
        (second_row() | {"params": {"temperature": -1}}, "params.temperature", "greater than or equal to 0"),
        (second_row(temperature=-1) | {"params": {"temperature": 1}}, "rows[1].temperature", "greater than"),
        (second_row() | {"params": [1]}, "params", "object"),
    ],
)  # fmt: skip
def test_a_refusal_names_the_row_the_field_and_the_cause(body, field, cause):
    with pytest.raises(InvalidRequest) as refusal:
        read_rows(body)

    assert refusal.value.field == field
    assert cause in refusal.value.cause


def test_a_salt_is_honoured_wherever_the_body_has_it():
    rows, salt = {"dataframe_records": [{"messages": [{"role": "user", "content": "Hi"}]}]}, {"cache_salt": "a"}
    inputs = {"inputs": [{"name": "prompt", "data": ["Hi"]}]}
    calls = [tables.Table(rows | beside, Settings()) for beside in (salt, {"params": salt})]
    calls += [Tensors(inputs | beside, Settings()) for beside in (salt, {"parameters": salt})]
    calls.append(Tensors({"inputs": [{"name": "cache_salt", "data": ["a"]}]}, Settings()))

    assert [call.chat.cache_salt for call in calls] == ["a"] * 5
