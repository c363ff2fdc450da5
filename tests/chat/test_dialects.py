"""OpenAPI's and zod's spellings mean the same in an answer's schema and in any tool's."""

import json

import pytest

from tests.chat.realistic import BOOLEAN, among, formatted, record, several, text, whole
from tests.chat.support import accepts, request, tool

DIGIT, LEFT_OUT = whole(0, 9), {"not": {}}
POINT = {"$ref": "#/components/schemas/Point"}


@pytest.fixture(params=["answer", "strict tool", "other tool"])
def takes(request, codecs, grammars):
    def takes(schema, value):
        whole_schema = record(a=schema) | {"components": {"schemas": {"Point": record(x=DIGIT)}}}
        return written(codecs["miniature"], grammars, request.param, whole_schema, {"a": value})

    return takes


def written(codec, grammars, way, schema, value):
    if way == "answer":
        return accepts(codec, grammars, request(json_schema=schema), json.dumps(value))
    chat = request(tools=[tool("f", schema, strict=way == "strict tool")], tool_choice="required")
    return accepts(codec, grammars, chat, 9, json.dumps([{"name": "f", "arguments": value}]))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (formatted("date"), "2024-02-29", "a"),
        ({"type": ["string", "integer"]}, 1, True),
        (text(enum=["a"]), "a", "b"),
        (among(1, 2), 1, 3),
        (text(const="a"), "a", "b"),
        (several(DIGIT), [1], [None]),
        (record(x=DIGIT, y=DIGIT, optional=["y"]), {"x": 1}, {"x": None}),
        (POINT, {"x": 1}, {"x": 1, "y": 1}),
        ({"type": "object", "allOf": [POINT]}, {"x": 1}, {}),
        ({"oneOf": [record(x=DIGIT), BOOLEAN]}, True, 1),
        ({"anyOf": [DIGIT, several({"$ref": "#/properties/a/anyOf/0"})]}, [1], [None]),
    ],
)
def test_nullable_allows_null_and_nothing_more(takes, schema, good, bad):
    assert [takes(schema | {"nullable": True}, value) for value in (None, good, bad)] == [True, True, False]
    assert not takes(schema | {"nullable": False}, None)


@pytest.mark.parametrize("way", ["strict tool", "other tool"])
def test_a_tools_arguments_are_never_null(codecs, grammars, way):
    schema = record(a=DIGIT) | {"nullable": True}

    assert written(codecs["miniature"], grammars, way, schema, {"a": 1})
    assert not written(codecs["miniature"], grammars, way, schema, None)


def test_zods_branch_for_a_value_that_is_left_out_adds_no_value(takes):
    schema = {"anyOf": [LEFT_OUT, DIGIT, several({"$ref": "#/properties/a/anyOf/1"})]}

    assert [takes(schema, value) for value in (1, [1], ["a"], None, {})] == [True, True, False, False, False]
