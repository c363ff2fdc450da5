"""From a request to what the engine takes: fetch, encode, compile, and prove that the pictures can be decoded.

Each step is awaited. So a request that waits holds no thread, and one whose caller has left goes no further.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from mistral_serve.chat import Codec, ReplyReader, ReplyRules
from mistral_serve.chat.dates.meanings import orders_in
from mistral_serve.chat.dates.places import DatePlaces
from mistral_serve.chat.dates.reader import ReplyDates
from mistral_serve.chat.framing import begun_reply
from mistral_serve.chat.grammar.lark import date_places
from mistral_serve.chat.grammar.trial import SAFE_COMPLEXITY
from mistral_serve.documents.limits import blaming
from mistral_serve.documents.reading import Documents, read_documents
from mistral_serve.engine.constraints import Constraint, Grammars
from mistral_serve.engine.sequence import PromptWork, Sampling, Sequence
from mistral_serve.errors import InvalidRequest, too_long
from mistral_serve.runtime.shared_jobs import SharedJobs
from mistral_serve.runtime.workers import TEXT_WORKERS, Workers
from mistral_serve.schemas import ChatRequest, TextRequest, check_parts
from mistral_serve.schemas.tokens import Prompt
from mistral_serve.settings import Settings

CACHED_GRAMMARS = 64
MAX_COPIED = 8_000_000  # a prompt's tokens and its schemas' characters, times the choices, which each hold a copy


class _Compiled(NamedTuple):
    constraint: Constraint
    dates: DatePlaces | None


class Admission:
    def __init__(self, settings: Settings, codec: Codec, grammars: Grammars, context_length: int) -> None:
        self._settings = settings
        self._codec = codec
        self._grammars = grammars
        self._context_length = context_length
        self._loader = Workers("image-processor", {math.inf: 1})
        self._compilers = Workers("grammars", {SAFE_COMPLEXITY: settings.max_compiles, math.inf: settings.max_compiles})
        self._compiled: SharedJobs[_Compiled | InvalidRequest] = SharedJobs(CACHED_GRAMMARS)

    async def admit(self, request: ChatRequest, choices: int) -> list[tuple[Sequence, ReplyReader]]:
        """Every mistake in a request shows here, so none is found after its stream has begun."""
        documents = await self._fetch(request)
        prompt, rules = await TEXT_WORKERS.run(_text_size(request, documents), self._encode, request, documents)
        max_tokens = self._max_tokens(request, prompt)
        copied = _check_copies(choices, prompt, rules)
        grammar = await self._grammar(rules) if rules else None
        dates: list[ReplyDates | None] = [None] * choices
        if rules and grammar and grammar.dates:
            size = _text_size(request, documents) + choices * len(begun_reply(request))
            dates = await TEXT_WORKERS.run(size, _date_readers, request, documents, grammar.dates, choices)
            if not any(dates):
                grammar = await self._grammar(replace(rules, printed_dates=False))
        if prompt.images:
            await self._check_pictures(documents)
        size = copied + len(request.logit_bias) + 100 * choices * len(request.tools)
        return await TEXT_WORKERS.run(size, self._choices, request, prompt, max_tokens, grammar, dates)

    async def tokenize(self, request: ChatRequest) -> list[int]:
        documents = await self._fetch(request)
        size = _text_size(request, documents)
        prompt = await TEXT_WORKERS.run(size, self._codec.tokenize, request, documents, self._context_length)
        return prompt.token_ids

    async def _fetch(self, request: ChatRequest) -> Documents:
        check_parts(request, self._settings.max_parts)
        return await read_documents(request, self._settings, self._codec.longest_side)

    def _encode(self, request: ChatRequest, documents: Documents) -> tuple[Prompt, ReplyRules | None]:
        self._check_token_ids("logit_bias", request.logit_bias)
        if isinstance(request, TextRequest) and isinstance(request.prompt, list):
            self._check_token_ids("prompt", request.prompt)
        if request.confidence and (request.json_schema is None or begun_reply(request)):
            raise InvalidRequest("confidence", "it needs a JSON Schema, and an answer that the model writes whole")
        rules = self._codec.reply_rules(request)
        return self._codec.encode(request, documents, self._context_length), rules

    def _check_token_ids(self, field: str, token_ids: Iterable[int]) -> None:
        size = self._grammars.size
        if not all(0 <= token_id < size for token_id in token_ids):
            raise InvalidRequest(field, f"this model's token ids run from 0 to {size - 1}")

    def _max_tokens(self, request: ChatRequest, prompt: Prompt) -> int:
        room = self._context_length - len(prompt.token_ids)
        wanted = request.max_tokens or room
        # A wire format's own default shrinks to fit instead: the caller never asked for it.
        if wanted > room and "max_tokens" in request.model_fields_set:
            cause = f"the prompt takes {len(prompt.token_ids):,}, which leaves {room:,}; ask for fewer"
            raise too_long("max_tokens", self._context_length, cause)
        return min(wanted, room)

    async def _check_pictures(self, documents: Documents) -> None:
        await self._loader.run(0, self._codec.prepare_for_images)
        for document in dict.fromkeys(documents.values()):  # once each, however often the request has it
            with blaming(next(field for field in documents if documents[field] is document)):
                await document.check()

    async def _grammar(self, rules: ReplyRules) -> _Compiled:
        compiled = await self._compiled.result(
            rules, lambda: self._compilers.submit(rules.complexity, self._compile, rules)
        )
        if isinstance(compiled, InvalidRequest):
            raise compiled.at(*compiled.path)  # anew, or every caller would add to one traceback
        return compiled

    def _choices(
        self,
        request: ChatRequest,
        prompt: Prompt,
        max_tokens: int,
        grammar: _Compiled | None,
        dates: list[ReplyDates | None],
    ) -> list[tuple[Sequence, ReplyReader]]:
        """One for each of `dates`. All that they can share is made once."""
        prompt, shared = prompt.salted(request.cache_salt), PromptWork()
        sampling = Sampling.of(request, self._codec.banned_ids(request))
        runs_on = request.ignore_eos and not grammar  # once a grammar is complete, it allows only a stop token
        stop_ids = frozenset() if runs_on else self._codec.vocabulary.stop_ids
        constraints = self._copies(grammar.constraint, request, len(dates)) if grammar else [None] * len(dates)
        sequences = [
            Sequence(prompt, sampling.for_choice(choice), max_tokens, stop_ids, constraint, shared=shared)
            for choice, constraint in enumerate(constraints)
        ]
        return [(sequence, self._codec.reader(request, own)) for sequence, own in zip(sequences, dates, strict=True)]

    def _copies(self, compiled: Constraint, request: ChatRequest, choices: int) -> list[Constraint | None]:
        constraint = compiled.copy()
        if not constraint.begin_with(self._codec.vocabulary.encode(begun_reply(request))):
            last = ("messages", len(request.messages) - 1, "content")
            raise InvalidRequest(
                last, "it cannot be continued, as no reply that fits the schema or the tools starts so"
            )
        return [constraint, *(constraint.copy() for _ in range(choices - 1))]

    def _compile(self, rules: ReplyRules) -> _Compiled | InvalidRequest:
        """A refusal is returned, so that it is kept too. It can take as long to find as a grammar."""
        try:
            return _Compiled(self._grammars.compile(self._codec.grammar(rules)), date_places(rules))
        except InvalidRequest as refusal:
            return refusal.at(*refusal.path)


def _date_readers(
    request: ChatRequest, documents: Documents, places: DatePlaces, count: int
) -> list[ReplyDates | None]:
    """One for each choice, or None for each if the reply has been begun in a way that only ISO dates can follow."""
    texts = ["\n".join(part.text for part in message.content) for message in request.messages]
    texts += ["\n".join(page.text for page in document.pages.values()) for document in documents.values()]
    orders = orders_in(texts)
    readers = [ReplyDates(places, orders, begun_reply(request)) for _ in range(count)]
    return [reader if reader.can_continue else None for reader in readers]


def _check_copies(choices: int, prompt: Prompt, rules: ReplyRules | None) -> int:
    each = len(prompt.token_ids) + (rules.characters if rules else 0)
    if choices * each > MAX_COPIED:
        cause = f"the prompt's tokens and the schemas' characters, times `n`, may be {MAX_COPIED:,}"
        raise InvalidRequest("n", f"{cause}; ask for at most {MAX_COPIED // each:,} at a time")
    return choices * each


def _text_size(request: ChatRequest, documents: Documents) -> int:
    """Roughly the work of encoding a request, in characters. It runs in the event loop, so it stops counting early."""
    per_value, enough = 100, 3_000_000
    values: list[Any] = [request.json_schema]
    values += [page.text for document in documents.values() for page in document.pages.values()]
    if isinstance(request, TextRequest):
        values.append(request.prompt)
    for tool in request.tools:
        values += [tool.description, tool.parameters]
    for message in request.messages:
        values += [part.text for part in message.content]
        values += [call.arguments for call in message.tool_calls]

    size = per_value * len(request.messages) + len(request.logit_bias)
    while values and size <= enough:
        value = values.pop()
        if isinstance(value, str):
            size += len(value)
        elif isinstance(value, dict | list):
            size += per_value * len(value)
            values += value.values() if isinstance(value, dict) else value
    return size
