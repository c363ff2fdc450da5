"""/v1/responses: a reply as a response, or as the events that add up to one."""

import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from mistral_serve.errors import InvalidRequest
from mistral_serve.protocols.base import Body, Event, Replies, WireFormat
from mistral_serve.protocols.chat import logprob_entry
from mistral_serve.protocols.responses.outputs import CALLS, News, Output, Said, Status, Summary, Thoughts, new_id
from mistral_serve.protocols.responses.request import Reading, ResponsesRequest
from mistral_serve.protocols.rewriting import Item
from mistral_serve.schemas import ChatRequest, Delta, Reply, ToolCallDelta
from mistral_serve.schemas.json_text import MAX_DEPTH, write_json

_ECHOED = {
    "frequency_penalty", "instructions", "max_output_tokens", "max_tool_calls", "metadata", "parallel_tool_calls",
    "presence_penalty", "prompt_cache_key", "safety_identifier", "temperature", "text", "tool_choice", "top_logprobs",
    "top_p",
}  # fmt: skip
_ALWAYS = {
    "object": "response", "background": False, "previous_response_id": None, "service_tier": "default", "store": False,
    "truncation": "disabled",
}  # fmt: skip


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens: int
    output_tokens_details: dict[str, int]
    total_tokens: int


class ResponseBody(TypedDict):
    """The options that were in force stand beside these."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: Status
    output: list[Item]
    usage: ResponseUsage | None


class Responses(WireFormat):
    """OpenAI's Responses API. Nothing is stored."""

    routes = {"/v1/responses": "responses"}
    takes, gives, may_stream = ResponsesRequest, ResponseBody, True

    def parse(self, body: Body) -> Sequence[ChatRequest]:
        self._reading = reading = Reading(body, self.settings, self.reasons)
        self.stream = reading.given.stream
        self._head = {"id": new_id("resp"), "created_at": int(time.time()), "model": self.model_name}
        self._head |= _ALWAYS | _options(reading)
        # Or a waiting request would hold its files' base64 beside their bytes.
        reading.given = reading.given.model_copy(update={"input": []})
        reading.rewriting.messages.clear()
        self._outputs: list[Output] = []
        self._logprobs: list[Item] = []  # of tokens that have shown no text yet
        self._sent = 0
        return [reading.chat]

    def rename_error(self, error: InvalidRequest, index: int = 0) -> InvalidRequest:
        return self._reading.rewriting.renamed(error)

    def whole(self, replies: Replies) -> dict[str, Any]:
        """What its stream's events would add up to."""
        [[reply]] = replies
        calls = [
            ToolCallDelta(index, call.id, call.name, call.arguments) for index, call in enumerate(reply.tool_calls)
        ]
        self._logprobs += map(logprob_entry, (reply.logprobs or [])[reply.reasoning_tokens :])
        self.of_delta(Delta(reply.text, token_id=0, tool_calls=tuple(calls), reasoning=reply.reasoning), 0)
        return self.closing([reply])[-1]["response"]

    def opening(self) -> list[Event]:
        response = self._response("in_progress")
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def of_delta(self, delta: Delta, choice: int) -> list[Event]:
        events: list[Event] = []
        if delta.reasoning:
            if not self._is_writing(Thoughts):
                events += self._open(Summary() if self._reading.given.reasoning.summary else Thoughts())
            events += self._write(delta.reasoning)
        if delta.logprob:
            self._logprobs[:] = [] if delta.thinking else [*self._logprobs, logprob_entry(delta.logprob)]
        if delta.text:
            if not self._is_writing(Said):
                events += self._open(Said(self._logprobs))
            events += self._write(delta.text)
        for piece in delta.tool_calls:
            if piece.id:
                callee = self._reading.toolbox.callees[piece.name]
                events += self._open(CALLS[callee.type](piece.id, callee))
            if piece.arguments:
                events += self._write(piece.arguments)
        return events

    def closing(self, choices: Sequence[Reply]) -> list[Event]:
        [reply] = choices
        status: Status = "incomplete" if reply.finish_reason == "length" else "completed"
        events: list[Event] = []
        if status == "completed" and all(isinstance(output, Thoughts) for output in self._outputs):
            events += self._open(Said(self._logprobs))  # agents take a response with none for one that wants a turn
        events += self._close(status)
        response = self._response(status) | {"usage": usage(reply)}
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["completed_at"] = int(time.time())
        return [*events, self._event(status, response=response)]

    def failing(self, message: str) -> list[Event]:
        response = self._response("failed") | {"error": {"code": "server_error", "message": message}}
        return [self._event("failed", response=response)]

    def _is_writing(self, kind: type[Output]) -> bool:
        return bool(self._outputs) and isinstance(self._outputs[-1], kind)

    def _open(self, output: Output) -> Iterator[Event]:
        yield from self._close("completed")
        self._outputs.append(output)
        yield self._item_event("added")
        yield from self._told(output.open())

    def _write(self, text: str) -> Iterator[Event]:
        return self._told(self._outputs[-1].write(text))

    def _close(self, status: Status) -> Iterator[Event]:
        if self._outputs:
            self._outputs[-1].status = status
            yield from self._told(self._outputs[-1].close())
            yield self._item_event("done")

    def _told(self, news: News) -> Iterator[Event]:
        for name, fields in news:
            yield self._event(name, item_id=self._outputs[-1].id, output_index=len(self._outputs) - 1, **fields)

    def _item_event(self, name: str) -> Event:
        return self._event(f"output_item.{name}", output_index=len(self._outputs) - 1, item=self._outputs[-1].item())

    def _response(self, status: Status) -> dict[str, Any]:
        unknown = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return {**self._head, **unknown, "status": status, "output": [output.item() for output in self._outputs]}

    def _event(self, kind: str, /, **fields: Any) -> Event:
        self._sent += 1
        return {"type": f"response.{kind}", "sequence_number": self._sent - 1, **fields}


def usage(reply: Reply) -> ResponseUsage:
    return ResponseUsage(
        input_tokens=len(reply.prompt_token_ids),
        input_tokens_details={"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
        output_tokens=len(reply.token_ids),
        output_tokens_details={"reasoning_tokens": reply.reasoning_tokens},
        total_tokens=len(reply.prompt_token_ids) + len(reply.token_ids),
    )


def _options(reading: Reading) -> Item:
    """With the fields that a request may leave out and a response may not."""
    options = reading.given.model_dump(include=_ECHOED) | {"tools": reading.tools}
    for name, value in options.items():
        write_json(value, name, MAX_DEPTH)  # NaN and 1e999 can be read, and not written back
    text, choice = options["text"], options["tool_choice"]
    if text["format"].get("type") == "json_schema":
        text["format"] = {"name": "answer", "description": None, **text["format"], "strict": True}
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        choice.setdefault("mode", "auto")
    reasoning = {"effort": reading.effort, "summary": reading.given.reasoning.summary}
    return options | {"reasoning": reasoning}
