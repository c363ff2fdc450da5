"""A request that asks for thinking, where others only allow it."""

from mistral_serve.schemas.request import ChatRequest


class ThinkingRequest(ChatRequest):
    """A reasoning model keeps the system prompt that makes it think, beside the caller's own."""
