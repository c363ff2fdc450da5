"""What the codec needs of an encoder."""

from dataclasses import dataclass
from typing import Any, Protocol

from mistral_serve.chat.encoders.image_formats import ImageFormat
from mistral_serve.chat.turns import Picture, Turn
from mistral_serve.schemas.tokens import Vocabulary


@dataclass(frozen=True)
class Encoded:
    """A prompt in which one image token stands for each picture."""

    token_ids: list[int]
    pictures: list[Picture]  # in the order of those tokens


class Encoder(Protocol):
    vocabulary: Vocabulary
    image_format: ImageFormat | None  # None if the model reads text only
    tekken_version: str | None  # such as "v7"; it decides the tool format
    default_system_prompt: str  # what a chat template writes as Mistral's system turn where a conversation has none
    leading_space: bool  # whether a reply's first space belongs to the prompt's format and not to the answer

    def encode(self, turns: list[Turn], tools: list[dict[str, Any]], continuing: bool = False) -> Encoded:
        """Each tool has a `name`, a `description` and `parameters`. `continuing` leaves the last turn open."""
        ...

    def encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        """With no chat format around it."""
        ...
