"""What the model is shown of a schema."""

import json
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from benchmarks.receipts import draw
from mistral_serve.chat.grammar.outline import instruction
from mistral_serve.chat.grammar.walk import KEYWORDS, subschemas
from testbed.pictures import image_part
from tests.chat.realistic import SCHEMAS, record


class Line(BaseModel):
    unit_price: float = Field(ge=0, description='Before "tax".')


class Invoice(BaseModel):
    paid_by: Literal["cash", "card"] | None = None
    lines: list[Line] = Field(alias="the lines")


def test_a_pydantic_class():
    assert instruction(Invoice.model_json_schema()).splitlines()[1:] == [
        '{paid_by?: string (one of: "cash", "card") | null (default: null), "the lines": Line[]}',
        r'where Line is {unit_price: number (description: "Before \"tax\".", minimum: 0)}',
    ]


@pytest.mark.parametrize("choices", [pytest.param(["cash", "card"], marks=pytest.mark.slow), ["card", "cash"]])
def test_the_order_of_an_enum_does_not_choose_the_answer(demo_llm, choices):
    receipt = draw([("Harbour Cafe", ""), ("Soup", "6.25"), ("TOTAL", "6.25"), (f"Paid by {choices[1]}", "")], 255)
    question = {"type": "text", "text": "Read this receipt. Give the shop, the total and how it was paid, as JSON."}
    schema = record(shop={"type": "string", "maxLength": 40}, total={"type": "number"}, paid_by={"enum": choices})
    reply = demo_llm.chat(
        [{"role": "user", "content": [image_part(receipt), question]}], json_schema=schema, temperature=0
    )
    assert json.loads(reply.text)["paid_by"] == choices[1]


X, Y = record(x={"type": "number"}), record(y={"type": "string", "format": "date"})


@pytest.mark.parametrize(
    ("schema", "shown"),
    [
        ({"type": "array", "items": {"anyOf": [X, {"type": "null"}]}}, "({x: number} | null)[]"),
        ({"allOf": [X, Y]}, '{x: number} & {y: string (format: "YYYY-MM-DD")}'),
        (
            X | {"anyOf": [{"$ref": "#/$defs/A"}, True], "$defs": {"A": X}},
            "{x: number} & (A | any)\nwhere A is {x: number}",
        ),
        ({"$ref": "#/components/schemas/A", "components": {"schemas": {"A": X}}}, "A\nwhere A is {x: number}"),
        (record(next={"$ref": "#"}, optional=["next"]), "{next?: Answer}\nwhere Answer is the whole answer"),
        (X | {"nullable": True}, "{x: number} | null"),
        ({"type": "string", "enum": ["a"], "nullable": True}, '"a" | null'),
        ({"$ref": "#/$defs/A", "nullable": True, "$defs": {"A": X}}, "A | null\nwhere A is {x: number}"),
        ({"type": "string", "nullable": False}, "string"),
        ({"anyOf": [{"not": {}}, X]}, "{x: number}"),
        ({"type": "integer", "title": "Stars out of five"}, 'integer (title: "Stars out of five")'),
    ],
)
def test_schemas_that_are_combined_or_referred_to(schema, shown):
    assert instruction(schema).partition("\n")[2] == shown


@pytest.mark.parametrize("in_words", [False, True])
@pytest.mark.parametrize("name", SCHEMAS)
def test_every_key_and_bound_is_there(name, in_words):
    shown = instruction(SCHEMAS[name], in_words=in_words)
    for node in subschemas(SCHEMAS[name], SCHEMAS[name]):
        bounds = node.keys() & {"description", "format", "maxItems", "maxLength", "maximum", "minimum", "pattern"}
        assert [word for word in [*node.get("properties", {}), *bounds] if word.replace('"', r"\"") not in shown] == []


WORDS = st.sampled_from([*sorted(KEYWORDS), "$defs", "$ref", "#/$defs/type", "title", "object", "array"])
ANYTHING = st.recursive(
    st.none() | st.booleans() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(WORDS, ANYTHING, max_size=3))
def test_a_schema_that_is_yet_to_be_refused_has_one_too(schema):
    assert instruction(schema).startswith("Answer")
    assert instruction(schema | {"type": "object"}, in_words=True).startswith("Answer")
