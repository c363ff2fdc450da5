"""OpenAI's Responses format on the way in. It is rewritten as a chat request, so the two always answer alike."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from mistral_serve.errors import FieldPath, InvalidRequest, errors_renamed
from mistral_serve.protocols import chat_requests
from mistral_serve.protocols.unsupported import UNSUPPORTED, refuse_unsupported, unsupported, without
from mistral_serve.schemas import ChatRequest, Count, Integer, Lenient, Options, Text, explained, validate
from mistral_serve.settings import Settings

Item = dict[str, Any]

_UNSUPPORTED = {
    **without(UNSUPPORTED, "max_output_tokens", "reasoning"),
    **dict.fromkeys(("context_management", "conversation", "previous_response_id", "prompt", "response_format"), ()),
    **dict.fromkeys(("json_schema", "max_completion_tokens", "messages", "reasoning_effort"), ()),  # those of chat
    "background": (False,),
    "n": (1,),
}
_CHAT_NAMES: dict[str | int, FieldPath] = {
    "max_tokens": ("max_output_tokens",),
    "messages": ("input",),
    "reasoning_effort": ("reasoning", "effort"),
    "response_format": ("text", "format"),
    "json_schema": ("text", "format"),
    "verbosity": ("text", "verbosity"),
}


class TextOptions(Lenient):
    format: Item = {"type": "text"}
    verbosity: str = "medium"


class Reasoning(Lenient):
    effort: str | None = Field(default=None, description="Only `none`, which turns thinking off.")


class ResponsesRequest(Options):
    """Nothing is stored, so `input` holds the whole conversation."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hello", "max_output_tokens": 20}]})

    input: Annotated[Text | list[Item], explained("must be a text, or a list of items")]
    instructions: Text | None = None
    max_output_tokens: Count | None = None
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    tools: list[Item] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Item, explained("must be auto, none, required, or an object")
    ] = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = []
    top_logprobs: Integer = Field(default=0, ge=0, le=20)
    metadata: dict[str, Any] = {}
    stream: bool = False

    def rename_error(self, error: InvalidRequest) -> InvalidRequest:
        """An error in the chat request, under the name of what the caller sent."""
        match [step for step in error.path if step != "function"]:
            case ["messages", int() as index, *rest] if isinstance(self.input, list):
                index -= bool(self.instructions)
                if rest[:1] == ["tool_calls"]:
                    rest = rest[2:]
                elif rest[:1] == ["content"] and self.input[index].get("type") == "function_call_output":
                    rest[0] = "output"
                return error.at("input", index, *rest)
            case [name, *_] if name in _CHAT_NAMES:
                return error.at(*_CHAT_NAMES[name])
            case path:
                return error.at(*path)


@dataclass(frozen=True)
class Translated:
    given: ResponsesRequest
    chat: ChatRequest


def read_request(body: Mapping[str, Any], settings: Settings) -> Translated:
    refuse_unsupported(body, _UNSUPPORTED)
    given = validate(ResponsesRequest, body)
    _refuse_hosted_tools(given)
    items = [{"role": "user", "content": given.input}] if isinstance(given.input, str) else given.input
    instructions = [{"role": "system", "content": given.instructions}] if given.instructions else []
    chat_body = {
        **given.model_dump(include={*Options.model_fields, "parallel_tool_calls", "top_logprobs"}, exclude_unset=True),
        "messages": [*instructions, *(_message(item, index) for index, item in enumerate(items))],
        "max_tokens": given.max_output_tokens or given.max_tokens,
        "response_format": given.text.format,
        "verbosity": given.text.verbosity,
        "reasoning_effort": given.reasoning.effort,
        **{name: body.get(name) for name in ("chat_template_kwargs", "thinking")},
        "logprobs": "message.output_text.logprobs" in given.include or given.top_logprobs > 0,
        "tools": given.tools,
        "tool_choice": given.tool_choice,
    }
    if given.text.format.get("type") == "json_schema":
        if not isinstance(given.text.format.get("schema"), dict):
            raise InvalidRequest(("text", "format", "schema"), "is required, as an object")
        chat_body["response_format"] = {"type": "json_schema", "json_schema": given.text.format}
    with errors_renamed(given.rename_error):
        return Translated(given, chat_requests.read_request(chat_body, settings).chat)


def _refuse_hosted_tools(given: ResponsesRequest) -> None:
    for index, tool in enumerate(given.tools):
        if tool.get("type", "function") != "function":
            cause = "only tools of type `function` are supported, so offer this one as a function that your code runs"
            raise InvalidRequest(("tools", index, "type"), f"{cause}: {tool['type']!r:.40}", "unsupported_value")


def _message(item: Item, index: int) -> Item:
    """One for each item. The codec joins an assistant's thinking, text and calls into one turn."""
    match item.get("type") or ("message" if "role" in item or "id" not in item else "item_reference"):
        case "message":
            return item
        case "function_call":
            return {"role": "assistant", "tool_calls": [{**item, "id": item.get("call_id")}]}
        case "function_call_output":
            output = item.get("output")
            content = output if isinstance(output, str | list | None) else json.dumps(output, ensure_ascii=False)
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
        case "reasoning":
            thought = item.get("content") or item.get("summary")
            return {"role": "assistant", "content": [{"type": "thinking", "thinking": thought}]}
        case "item_reference":
            raise unsupported("input", index, way_out="nothing is stored here, so send the item itself")
        case other:
            kinds = "message, function_call, function_call_output or reasoning"
            raise InvalidRequest(("input", index, "type"), f"must be {kinds}, not {other!r:.40}", "unsupported_value")
