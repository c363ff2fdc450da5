"""Between the flat fields of app.py's RequestObjects and ResponseObjects, and our request and reply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict

from mistral_serve.entrypoints.formats.answer_bounds import TOKENS_WITH_THINKING, with_default_bound
from mistral_serve.errors import FieldPath, InvalidRequest
from mistral_serve.json_text import check_depth, parse_json
from mistral_serve.schemas import (
    ChatRequest,
    Integer,
    Lenient,
    Message,
    Number,
    Part,
    Reply,
    Text,
    last_user_turn,
    validate,
)

if TYPE_CHECKING:
    from mistral_serve.settings import Settings

# For a place in a ChatRequest, the field that the caller sent it in.
Origins = dict[FieldPath, FieldPath]


class FlatFields(Lenient):
    """RequestObjects where there is no app.py and no SDK. A test keeps the two alike."""

    model_config = ConfigDict(extra="forbid")

    prompt: Text = "Give me 5 non-formal ways to say 'See you later' in French."
    system_prompt: Text = "You are a conversational agent that always answers straight to the point."
    # These three are JSON text on the wire, which has no nested values. A caller in Python may pass the value itself.
    image_urls: Any = None
    messages: Any = None
    json_schema: Any = None
    max_tokens: Integer = 100
    do_sample: bool = False
    temperature: Number = 0.7
    top_p: Number = 0.1
    top_k: Integer = 40
    repetition_penalty: Number = 1.18
    seed: Integer | None = None
    think: bool = True


DEFAULTS = FlatFields()


@dataclass(frozen=True)
class FlatRequest:
    chat: ChatRequest
    origins: Origins

    def rename_error(self, error: InvalidRequest) -> InvalidRequest:
        """An error that `LLM` raised for `chat`, under the name of what the caller sent."""
        return error.at(*self.origins.get(error.path, error.path))


def read_request(fields: Mapping[str, Any], settings: "Settings", *, reasons: bool = False) -> FlatRequest:
    """A field that is missing or None takes the tutorial's default, unless that would stop a model that `reasons`."""
    given = validate(FlatFields, fields)
    thinks = reasons and given.think
    if thinks and given.system_prompt == DEFAULTS.system_prompt:
        # The checkpoint's own system prompt is what makes it think, and is used only where there is no other.
        given = given.model_copy(update={"system_prompt": ""})
    max_depth = settings.max_json_depth
    turns = _json_value(given.messages, "messages", max_depth)
    origins: Origins = {}
    if turns is None:
        turns, origins = _turns_of_prompts(given)
    messages = ChatRequest.parse({"messages": turns}, max_parts=settings.max_parts).messages

    urls = _image_urls(given.image_urls, max_depth)
    if len(urls) > settings.max_images:  # here, because each costs far more to add than to send
        cause = f"there are {len(urls):,} images, and the limit is {settings.max_images} (max_images)"
        raise InvalidRequest(("image_urls", settings.max_images), cause)
    if urls:
        messages, origins = _with_images(messages, origins, urls)

    schema = _json_value(given.json_schema, "json_schema", max_depth)
    options = given.model_dump(
        include={"max_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed", "think"}
    )
    chat = ChatRequest.parse({"messages": messages, "json_schema": schema, **options})
    if thinks and "max_tokens" not in given.model_fields_set:
        chat = with_default_bound(chat, TOKENS_WITH_THINKING)
    elif given.max_tokens == DEFAULTS.max_tokens:  # by its value, since the platform may have filled it in
        chat = with_default_bound(chat, given.max_tokens)
    if not given.do_sample:
        chat = chat.model_copy(update={"temperature": 0.0})
    return FlatRequest(chat, origins)


def write_reply(reply: Reply) -> dict[str, Any]:
    return {
        "generated_text": reply.text,
        "finish_reason": reply.finish_reason,
        "prompt_tokens": len(reply.prompt_token_ids),
        "completion_tokens": len(reply.token_ids),
    }


def _turns_of_prompts(given: FlatFields) -> tuple[list[dict[str, str]], Origins]:
    sources = [("system", "system_prompt")] if given.system_prompt else []
    sources.append(("user", "prompt"))
    turns = []
    origins: Origins = {("messages",): ("prompt",)}
    for index, (role, name) in enumerate(sources):
        turns.append({"role": role, "content": getattr(given, name)})
        origins["messages", index, "content", 0] = (name,)
    return turns, origins


def _with_images(messages: list[Message], origins: Origins, urls: list[str]) -> tuple[list[Message], Origins]:
    last = last_user_turn(messages)
    if last is None:
        raise InvalidRequest("image_urls", "`messages` has no user turn to show them in")
    content = ("messages", last, "content")
    moved: Origins = {(*content, index): ("image_urls", index) for index in range(len(urls))}
    for index in range(len(messages[last].content)):
        place = (*content, index)
        moved[(*content, len(urls) + index)] = origins.get(place, place)
    turn = messages[last].with_images([Part(type="image", url=url) for url in urls])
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
