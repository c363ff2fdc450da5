"""Mistral Small 3.1's own format: `[TOOL_CALLS]`, and then one array of all the calls."""

from collections.abc import Mapping

from mistral_serve.chat.tools.array import ArrayParser, array_rules
from mistral_serve.chat.tools.base import CallReader
from mistral_serve.chat.tools.tekken import TekkenTools
from mistral_serve.schemas import ToolCallDelta

_OWN_ID = '/, "id": "[a-zA-Z0-9]{9}"/?'  # these models have seen calls end with one


class TekkenV7Tools(TekkenTools):
    def call_rules(self, arguments: Mapping[str, str], several: bool, space: str) -> dict[str, str]:
        return {"calls": f"<[{self.marker_id}]> array", **array_rules(arguments, several, after_arguments=_OWN_ID)}

    def call_reader(self, after_text: bool) -> CallReader:
        return _Reader(self.marker_id)


class _Reader:
    def __init__(self, marker_id: int) -> None:
        self._marker_id = marker_id
        self._parser = ArrayParser()
        self.started = False

    def push(self, token_id: int, text: str, last: bool) -> tuple[str, tuple[ToolCallDelta, ...]]:
        if self.started:
            return "", self._parser.push(text)
        self.started = token_id == self._marker_id
        return text, ()
