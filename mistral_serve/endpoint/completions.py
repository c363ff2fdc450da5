"""A chat completion, whole or streamed, back to replies. It is read as other servers write it too."""

import json
from typing import Any

import httpx2
from pydantic import Field

from mistral_serve.endpoint.base import Show, TokenCount, read_as, unknown_ids
from mistral_serve.endpoint.connection import Connection, read_json
from mistral_serve.endpoint.failures import BROKE_OFF, Failure, of_body
from mistral_serve.errors import EngineError
from mistral_serve.protocols.pointers import by_path
from mistral_serve.schemas import FinishReason, Lenient, Logprob, Message, Part, Reply

_FINISH_REASONS: dict[str, FinishReason] = {
    **dict.fromkeys(["stop", "eos", "eos_token", "stop_sequence"], "stop"),
    **dict.fromkeys(["length", "model_length"], "length"),
    "tool_calls": "tool_calls",
}


class _Said(Message):
    role: Any = "assistant"  # which only a stream's first piece has

    def joined(self, kind: str) -> str:
        return "".join(part.text for part in self.content if part.type == kind)


class _Token(Lenient):
    token: str
    logprob: float
    spelling: list[int] | None = Field(default=None, alias="bytes")
    top_logprobs: list["_Token"] = []

    def as_logprob(self) -> Logprob:
        spelling = self.token.encode(errors="replace") if self.spelling is None else bytes(self.spelling)
        return Logprob(spelling, self.logprob, tuple(other.as_logprob() for other in self.top_logprobs))


class _Logprobs(Lenient):
    content: list[_Token] | None = None


class _Choice(Lenient):
    message: _Said = _Said()
    delta: _Said = _Said()
    finish_reason: str = ""
    logprobs: _Logprobs = _Logprobs()
    confidence: dict[str, float] | None = None


class _Details(Lenient):
    cached_tokens: TokenCount = 0
    reasoning_tokens: TokenCount = 0


class _Usage(Lenient):
    prompt_tokens: TokenCount = 0
    completion_tokens: TokenCount = 0
    prompt_tokens_details: _Details = _Details()
    completion_tokens_details: _Details = _Details()


class Completion(Lenient):
    model: str = ""
    system_fingerprint: str | None = None
    choices: list[_Choice] = []
    usage: _Usage = _Usage()

    def replies(self) -> list[Reply]:
        """The counts are of all choices together, so the first has them."""
        if not self.choices:
            raise Failure(200, "there is no answer in it")
        rest = self.usage.model_copy(update={"completion_tokens": 0, "completion_tokens_details": _Details()})
        return [_reply(choice, rest if index else self.usage) for index, choice in enumerate(self.choices)]


async def read_completion(connection: Connection, show: Show | None, response: httpx2.Response) -> Completion:
    if show and "text/event-stream" in response.headers.get("Content-Type", ""):
        return await _read_stream(connection, show, response)
    completion = _checked(connection, await read_json(response))
    if show and completion.choices:
        said = completion.choices[0].message
        show(said.joined("thinking"), said.joined("text"))
    return completion


async def _read_stream(connection: Connection, show: Show, response: httpx2.Response) -> Completion:
    whole, parts, reason = Completion(), list[Part](), ""
    try:
        async for event in httpx2.EventSource(response):
            if event.data in ("", "[DONE]"):
                continue
            chunk = _checked(connection, json.loads(event.data))
            whole = whole.model_copy(update={name: getattr(chunk, name) for name in chunk.model_fields_set})
            for choice in chunk.choices:
                reason = choice.finish_reason or reason
                if any(part.text for part in choice.delta.content):
                    parts += choice.delta.content
                    show(choice.delta.joined("thinking"), choice.delta.joined("text"))
    except (httpx2.RequestError, ValueError):
        reason = ""
    if not reason:  # a second try would show the start of the answer twice
        raise EngineError("the endpoint broke the answer off") if parts else Failure(BROKE_OFF)
    return whole.model_copy(update={"choices": [_Choice(finish_reason=reason, message=_Said(content=parts))]})


def _checked(connection: Connection, body: Any) -> Completion:
    if isinstance(body, dict) and body.get("error"):  # after the 200 has gone out
        raise of_body(200, body, connection.address)
    return read_as(Completion, body)


def _reply(choice: _Choice, usage: _Usage) -> Reply:
    if choice.finish_reason not in _FINISH_REASONS:  # such as content_filter
        raise Failure(200, f"the answer is not whole: its finish_reason is {choice.finish_reason!r:.30}")
    text, tokens = choice.message.joined("text"), choice.logprobs.content
    return Reply(
        text=text,
        finish_reason=_FINISH_REASONS[choice.finish_reason],
        token_ids=unknown_ids(usage.completion_tokens),
        prompt_token_ids=unknown_ids(usage.prompt_tokens),
        cached_tokens=usage.prompt_tokens_details.cached_tokens,
        tool_calls=choice.message.tool_calls,
        logprobs=None if tokens is None else [token.as_logprob() for token in tokens],
        reasoning=choice.message.joined("thinking"),
        reasoning_tokens=usage.completion_tokens_details.reasoning_tokens,
        confidence=by_path(choice.confidence, text) if choice.confidence else None,
    )
