"""OpenAI's completions format: a prompt, as text or token ids, is continued as it stands."""

import codecs
import math
from collections.abc import Sequence
from copy import copy, deepcopy
from itertools import chain
from typing import Annotated, Any, Literal, cast

from pydantic import ConfigDict, Field, StrictInt
from typing_extensions import TypedDict

from mistral_serve.errors import InvalidRequest
from mistral_serve.protocols.base import Body, Event, Replies, WireFormat
from mistral_serve.protocols.chat import StreamOptions, Usage, finite, head, usage
from mistral_serve.protocols.misspellings import refuse_misspellings
from mistral_serve.protocols.unsupported import UNSUPPORTED, refuse_unsupported, without
from mistral_serve.schemas import Count, Delta, Integer, Logprob, Options, Reply, Text, TextRequest, explained, validate

DEFAULT_MAX_TOKENS = 16  # OpenAI's
MAX_HELD = 8_000_000  # the prompts' characters or ids, times `n`, times the scores that are reported for each

_UNSUPPORTED = {
    **without(UNSUPPORTED, "add_special_tokens", "echo"),
    **dict.fromkeys(("json_schema", "prompt_embeds", "suffix", "tools"), ()),
    "response_format": ({"type": "text"},),
    "verbosity": ("medium",),
}
_TokenIds = list[StrictInt]


class CompletionRequest(Options):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "The capital of France is"}]})

    prompt: Annotated[
        Text | _TokenIds | list[Text] | list[_TokenIds],
        explained("must be a text, a list of token ids, or a list of either"),
    ]
    max_tokens: Annotated[Integer, Field(ge=0)] | None = Field(default=None, description="16 if left out.")
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = Field(default=None, description="How many alternatives.")
    echo: bool = Field(default=False, description="Put the prompt, and its `logprobs`, before the answer.")
    add_special_tokens: bool = Field(default=True, description="Such as <s>, before a prompt that is text.")
    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else list(self.prompt)


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: str | None


class TextCompletion(TypedDict):
    id: str
    object: Literal["text_completion"]
    created: int
    model: str
    choices: list[TextChoice]
    usage: Usage | None


class Completions(WireFormat):
    """OpenAI's completions: a prompt is continued as it stands, with no chat format around it."""

    routes = {"/v1/completions": "completions"}
    takes, gives, may_stream = CompletionRequest, TextCompletion, True

    def parse(self, body: Body) -> list[TextRequest]:
        refuse_unsupported(body, _UNSUPPORTED)
        refuse_misspellings(body, CompletionRequest)
        given = validate(CompletionRequest, {**body, "logprobs": None} if body.get("logprobs") is False else body)
        _check_size(given, self.settings.max_parts)
        self._given, self.choices, self.stream = given, given.n, given.stream
        self._head = head("cmpl", "text_completion", self.model_name)
        self._texts = [_Choice(given, echo) for echo in map(_Echo, given.prompts) for _ in range(given.n)]

        fields = {name: getattr(given, name) for name in [*Options.model_fields, "echo", "add_special_tokens"]}
        fields |= {"logprobs": given.logprobs is not None, "top_logprobs": given.logprobs or 0}
        # The engine draws a token at least. And as a default counts as not asked for, it shrinks to fit the context.
        fields["max_tokens"] = DEFAULT_MAX_TOKENS if given.max_tokens is None else max(given.max_tokens, 1)
        asked = given.model_fields_set & fields.keys()
        return [TextRequest.model_construct(asked, prompt=prompt, **fields) for prompt in given.prompts]

    def rename_error(self, error: InvalidRequest, index: int = 0) -> InvalidRequest:
        return error.at("prompt", index) if error.path == ("prompt",) and len(self.requests) > 1 else error

    def whole(self, replies: Replies) -> dict[str, Any]:
        choices = [
            self._texts[index].go_on(index, reply.echo, reply.text, reply.logprobs or [], reply.finish_reason)
            for index, reply in enumerate(chain(*replies))
        ]
        return self._head | {"choices": choices, "usage": self._usage(*replies)}

    def of_delta(self, delta: Delta, choice: int) -> list[Event]:
        logprobs = [delta.logprob] if delta.logprob else []
        news = self._texts[choice].go_on(choice, delta.echo, delta.text, logprobs, delta.finish_reason)
        shows = news["text"] or logprobs or delta.finish_reason
        return [self._head | {"choices": [news], "usage": None}] if shows else []

    def closing(self, choices: Sequence[Reply]) -> list[Event]:
        counts = self._head | {"choices": [], "usage": self._usage(choices)}
        return [counts] if self._given.stream_options.include_usage else []

    def _usage(self, *prompts: Sequence[Reply]) -> Usage:
        counts = usage(*prompts)
        if self._given.max_tokens == 0:
            counts.update({"completion_tokens": 0, "total_tokens": counts["prompt_tokens"]})
        return counts


def _check_size(request: CompletionRequest, max_parts: int) -> None:
    if len(request.prompts) * request.n > max_parts:
        raise InvalidRequest("prompt", f"a request may ask for {max_parts:,} answers (max_parts)")
    scores = 1 + (request.logprobs or 0) if request.echo else 1
    if sum(map(len, request.prompts)) * request.n * scores > MAX_HELD:
        cause = f"the prompts' length, times `n` and the `logprobs` for each token, may be {MAX_HELD:,}"
        raise InvalidRequest("prompt", f"{cause}; split the request")
    if request.stream and len(request.prompts) > 1:
        raise InvalidRequest("prompt", "a stream takes one prompt; send a request for each, or leave `stream` out")


class _Scorer:
    """Keeps count of where in a text each token starts."""

    def __init__(self, offset: int = 0) -> None:
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, scores: TextLogprobs, token: Logprob, *, shown: bool) -> None:
        scored = not math.isnan(token.logprob)
        scores["tokens"].append(_spell(token.token))
        scores["token_logprobs"].append(finite(token) if scored else None)
        scores["top_logprobs"].append({_spell(o.token): finite(o) for o in (*token.top, token)} if scored else None)
        scores["text_offset"].append(max(self._offset, 0))
        if shown:
            self._offset += len(self._decoder.decode(token.token))


class _Echo:
    """A prompt as it goes before each of its choices. It is written once for all of them."""

    def __init__(self, prompt: str | list[int]) -> None:
        self._prompt = prompt
        self._written: tuple[str, TextLogprobs, _Scorer] | None = None

    def written(self, tokens: Sequence[Logprob]) -> tuple[str, TextLogprobs, _Scorer]:
        """Its text, its scores, and a scorer that goes on from its end. The choice may change the last two."""
        if self._written is None:
            spelt = b"".join(each.token for each in tokens).decode(errors="replace")
            text = self._prompt if isinstance(self._prompt, str) else spelt
            scores, scorer = _no_scores(), _Scorer(len(text) - len(spelt))  # what the tokenizer put first takes no room
            for token in tokens:
                scorer.add(scores, token, shown=True)
            self._written = text, scores, scorer
        text, scores, scorer = self._written
        return text, cast(TextLogprobs, {name: copy(values) for name, values in scores.items()}), deepcopy(scorer)


class _Choice:
    def __init__(self, request: CompletionRequest, echo: _Echo) -> None:
        self._request = request
        self._echo = echo
        self._scorer = _Scorer()

    def go_on(
        self, index: int, echo: Sequence[Logprob], text: str, logprobs: Sequence[Logprob], finish_reason: str | None
    ) -> TextChoice:
        if self._request.max_tokens == 0:
            text, logprobs, finish_reason = "", [], "length"
        prompt, scores = "", _no_scores()
        if echo:
            prompt, scores, self._scorer = self._echo.written(echo)
        for token in logprobs:
            self._scorer.add(scores, token, shown=not token.silent)
        reported = None if self._request.logprobs is None else scores
        return TextChoice(index=index, text=prompt + text, logprobs=reported, finish_reason=finish_reason)


def _no_scores() -> TextLogprobs:
    return TextLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])


def _spell(token: bytes) -> str:
    """Tokens are keys here, so two that are parts of characters must not both become U+FFFD."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
