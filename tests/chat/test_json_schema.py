"""A reply that finishes validates, and a schema that cannot promise that is refused by its keyword."""

import json
import re
import socket
import sys
import threading

import jsonschema
import pytest

from mistral_serve.chat.grammar.rules import MAX_SCHEMA_CHARACTERS
from mistral_serve.errors import InvalidRequest
from testbed.pictures import circle, image_part
from tests.chat.realistic import BOOLEAN, MODELS, SCHEMAS, among, formatted, matching, record, several, text, whole
from tests.chat.support import accepts, allowed, constraint_for, grammar_of, read, reader_of, request, user, wander


def validate(reply_text, schema):
    formats = jsonschema.FormatChecker(["date", "ipv4", "uuid"])
    jsonschema.validate(json.loads(reply_text), schema, format_checker=formats)
    assert not re.search(r"\s\s|\n", re.sub(r'"(\\.|[^"\\])*"', '""', reply_text)), "white space runs on"


def answer_all(llm, names, **options):
    """Validate each finished reply, from one batch, and return the names of those that were cut off."""
    streams = {
        name: llm.stream([user(f"Give an example of a {name} as JSON.")], json_schema=SCHEMAS[name], seed=1, **options)
        for name in names
    }
    replies = {name: stream.result() for name, stream in streams.items()}
    for name, reply in replies.items():
        if reply.finish_reason == "stop":
            validate(reply.text, SCHEMAS[name])
    return [name for name, reply in replies.items() if reply.finish_reason != "stop"]


def test_random_weights_are_held_to_every_schema(miniature_llm):
    assert len(SCHEMAS) - len(answer_all(miniature_llm, SCHEMAS, temperature=1, max_tokens=150)) >= 30


def test_the_demo_model_is_held_to_a_few_schemas(demo_llm):
    assert not answer_all(demo_llm, ["sentiment", "payment", "unicode", "matrix"], temperature=0, max_tokens=60)


@pytest.mark.slow
def test_the_demo_model_is_held_to_every_schema(demo_llm):
    cut_off = answer_all(demo_llm, SCHEMAS, temperature=0.7, max_tokens=150)

    assert len(SCHEMAS) - len(cut_off) >= 30, cut_off


def test_every_way_through_a_grammar_validates(codec, grammars):
    for name, schema in SCHEMAS.items():
        chat = request(json_schema=schema)
        for seed in range(3):
            reply = "".join(piece.text for piece in read(reader_of(codec, chat), wander(codec, grammars, chat, seed)))
            validate(reply, schema)
            for model in MODELS:
                if model.__name__.lower() == name:
                    model.model_validate_json(reply)


def test_a_schema_works_with_a_picture_and_leaves_its_neighbours_in_the_batch_free(miniature_llm):
    free = {"messages": [user("Hello")], "temperature": 0, "max_tokens": 20}
    alone = miniature_llm.chat(**free)

    held = miniature_llm.stream([user(image_part(circle("red")))], json_schema=MODELS[1], max_tokens=99, temperature=0)
    beside = miniature_llm.chat(**free)

    assert beside.token_ids == alone.token_ids
    assert MODELS[1].model_validate_json("".join(delta.text for delta in held))


def test_stop_strings_and_ignore_eos_cannot_spoil_the_json(miniature_llm):
    schema = SCHEMAS["sentiment"]

    reply = miniature_llm.chat([user("Hi")], json_schema=schema, stop=['"', "}"], ignore_eos=True, max_tokens=60)

    assert reply.finish_reason == "stop"
    validate(reply.text, schema)


def test_a_reply_that_is_cut_off_says_so(miniature_llm):
    assert miniature_llm.chat([user("Hi")], json_schema=SCHEMAS["nested"], max_tokens=3).finish_reason == "length"


def test_after_the_value_only_a_stop_token_may_come(codec, grammars):
    constraint = constraint_for(codec, grammars, request(json_schema=BOOLEAN))
    for token_id in codec.vocabulary.encode("true"):
        constraint.advance(token_id)

    assert set(allowed(codec, constraint).nonzero()[0]) == codec.vocabulary.stop_ids


def test_no_control_token_or_spare_row_may_stand_in_a_string(codec, grammars):
    constraint = constraint_for(codec, grammars, request(json_schema={"type": "string"}))
    constraint.advance(*codec.vocabulary.encode('"'))

    mask = allowed(codec, constraint)

    assert not mask[list(codec.vocabulary.control_ids)].any()
    assert not mask[len(codec.vocabulary.tokens) :].any()


NUMBER, NULL = {"type": "number"}, {"type": "null"}
LOOK_AHEAD = matching("^(?!x).$")
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
DECIMAL_OF_5_DIGITS = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
UUID = "123e4567-e89b-{}2d3-a456-426614174000"
OPEN = record(a=whole(0, 9)) | {"additionalProperties": True}
BETWEEN = {"type": "number", "exclusiveMinimum": 1, "exclusiveMaximum": 2}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object"}, '{"a": [1,2, 3]}', '{"a":  1}'),
        ({"type": "object"}, "{}", "{\n}"),
        ({"type": "object"}, "{}", "{} "),
        (record(a=whole(0, 9)), '{"a": 1}', '{"a": 1, "invented": 2}'),
        (OPEN, '{"a": 1, "b": "x"}', r'{"a": 1, "\u0061": "x"}'),
        (record(a=BOOLEAN) | {"required": ["a", "b"]}, '{"a": true, "b": 1}', '{"a": true}'),
        (BETWEEN, "1.99", "2.0"),
        (BETWEEN | {"exclusiveMaximum": 1.5}, "1.2", "1"),
        (BETWEEN | {"exclusiveMinimum": 0, "exclusiveMaximum": 0.5}, "0.001", "0"),
        (BETWEEN | {"exclusiveMinimum": -0.5, "exclusiveMaximum": 0}, "-0.001", "-0"),
        ({"type": "integer", "exclusiveMinimum": 0}, "1", "0"),
        (
            SCHEMAS["payment"],
            '{"method": {"kind": "cash", "change": 1}}',
            '{"method": {"kind": "cash", "change": 1}, "a": 1}',
        ),
        (BETWEEN, "1.000001", "1.00000000000000000001"),
        (formatted("date"), '"2000-02-29"', '"2100-02-29"'),
        (formatted("date-time"), '"2024-02-29T23:59:59Z"', '"2023-02-29T10:00:00Z"'),
        (matching(r'^"[^"]+"$'), r'"\"a\\\n\""', r'"\"a\"b\""'),
        (matching(r"^\[[^-\\/]+\]$"), r'"[a\"é]"', r'"[a\\]"'),
        (matching(r"^[\x00-\x1f][\w.-]+$"), r'"\ta.b-c"', r'"\"a"'),
        (NUMBER | {"multipleOf": 0.01}, "19.99", "19.999"),
        (NUMBER | {"multipleOf": 0.05, "minimum": 0}, "1.15", "1.16"),
        (text(2.0, minLength=1.0), '"ab"', '"abc"'),
        (several(BOOLEAN, 1.0, 1.0), "[true]", "[]"),
        (matching(r"^[a-z ()[\]]+$"), '"a [b]"', '"a {b}"'),
        (matching(r"^[a&&b~~]\<\>\Z"), '"&<>"', '"c<>"'),
        (matching(DECIMAL), '"-12.50"', '"-"'),
        (matching(r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z.]+$"), '"a.b@c.de"', '"a..b@c.de"'),
        (formatted("uuid4"), f'"{UUID.format(4)}"', f'"{UUID.format(1)}"'),
        ({"type": "object", "propertyNames": among("a.b", "c")}, '{"c": 1, "a.b": 2}', '{"a-b": 1}'),
        ({"type": "object", "propertyNames": matching("^[A-Z[]+$")}, '{"A[": 1}', '{"a": 1}'),
        ({"propertyNames": {"$ref": "#/$defs/Key"}, "$defs": {"Key": among("a")}}, '{"a": 1}', '{"b": 1}'),
        ({"anyOf": [NUMBER, matching(DECIMAL_OF_5_DIGITS), NULL]}, "1.5", '"1.5"'),
        (formatted("time"), '"23:59:59Z"', '"23:59:60Z"'),
        (whole(0, 2**63 - 1), "9007199254740991", "9223372036854775808"),
        ({"type": "array", "uniqueItems": False, "x-guidance": {"whitespace_flexible": True}}, "[1, 1]", "[1,  1]"),
    ],
)
def test_what_a_parser_would_reject_cannot_be_written(codecs, grammars, schema, good, bad):
    assert accepts(codecs["miniature"], grammars, request(json_schema=schema), good)
    assert not accepts(codecs["miniature"], grammars, request(json_schema=schema), bad)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (record(tags=several(text()) | {"uniqueItems": True}), "uniqueItems"),
        ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"not": {"type": "null"}}, "not"),
        ({"if": BOOLEAN, "then": BOOLEAN}, "if"),
        ({"dependentSchemas": {"a": BOOLEAN}}, "dependentSchemas"),
        ({"unevaluatedItems": False}, "unevaluatedItems"),
        ({"contains": BOOLEAN}, "contains"),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"propertyNames": text()}, "propertyNames"),
        ({"oneOf": [text(3), text(5)]}, "oneOf"),
        ({"oneOf": [record(a=BOOLEAN), record(b=BOOLEAN)]}, "oneOf"),
        (matching("^(?=a).*$"), "pattern"),
        (matching("("), "pattern"),
        ({"anyOf": [LOOK_AHEAD, NULL]}, "pattern"),
        ({"anyOf": [LOOK_AHEAD, NUMBER]}, "pattern"),
        ({"anyOf": [matching(r"^(?!0000)\d{4}-\d\d\.\d$"), NUMBER]}, "pattern"),
        ({"anyOf": [matching(r"^(?!00000)\d{5}$"), NUMBER]}, "pattern"),  # a postcode would lose its first zero
        ({"anyOf": [matching(DECIMAL_OF_5_DIGITS), whole(0, 9)]}, "pattern"),
        ({"anyOf": [several(text()) | {"uniqueItems": True}, whole(0, 9)]}, "uniqueItems"),
        ({"anyOf": [record(a={"$ref": "#/$defs/A"}), BOOLEAN], "$defs": {"A": LOOK_AHEAD}}, "pattern"),
        ({"number": "A-17", "customer": "Ada", "total": 12.5}, "sample record"),
        ({"title": "Dune", "year": 1965, "items": [{"name": "a"}]}, "sample record"),
        ({"total": NUMBER}, "`total` is no keyword"),
        (record(address={"street": "string", "city": "string"}), "`street` is no keyword"),
        ({"type": "object", "total": NUMBER}, "put fields in `properties`"),
        ({"type": "object", "total": "number"}, "`total` looks like a field"),
        ({"type": "object", "tags": ["string"]}, "`tags` looks like a field"),
        (several({"name": "string", "description": "string"}), "`name` looks like a field"),
        (several({"type": "string", "amount": "number"}), "`amount` looks like a field"),
        (several({"title": text(), "price": NUMBER}), "`price` looks like a field"),
        (several({"title": text(), "description": text()}), "`title` looks like a field"),
        (several({"title": "string", "description": "string"}), "`title` looks like a field"),
        (record(customer=text()) | {"required": ["custmer"]}, "`custmer`, which is no property; did you mean"),
        (record(due_date=text()) | {"required": ["dueDate"]}, "did you mean `due_date`"),
        ({"type": "object", "propertys": {"a": BOOLEAN}}, "did you mean `properties`"),
        ({"type": "object", "properites": {"a": BOOLEAN}}, "did you mean `properties`"),
        (record(a={"Type": "string"}), "did you mean `type`"),
        (record(a=text(nulable=True)), "did you mean `nullable`"),
        ({"anyOf": [{"not": NULL}, BOOLEAN]}, "not"),
        ({"type": "object", "properties": {"a": BOOLEAN}, "requierd": ["a"]}, "did you mean `required`"),
        (record(a={"type": "string", "max_length": 3}), "did you mean `maxLength`"),
        (record(a={"tpye": "string"}), "did you mean `type`"),
        ({"type": "object", "Properties": {"a": BOOLEAN}}, "did you mean `properties`"),
        (record(a={"anyOf": [LOOK_AHEAD, BOOLEAN]}, b=LOOK_AHEAD, optional=["b"]), "pattern"),
        (matching(r"^a\x01$"), "pattern"),
        (formatted("regex"), "format"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"$ref": "#/components/a", "components": {"a": {"minProperties": 2}}}, "minProperties"),
        ({"$ref": "#/a~1b/1", "a/b": [{}, {"minProperties": 2}]}, "minProperties"),
        ({"$ref": "#/a/b", "a": [1]}, "$ref"),
        ({"$ref": "#/a/b", "a": 1}, "$ref"),
        ({"const": 2**53 + 1}, "const"),
        (among("a\x01"), "enum"),
        (among(), "enum"),
        (whole(3, 1), "minimum"),
        (whole(2**60, 2**61), "minimum"),
        ({"type": "text"}, "type"),
        ({"name": "answer", "schema": BOOLEAN, "strict": True}, "`schema`"),
        ({"required": True}, "required"),
        ({"$ref": "#/$defs/Missing"}, "$ref"),
        ({"$ref": "#"}, "$ref"),
        (record(a={"$ref": "other.json#/a"}), "$ref"),
        ({"const": {1, 2}}, "not JSON"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_its_keyword(miniature_llm, schema, keyword):
    with pytest.raises(InvalidRequest) as refusal:
        miniature_llm.stream([user("Hi")], json_schema=schema)

    assert refusal.value.field == "json_schema"
    assert keyword in refusal.value.cause
    assert "%json" not in refusal.value.cause


@pytest.mark.parametrize(
    "fault",
    [
        several(text()) | {"uniqueItems": True},
        {"anyOf": [matching("("), NULL]},
        {"oneOf": [text(3), text(5)]},
        {"$ref": "#/$defs/Missing"},
        {"$ref": "other.json"},
        {"type": "text"},
        {"tpye": "string"},
        {"type": "array", "items": "string"},
        {"type": "object", "properties": {"amount": "number"}},
        {"allOf": [BOOLEAN, NULL]},
        whole(3, 1),
        among(),
    ],
)
@pytest.mark.parametrize("by_reference", [False, True])
def test_a_refusal_names_the_field_among_sound_ones(miniature_llm, fault, by_reference):
    sound = {"oneOf": [record(kind=among("a")), record(kind=among("b"))]}
    line = record(before=sound, price=fault, after=sound)
    lines = several({"$ref": "#/$defs/Line"} if by_reference else line, 1, 2)
    schema = record(date=formatted("date"), lines=lines, parts={"type": "array", "items": {"$ref": "#"}})

    with pytest.raises(InvalidRequest, match=r"in the field `lines\[\]\.price`, "):
        miniature_llm.stream([user("Hi")], json_schema=schema | {"$defs": {"Line": line} if by_reference else {}})


@pytest.mark.parametrize(
    "extras",
    [
        {"x-order": 1, "$comment": "a", "nullable": False, "example": 1, "deprecated": True},
        {"markdownDescription": "a", "errorMessage": {"type": "a"}, "enumNames": ["A"], "propertyOrdering": ["a"]},
        {"unit": "kg", "dtype": "int8", "tsType": "A", "formatMinimum": "1", "ui:widget": "a", "maxDigits": 5},
        {"note": "a", "constraints": ["a"], "multiple": True, "requiredIf": {"b": 1}},
        {"bsonType": "bool", "x-kind": "string", "example": "string", "title": "string", "discriminator": text()},
        {"definitions": {"A": BOOLEAN}, "components": {"schemas": {"A": BOOLEAN}}},
    ],
)
def test_extension_keywords_and_the_empty_schema_pass(codecs, grammars, extras):
    schema = record(a=BOOLEAN | extras, b={}, c={"description": "Anything.", "unit": "kg"}) | extras

    assert accepts(codecs["miniature"], grammars, request(json_schema=schema), '{"a": true, "b": [], "c": 1}')
    assert accepts(codecs["miniature"], grammars, request(json_schema={}), "1")


@pytest.mark.parametrize(
    ("schema", "reply"),
    [
        ({"type": "array", "items": {"$ref": "#/Line"}, "Line": BOOLEAN}, "[true]"),
        (record(item=BOOLEAN) | {"required": ["item", "items"]}, '{"item": true, "items": 1}'),
        ({"allOf": [record(user=NULL), {"properties": {"users": NULL}, "required": ["user"]}]}, '{"user": null}'),
    ],
)
def test_what_only_resembles_a_mistake_passes(codecs, grammars, schema, reply):
    assert accepts(codecs["miniature"], grammars, request(json_schema=schema), reply)


def writable(codec, grammars, schema, reply):
    """How much of a reply passes the masks, a character at a time."""
    constraint = constraint_for(codec, grammars, request(json_schema=schema))
    for match in re.finditer(r'\["| "|.', reply):  # but for two pairs that are never written apart
        length, [token_id] = match.start(), codec.vocabulary.encode(match[0])
        if not allowed(codec, constraint)[token_id]:
            return reply[:length]
        constraint.advance(token_id)
    return reply


@pytest.mark.parametrize(
    ("schema", "reply", "kept"),
    [
        (NUMBER, "1" + "0" * 30, 20),
        (NUMBER | {"minimum": 0}, "0." + "0" * 30, 21),
        (NUMBER, "1e" + "9" * 30, 5),
        ({"type": "integer"}, "-" + "9" * 30, 21),
        ({}, "[" + "1" * 30, 21),
        (NUMBER, "-6.0221407600000001e-123", None),
        ({}, f"[{2**64 - 1},{2**64 - 1}]", None),
        ({"type": "string"}, '"' + "1" * 30 + '"', None),
        (formatted("uuid"), '"550e8400-e29b-41d4-a716-446655440000"', None),
        (matching("^[A-Z]{2}[0-9]{2}[A-Z0-9]{23}$"), '"FR7630006000011234567890189"', None),
        (several(text(99, minLength=40)), '["a \\" b: 1e2345, ' + "1" * 30 + '"]', None),
        ({}, '["\\"", ' + "1" * 30, 27),
        (matching(r"^\d{30}$"), '"' + "1" * 30 + '"', None),
    ],
)
def test_a_numbers_digits_end_and_a_strings_do_not(codecs, grammars, schema, reply, kept):
    assert writable(codecs["miniature"], grammars, schema, reply) == reply[:kept]


def test_a_model_that_wants_only_zeros_still_finishes_its_number(miniature_llm):
    zero, point = miniature_llm._codec.vocabulary.encode("0.")
    options = {"json_schema": record(total=NUMBER), "logit_bias": {zero: 100, point: 90}, "max_tokens": 80}

    reply = miniature_llm.chat([user("Hi")], temperature=0, **options)

    assert (reply.finish_reason, json.loads(reply.text)) == ("stop", {"total": 0})
    assert reply.text.count("0") >= 20


def test_nothing_is_fetched(codecs):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        with pytest.raises(InvalidRequest, match="nothing is fetched"):
            grammar_of(codecs["miniature"], request(json_schema={"$ref": url}))
        assert grammar_of(codecs["miniature"], request(json_schema={"$schema": url, "$id": url, "type": "null"}))
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_pattern_of_unclosed_classes_is_refused(codecs):
    with pytest.raises(InvalidRequest, match="pattern"):
        grammar_of(codecs["miniature"], request(json_schema=matching("[" * 400_000)))


def chain(length):
    links = {str(index): record(next={"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): BOOLEAN}}


def test_a_schema_that_would_crash_the_compiler_is_refused(codecs, grammars):
    codec = codecs["miniature"]

    assert accepts(codec, grammars, request(json_schema=chain(50)), '{"next": ' * 50 + "true" + "}" * 50)
    with pytest.raises(InvalidRequest, match="too complex"):
        grammar_of(codec, request(json_schema=chain(3000)))


def test_the_limit_on_a_schemas_nesting(codecs):
    nested = [BOOLEAN]
    for _ in range(65):
        nested.append(record(inner=nested[-1]))

    assert grammar_of(codecs["miniature"], request(json_schema=nested[60]))
    with pytest.raises(InvalidRequest, match="nested too deep"):
        grammar_of(codecs["miniature"], request(json_schema=nested[65]))


def test_the_limit_on_a_schemas_length(codecs):
    padding = MAX_SCHEMA_CHARACTERS - len('{"title": ""}')

    assert grammar_of(codecs["miniature"], request(json_schema={"title": "x" * padding}))
    with pytest.raises(InvalidRequest, match="500,000 characters"):
        grammar_of(codecs["miniature"], request(json_schema={"title": "x" * (padding + 1)}))


def test_each_copy_of_a_compiled_grammar_has_its_own_place_in_it(codecs, grammars):
    codec = codecs["miniature"]
    compiled = constraint_for(codec, grammars, request(json_schema=among("once")))
    at_start, first = allowed(codec, compiled), compiled.copy()

    first.advance(at_start.argmax())

    assert (allowed(codec, compiled.copy()) == at_start).all()
    assert (allowed(codec, first) != at_start).any()


def test_other_threads_run_while_a_grammar_compiles(codecs, grammars):
    codec, done, seen = codecs["miniature"], threading.Event(), set()
    chat = request(json_schema=record(**{f"field{n}": matching(f"^[a-z]{{{n % 40}}}{n}$") for n in range(1500)}))

    def compile_it():
        constraint_for(codec, grammars, chat)
        done.set()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that this thread runs only where the other gives up the GIL by itself
    try:
        thread = threading.Thread(target=compile_it)
        thread.start()
        while thread.is_alive():
            if frame := sys._current_frames().get(thread.ident):
                seen.add(frame.f_code.co_name)
            done.wait(0.001)
    finally:
        sys.setswitchinterval(interval)

    assert {"compile_fault", "matcher"} <= seen
