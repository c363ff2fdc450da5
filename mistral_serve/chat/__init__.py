"""Messages to token ids, and token ids back to text and tool calls. Nothing here knows the engine."""

from mistral_serve.chat.codec import Codec
from mistral_serve.chat.reply import ReplyReader

__all__ = ["Codec", "ReplyReader"]
