"""Someone else's server with OpenAI's chat completions.

Many ignore an option, drop a picture or cut a long prompt without a word. So only OpenAI's own options are sent, files
go as text and plain pictures, and each answer is held to what was asked.
"""

import asyncio
import io
import json
import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from PIL import Image, ImageDraw

from mistral_serve.chat.grammar.dialects import standardized
from mistral_serve.chat.grammar.outline import instruction
from mistral_serve.endpoint.base import Call, Endpoint, Show, encode, model_changed
from mistral_serve.endpoint.completions import Completion, read_completion
from mistral_serve.endpoint.connection import Connection
from mistral_serve.endpoint.failures import Failure
from mistral_serve.endpoint.free_dates import FreeDates, converted, free_dates, require_settled
from mistral_serve.endpoint.messages import USUAL_SIDE, Json, Origins, picture_part, write_messages
from mistral_serve.endpoint.misfits import require_as_asked
from mistral_serve.endpoint.server import ORIGINS, ROUTE, Card, complete, short_request, write_options
from mistral_serve.errors import InvalidRequest, SetupError
from mistral_serve.schemas import ChatRequest, Reply
from mistral_serve.settings import Settings

OPENAI_OPTIONS = {
    "messages", "max_tokens", "temperature", "top_p", "logit_bias", "presence_penalty", "frequency_penalty", "seed",
    "stop", "logprobs", "top_logprobs", "json_schema", "tools", "tool_choice", "parallel_tool_calls",
}  # fmt: skip
_LACKED = "only a server of mistral-serve has it, and the endpoint is another"

_SEEN = 16  # tokens. Fewer would be a placeholder for the picture, or a count that wavers
_ALWAYS_FITS = 4000  # characters, or about 1,000 tokens
_PICTURE = 4000  # in a prompt's size, as characters
_FILLER = " and" * 4 * _SEEN


class OtherServer(Endpoint):
    def __init__(self, connection: Connection, settings: Settings, card: Card, greeting: Completion) -> None:
        super().__init__(connection, settings)
        self.name = card.id
        # With the URL, since a name such as `default` means another model on each server.
        self.fingerprint = [connection.address.url, card.id, card.root, card.meta, greeting.model]
        self._greeting = greeting
        self._testing = asyncio.Lock()
        self._sees: bool | None = None
        self._longest_whole: float = _ALWAYS_FITS  # the size of a prompt that is known to reach the model uncut

    @classmethod
    async def meet(cls, connection: Connection, settings: Settings, cards: list[Card]) -> "OtherServer":
        card = _choose(cards, connection)
        read = partial(read_completion, connection, None)
        greeting = await connection.when_up(partial(connection.try_once, ROUTE, short_request(card.id), read))
        return cls(connection, settings, card, greeting)

    def require(self, request: ChatRequest, choices: int = 1) -> None:
        for name in request.model_dump(exclude=OPENAI_OPTIONS, exclude_defaults=True):
            raise InvalidRequest(name, _LACKED, "unsupported_value")
        if any(message.prefix for message in request.messages):
            raise InvalidRequest("prefix", _LACKED, "unsupported_value")

    async def write(self, request: ChatRequest, choices: int, stream: bool) -> tuple[Json, Origins]:
        messages, origins = await write_messages(request, self.settings, USUAL_SIDE, reads_files=False)
        parts = [part for message in messages for part in message["content"]]
        pictures = [field for field, part in zip(origins.values(), parts, strict=True) if part["type"] == "image_url"]
        if pictures and not await self._can_see():
            raise InvalidRequest(pictures[0], "the endpoint takes no pictures, or does not show them to its model")
        if request.json_schema is not None:
            # Other servers at most enforce a schema. Unless it is told, the model does not know what is coming.
            request = request.model_copy(update={"json_schema": (schema := standardized(request.json_schema))})
            if messages[0]["role"] != "system":  # some templates take only one
                messages.insert(0, {"role": "system", "content": []})
            messages[0]["content"].insert(0, {"type": "text", "text": instruction(schema, in_words=bool(pictures))})
        messages = [message | {"content": _plain(message["content"])} for message in messages]
        return {"model": self.name, "messages": messages, **write_options(request, choices, stream)}, ORIGINS

    async def send(self, call: Call, show: Show | None) -> list[Reply]:
        if not (free := free_dates(call.options.json_schema)):
            replies = await self._ask(call, call.content, show)
            require_as_asked(call, replies)
            return replies
        replies = await self._ask_for_dates(call, free)
        if show:  # only now, since a first answer may be dropped
            show(replies[0].reasoning, replies[0].text)
        return replies

    async def _ask_for_dates(self, call: Call, free: FreeDates) -> list[Reply]:
        body = {name: value for name, value in json.loads(call.content).items() if not name.startswith("stream")}
        loose = write_options(call.options.model_copy(update={"json_schema": free.schema}), call.choices, stream=False)
        first, doubts = converted(await self._ask(call, encode(body | loose)), free.root, body["messages"])
        checked = call.options.model_copy(update={"json_schema": free.checked})
        with suppress(InvalidRequest):
            require_as_asked(replace(call, options=checked), first)
            return first
        replies = await self._ask(call, encode(body))
        require_as_asked(call, replies)
        require_settled(replies, doubts)
        return [_with_usage_of(first[0], replies[0]), *replies[1:]]

    async def _ask(self, call: Call, content: bytes, show: Show | None = None) -> list[Reply]:
        completion = await complete(self, content, show)
        if completion.model not in ("", self._greeting.model):
            raise model_changed()
        replies = completion.replies()
        await self._require_whole_prompt(call, completion.usage.prompt_tokens)
        return replies

    async def _can_see(self) -> bool:
        """Either the model reads a picture, or the picture counts as tokens."""
        async with self._testing:
            if self._sees is None:
                question = {"type": "text", "text": "Which number is this?"}
                try:
                    blind = await complete(self, short_request(self.name, [question]))
                    seeing = await complete(self, short_request(self.name, [_picture_of("472"), question], 20))
                    counted = seeing.usage.prompt_tokens >= blind.usage.prompt_tokens + _SEEN
                    self._sees = counted or "472" in seeing.replies()[0].text
                except Failure:
                    self._sees = False
        return self._sees

    async def _require_whole_prompt(self, call: Call, counted: int) -> None:
        """A prompt that was cut to fit gets no longer when words are added. Only the longest so far is tried."""
        if len(call.content) <= self._longest_whole or counted in (0, self._greeting.usage.prompt_tokens):
            return  # the second is a server that does not count
        body = json.loads(call.content)
        size = sum(_size(message["content"]) for message in body["messages"])
        async with self._testing:
            if size <= self._longest_whole:
                return
            last = body["messages"][-1]
            last["content"] += _FILLER if isinstance(last["content"], str) else [{"type": "text", "text": _FILLER}]
            body = {name: body[name] for name in ("model", "messages", "tools") if name in body} | {"max_tokens": 1}
            try:
                longer: float = (await complete(self, encode(body))).usage.prompt_tokens
            except Failure as failure:
                if failure.may_pass:
                    raise
                longer = math.inf  # it refuses what does not fit, and so it did not cut
            if longer < counted + _SEEN:
                cause = f"the endpoint cut the prompt to {counted:,} tokens; give it a larger context, or send less"
                raise InvalidRequest("messages", cause, "context_length_exceeded")
            self._longest_whole = size


def _choose(cards: list[Card], connection: Connection) -> Card:
    wanted = connection.address.model
    matching = [card for card in cards if wanted in (None, card.id)]
    if len(matching) == 1 or (wanted and matching):
        return matching[0]
    if wanted and not cards:
        return Card(id=wanted)
    if not cards:
        raise SetupError("--endpoint: it lists no models; give a server's /v1 or a deployment's /infer, or add --model")
    names = connection.address.quote(", ".join(card.id for card in cards))
    raise SetupError(f"--model: name one of the endpoint's, which are {names}")


def _with_usage_of(dropped: Reply, reply: Reply) -> Reply:
    """An answer that was dropped has been paid for too."""
    prompt_token_ids = dropped.prompt_token_ids + reply.prompt_token_ids
    return replace(reply, token_ids=dropped.token_ids + reply.token_ids, prompt_token_ids=prompt_token_ids)


def _plain(content: list[Json]) -> str | list[Json]:
    """Not every server takes a list of texts, and none takes earlier thoughts in this form."""
    parts = [part for part in content if part["type"] != "thinking" and part.get("text") != ""]
    return parts if any(part["type"] != "text" for part in parts) else "\n\n".join(part["text"] for part in parts)


def _size(content: Any) -> int:
    if isinstance(content, str):
        return len(content)
    return sum(len(part["text"]) if part["type"] == "text" else _PICTURE for part in content)


def _picture_of(text: str) -> Json:
    image, file = Image.new("RGB", (448, 448), "white"), io.BytesIO()
    ImageDraw.Draw(image).text((224, 224), text, "black", anchor="mm", font_size=180)
    image.save(file, "PNG")
    return picture_part(file.getvalue())
