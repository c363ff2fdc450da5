"""The tools of a Responses request. Models know only functions, so each kind is offered as one."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from mistral_serve.chat.grammar.lark_patterns import pattern_of
from mistral_serve.chat.grammar.rules import MAX_SCHEMA_CHARACTERS
from mistral_serve.errors import FieldPath, InvalidRequest, errors_renamed
from mistral_serve.protocols.rewriting import Item, Rewriting, objects_at
from mistral_serve.schemas import Lenient, Text, validate

_HOSTED = re.compile(
    r"web_search\w*|file_search|code_interpreter|image_generation|mcp|tool_search|programmatic_tool_calling"
)
_ANCHORS = re.compile(r"\A\^|(?<!\\)\$\Z")
_WAY_OUT = "so offer this one as a function that your code runs"


@dataclass(frozen=True)
class Callee:
    """A tool, as its caller knows it."""

    type: str  # function, custom or tool_search
    name: str
    namespace: str = ""


class _Format(Lenient):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: Text = ""


class _Tool(Lenient):
    name: Text = Field(max_length=128)
    description: Text = ""
    format: _Format = _Format()  # of a custom tool's input


class Toolbox:
    def __init__(self, rewriting: Rewriting) -> None:
        self.callees: dict[str, Callee] = {}  # by the name that the model sees
        self._rewriting = rewriting
        self._grammar_characters = 0

    def offer(self, tools: Any, *path: str | int) -> list[Item]:
        """Returns the tools as a response shows them, which is without the hosted ones."""
        offered = self._rewriting.parts_at(tools, *path)
        return [self._add(tool, place) for tool, place in offered if not _is_hosted(tool)]

    def _add(self, tool: Item, path: FieldPath, namespace: str = "", preface: str = "") -> Item:
        kind = tool.get("type") or "function"
        if kind not in (("function", "custom") if namespace else ("function", "custom", "namespace", "tool_search")):
            cause = f"this type of tool is not supported, {_WAY_OUT}: {kind!r:.40}"
            raise InvalidRequest((*path, "type"), cause, "unsupported_value")
        fields = tool["function"] if isinstance(tool.get("function"), dict) else tool  # as chat completions nest it
        with errors_renamed(lambda error: error.at(*path, *error.path)):
            given = validate(_Tool, fields | {"name": kind} if kind == "tool_search" else fields)
        if kind == "namespace":
            for index, (member, place) in enumerate(self._rewriting.parts_at(tool.get("tools"), *path, "tools")):
                self._add(member, place, given.name, preface="" if index else given.description)
            return {"description": ""} | tool

        name = function_name(given.name, namespace)
        if path[0] == "tools" or name not in self.callees:  # a search may find a tool again
            self.callees[name] = Callee(kind, given.name, namespace)
            function = {"name": name, "description": "\n\n".join(filter(None, (preface, given.description)))}
            if kind == "custom":
                function["parameters"] = self._free_text(given.format, path)
            else:
                function |= {key: fields.get(key) for key in ("parameters", "strict")}
            self._rewriting.add_tool(function, path)
        if kind != "function":
            return tool
        return {"description": None, "parameters": None, **fields, "type": kind, "strict": bool(fields.get("strict"))}

    def _free_text(self, form: _Format, path: FieldPath) -> Any:
        """The schema of arguments that hold a custom tool's text."""
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if form.type == "grammar":
            self._grammar_characters += len(form.definition)
            if self._grammar_characters > MAX_SCHEMA_CHARACTERS:
                cause = f"a request's grammars may have {MAX_SCHEMA_CHARACTERS:,} characters in all"
                raise InvalidRequest((*path, "format", "definition"), cause)
            text["description"] += f" It must match this {form.syntax} grammar:\n{form.definition}"
            pattern = pattern_of(form.definition) if form.syntax == "lark" else _ANCHORS.sub("", form.definition)
            if pattern:
                text["pattern"] = f"^(?:{pattern})$"
        return {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}


def function_name(name: Any, namespace: Any) -> Any:
    return f"{namespace}.{name}" if namespace and name else name


def function_choice(choice: str | Item) -> str | Item:
    """A `tool_choice`, in terms of the functions."""
    if isinstance(choice, str):
        return choice
    if _is_hosted(choice):
        cause = f"a hosted tool cannot run here, {_WAY_OUT}: {choice['type']!r:.40}"
        raise InvalidRequest("tool_choice", cause, "unsupported_value")
    if choice.get("type") == "allowed_tools" and "tools" in choice:
        allowed = objects_at(choice["tools"], "tool_choice", "tools")
        return choice | {"tools": [_chosen(tool) for tool, _ in allowed if not _is_hosted(tool)]}
    return _chosen(choice)


def _chosen(tool: Item) -> Item:
    if tool.get("type") in ("function", "custom") and "name" in tool:
        return {"name": function_name(tool["name"], tool.get("namespace"))}
    return tool


def _is_hosted(tool: Item) -> bool:
    return bool(_HOSTED.fullmatch(str(tool.get("type")))) and tool.get("execution") != "client"
