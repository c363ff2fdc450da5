"""The prompt of a checkpoint that has tekken.json, by mistral-common, the encoder that Mistral trains with."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mistral_common.protocol.instruct.chunk import ImageChunk, TextChunk, ThinkChunk
from mistral_common.protocol.instruct.messages import AssistantMessage, SystemMessage, ToolMessage, UserMessage
from mistral_common.protocol.instruct.normalize import get_normalizer
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.tool_calls import FunctionCall, Tool, ToolCall
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image

from mistral_serve.chat.encoders.base import Encoded
from mistral_serve.chat.encoders.files import TEKKEN_FILE, find_stop_ids
from mistral_serve.chat.encoders.image_formats import ImageFormat, Pixtral
from mistral_serve.chat.turns import Thought, Turn, TurnPart, pictures_in
from mistral_serve.errors import InvalidRequest, SetupError
from mistral_serve.schemas.model_files import read_optional_json
from mistral_serve.schemas.tokens import Vocabulary


class TekkenEncoder:
    default_system_prompt = ""
    leading_space = False

    def __init__(self, folder: Path) -> None:
        try:
            loaded: Any = MistralTokenizer.from_file(folder / TEKKEN_FILE)
        except Exception as error:  # it checks the file by assertions and look-ups
            raise SetupError(f"model: mistral-common cannot read {folder / TEKKEN_FILE}: {error!r:.300}") from error
        self._instruct = loaded.instruct_tokenizer
        tekken = self._instruct.tokenizer
        self._normalizer = get_normalizer(tekken.version, tekken.model_settings_builder)
        self.vocabulary = Vocabulary(
            tokens=_TokenBytes(tekken),
            control_ids=frozenset(range(tekken.num_special_tokens)),
            stop_ids=find_stop_ids(folder, tekken.eos_id),
            encode=partial(tekken.encode, bos=False, eos=False),
        )
        self.tekken_version: str | None = tekken.version.value
        self.image_format: ImageFormat | None = None
        self._image_end_id = None
        # Text-only models are made from ones that see, and keep their tekken.json.
        images = self._instruct.image_encoder
        if images and "vision_config" in read_optional_json(folder / "config.json"):
            ids, config = images.special_ids, images.image_config
            cell = config.image_patch_size * config.spatial_merge_size
            self.image_format = Pixtral((ids.img, ids.img_break, ids.img_end), cell, config.max_image_size)
            self._image_end_id = ids.img_end

    def encode(self, turns: list[Turn], tools: list[dict[str, Any]], continuing: bool = False) -> Encoded:
        request: Any = ChatCompletionRequest(
            messages=[_message(turn, last=turn is turns[-1]) for turn in turns],
            tools=[Tool.model_validate({"function": tool}) for tool in tools] or None,
        )
        # Its validator is left out. The turns are in order already, and it refuses what does no harm in a history,
        # such as a dot in the name of a tool that another provider called.
        with _tokenizing("messages"):
            encoded = self._instruct.encode_instruct(self._normalizer.from_chat_completion_request(request))
        return Encoded([id_ for id_ in encoded.tokens if id_ != self._image_end_id], pictures_in(turns))

    def encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        with _tokenizing("prompt"):
            return self._instruct.tokenizer.encode(text, bos=add_special_tokens, eos=False)


@contextmanager
def _tokenizing(field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # its regular expression gives up on a million spaces in a row
        raise InvalidRequest(field, f"the text cannot be tokenized: {error!s:.200}") from None


class _TokenBytes(Sequence[bytes]):
    """Looked up on demand: listing all 131,072 would delay the first answer."""

    def __init__(self, tekken: Any) -> None:
        self._tekken = tekken

    def __len__(self) -> int:
        return self._tekken.n_words

    def __getitem__(self, token_id: Any) -> Any:
        if not 0 <= token_id < len(self):
            raise IndexError(token_id)
        return self._tekken.id_to_byte_piece(token_id, SpecialTokenPolicy.KEEP)


def _message(turn: Turn, last: bool) -> Any:
    if turn.role == "system":
        return SystemMessage(content=_content(turn))
    if turn.role == "tool":
        return ToolMessage(content=turn.text, tool_call_id=turn.calls[0].id)
    if turn.role == "assistant":
        calls = [
            ToolCall(id=call.id, function=FunctionCall(name=call.name, arguments=json.dumps(call.arguments)))
            for call in turn.calls
        ]
        # The format has no cue for a second assistant turn in a row, so a last one is always continued.
        return AssistantMessage(content=_content(turn), tool_calls=calls or None, prefix=last)
    return UserMessage(content=_content(turn))


def _content(turn: Turn) -> Any:
    if all(isinstance(part, str) for part in turn.parts):
        return turn.text
    return [_chunk(part) for part in turn.parts]


def _chunk(part: TurnPart) -> Any:
    if isinstance(part, str):
        return TextChunk(text=part)
    if isinstance(part, Thought):
        return ThinkChunk(thinking=part.text)
    return ImageChunk(image=Image.new("RGB", (1, 1)))  # one pixel takes a picture's place, and gives [IMG][IMG_END]
