"""Calls as one JSON array, `[{"name": "f", "arguments": {...}}, ...]`, for the formats that write them so."""

import json
from collections.abc import Mapping

from mistral_serve.chat.tools.base import new_call_id
from mistral_serve.schemas import ToolCallDelta

BEFORE_NAME = '{"name": "'
BEFORE_ARGUMENTS = '", "arguments": '


def array_rules(arguments: Mapping[str, str], several: bool, after_arguments: str = "") -> dict[str, str]:
    """Lark rules, of which `array` is the first. `after_arguments` is in Lark too."""
    each_tool = [f"{json.dumps(BEFORE_NAME + name + BEFORE_ARGUMENTS)} {rule}" for name, rule in arguments.items()]
    more_calls = '(", " call)*' if several else ""
    return {
        "array": f'"[" call {more_calls} "]"',
        "call": f'({" | ".join(each_tool)}) {after_arguments} "}}"',
    }


class ArrayParser:
    """Splits the array into calls, as it arrives. The grammar has made sure of its shape."""

    def __init__(self) -> None:
        self._index = -1  # of the call that is being read
        self._depth = 0  # 1 is the array, 2 a call, and 3 or more its arguments
        self._in_string = False
        self._escaped = False
        self._head = ""  # the call's text outside its arguments

    def push(self, text: str) -> tuple[ToolCallDelta, ...]:
        pieces: dict[int, dict[str, str]] = {}
        for character in text:
            depth = self._track(character)
            if depth < 2:
                self._head = ""
            elif depth == 2:
                self._head += character
                if self._head.endswith(BEFORE_ARGUMENTS):
                    self._index += 1
                    name = self._head.removeprefix(BEFORE_NAME).removesuffix(BEFORE_ARGUMENTS)
                    pieces[self._index] = {"id": new_call_id(), "name": name, "arguments": ""}
            else:
                piece = pieces.setdefault(self._index, {"arguments": ""})
                piece["arguments"] += character
        return tuple(ToolCallDelta(index, **piece) for index, piece in pieces.items())

    def _track(self, character: str) -> int:
        """The depth of the value that a character is in. A bracket counts as inside what it opens or closes."""
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        elif character in "[{":
            self._depth += 1
        elif character in "]}":
            self._depth -= 1
            return self._depth + 1
        return self._depth
