"""The life of a request that generates: its body arrives, it takes a place, and however it ends, all is freed."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from fastapi import Depends, Request

from mistral_serve.entrypoints.http.body import Uploads, parse_body
from mistral_serve.entrypoints.http.metrics import Metrics
from mistral_serve.errors import InvalidRequest, errors_renamed
from mistral_serve.generation import Generation
from mistral_serve.runtime.many import in_order
from mistral_serve.runtime.places import Reservation
from mistral_serve.runtime.workers import TEXT_WORKERS
from mistral_serve.schemas import ChatRequest, Delta, Reply
from mistral_serve.settings import Settings

if TYPE_CHECKING:
    from mistral_serve.llm import LLM

T = TypeVar("T")
ChoiceDelta = tuple[int, Delta]


@dataclass
class Service:
    """What all of a server's requests share."""

    llm: "LLM"
    metrics: Metrics
    uploads: Uploads
    started: int  # in seconds since 1970
    callers_gone: int = 0


class Stream:
    """The deltas of a request's choices. They wait here for a slow reader, who therefore holds no place."""

    def __init__(self, replies: "asyncio.Task[list[Reply]]", deltas: "asyncio.Queue[ChoiceDelta | None]") -> None:
        self.replies = replies  # raises if a choice failed
        self._deltas = deltas
        replies.add_done_callback(self._end)

    async def batches(self) -> AsyncIterator[list[ChoiceDelta]]:
        """All that has come since the last batch, so that it can go out in one write."""
        while True:
            batch = [await self._deltas.get()]
            while not self._deltas.empty():
                batch.append(self._deltas.get_nowait())
            yield [item for item in batch if item]
            if batch[-1] is None:
                return

    def _end(self, replies: "asyncio.Task[list[Reply]]") -> None:
        self._deltas.put_nowait(None)
        if not replies.cancelled():
            replies.exception()  # or asyncio would log it as unread, where the client has left


class Caller:
    """A route's way to the model, which counts what passes. It is used from the event loop only."""

    def __init__(self, service: Service, body: bytearray, reservation: Reservation) -> None:
        self.llm = service.llm
        self.tokens: Counter[str] = Counter()  # for the log
        self.first_token_at: float | None = None  # by `time.monotonic`
        self._metrics = service.metrics
        self._body = body
        self._reservation: Reservation | None = reservation
        self._identity = object()  # not `self`, which the engine's sequences would then keep alive
        self._running: set[Generation] = set()
        self._stream: Stream | None = None

    async def parse(self, read: Callable[[dict[str, Any], Settings], T]) -> T:
        """The body as `read` understands it. The bytes are let go."""
        body, self._body = self._body, bytearray()
        settings = self.llm.settings
        return await TEXT_WORKERS.run(len(body), lambda: read(parse_body(body, settings), settings))

    async def complete(self, request: ChatRequest, choices: int = 1) -> list[Reply]:
        began = time.monotonic()
        generations = await self._submit(request, choices)
        return await self._follow(generations, began, on_delta=lambda item: None)

    async def stream(self, request: ChatRequest, choices: int) -> Stream:
        """A bad request raises here, before any of the response is sent."""
        began = time.monotonic()
        generations = await self._submit(request, choices)
        deltas: asyncio.Queue[ChoiceDelta | None] = asyncio.Queue()
        self._stream = Stream(asyncio.create_task(self._follow(generations, began, deltas.put_nowait)), deltas)
        return self._stream

    async def complete_each(
        self, requests: Sequence[ChatRequest], rename: Callable[[int, InvalidRequest], InvalidRequest], choices: int = 1
    ) -> list[list[Reply]]:
        """Any number of requests go through a batch's worth of places, and at most half of those that are free."""

        async def complete_one(index: int) -> list[Reply]:
            with errors_renamed(partial(rename, index)):
                return await self.complete(requests[index], choices)

        at_once = min(self.llm.settings.max_batch_size, 1 + self.llm.free_places // 2)
        return await in_order(complete_one, range(len(requests)), max(at_once // choices, 1))

    def close(self) -> None:
        if self._stream:
            self._stream.replies.cancel()
        for generation in list(self._running):
            self._end(generation, "abort")

    async def _submit(self, request: ChatRequest, choices: int) -> list[Generation]:
        # A table's first row takes the reserved place. The others wait for theirs, since the table has been accepted.
        reservation, self._reservation = self._reservation, None
        generations = await self.llm.submit_choices(request, choices, reservation, self._identity)
        self._running.update(generations)
        self.tokens["prompt_tokens"] += generations[0].prompt_tokens
        return generations

    async def _follow(
        self, generations: list[Generation], began: float, on_delta: Callable[[ChoiceDelta], None]
    ) -> list[Reply]:
        async def follow(choice: int) -> Reply:
            generation = generations[choice]
            position = 0
            try:
                async for delta in generation:
                    self._metrics.count_token(generation, position, began)
                    self.tokens["completion_tokens"] += 1
                    self.first_token_at = self.first_token_at or generation.timings.tokens[0]
                    on_delta((choice, delta))
                    position += 1
                reply = generation.result()
            except Exception:
                self._end(generation, "error")
                raise
            self._end(generation, reply.finish_reason)
            self._metrics.count_reply(reply, began)
            return reply

        return await in_order(follow, range(len(generations)), len(generations))

    def _end(self, generation: Generation, reason: str) -> None:
        if generation in self._running:
            self._running.remove(generation)
            generation.cancel()
            self._metrics.count_ending(reason)


async def _service(request: Request) -> Service:
    return request.app.state.service


TheService = Annotated[Service, Depends(_service)]


async def _caller(request: Request, service: TheService) -> AsyncIterator[Caller]:
    """FastAPI resumes this once the response has been sent, or has failed."""
    service.llm.reserve().release()  # a full server says so before the upload, not after it
    body = await service.uploads.read(request)
    with service.llm.reserve() as reservation:  # only now, so that a slow upload takes no place from an answer
        caller = Caller(service, body, reservation)
        del body
        request.state.tokens = caller.tokens
        try:
            yield caller
        finally:
            request.state.first_token_at = caller.first_token_at
            caller.close()
            service.callers_gone += 1


TheCaller = Annotated[Caller, Depends(_caller)]
