"""A request to a prompt, with the grammar and the reader for its reply."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mistral_serve.chat.dates.reader import ReplyDates
from mistral_serve.chat.encoders import load_encoder
from mistral_serve.chat.encoders.base import Encoded
from mistral_serve.chat.encoders.image_formats import ImageFormat
from mistral_serve.chat.framing import begun_reply, framed_turns
from mistral_serve.chat.grammar.lark import write_grammar
from mistral_serve.chat.grammar.rules import ReplyRules, reply_rules
from mistral_serve.chat.reply import ReplyReader
from mistral_serve.chat.thinking import ThinkTokens, find_thinking
from mistral_serve.chat.tools import choose_tool_format
from mistral_serve.chat.tools.choice import callable_tools
from mistral_serve.chat.turns import Picture, Turn, TurnPart, merge
from mistral_serve.documents.document import Pixels
from mistral_serve.documents.limits import blaming
from mistral_serve.documents.reading import Documents
from mistral_serve.errors import FieldPath, InvalidRequest, too_long
from mistral_serve.schemas import ChatRequest, TextRequest, Tool
from mistral_serve.schemas.json_text import parse_json, write_json
from mistral_serve.schemas.tokens import Grammar, Prompt, PromptImage
from mistral_serve.settings import Settings

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class _PagePicture(Picture):
    figure: int = 0  # its key in the page's `pictures`


class Codec:
    """Speaks one checkpoint's chat format. Safe to use from many threads."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._settings = settings
        self._encoder = load_encoder(folder)
        self._tool_format = choose_tool_format(self._encoder)
        self._thinking = find_thinking(self._encoder, folder)
        self.vocabulary = self._encoder.vocabulary
        self.longest_side = self._encoder.image_format.longest_side if self._encoder.image_format else 0

    @property
    def reasons(self) -> bool:
        """Whether the checkpoint has a system prompt that tells it to think."""
        return bool(self._thinking and self._thinking.default_prompt)

    def encode(self, request: ChatRequest, documents: Documents, context_length: int) -> Prompt:
        """The prompt, which leaves room for a token at least."""
        prompt = self.tokenize(request, documents, context_length)
        field, length = _prompt_field(request), len(prompt.token_ids)
        if not length:
            raise InvalidRequest(field, "it is empty")
        if length >= context_length:
            advice = "shorten it, or send fewer or smaller images or pages" if prompt.images else "shorten it"
            raise too_long(field, context_length, f"the prompt has {length:,} tokens; {advice}")
        return prompt

    def tokenize(self, request: ChatRequest, documents: Documents, context_length: int) -> Prompt:
        """The prompt, even if it is too long to answer. Pixels are decoded when the engine asks for them."""
        tools = [self._describe(tool, index) for index, tool in self._tool_format.shown_tools(request).items()]
        self._refuse_if_far_too_long(request, tools, documents, context_length)
        if isinstance(request, TextRequest):
            text = request.prompt
            return Prompt(
                self._encoder.encode_text(text, request.add_special_tokens) if isinstance(text, str) else text
            )

        usual_prompt = self._encoder.default_system_prompt
        turns = framed_turns(request, self._thinking, usual_prompt, self._settings.max_json_depth)
        turns = merge([self._with_pages(turn, documents) for turn in turns], ())
        turns, tools = self._tool_format.for_encoder(turns, tools)
        encoded = self._encoder.encode(turns, tools, continuing=bool(begun_reply(request)))
        if encoded.pictures and self._encoder.image_format:
            return _with_pictures(encoded, self._encoder.image_format, documents)
        return Prompt(encoded.token_ids)

    def reply_rules(self, request: ChatRequest) -> ReplyRules | None:
        """What the reply is held to, which is quick to find. None means that it is free."""
        if request.json_schema is None and not callable_tools(request) and not self._tool_format.shown_tools(request):
            return None
        calls = self._tool_format.call_reader(after_text=request.json_schema is None)
        calls.push(-1, begun_reply(request), last=True)
        if calls.started:
            raise InvalidRequest(("messages", len(request.messages) - 1, "content"), "a call cannot be continued")
        return reply_rules(request, self._settings.max_json_depth)

    def banned_ids(self, request: ChatRequest) -> list[int]:
        return [self._thinking.begin_id] if isinstance(self._thinking, ThinkTokens) and not request.think else []

    def grammar(self, rules: ReplyRules) -> Grammar:
        """This can take seconds for a large schema."""
        return write_grammar(rules, self._tool_format, self._thinking, self._encoder.leading_space)

    def reader(self, request: ChatRequest, dates: ReplyDates | None = None) -> ReplyReader:
        free = request.json_schema is None
        stop = request.stop if free else []  # a stop string inside JSON would end a reply that does not validate
        if isinstance(request, TextRequest):
            return ReplyReader(self.vocabulary, stop)
        return ReplyReader(
            self.vocabulary,
            stop,
            calls=self._tool_format.call_reader(after_text=free) if callable_tools(request) else None,
            leading_space=self._encoder.leading_space and not begun_reply(request),
            thoughts=self._thinking.reader() if self._thinking else None,
            dates=dates,
        )

    def prepare_for_images(self) -> None:
        """Load what only pictures need, so that the engine's threads do not. Only the first call takes time."""
        if self._encoder.image_format:
            self._encoder.image_format.prepare()

    def _describe(self, tool: Tool, index: int) -> dict[str, Any]:
        # By way of JSON text, which a Python caller's dictionary may not be.
        field = ("tools", index, "parameters")
        parameters = parse_json(write_json(tool.parameters, field, self._settings.max_json_depth), field)
        return {"name": tool.name, "description": tool.description, "parameters": parameters}

    def _with_pages(self, turn: Turn, documents: Documents) -> Turn:
        """Each file gives way to its pages: first a page's text, then its pictures."""
        parts: list[TurnPart] = []
        for part in turn.parts:
            if not isinstance(part, Picture):
                parts.append(part)
                continue
            for shown in documents[part.field].shown():
                if not isinstance(shown, str) and not self._encoder.image_format:
                    raise InvalidRequest(part.field, "this model reads text only, so it cannot take an image")
                parts.append(shown if isinstance(shown, str) else _PagePicture(part.field, *shown))
        return replace(turn, parts=parts)

    def _refuse_if_far_too_long(
        self, request: ChatRequest, tools: list[dict[str, Any]], documents: Documents, context_length: int
    ) -> None:
        """Tokenizing a huge prompt takes seconds and gigabytes, only to find what its length already says."""
        length = sum(len(str(each)) for each in [*tools, request.json_schema] if each)
        length += sum(len(page.text) for document in documents.values() for page in document.pages.values())
        length += len(request.prompt) if isinstance(request, TextRequest) else 0
        for message in request.messages:
            length += len(message.name) + sum(len(part.text) for part in message.content)
            length += sum(len(call.name) + len(call.arguments) for call in message.tool_calls)
        limit = context_length * self._settings.max_chars_per_token
        if length > limit:
            cause = f"the prompt has {length:,} characters, of which at most {limit:,} can fit; shorten it"
            raise too_long(_prompt_field(request), context_length, cause)


def _prompt_field(request: ChatRequest) -> str:
    return "prompt" if isinstance(request, TextRequest) else "messages"


def _with_pictures(encoded: Encoded, image_format: ImageFormat, documents: Documents) -> Prompt:
    """Replace each picture's one token by the block of tokens that its size calls for."""
    image_id = image_format.image_id
    if encoded.token_ids.count(image_id) != len(encoded.pictures):
        raise InvalidRequest("messages", "the model's chat template does not write one image token for each image")

    token_ids: list[int] = []
    images = []
    pictures = iter(encoded.pictures)
    for token_id in encoded.token_ids:
        if token_id != image_id:
            token_ids.append(token_id)
            continue
        picture = next(pictures)
        document = documents[picture.field]
        assert isinstance(picture, _PagePicture)
        pixels = document.pages[picture.page].pictures[picture.figure]
        block = image_format.token_ids(pixels.size)
        positions = [index for index, id_ in enumerate(block, start=len(token_ids)) if id_ == image_id]
        digest = hashlib.sha256(b"%b %d %d" % (document.digest, picture.page, picture.figure)).digest()
        images.append(PromptImage(partial(_load, image_format, pixels, picture.field), positions, digest))
        token_ids += block
    return Prompt(token_ids, tuple(images))


def _load(image_format: ImageFormat, pixels: Pixels, field: FieldPath) -> "np.ndarray":
    import numpy as np  # only here, since the install without the engine imports `chat` and has no numpy

    with blaming(field):
        return np.ascontiguousarray(image_format.pixels(pixels.decode(), pixels.size))
