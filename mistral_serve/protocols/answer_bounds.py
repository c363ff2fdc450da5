"""`max_tokens` where a caller waits for a bare text under a platform's timeout: on Inferless, and in a table."""

from typing import Any

from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas import ChatRequest, Reply

# Enough for the record of a full page. Even at the tutorial's 22 tokens a second, it ends within Inferless's 180 s.
DEFAULT_TOKENS = 3072
TOKENS_WITH_THINKING = 4096  # thoughts count against the bound


def bounded(request: ChatRequest, *, reasons: bool) -> ChatRequest:
    """A default is not marked as given, so it shrinks to fit the context. A bound that was asked for is refused."""
    if request.max_tokens:
        return request
    max_tokens = TOKENS_WITH_THINKING if reasons and request.think else DEFAULT_TOKENS
    fields: dict[str, Any] = dict(request) | {"max_tokens": max_tokens}
    return ChatRequest.model_construct(_fields_set=request.model_fields_set - {"max_tokens"}, **fields)


def whole_text(request: ChatRequest, reply: Reply) -> str:
    """Half a JSON text is no answer."""
    if request.json_schema is not None and reply.finish_reason == "length":
        raise _used_up(request, reply, "the JSON was cut off")
    return reply.text


def row_text(request: ChatRequest, reply: Reply) -> str:
    """A row has no finish_reason to tell why it is empty."""
    if reply.finish_reason == "length" and reply.reasoning_tokens and not reply.text.strip():
        raise _used_up(request, reply, "the model had only thought, and not yet answered,")
    return whole_text(request, reply)


def _used_up(request: ChatRequest, reply: Reply, cause: str) -> InvalidRequest:
    count = len(reply.token_ids)
    way_out = "raise it" if count == request.max_tokens else "the context is full, so shorten the prompt"
    return InvalidRequest("max_tokens", f"{cause} after {count:,} tokens; {way_out}")
