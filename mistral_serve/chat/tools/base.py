"""All that a tool format decides: the prompt, the grammar of a call, and how a call is read back."""

import secrets
from collections.abc import Mapping
from typing import Any, Protocol

from mistral_serve.chat.turns import Turn
from mistral_serve.schemas import ChatRequest, Tool, ToolCallDelta

ANY_TEXT = "/(?s:.*)/"  # in Lark


class CallReader(Protocol):
    """Tells one reply's calls from its text. It runs in the engine's thread, and the grammar vouches for the shape."""

    @property
    def started(self) -> bool:
        """Whether the calls have begun. No text follows them."""
        ...

    def push(self, token_id: int, text: str, last: bool) -> tuple[str, tuple[ToolCallDelta, ...]]:
        """From a token and the characters that it completes, to text and pieces of calls. `last` holds nothing back."""
        ...


class ToolFormat(Protocol):
    def shown_tools(self, request: ChatRequest) -> dict[int, Tool]:
        """The tools that the prompt lists, by their index in the request."""
        ...

    def for_encoder(self, turns: list[Turn], tools: list[dict[str, Any]]) -> tuple[list[Turn], list[dict[str, Any]]]:
        """The conversation and the tools, with whatever the encoder cannot write put into words."""
        ...

    def call_rules(self, arguments: Mapping[str, str], several: bool, space: str) -> dict[str, str]:
        """Lark rules, of which `calls` is the first.

        `arguments` has the name of a rule for each tool's name. `space` matches what may precede a reply's first text.
        """
        ...

    def text_rules(self, may_call: bool) -> dict[str, str]:
        """Lark rules, of which `free` is a reply of any words, or with `may_call` one that goes on to `calls`."""
        ...

    def call_reader(self, after_text: bool) -> CallReader:
        """`after_text` says whether calls may follow other text. If not, that text is JSON, and may hold anything."""
        ...


def new_call_id() -> str:
    """In Mistral's form. A model writes its own late, if at all, and a client needs one in a call's first piece."""
    return secrets.token_hex(5)[:9]
