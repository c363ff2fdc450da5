"""OpenAI's chat format on the way out: a completion, or the chunks of a stream."""

import time
import uuid
from collections.abc import Sequence
from typing import Any, Literal

from typing_extensions import NotRequired, TypedDict

from mistral_serve.schemas import Confidence, Delta, FinishReason, Logprob, Reply, ToolCall, ToolCallDelta


class CalledFunction(TypedDict):
    name: str
    arguments: str


class AnswerToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AnswerMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[AnswerToolCall]]


class Choice(TypedDict):
    index: int
    message: AnswerMessage
    logprobs: dict[str, Any] | None
    finish_reason: FinishReason
    confidence: NotRequired[dict[str, float]]  # by JSON Pointer


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: NotRequired[dict[Literal["reasoning_tokens"], int]]


class Completion(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[Choice]
    usage: Usage


def completion(model_name: str, replies: Sequence[Reply]) -> Completion:
    """The body of an answer that is not streamed, with one choice for each reply."""
    return {
        "id": _new_id(),
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model_name,
        "choices": [_choice(index, reply) for index, reply in enumerate(replies)],
        "usage": usage(replies),
    }


class ChunkBuilder:
    """The chunks of one stream: `opening` and then `of_delta` for each choice, and last `closing`."""

    def __init__(self, model_name: str, include_usage: bool = False) -> None:
        self._include_usage = include_usage
        self._head: dict[str, Any] = {
            "id": _new_id(),
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": model_name,
        }
        if include_usage:
            self._head["usage"] = None

    def opening(self, index: int = 0) -> dict[str, Any]:
        return self._chunk(index, {"role": "assistant", "content": ""})

    def of_delta(self, delta: Delta, index: int = 0) -> list[dict[str, Any]]:
        """No chunk for a token that shows nothing yet, and one more for the token that ends the choice."""
        news: dict[str, Any] = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        if delta.text or delta.logprob:
            news["content"] = delta.text
        if delta.tool_calls:
            news["tool_calls"] = _call_pieces(delta.tool_calls)
        chunks = [self._chunk(index, news, delta.logprob)] if news else []
        if delta.finish_reason:
            chunks.append(self._chunk(index, {}, finish_reason=delta.finish_reason))
        if delta.confidence:
            chunks[-1]["choices"][0]["confidence"] = _by_pointer(delta.confidence)
        return chunks

    def closing(self, replies: Sequence[Reply]) -> list[dict[str, Any]]:
        return [{**self._head, "choices": [], "usage": usage(replies)}] if self._include_usage else []

    def _chunk(
        self, index: int, delta: dict[str, Any], logprob: Logprob | None = None, finish_reason: str | None = None
    ) -> dict[str, Any]:
        logprobs = _logprobs([logprob] if logprob else None)
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
        return {**self._head, "choices": [choice]}


def _new_id() -> str:
    return f"chatcmpl-{uuid.uuid4().hex}"


def _choice(index: int, reply: Reply) -> Choice:
    choice = Choice(
        index=index, message=_message(reply), logprobs=_logprobs(reply.logprobs), finish_reason=reply.finish_reason
    )
    if reply.confidence:
        choice["confidence"] = _by_pointer(reply.confidence)
    return choice


def _by_pointer(confidence: Confidence) -> dict[str, float]:
    def step(key: str | int) -> str:
        return "/" + str(key).replace("~", "~0").replace("/", "~1")

    return {"".join(map(step, path)): value for path, value in confidence.items()}


def _message(reply: Reply) -> AnswerMessage:
    message = AnswerMessage(role="assistant", content=reply.text, refusal=None)
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["content"] = reply.text or None
        message["tool_calls"] = [_call(call) for call in reply.tool_calls]
    return message


def _call(call: ToolCall) -> AnswerToolCall:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_pieces(pieces: Sequence[ToolCallDelta]) -> list[dict[str, Any]]:
    # One entry for each call: clients add up a call's pieces across chunks, but not within the first one.
    # Mistral's client demands a name in every piece, and OpenAI's joins them, so the later ones are empty.
    calls: dict[int, dict[str, Any]] = {}
    for piece in pieces:
        call = calls.setdefault(piece.index, {"index": piece.index, "function": {"name": "", "arguments": ""}})
        call["function"]["arguments"] += piece.arguments
        if piece.id:
            call.update(id=piece.id, type="function")
            call["function"]["name"] = piece.name
    return list(calls.values())


def _logprobs(logprobs: Sequence[Logprob] | None) -> dict[str, Any] | None:
    return None if logprobs is None else {"content": [logprob_entry(each) for each in logprobs], "refusal": None}


def logprob_entry(logprob: Logprob) -> dict[str, Any]:
    def entry(each: Logprob) -> dict[str, Any]:
        # A token may be part of a character, which only `bytes` can show.
        return {"token": each.token.decode(errors="replace"), "logprob": finite(each), "bytes": list(each.token)}

    return entry(logprob) | {"top_logprobs": [entry(other) for other in logprob.top]}


def finite(logprob: Logprob) -> float:
    return max(logprob.logprob, -9999.0)  # JSON has no -inf, and OpenAI writes this


def usage(*prompts: Sequence[Reply]) -> Usage:
    """From the choices of each prompt."""
    replies = [reply for choices in prompts for reply in choices]
    prompt_tokens = sum(len(choices[0].prompt_token_ids) for choices in prompts)
    cached_tokens = sum(min(reply.cached_tokens for reply in choices) for choices in prompts)
    completion_tokens = sum(len(reply.token_ids) for reply in replies)
    counts = Usage(
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        total_tokens=prompt_tokens + completion_tokens,
        prompt_tokens_details={"cached_tokens": cached_tokens},
    )
    if reasoning_tokens := sum(reply.reasoning_tokens for reply in replies):
        counts["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
    return counts
