"""Between the flat fields of app.py's RequestObjects and ResponseObjects, and our request and reply."""

import json
from typing import TYPE_CHECKING, Any, cast

from pydantic import ConfigDict

from mistral_serve.errors import FieldPath, InvalidRequest
from mistral_serve.protocols.answer_bounds import bounded, whole_text
from mistral_serve.protocols.base import Body, Replies, WireFormat
from mistral_serve.protocols.pointers import by_pointer
from mistral_serve.protocols.served import Served
from mistral_serve.schemas import ChatRequest, Integer, Lenient, Message, Number, Part, Text, last_user_turn, validate
from mistral_serve.schemas.json_text import check_depth, parse_json

if TYPE_CHECKING:
    from mistral_serve.llm import LLM

# For a place in a ChatRequest, the field that the caller sent it in.
Origins = dict[FieldPath, FieldPath]

SAMPLE_QUESTION = "Give me 5 non-formal ways to say 'See you later' in French."
SYSTEM_PROMPT = "You are a conversational agent that always answers straight to the point."


class FlatFields(Lenient):
    """RequestObjects where there is no app.py and no SDK. An option that is left out has ChatRequest's default."""

    model_config = ConfigDict(extra="forbid")

    prompt: Text = ""
    system_prompt: Text | None = None
    # These three are JSON text on the wire, which has no nested values. A caller in Python may pass the value itself.
    image_urls: Any = None
    messages: Any = None
    json_schema: Any = None
    confidence: bool | None = None
    max_tokens: Integer | None = None
    do_sample: bool | None = None
    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Integer | None = None
    repetition_penalty: Number | None = None
    seed: Integer | None = None
    think: bool | None = None
    cache_salt: Text | None = None


class FlatRequest(WireFormat):
    """From the fields of RequestObjects, of which any may be missing or None, to those of ResponseObjects."""

    served: Served

    @classmethod
    def read(cls, body: Body, llm: "LLM") -> "FlatRequest":
        call = cast(FlatRequest, super().read(body, llm))
        call.served = Served.of(llm)
        return call

    def parse(self, body: Body) -> list[ChatRequest]:
        given, settings = validate(FlatFields, body), self.settings
        turns = _json_value(given.messages, "messages", settings.max_json_depth)
        urls = _image_urls(given.image_urls, settings.max_json_depth)
        schema = _json_value(given.json_schema, "json_schema", settings.max_json_depth)

        self._origins: Origins = {}
        if turns is None:
            # A reasoning checkpoint's own system prompt makes it think, and is used only where there is no other.
            usual = "" if self.reasons and given.think is not False else SYSTEM_PROMPT
            system_prompt = usual if given.system_prompt is None else given.system_prompt
            # The platform tests a deployment with a request that has nothing to answer.
            prompt = given.prompt if given.prompt or urls or schema is not None else SAMPLE_QUESTION
            turns, self._origins = _turns_of_prompts(system_prompt, prompt)
        messages = ChatRequest.parse({"messages": turns}, max_parts=settings.max_parts).messages

        if len(urls) > settings.max_images:  # here, because each costs far more to add than to send
            cause = f"there are {len(urls):,} images, and the limit is {settings.max_images} (max_images)"
            raise InvalidRequest(("image_urls", settings.max_images), cause)
        if urls:
            messages, self._origins = _with_images(messages, self._origins, urls)

        options = {name: value for name, value in given if name in ChatRequest.model_fields}
        chat = ChatRequest.parse(options | {"messages": messages, "json_schema": schema})
        greedy = given.temperature is None if given.do_sample is None else not given.do_sample
        if greedy:  # only now, so that a temperature which is out of range is still refused
            chat = chat.model_copy(update={"temperature": 0.0})
        return [bounded(chat, reasons=self.reasons)]

    def rename_error(self, error: InvalidRequest, index: int = 0) -> InvalidRequest:
        return error.at(*self._origins.get(error.path, error.path))

    def whole(self, replies: Replies) -> Body:
        [[reply]] = replies
        return {
            "generated_text": whole_text(self.chat, reply),
            "finish_reason": reply.finish_reason,
            "prompt_tokens": len(reply.prompt_token_ids),
            "completion_tokens": len(reply.token_ids),
            "confidence": json.dumps(by_pointer(reply.confidence)) if reply.confidence else "",
            "reasoning": reply.reasoning,
            "model": self.served.model_dump_json(),
        }


def _turns_of_prompts(system_prompt: str, prompt: str) -> tuple[list[dict[str, str]], Origins]:
    turns = [("system", "system_prompt", system_prompt)] if system_prompt else []
    turns.append(("user", "prompt", prompt))
    origins: Origins = {("messages", index, "content", 0): (name,) for index, (_, name, _) in enumerate(turns)}
    return [{"role": role, "content": text} for role, _, text in turns], origins | {("messages",): ("prompt",)}


def _with_images(messages: list[Message], origins: Origins, urls: list[str]) -> tuple[list[Message], Origins]:
    last = last_user_turn(messages)
    if last is None:
        raise InvalidRequest("image_urls", "`messages` has no user turn to show them in")
    content = ("messages", last, "content")
    moved: Origins = {(*content, index): ("image_urls", index) for index in range(len(urls))}
    for index in range(len(messages[last].content)):
        place = (*content, index)
        moved[(*content, len(urls) + index)] = origins.get(place, place)
    turn = messages[last].with_images([Part(type="file", url=url) for url in urls])
    return [*messages[:last], turn, *messages[last + 1 :]], origins | moved


def _image_urls(value: Any, max_depth: int) -> list[str]:
    if isinstance(value, str) and value.strip() and not value.lstrip().startswith(("[", "{", '"')):
        return [value.strip()]
    urls = _json_value(value, "image_urls", max_depth)
    if urls is None:
        return []
    urls = [urls] if isinstance(urls, str) else urls
    if not isinstance(urls, list) or not all(isinstance(url, str) and url.strip() for url in urls):
        raise InvalidRequest("image_urls", 'must be one URL, or a JSON array of URLs such as ["https://...", "..."]')
    return [url.strip() for url in urls]


def _json_value(value: Any, field: str, max_depth: int) -> Any:
    if isinstance(value, str):
        return parse_json(value, field, max_depth) if value.strip() else None  # forms send "" for a field left blank
    check_depth(value, field, max_depth)
    return value
