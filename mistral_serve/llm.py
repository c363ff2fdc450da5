"""The one door to the engine: a request goes in, and a handle that yields deltas comes out.

docs/python.md lists the methods that users may rely on. The others serve our own entry points.
"""

import time
from collections.abc import Hashable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mistral_serve.admission import Admission
from mistral_serve.chat import Codec
from mistral_serve.chat.check import require_fit_for_chat
from mistral_serve.engine.constraints import Grammars
from mistral_serve.engine.loading import load
from mistral_serve.errors import InvalidRequest, MistralServeError, Overloaded
from mistral_serve.generation import Generation
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.runtime.many import in_order
from mistral_serve.runtime.places import Places, Reservation
from mistral_serve.schemas import ChatRequest, Reply
from mistral_serve.settings import Settings

if TYPE_CHECKING:
    from mistral_serve.engine.thread import Stats


class LLM:
    """A loaded model. Its methods are safe to call from many threads and event loops, and the calls share batches."""

    def __init__(self, settings: Settings | None = None) -> None:
        if not isinstance(settings, Settings | None):
            raise TypeError('LLM takes settings, such as LLM(Settings(model="demo"))')
        self.settings = settings or Settings.parse({})
        self.model_name, self.fingerprint, self._codec, self._engine = load(self.settings, self._open_codec)
        self.context_length = self._engine.context_length
        self.longest_side = self._codec.longest_side
        self.loaded_at = int(time.time())
        self._grammars = Grammars(self._codec.vocabulary, self._engine.vocabulary_size)
        self._admission = Admission(self.settings, self._codec, self._grammars, self.context_length)
        self._places = Places(self.settings.max_in_flight)

    def chat(self, messages: Iterable[Any], **options: Any) -> Reply:
        """Answer a conversation. The options are the fields of `ChatRequest`."""
        return self.stream(messages, **options).result()

    def stream(self, messages: Iterable[Any], **options: Any) -> Generation:
        """Like `chat`, but returns the deltas as they are made."""
        return self.submit(ChatRequest.parse({"messages": messages, **options}, max_parts=self.settings.max_parts))

    def submit(self, request: ChatRequest) -> Generation:
        """Check a request and queue it. Past `max_in_flight` requests, this waits for a place."""
        return wait_for(self.submit_async(request))

    async def submit_async(self, request: ChatRequest) -> Generation:
        """Like `submit`, for an event loop. Cancelling it stops the request wherever it is."""
        [generation] = await self.submit_choices(request, 1)
        return generation

    def map(self, requests: Iterable[ChatRequest]) -> list[Reply | MistralServeError]:
        """Answer requests together, and return the replies in order. One that fails gives its error in its place."""
        caller = object()

        async def outcome(request: ChatRequest) -> Reply | MistralServeError:
            try:
                [generation] = await self.submit_choices(request, 1, caller=caller)
                return await generation.result_async()
            except MistralServeError as error:
                return error

        return wait_for(in_order(outcome, list(requests), self.window))

    def close(self) -> None:
        """Fail the unfinished requests, end the engine's thread and free its memory. Safe to call twice."""
        self._engine.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def window(self) -> int:
        """How many requests keep the engine busy: one batch runs, and the next waits to fill each gap at once."""
        return 2 * self.settings.max_batch_size

    @property
    def reasons(self) -> bool:
        """Whether this is a reasoning model, which a system prompt of the caller's own may keep from thinking."""
        return self._codec.reasons

    @property
    def sees(self) -> bool:
        return self._codec.longest_side > 0

    @property
    def free_places(self) -> int:
        return self._places.free

    def free_places_for(self, team: Hashable) -> int:
        return self._places.free_for(team)

    def reserve(self, team: Hashable = None) -> Reservation:
        """A place for a request that is still to be parsed. With none free, this raises `Overloaded`."""
        if not self._places.try_take(1, team):
            raise self._overloaded()
        return Reservation(self._places, 1, team)

    async def submit_choices(
        self,
        request: ChatRequest,
        count: int,
        reservation: Reservation | None = None,
        caller: object = None,
        team: Hashable = None,
    ) -> list[Generation]:
        """Queue `count` answers to one request. They take a place each, up to half of all, until they end.

        A caller with a reservation never waits for more places, and gets `Overloaded` instead. Requests with the same
        `caller`, a plain `object()`, get one caller's share of the batch between them. Callers with the same `team`
        get one team's share, of the places too.
        """
        if not isinstance(request, ChatRequest):
            raise TypeError(f"a request must be a ChatRequest, not {type(request).__name__}")
        limit = self.settings.max_in_flight
        if count > limit:
            raise InvalidRequest("n", f"at most {limit} answers can be in flight (max_in_flight)")
        places = min(count, (limit + 1) // 2)  # one request always leaves places for others
        if reservation is None:
            await self._places.take(places, team)
            reservation = Reservation(self._places, places, team)
        elif not reservation.try_grow_to(places):
            raise self._overloaded()

        with reservation:
            choices = await self._admission.admit(request, count)
            caller = caller or object()
            generations = []
            for choice, (sequence, reader) in enumerate(choices):
                held = 1 if choice >= count - places else 0  # the last choices hold the places, since they run last
                sequence.caller, sequence.team = caller, team
                on_end = partial(self._places.give_back, held, team)
                generations.append(Generation(sequence, reader, self._codec.vocabulary, on_end))
                self._engine.add(sequence)
                reservation.count -= held  # which the generation gives back
            return generations

    async def tokenize(self, request: ChatRequest) -> list[int]:
        """The prompt that a request would get, even if it is too long to answer."""
        return await self._admission.tokenize(request)

    def stats(self) -> "Stats":
        return self._engine.stats()

    def warm_up(self) -> None:
        """Do now what the first schema or tool would, since that pauses every stream. A server calls this."""
        self._grammars.load_tables()

    def _open_codec(self, folder: Path, name: str) -> Codec:
        require_fit_for_chat(folder, name)
        return Codec(folder, self.settings)

    def _overloaded(self) -> Overloaded:
        return Overloaded(f"the limit of {self.settings.max_in_flight} requests in flight is reached (max_in_flight)")
