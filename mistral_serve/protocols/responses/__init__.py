"""OpenAI's Responses API, which the Open Responses specification follows. Nothing is stored."""

from mistral_serve.protocols.responses.compaction import Compact
from mistral_serve.protocols.responses.format import Responses

__all__ = ["Compact", "Responses"]
