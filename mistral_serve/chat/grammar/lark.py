"""A reply's rules as a grammar for llguidance: thinking, then free text, JSON that fits a schema, or tool calls."""

import time
from dataclasses import replace
from functools import lru_cache, partial

from mistral_serve.chat.dates.forms import with_printed_dates
from mistral_serve.chat.dates.places import DatePlaces, Place, find_dates
from mistral_serve.chat.grammar.any_order import any_order_rules
from mistral_serve.chat.grammar.json_schema import enforceable
from mistral_serve.chat.grammar.keywords import json_rule
from mistral_serve.chat.grammar.loose import enforceable_part
from mistral_serve.chat.grammar.rules import ReplyRules, SchemaText
from mistral_serve.chat.grammar.walk import Schema
from mistral_serve.chat.thinking import END_TAG, Thinking
from mistral_serve.chat.tools.as_text import MARKER
from mistral_serve.chat.tools.base import ToolFormat
from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas.json_text import parse_json
from mistral_serve.schemas.tokens import Grammar

MAX_TOOL_SECONDS = 60  # for all of a request's tools, since a few lines of each can take a whole trial's time
_OPENERS = (MARKER.encode(), END_TAG.encode())


def write_grammar(
    rules: ReplyRules, tool_format: ToolFormat, thinking: Thinking | None, leading_space: bool
) -> Grammar:
    space = '" "? ' if leading_space else ""
    lark: dict[str, str] = {}
    if rules.tools:
        arguments, deadline = {}, time.monotonic() + MAX_TOOL_SECONDS
        for number, (name, schema) in enumerate(rules.tools):
            if time.monotonic() > deadline:
                raise InvalidRequest("tools", f"they take over {MAX_TOOL_SECONDS} s to compile; use fewer `$ref`")
            arguments[name] = f"arguments{number}"
            lark |= _value_rules(schema, arguments[name], rules.printed_dates)
        lark |= tool_format.call_rules(arguments, rules.several_calls, space)
    if rules.answer:
        lark |= _value_rules(rules.answer, "answer", rules.printed_dates)

    field = "tools"
    if rules.must_call:
        start = "calls"
    elif rules.answer:
        start = f"{space}answer | calls" if rules.tools else f"{space}answer"
        field = "json_schema"
    else:
        start = "free"
        lark |= tool_format.text_rules(bool(rules.tools))
    if thinking and rules.may_think:
        start = f"thought? ({start})"
        lark |= thinking.rules()
    lines = [f"{name}: {rule}" for name, rule in {"start": start, **lark}.items()]
    # A tool that is not strict must not be refused even if it fails only among others, or in the middle of a call.
    # Nor must any schema be, if it is too large only with printed dates.
    simpler = replace(rules, printed_dates=False) if rules.printed_dates else rules.loosest()
    fallback = partial(write_grammar, simpler, tool_format, thinking, leading_space)
    return Grammar("\n".join(lines), field, _OPENERS, None if rules == simpler else fallback)


def date_places(rules: ReplyRules) -> DatePlaces | None:
    """Where the grammar of these rules takes a printed date, if anywhere."""

    def root_of(schema: SchemaText | None) -> Place | None:
        dates = find_dates(_enforced(schema)) if rules.printed_dates and schema and schema.date_patterns else None
        return dates.root if dates else None

    answer, tools = root_of(rules.answer), {name: root for name, schema in rules.tools if (root := root_of(schema))}
    return (
        DatePlaces(answer, tools, {name for name, schema in rules.tools if schema.strict}) if answer or tools else None
    )


def _value_rules(schema: SchemaText, name: str, printed_dates: bool) -> dict[str, str]:
    enforced = with_printed_dates(_enforced(schema)) if printed_dates and schema.date_patterns else _enforced(schema)
    return {name: json_rule(enforced, proved=True)} if schema.strict else any_order_rules(enforced, name)


@lru_cache(256)  # an agent's tools come again in other sets, and under another `tool_choice`
def _enforced(schema: SchemaText) -> Schema:
    parsed = parse_json(schema.text, schema.field)
    return enforceable(parsed, schema.field) if schema.strict else enforceable_part(parsed)
