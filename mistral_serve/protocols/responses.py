"""OpenAI's Responses format on the way out. A whole response is what its stream's events add up to."""

import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict

from mistral_serve.protocols.chat import logprob_entry
from mistral_serve.protocols.responses_requests import Item, ResponsesRequest
from mistral_serve.schemas import Delta, Logprob, Reply, ToolCallDelta

Event = dict[str, Any]
Status = Literal["in_progress", "completed", "incomplete", "failed"]
Kind = Literal["reasoning", "message", "function_call"]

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


class Writer:
    """One request's answer: `whole`, or `opening`, `of_delta` for each delta, and then `closing` or `failing`."""

    def __init__(self, request: ResponsesRequest, model_name: str) -> None:
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            **request.model_dump(include=_ECHOED),
            "store": False,
            "truncation": "disabled",
            "error": None,
            "incomplete_details": None,
        }
        self._outputs: list[_Output] = []
        self._logprobs: list[Logprob] = []  # of tokens that have shown no text yet
        self._sent = 0

    def whole(self, reply: Reply) -> dict[str, Any]:
        calls = [
            ToolCallDelta(index, call.id, call.name, call.arguments) for index, call in enumerate(reply.tool_calls)
        ]
        self._logprobs = (reply.logprobs or [])[reply.reasoning_tokens :]
        self.of_delta(Delta(reply.text, token_id=0, tool_calls=tuple(calls), reasoning=reply.reasoning))
        return self.closing(reply)[-1]["response"]

    def opening(self) -> list[Event]:
        response = self._response("in_progress")
        return [self._event(f"response.{name}", response=response) for name in ("created", "in_progress")]

    def of_delta(self, delta: Delta) -> list[Event]:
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

    def closing(self, reply: Reply) -> list[Event]:
        status: Status = "incomplete" if reply.finish_reason == "length" else "completed"
        events: list[Event] = []
        if status == "completed" and all(output.kind == "reasoning" for output in self._outputs):
            events += self._open("message")  # agents take a response with no message for one that wants another turn
        events += self._close(status)
        response = self._response(status) | {"usage": _usage(reply)}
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


def _usage(reply: Reply) -> ResponseUsage:
    return ResponseUsage(
        input_tokens=len(reply.prompt_token_ids),
        input_tokens_details={"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
        output_tokens=len(reply.token_ids),
        output_tokens_details={"reasoning_tokens": reply.reasoning_tokens},
        total_tokens=len(reply.prompt_token_ids) + len(reply.token_ids),
    )
