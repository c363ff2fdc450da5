"""The request and the reply that every entry point speaks."""

from mistral_serve.schemas.fields import Count, Integer, Lenient, Number, Text, explained, sent_as, validate
from mistral_serve.schemas.messages import Message, Part, ToolCall, last_user_turn
from mistral_serve.schemas.reply import Confidence, Delta, FinishReason, Logprob, Reply, ToolCallDelta
from mistral_serve.schemas.request import (
    AllowedTools,
    ChatRequest,
    Options,
    TextRequest,
    ThinkingRequest,
    Tool,
    check_parts,
)

__all__ = [
    "AllowedTools", "ChatRequest", "Confidence", "Count", "Delta", "FinishReason", "Integer", "Lenient", "Logprob",
    "Message", "Number", "Options", "Part", "Reply", "Text", "TextRequest", "ThinkingRequest", "Tool", "ToolCall",
    "ToolCallDelta", "check_parts", "explained", "last_user_turn", "sent_as", "validate",
]  # fmt: skip
