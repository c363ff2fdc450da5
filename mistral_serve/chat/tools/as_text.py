"""Tools for a model with no format of its own. It is told in words to answer with a marker and an array of calls."""

import json
from collections.abc import Mapping
from typing import Any

from mistral_serve.chat.markers import Markers
from mistral_serve.chat.tools.array import BEFORE_ARGUMENTS, BEFORE_NAME, ArrayParser, array_rules
from mistral_serve.chat.tools.base import ANY_TEXT, CallReader
from mistral_serve.chat.tools.choice import callable_tools
from mistral_serve.chat.turns import Turn, merge, with_system_note
from mistral_serve.schemas import ChatRequest, Tool, ToolCallDelta

MARKER = "<tool_calls>"
_HOW_TO_CALL = "To call tools, reply with only " + MARKER + "[" + BEFORE_NAME + "..." + BEFORE_ARGUMENTS + "{...}}]"


class ToolsAsText:
    def shown_tools(self, request: ChatRequest) -> dict[int, Tool]:
        return callable_tools(request)

    def for_encoder(self, turns: list[Turn], tools: list[dict[str, Any]]) -> tuple[list[Turn], list[dict[str, Any]]]:
        written = [_in_words(turn) for turn in turns]
        if tools:
            listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
            written = with_system_note(written, f"You have these tools:\n{listing}\n{_HOW_TO_CALL}")
        return merge(written, ("user", "assistant")), []

    def call_rules(self, arguments: Mapping[str, str], several: bool, space: str) -> dict[str, str]:
        return {"calls": f"{space}{json.dumps(MARKER)} array", **array_rules(arguments, several)}

    def text_rules(self, may_call: bool) -> dict[str, str]:
        if not may_call:
            return {"free": "TEXT", "TEXT": ANY_TEXT}
        # llguidance's lexer is greedy, and never gives back what TEXT has taken. So the marker ends a lexeme of its
        # own, which starts where TEXT does.
        return {
            "free": "TEXT | up_to_calls array",
            "TEXT": f"{ANY_TEXT} & ~({ANY_TEXT} {json.dumps(MARKER)} {ANY_TEXT})",
            "up_to_calls[lazy]": f"{ANY_TEXT} {json.dumps(MARKER)}",
        }

    def call_reader(self, after_text: bool) -> CallReader:
        return _Reader(after_text)


def _in_words(turn: Turn) -> Turn:
    if turn.role == "tool":
        return Turn("user", [f"Result of {turn.calls[0].name}:\n{turn.text}"])
    if turn.calls:
        calls = [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
        return Turn("assistant", [*turn.parts, MARKER + json.dumps(calls, ensure_ascii=False)])
    return turn


class _Reader:
    def __init__(self, after_text: bool) -> None:
        self._marker = Markers([MARKER], only_at_start=not after_text)
        self._parser = ArrayParser()
        self.started = False

    def push(self, token_id: int, text: str, last: bool) -> tuple[str, tuple[ToolCallDelta, ...]]:
        if self.started:
            return "", self._parser.push(text)
        before, after = self._marker.push(text, flush=last)
        self.started = after is not None
        return before, self._parser.push(after or "")
