"""What a request allows its reply to be, as a value. Requests with equal rules share one compiled grammar."""

from dataclasses import dataclass, replace
from typing import Any

from mistral_serve.chat.grammar.keywords import CALENDAR
from mistral_serve.chat.grammar.trial import complexity
from mistral_serve.chat.tools.choice import callable_tools, must_call
from mistral_serve.errors import FieldPath, InvalidRequest
from mistral_serve.schemas import ChatRequest, Tool
from mistral_serve.schemas.json_text import write_json

MAX_SCHEMA_CHARACTERS = 500_000  # of all of a request's schemas together
MAX_DATE_PATTERNS = 15  # llguidance has room for few more


@dataclass(frozen=True)
class SchemaText:
    text: str
    field: FieldPath
    strict: bool = True  # otherwise, what cannot be enforced is left to the model
    salt: str = ""  # schemas are cached by value, and a quick compile must not tell that another tenant sent one

    @property
    def date_patterns(self) -> int:
        """One for each format of dates and times that it uses."""
        return sum(f'"format": "{kind}"' in self.text for kind in CALENDAR)


@dataclass(frozen=True)
class ReplyRules:
    answer: SchemaText | None  # None allows any text
    tools: tuple[tuple[str, SchemaText], ...]  # the name of each that may be called, with its arguments
    must_call: bool
    several_calls: bool
    may_think: bool
    printed_dates: bool = False  # a date may be written as documents print it, for the reader to convert

    @property
    def schemas(self) -> list[SchemaText]:
        arguments = [schema for _, schema in self.tools]
        return [*arguments, self.answer] if self.answer else arguments

    @property
    def characters(self) -> int:
        return sum(len(schema.text) for schema in self.schemas)

    @property
    def complexity(self) -> float:
        return sum(complexity(schema.text) for schema in self.schemas)

    def loosest(self) -> "ReplyRules":
        """With any object as the arguments of each tool that is not strict."""
        anything = '{"type": "object", "additionalProperties": true}'
        tools = [(name, schema if schema.strict else replace(schema, text=anything)) for name, schema in self.tools]
        return replace(self, tools=tuple(tools))


def reply_rules(request: ChatRequest, max_json_depth: int) -> ReplyRules:
    characters = 0

    def as_text(schema: dict[str, Any], field: FieldPath, strict: bool = True) -> SchemaText:
        nonlocal characters
        text = write_json(schema, field, max_json_depth)
        characters += len(text)
        if characters > MAX_SCHEMA_CHARACTERS:
            raise InvalidRequest(field, f"a request's schemas may have {MAX_SCHEMA_CHARACTERS:,} characters in all")
        return SchemaText(text, field, strict, request.cache_salt)

    tools = []
    for index, tool in callable_tools(request).items():
        field = ("tools", index, "parameters")
        tools.append((tool.name, as_text(_arguments_schema(tool, field), field, tool.strict)))
    rules = ReplyRules(
        answer=None if request.json_schema is None else as_text(request.json_schema, ("json_schema",)),
        tools=tuple(tools),
        must_call=must_call(request),
        several_calls=request.parallel_tool_calls and not isinstance(request.tool_choice, Tool),
        may_think=request.think,
    )
    patterns = sum(schema.date_patterns for schema in rules.schemas)
    return replace(rules, printed_dates=0 < patterns <= MAX_DATE_PATTERNS)


def _arguments_schema(tool: Tool, field: FieldPath) -> dict[str, Any]:
    parameters = {key: value for key, value in tool.parameters.items() if key != "nullable"}  # always an object
    kinds = parameters.get("type", "object")
    if tool.strict and "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise InvalidRequest(field, "its `type` must be object")
    keywords = parameters.keys() - {"type", "title", "description", "$schema"}
    if any(parameters[keyword] for keyword in keywords):
        return {**parameters, "type": "object"}
    return {"additionalProperties": False, **parameters, "type": "object"}  # a tool that takes no arguments
