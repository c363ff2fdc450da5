"""The format of tekken v11 and v13: `[TOOL_CALLS]name[ARGS]{...}` for each call. v11 may put `[CALL_ID]id` between."""

import json
from collections.abc import Mapping
from typing import Literal

from mistral_serve.chat.tools.base import CallReader, new_call_id
from mistral_serve.chat.tools.tekken import TekkenTools
from mistral_serve.schemas import ToolCallDelta
from mistral_serve.schemas.tokens import Vocabulary

Place = Literal["text", "name", "id", "arguments"]


class TekkenV11Tools(TekkenTools):
    def __init__(self, vocabulary: Vocabulary, own_ids: bool = True) -> None:
        super().__init__(vocabulary)
        self._arguments_id = vocabulary.tokens.index(b"[ARGS]")
        self._opens: dict[int, Place] = {self.marker_id: "name", self._arguments_id: "arguments"}
        self._own_id = ""
        if own_ids:
            call_id = vocabulary.tokens.index(b"[CALL_ID]")
            self._opens[call_id] = "id"
            self._own_id = f"(<[{call_id}]> /[a-zA-Z0-9]{{9}}/)?"

    def call_rules(self, arguments: Mapping[str, str], several: bool, space: str) -> dict[str, str]:
        each_tool = [f"{json.dumps(name)} after_name {rule}" for name, rule in arguments.items()]
        return {
            "calls": "call+" if several else "call",
            "call": f"<[{self.marker_id}]> ({' | '.join(each_tool)})",
            "after_name": f"{self._own_id} <[{self._arguments_id}]>",
        }

    def call_reader(self, after_text: bool) -> CallReader:
        return _Reader(self._opens)


class _Reader:
    def __init__(self, opens: Mapping[int, Place]) -> None:
        self._opens = opens
        self._place: Place = "text"
        self._index = -1
        self._name = ""

    @property
    def started(self) -> bool:
        return self._place != "text"

    def push(self, token_id: int, text: str, last: bool) -> tuple[str, tuple[ToolCallDelta, ...]]:
        opened = self._opens.get(token_id)
        self._place = opened or self._place
        if opened == "arguments":
            name, self._name = self._name, ""
            self._index += 1
            return "", (ToolCallDelta(self._index, new_call_id(), name),)
        if opened or self._place == "text":
            return text, ()
        if self._place == "name":
            self._name += text
        return "", (ToolCallDelta(self._index, arguments=text),) if self._place == "arguments" and text else ()
