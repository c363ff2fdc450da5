"""How models are told about tools, and how they call them. Another format is one file here, and one line below."""

from collections.abc import Callable
from functools import partial

from mistral_serve.chat.encoders.base import Encoder
from mistral_serve.chat.tools.as_text import ToolsAsText
from mistral_serve.chat.tools.base import ToolFormat
from mistral_serve.chat.tools.tekken_v7 import TekkenV7Tools
from mistral_serve.chat.tools.tekken_v11 import TekkenV11Tools
from mistral_serve.schemas.tokens import Vocabulary

BY_TEKKEN_VERSION: dict[str | None, Callable[[Vocabulary], ToolFormat]] = {
    "v7": TekkenV7Tools,
    "v11": TekkenV11Tools,
    "v13": partial(TekkenV11Tools, own_ids=False),
}


def choose_tool_format(encoder: Encoder) -> ToolFormat:
    own_format = BY_TEKKEN_VERSION.get(encoder.tekken_version)
    return own_format(encoder.vocabulary) if own_format else ToolsAsText()
