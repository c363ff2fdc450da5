"""`max_tokens` in the formats that have a default of their own."""

from typing import Any

from mistral_serve.schemas import ChatRequest

# Thinking counts against the bound. Under the usual defaults, a reasoning model would be cut off before its answer.
TOKENS_WITH_THINKING = 4096


def with_default_bound(request: ChatRequest, max_tokens: int) -> ChatRequest:
    """A bound that is not marked as given shrinks to fit the context. One that the caller asked for is refused."""
    fields: dict[str, Any] = dict(request) | {"max_tokens": max_tokens}
    return ChatRequest.model_construct(_fields_set=request.model_fields_set - {"max_tokens"}, **fields)
