"""A grammar never strands a model at a token boundary that it has not seen. The oracle is the tokenizer itself."""

import json

import pytest

from tests.chat.realistic import BOOLEAN, SCHEMAS, among, formatted, record, several
from tests.chat.support import allowed, constraint_for, read, reader_of, request, tool, user, wander

TEXT, NULL = {"type": "string"}, {"type": "null"}
NO_NUMBERS = {
    "a string": TEXT,
    "a date": formatted("date"),
    "an enum": among("7%", "19%"),
    "null": NULL,
    "a boolean": BOOLEAN,
    "a string or null": {"anyOf": [TEXT, NULL]},
    "strings": several(TEXT),
    "an object with no required key": record(a=TEXT, b=TEXT, optional=["a", "b"]),
}


def after(codec, grammars, chat, start):
    constraint = constraint_for(codec, grammars, chat)
    assert constraint.begin_with(codec.vocabulary.encode(start))
    return constraint


def ids(llm, *texts):
    return [token_id for text in texts for token_id in llm._codec.vocabulary.encode(text)]


@pytest.mark.parametrize("model", ["miniature", "transplant"])
def test_a_lone_space_may_come_only_before_a_number(codecs, grammars, model):
    codec = codecs[model]
    [space] = codec.vocabulary.encode(" ")

    def may_come(value):
        chat = request(json_schema=record(total=value))
        return allowed(codec, after(codec, grammars, chat, '{"total":'))[space]

    assert [name for name, value in NO_NUMBERS.items() if may_come(value)] == []
    assert all(map(may_come, [{"type": "number"}, {"type": ["integer", "string"]}, among(3, "x"), {}]))


@pytest.mark.parametrize("wish", [" ", " [", " {", "{"])
def test_a_model_that_heads_for_a_dead_end_writes_tokens_that_the_tokenizer_would(miniature_llm, wish):
    """Among the values, and in a tool's arguments, whose keys may come in any order."""
    vocabulary = miniature_llm._codec.vocabulary
    options = {"logit_bias": dict.fromkeys(ids(miniature_llm, wish), 100), "temperature": 0, "max_tokens": 14}
    replies = [
        miniature_llm.stream([user("Hi")], **options, **held)
        for value in NO_NUMBERS.values()
        for held in (
            {"json_schema": record(total=value)},
            {"tools": [tool("f", record(total=value, tax=value, optional=["tax"]))], "tool_choice": "required"},
        )
    ]

    for reply in replies:
        tokens = [vocabulary.tokens[token_id] for token_id in reply.result().token_ids]
        for place, token in enumerate(tokens[:-1]):
            if token == wish.encode() and b"".join(tokens[:place]).count(b'"') % 2 == 0:  # outside a string
                written = (token + tokens[place + 1]).decode(errors="replace")
                assert vocabulary.tokens[vocabulary.encode(written)[0]] == token, tokens


@pytest.mark.parametrize(
    ("value", "wish", "rival", "start"),
    [
        ({"anyOf": [TEXT, NULL]}, " ", " null", '"'),
        ({"anyOf": [TEXT, NULL]}, "4", " null", '"'),  # as after a colon with no space
        ({"type": ["number", "null"]}, ' "', " null", tuple("-0123456789")),
        ({"type": ["number", "null"]}, ' "$', " null", tuple("-0123456789")),
        (several(TEXT), " [", " []", '["'),
        (several(record(a=TEXT)), " [\n", " []", '[{"'),  # as where it would indent
    ],
)
def test_the_wish_for_a_value_counts_for_that_value_and_not_for_an_empty_one(miniature_llm, value, wish, rival, start):
    bias = dict(zip(ids(miniature_llm, wish, rival), [100, 60], strict=True))
    bias[ids(miniature_llm, "7")[0]] = 50
    messages = [user("Hi"), {"role": "assistant", "content": '{"total":', "prefix": True}]

    reply = miniature_llm.chat(messages, json_schema=record(total=value), logit_bias=bias, max_tokens=3)

    assert reply.text.lstrip().startswith(start)


def test_no_value_is_lost(codec, grammars):
    """Whatever fits a schema can be written in the tokens that it usually has."""
    odd = {"a space before any bytes": among("a, fig", "a, 日本", "[", '["'), "lists": several(several({}))}
    for schema in [*SCHEMAS.values(), *odd.values()][::3] + list(odd.values()):
        chat = request(json_schema=schema)
        reply = "".join(piece.text for piece in read(reader_of(codec, chat), wander(codec, grammars, chat, seed=0)))
        values = schema.get("enum") or [json.loads(reply)]
        for text in (json.dumps(value, ensure_ascii=False) for value in values):
            constraint, token_ids = constraint_for(codec, grammars, chat), codec.vocabulary.encode(text)
            if constraint.matcher.validate_tokens(token_ids) < len(token_ids):
                continue  # Python spells a number or an escape in another way
            for token_id in token_ids:
                mask = allowed(codec, constraint)
                if mask.sum() == 1 and not mask[token_id]:
                    break  # llguidance dictates these bytes, in tokens of its own choice
                assert mask[token_id], (text, codec.vocabulary.tokens[token_id])
                constraint.advance(token_id)
