"""What Mistral's own formats share: mistral-common writes the prompt, and a control token opens the calls."""

from typing import Any

from mistral_serve.chat.tools.base import ANY_TEXT
from mistral_serve.chat.turns import Turn
from mistral_serve.schemas import ChatRequest, Tool
from mistral_serve.schemas.tokens import Vocabulary


class TekkenTools:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.marker_id = vocabulary.tokens.index(b"[TOOL_CALLS]")

    def shown_tools(self, request: ChatRequest) -> dict[int, Tool]:
        return dict(enumerate(request.tools))  # whatever `tool_choice` says, as in training

    def for_encoder(self, turns: list[Turn], tools: list[dict[str, Any]]) -> tuple[list[Turn], list[dict[str, Any]]]:
        return turns, tools

    def text_rules(self, may_call: bool) -> dict[str, str]:
        return {"free": "TEXT calls?" if may_call else "TEXT", "TEXT": ANY_TEXT}  # no text holds a control token
