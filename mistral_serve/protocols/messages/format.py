"""/v1/messages: a reply as a message, or as the events that add up to one, and errors in Anthropic's shape."""

import uuid
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from mistral_serve.errors import InvalidRequest, errors_renamed
from mistral_serve.llm import LLM
from mistral_serve.protocols.base import Body, Event, Replies, WireFormat
from mistral_serve.protocols.messages.request import CountTokensRequest, MessagesRequest, Reading
from mistral_serve.protocols.refusals import Refusal
from mistral_serve.protocols.rewriting import Item, arguments_so_far
from mistral_serve.schemas import ChatRequest, Delta, Reply

StopReason = Literal["end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"]

# Clients drop a thinking block that has no signature. None is checked, since a caller may write any history here.
_SIGNATURE = "unsigned"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class MessageError(TypedDict):
    type: Literal["error"]
    error: dict[Literal["type", "message"], str]


class MessageUsage(TypedDict):
    input_tokens: int  # without those that were cached
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class MessageBody(TypedDict):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[Item]
    stop_reason: StopReason
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(TypedDict):
    input_tokens: int


class _Anthropic(WireFormat):
    refuses = MessageError

    def parse(self, body: Body) -> list[ChatRequest]:
        reading = Reading(body, self.takes, self.settings, self.reasons)
        given, self._rewriting = reading.given, reading.rewriting
        self._rewriting.messages.clear()  # or a waiting request would hold its files' base64 beside their bytes
        self.stream = isinstance(given, MessagesRequest) and given.stream
        # A program that did not ask for thinking takes the first block for the answer.
        self._shows_thoughts = given.thinking is not None
        return [reading.chat]

    def rename_error(self, error: InvalidRequest, index: int = 0) -> InvalidRequest:
        return self._rewriting.renamed(error)

    @staticmethod
    def error(refusal: Refusal) -> MessageError:
        kind = _ERROR_TYPES.get(refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error")
        # At these words, Claude Code shortens its history and goes on.
        start = "prompt is too long: " if refusal.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": start + refusal.message}}


class CountTokens(_Anthropic):
    """How many tokens the prompt of a message would have, even if it is too long to answer."""

    routes = {"/v1/messages/count_tokens": "count_tokens"}
    takes, gives = CountTokensRequest, TokenCount

    async def answer(self, llm: LLM, generate: object) -> TokenCount:
        with errors_renamed(self.rename_error):
            return TokenCount(input_tokens=len(await llm.tokenize(self.chat)))


class Messages(_Anthropic):
    """Anthropic's Messages API."""

    routes = {"/v1/messages": "messages"}
    takes, gives, may_stream, ends_with_done = MessagesRequest, MessageBody, True, False

    _started = False
    _index, _open_type = -1, ""  # of the stream's last block

    def whole(self, replies: Replies) -> Item:
        [[reply]] = replies
        blocks = [_thinking(reply.reasoning, _SIGNATURE)] if reply.reasoning and self._shows_thoughts else []
        if reply.text or not reply.tool_calls:
            blocks.append(_text(reply.text))
        blocks += [_tool_use(call.id, call.name, call.arguments) for call in reply.tool_calls]
        return self._message(blocks, _final_usage(reply)) | self._ending(reply)

    def of_delta(self, delta: Delta, choice: int) -> list[Event]:
        events: list[Event] = []
        if not self._started:  # only now is it known how much of the prompt was cached
            self._started = True
            usage = _usage(delta.prompt_tokens, delta.cached_tokens, output_tokens=1)
            events.append({"type": "message_start", "message": self._message([], usage)})
        if delta.reasoning and self._shows_thoughts:
            events += self._go_on_with(_thinking("", ""))
            events.append(self._piece("thinking_delta", thinking=delta.reasoning))
        if delta.text:
            events += self._go_on_with(_text(""))
            events.append(self._piece("text_delta", text=delta.text))
        for piece in delta.tool_calls:
            if piece.id:
                events += self._open(_tool_use(piece.id, piece.name, ""))
            if piece.arguments:
                events.append(self._piece("input_json_delta", partial_json=piece.arguments))
        return events

    def closing(self, choices: Sequence[Reply]) -> list[Event]:
        [reply] = choices
        empty_text = [] if reply.text or reply.tool_calls else [*self._open(_text(""))]
        ending = {"type": "message_delta", "delta": self._ending(reply), "usage": _final_usage(reply)}
        return [*empty_text, *self._close(), ending, {"type": "message_stop"}]

    def _message(self, blocks: list[Item], usage: MessageUsage) -> Item:
        head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": self.model_name}
        return head | {"content": blocks, "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _ending(self, reply: Reply) -> Item:
        reason: StopReason = "stop_sequence" if reply.stop_string else "end_turn"
        if reply.finish_reason == "tool_calls":
            reason = "tool_use"
        elif reply.finish_reason == "length":
            reason = "max_tokens" if len(reply.token_ids) == self.chat.max_tokens else "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": reply.stop_string or None}

    def _go_on_with(self, block: Item) -> Iterator[Event]:
        if self._open_type != block["type"]:
            yield from self._open(block)

    def _open(self, block: Item) -> Iterator[Event]:
        yield from self._close()
        self._index, self._open_type = self._index + 1, block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _close(self) -> Iterator[Event]:
        if self._open_type == "thinking":
            yield self._piece("signature_delta", signature=_SIGNATURE)
        if self._open_type:
            yield {"type": "content_block_stop", "index": self._index}

    def _piece(self, kind: str, **fields: Any) -> Event:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **fields}}


def _text(text: str) -> Item:
    return {"type": "text", "text": text}


def _thinking(text: str, signature: str) -> Item:
    return {"type": "thinking", "thinking": text, "signature": signature}


def _tool_use(call_id: str, name: str, arguments: str) -> Item:
    return {"type": "tool_use", "id": f"toolu_{call_id}", "name": name, "input": arguments_so_far(arguments)}


def _final_usage(reply: Reply) -> MessageUsage:
    return _usage(len(reply.prompt_token_ids), reply.cached_tokens, len(reply.token_ids))


def _usage(prompt_tokens: int, cached_tokens: int, output_tokens: int) -> MessageUsage:
    return MessageUsage(
        input_tokens=prompt_tokens - cached_tokens,
        cache_read_input_tokens=cached_tokens,
        cache_creation_input_tokens=0,
        output_tokens=output_tokens,
    )
