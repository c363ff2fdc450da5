"""OpenAI's Responses format. A request is rewritten as a chat request, so the two always answer alike."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from typing_extensions import NotRequired, TypedDict

from mistral_serve.errors import FieldPath, InvalidRequest, errors_renamed
from mistral_serve.protocols.base import Body, Event, Replies, WireFormat
from mistral_serve.protocols.chat import Chat, logprob_entry
from mistral_serve.protocols.misspellings import refuse_misspellings
from mistral_serve.protocols.unsupported import UNSUPPORTED, refuse_unsupported, unsupported, without
from mistral_serve.schemas import ChatRequest, Count, Integer, Lenient, Options, Text, explained, validate
from mistral_serve.schemas.reply import Delta, Logprob, Reply, ToolCallDelta

Item = dict[str, Any]
Status = Literal["in_progress", "completed", "incomplete", "failed"]
Kind = Literal["reasoning", "message", "function_call"]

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
# For each kind of item: the start of its id, and that of the names of its text's events.
_NAMES = {
    "reasoning": ("rs", "response.reasoning_text"),
    "message": ("msg", "response.output_text"),
    "function_call": ("fc", "response.function_call_arguments"),
}
_ECHOED = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "temperature", "text",
    "tool_choice", "tools", "top_logprobs", "top_p",
}  # fmt: skip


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


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseBody(TypedDict):
    """The request's own options stand beside these."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status
    output: list[Item]
    usage: NotRequired[ResponseUsage]


@dataclass
class _Output:
    kind: Kind
    index: int
    call: ToolCallDelta | None = None  # the first piece, which has the id and the name
    status: Status = "in_progress"
    pieces: list[str] = field(default_factory=list)
    logprobs: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        id_start, self.event_name = _NAMES[self.kind]
        self.id = f"{id_start}_{uuid.uuid4().hex}"
        self.place = {"item_id": self.id, "output_index": self.index} | ({} if self.call else {"content_index": 0})

    def part(self) -> Item:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": "".join(self.pieces)}
        return {"type": "output_text", "text": "".join(self.pieces), "annotations": [], "logprobs": [*self.logprobs]}

    def item(self) -> Item:
        item: Item = {"type": self.kind, "id": self.id, "status": self.status}
        if self.call:
            return item | {"call_id": self.call.id, "name": self.call.name, "arguments": "".join(self.pieces)}
        item["content"] = [] if self.status == "in_progress" else [self.part()]
        return item | {"summary": []} if self.kind == "reasoning" else item | {"role": "assistant"}


class Responses(WireFormat):
    """OpenAI's Responses API. Nothing is stored."""

    routes = {"/v1/responses": "responses"}
    takes, gives, may_stream, ends_with_done = ResponsesRequest, ResponseBody, True, False

    def parse(self, body: Body) -> Sequence[ChatRequest]:
        refuse_unsupported(body, _UNSUPPORTED)
        refuse_misspellings(body, ResponsesRequest)
        self._given = validate(ResponsesRequest, body)
        self.stream = self._given.stream
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
            **self._given.model_dump(include=_ECHOED),
            "store": False,
            "truncation": "disabled",
            "error": None,
            "incomplete_details": None,
        }
        self._outputs: list[_Output] = []
        self._logprobs: list[Logprob] = []  # of tokens that have shown no text yet
        self._sent = 0
        chat_body = _as_chat(self._given) | {name: body.get(name) for name in ("chat_template_kwargs", "thinking")}
        with errors_renamed(self.rename_error):
            return Chat(chat_body, self.settings).requests

    def rename_error(self, error: InvalidRequest, index: int = 0) -> InvalidRequest:
        match [step for step in error.path if step != "function"]:
            case ["messages", int(item), *rest] if isinstance(self._given.input, list):
                item -= bool(self._given.instructions)
                if rest[:1] == ["tool_calls"]:
                    rest = rest[2:]
                elif rest[:1] == ["content"] and self._given.input[item].get("type") == "function_call_output":
                    rest[0] = "output"
                return error.at("input", item, *rest)
            case [name, *_] if name in _CHAT_NAMES:
                return error.at(*_CHAT_NAMES[name])
            case path:
                return error.at(*path)

    def whole(self, replies: Replies) -> dict[str, Any]:
        """What its stream's events would add up to."""
        [[reply]] = replies
        calls = [
            ToolCallDelta(index, call.id, call.name, call.arguments) for index, call in enumerate(reply.tool_calls)
        ]
        self._logprobs = (reply.logprobs or [])[reply.reasoning_tokens :]
        self.of_delta(Delta(reply.text, token_id=0, tool_calls=tuple(calls), reasoning=reply.reasoning), 0)
        return self.closing([reply])[-1]["response"]

    def opening(self) -> list[Event]:
        response = self._response("in_progress")
        return [self._event(f"response.{name}", response=response) for name in ("created", "in_progress")]

    def of_delta(self, delta: Delta, choice: int) -> list[Event]:
        events: list[Event] = []
        if delta.reasoning:
            events += self._write("reasoning", delta.reasoning)
        if delta.logprob:
            self._logprobs = [] if delta.thinking else [*self._logprobs, delta.logprob]
        if delta.text:
            events += self._write("message", delta.text)
        for piece in delta.tool_calls:
            if piece.id:
                events += self._open("function_call", piece)
            if piece.arguments:
                events += self._write("function_call", piece.arguments)
        return events

    def closing(self, choices: Sequence[Reply]) -> list[Event]:
        [reply] = choices
        status: Status = "incomplete" if reply.finish_reason == "length" else "completed"
        events: list[Event] = []
        if status == "completed" and all(output.kind == "reasoning" for output in self._outputs):
            events += self._open("message")  # agents take a response with no message for one that wants another turn
        events += self._close(status)
        response = self._response(status)
        response["usage"] = ResponseUsage(
            input_tokens=len(reply.prompt_token_ids),
            input_tokens_details={"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            output_tokens=len(reply.token_ids),
            output_tokens_details={"reasoning_tokens": reply.reasoning_tokens},
            total_tokens=len(reply.prompt_token_ids) + len(reply.token_ids),
        )
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return [*events, self._event(f"response.{status}", response=response)]

    def failing(self, message: str) -> list[Event]:
        response = self._response("failed") | {"error": {"code": "server_error", "message": message}}
        return [self._event("response.failed", response=response)]

    def _write(self, kind: Kind, text: str) -> Iterator[Event]:
        if not self._outputs or self._outputs[-1].kind != kind:
            yield from self._open(kind)
        output = self._outputs[-1]
        output.pieces.append(text)
        more = {"logprobs": self._take_logprobs(output)} if kind == "message" else {}
        yield self._event(f"{output.event_name}.delta", **output.place, delta=text, **more)

    def _open(self, kind: Kind, call: ToolCallDelta | None = None) -> Iterator[Event]:
        yield from self._close("completed")
        output = _Output(kind, len(self._outputs), call)
        self._outputs.append(output)
        yield self._event("response.output_item.added", output_index=output.index, item=output.item())
        if not call:
            yield self._event("response.content_part.added", **output.place, part=output.part())

    def _close(self, status: Status) -> Iterator[Event]:
        if not self._outputs:
            return
        output = self._outputs[-1]
        output.status, text, done = status, "".join(output.pieces), f"{output.event_name}.done"
        if output.call:
            yield self._event(done, **output.place, name=output.call.name, arguments=text)
        else:
            self._take_logprobs(output)
            more = {"logprobs": output.logprobs} if output.kind == "message" else {}
            yield self._event(done, **output.place, text=text, **more)
            yield self._event("response.content_part.done", **output.place, part=output.part())
        yield self._event("response.output_item.done", output_index=output.index, item=output.item())

    def _take_logprobs(self, output: _Output) -> Sequence[dict[str, Any]]:
        if output.kind != "message":
            return []
        entries, self._logprobs = [logprob_entry(logprob) for logprob in self._logprobs], []
        output.logprobs += entries
        return entries

    def _response(self, status: Status) -> dict[str, Any]:
        return {**self._head, "status": status, "output": [output.item() for output in self._outputs]}

    def _event(self, kind: str, **fields: Any) -> Event:
        self._sent += 1
        return {"type": kind, "sequence_number": self._sent - 1, **fields}


def _as_chat(given: ResponsesRequest) -> dict[str, Any]:
    for index, tool in enumerate(given.tools):
        if tool.get("type", "function") != "function":
            cause = "only tools of type `function` are supported, so offer this one as a function that your code runs"
            raise InvalidRequest(("tools", index, "type"), f"{cause}: {tool['type']!r:.40}", "unsupported_value")
    items = [{"role": "user", "content": given.input}] if isinstance(given.input, str) else given.input
    instructions = [{"role": "system", "content": given.instructions}] if given.instructions else []
    chat_body = {
        **given.model_dump(include={*Options.model_fields, "parallel_tool_calls", "top_logprobs"}, exclude_unset=True),
        "messages": [*instructions, *(_message(item, index) for index, item in enumerate(items))],
        "max_tokens": given.max_output_tokens or given.max_tokens,
        "response_format": given.text.format,
        "verbosity": given.text.verbosity,
        "reasoning_effort": given.reasoning.effort,
        "logprobs": "message.output_text.logprobs" in given.include or given.top_logprobs > 0,
        "tools": given.tools,
        "tool_choice": given.tool_choice,
    }
    if given.text.format.get("type") == "json_schema":
        if not isinstance(given.text.format.get("schema"), dict):
            raise InvalidRequest(("text", "format", "schema"), "is required, as an object")
        chat_body["response_format"] = {"type": "json_schema", "json_schema": given.text.format}
    return chat_body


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
