"""A tool that is not strict is never refused for its schema, and its optional keys may come in any order."""

import itertools
import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mistral_serve.errors import InvalidRequest
from tests.chat.realistic import BOOLEAN, NULL, SCHEMAS, among, formatted, matching, record, several, text, whole
from tests.chat.support import accepts, allowed, calls_in, constraint_for, read, request, tool, user, wander

DIGIT = whole(0, 9)


def forced(parameters, **more):
    return request(tools=[tool("f", parameters, **more)], tool_choice="required", parallel_tool_calls=False)


@pytest.fixture
def takes(codecs, grammars):
    def takes(parameters, arguments, **more):
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        call = f'[{{"name": "f", "arguments": {written}}}]'
        return accepts(codecs["miniature"], grammars, forced(parameters, **more), 9, call)

    return takes


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (several(DIGIT) | {"uniqueItems": True}, [1, 2], [10]),
        (text(3, pattern="^(?!x)[a-z]+$"), "abc", "abcd"),
        (text(3, pattern="("), "abc", 1),
        (formatted("uri-reference"), "a/b", 1),
        ({"type": "object", "propertyNames": matching("^[A-Z]+$"), "additionalProperties": DIGIT}, {"A": 1}, {"A": ""}),
        ({"type": "object", "patternProperties": {"^(?!x)": DIGIT}, "additionalProperties": False}, {"a": 1}, 1),
        ({"oneOf": [record(a=DIGIT), record(b=DIGIT)]}, {"b": 1}, {"c": 1}),
        ({"oneOf": [text(3), text(5)]}, "abcde", "abcdef"),
        (record(a=DIGIT) | {"if": record(a=among(1)), "then": record(b=DIGIT)}, {"a": 2}, {"a": "2"}),
        (record(a=DIGIT) | {"dependencies": {"a": []}, "minProperties": 3}, {"a": 2}, {}),
        (DIGIT | {"required": True}, 1, 10),
        ({"type": "int", "enum": [1, 2]}, 1, 3),
        (whole(3, 1), 1, "1"),
        ({"type": "object", "total": "number", "requierd": ["total"]}, {"total": 1}, 1),
        (record(customer=DIGIT) | {"required": ["custmer"]}, {"custmer": 1}, {"customer": 10, "custmer": 1}),
        (DIGIT | {f"unknown{index}": 0 for index in range(1200)} | {"not": {}}, 1, 10),
        ({"type": "integer", "const": 2**53 + 1}, 2**53 + 1, "a"),
        ({"$ref": "#/properties/n"}, 1, 10),
    ],
)
def test_what_can_be_enforced_is(takes, schema, good, bad):
    parameters = record(value=schema, n=DIGIT)

    assert takes(parameters, {"value": good, "n": 1})
    assert not takes(parameters, {"value": bad, "n": 1})


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/$defs/Missing"},
        {"$ref": "https://example.invalid/address.json"},
        {"$ref": "#/properties/value"},
        {"$ref": 7},
        {"not": NULL},
        "string",
        None,
        among(),
    ],
)
def test_a_value_that_cannot_be_enforced_at_all_is_free_and_its_neighbours_are_not(takes, schema):
    parameters = record(value=schema, n=DIGIT)

    assert takes(parameters, {"value": {"any": ["thing"]}, "n": 1})
    assert not takes(parameters, {"value": "a", "n": 10})


def test_a_strict_tool_is_refused_by_its_keyword_instead(takes):
    with pytest.raises(InvalidRequest, match=r"tools\[0\].parameters: cannot be enforced: .*uniqueItems"):
        takes(record(value=several(DIGIT) | {"uniqueItems": True}), {}, strict=True)


def test_a_schema_that_fails_as_a_whole_still_gives_the_names_of_the_arguments(takes):
    parameters = record(a={"allOf": [DIGIT, text()]})

    assert takes(parameters, {"a": 1})
    assert not takes(parameters, {"b": 1})


@pytest.mark.parametrize(
    "schema",
    [text(500, pattern=r"^(\p{L}+\s?){1,200}$"), {"$ref": "#/properties/b"}],
    ids=["too large a lexer", "no value"],
)
def test_a_schema_that_fails_in_the_middle_of_a_call_gives_way(miniature_llm, schema):
    parameters = record(a=schema, b={"anyOf": [{"$ref": "#/properties/b"}]}, optional=["b"])
    options = {"tool_choice": "required", "logit_bias": {1034: -50}, "temperature": 0, "max_tokens": 60}
    generation = miniature_llm.stream([user("Hi")], tools=[tool("f", parameters)], **options)

    [call] = generation.result().tool_calls

    assert call.arguments.startswith('{"a":')
    assert generation._sequence.constraint.grammar.fallback is None


def test_a_number_after_words_with_an_open_quote_is_still_bounded(codecs, grammars):
    codec = codecs["demo"]
    constraint = constraint_for(codec, grammars, request(tools=[tool("f", record(n={"type": "integer"}))]))

    assert constraint.begin_with(
        codec.vocabulary.encode('5" <tool_calls>[{"name": "f", "arguments": {"n": ' + "1" * 20)
    )
    assert not allowed(codec, constraint)[codec.vocabulary.encode("1")].any()


def test_a_tool_as_mcp_servers_and_php_write_it_is_taken(codec, grammars):
    written = {"type": "function", "function": {"name": "files.v2/list", "parameters": []}}
    chat = request(tools=[written], tool_choice="required", parallel_tool_calls=False)

    [call] = calls_in(read(codec.reader(chat), wander(codec, grammars, chat, 0)))

    assert (call["name"], call["arguments"]) == ("files.v2/list", "{}")


KEYWORDS = st.sampled_from(
    "type properties required items prefixItems anyOf oneOf allOf not $ref $defs enum const pattern format minimum "  # noqa: SIM905
    "maxLength minItems maxItems additionalProperties patternProperties multipleOf minProperties a b".split()
)
WORDS = st.sampled_from(["object", "array", "string", "null", "#", "#/properties/a", "#/$defs/b", "a", "b", "^(?=a)"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.just(2.0) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=100)
@given(JUNK, st.dictionaries(KEYWORDS, JUNK, max_size=2))
def test_no_schema_is_refused(miniature_llm, value, root):
    parameters = record(a=value, b=BOOLEAN, optional=["a", "b"]) | root

    miniature_llm.stream([user("Hi")], tools=[tool("f", parameters)], max_tokens=1).cancel()


SEARCH = record(query=text(), limit=DIGIT, **{'é"': BOOLEAN}, optional=["limit", 'é"'])
FOUND = {"query": "a", "limit": 1, 'é"': True}


@pytest.mark.parametrize(
    ("parameters", "wrap"),
    [
        (SEARCH, lambda value: value),
        (record(inner=SEARCH), lambda value: {"inner": value}),
        (record(inner=SEARCH | {"type": ["object", "null"]}), lambda value: {"inner": value}),
        (record(many=several(SEARCH, 2, 2)), lambda value: {"many": [FOUND, value]}),
        (record(many=several(SEARCH, 0, 2**53 - 1)), lambda value: {"many": [value]}),
        (SEARCH | {"required": [], "anyOf": [{"required": ["query"]}, {"required": list(FOUND)}]}, lambda value: value),
        ({"oneOf": [record(other=DIGIT), {"$ref": "#/$defs/S"}], "$defs": {"S": SEARCH}}, lambda value: value),
        (record(next={"$ref": "#"}, s=SEARCH, optional=["next", "s"]), lambda value: {"next": {"s": value}}),
        (record(a={"anyOf": [{"$ref": "#/$defs/S"}, NULL]}) | {"$defs": {"S": SEARCH}}, lambda value: {"a": value}),
    ],
)
def test_keys_come_in_any_order_once_each_and_the_required_are_there(takes, parameters, wrap):
    for count in range(4):
        for keys in itertools.permutations(FOUND, count):
            assert takes(parameters, wrap({key: FOUND[key] for key in keys})) == ("query" in keys)
    twice = json.dumps(wrap({"query": "a", "again": 0})).replace('"again": 0', '"query": "b"')
    assert not takes(parameters, twice)
    assert not takes(parameters, wrap({"query": "a", "invented": 1}))


def test_other_keys_may_stand_among_them_where_the_schema_allows(takes):
    parameters = SEARCH | {"additionalProperties": NULL}

    assert takes(parameters, {"other": None, "limit": 1, "query": "a", "more": None})
    assert not takes(parameters, {"other": 1, "query": "a"})
    assert not takes(parameters, {"query": "a", "limit": None})


def test_a_strict_tool_keeps_the_schemas_order(takes):
    assert takes(SEARCH, FOUND, strict=True)
    assert not takes(SEARCH, dict(reversed(FOUND.items())), strict=True)


def test_every_way_through_the_rules_for_any_order_validates(codecs, grammars):
    codec = codecs["transplant"]
    for schema in SCHEMAS.values():
        moved = json.loads(json.dumps(schema).replace('"#/', '"#/$defs/value/'))
        choice = {"anyOf": [{"$ref": "#/$defs/value"}, SEARCH, several(SEARCH)]}
        parameters = record(value=choice, note=BOOLEAN, optional=["note"]) | {"$defs": {"value": moved}}
        chat = forced(parameters)
        assert "set_bit" in codec.grammar(codec.reply_rules(chat)).text
        for seed in range(4):
            [call] = calls_in(read(codec.reader(chat), wander(codec, grammars, chat, seed)))
            jsonschema.validate(json.loads(call["arguments"]), parameters)


def test_a_hundred_tools_with_optional_keys_compile_together(codecs, grammars):
    def parameters(number):
        fields = {f"field{number}_{index}": text(10 + index) for index in range(12)}
        return record(**fields, optional=list(fields)[1:])

    chat = request(tools=[tool(f"tool{number}", parameters(number)) for number in range(100)])
    call = '[{"name": "tool99", "arguments": {"field99_7": "a", "field99_0": "b"}}]'

    assert not constraint_for(codecs["miniature"], grammars, chat).matcher.is_error()
    assert accepts(codecs["miniature"], grammars, chat, 9, call)
