"""Anthropic's Messages API."""

from mistral_serve.protocols.messages.format import CountTokens, Messages

__all__ = ["CountTokens", "Messages"]
