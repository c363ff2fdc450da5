"""The life of a request that generates: its body arrives, it takes a place, and however it ends, all is freed."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse

from mistral_serve.entrypoints.http.body import Uploads, parse_body
from mistral_serve.entrypoints.http.costs import Scores, check_shared_options
from mistral_serve.entrypoints.http.keys import Owner
from mistral_serve.entrypoints.http.memory import keep_only_the_files
from mistral_serve.entrypoints.http.metrics import Metrics
from mistral_serve.entrypoints.http.responses import DONE, HEADERS, events, in_pieces
from mistral_serve.errors import MistralServeError, errors_renamed
from mistral_serve.generation import Generation
from mistral_serve.llm import LLM
from mistral_serve.protocols.base import Replies, WireFormat
from mistral_serve.runtime.many import in_order
from mistral_serve.runtime.places import Reservation
from mistral_serve.runtime.workers import TEXT_WORKERS
from mistral_serve.schemas import Delta, Reply


@dataclass
class Service:
    """What all of a server's requests share."""

    llm: LLM
    metrics: Metrics
    uploads: Uploads
    callers_gone: int = 0


class Caller:
    """A route's way to the model, which counts what passes. It is used from the event loop only."""

    def __init__(self, service: Service, body: bytearray, reservation: Reservation, notes: dict[str, Any]) -> None:
        self._notes = notes  # for the log
        self._owner: Owner | None = notes["owner"]
        self._tokens = notes["tokens"] = Counter[str]()
        self._llm, self._metrics = service.llm, service.metrics
        self._body = body
        self._reservation: Reservation | None = reservation
        self._identity = object()  # not `self`, which the engine's sequences would then keep alive
        self._scores = Scores()
        self._running: set[Generation] = set()
        self._streaming: asyncio.Task[list[Reply]] | None = None
        # A stream's deltas, by choice, and None at its end. They wait here for a slow reader, who thus holds no place.
        self._deltas: asyncio.Queue[tuple[Delta, int] | None] = asyncio.Queue()

    async def answer(self, wire: type[WireFormat]) -> Response:
        """A bad request raises here, before any of the response is sent."""
        call = await TEXT_WORKERS.run(len(self._body), self._read, wire)
        if not call.stream:
            body = await call.answer(self._llm, partial(self._generate, call))
            written = await _write(self._scores.total, in_pieces, body)
            return Response(written, media_type="application/json")
        with errors_renamed(call.rename_error):
            self._streaming = asyncio.create_task(self._follow(time.monotonic(), await self._submit(call, 0)))
        self._streaming.add_done_callback(self._end_stream)
        return StreamingResponse(self._events(call, self._streaming), headers=HEADERS, media_type="text/event-stream")

    def close(self) -> None:
        if self._streaming:
            self._streaming.cancel()
        for generation in list(self._running):
            self._end(generation, "abort")

    def _read(self, wire: type[WireFormat]) -> WireFormat:
        body, self._body = self._body, bytearray()  # so that the bytes are let go
        call = wire.read(parse_body(body, self._llm.settings), self._llm)
        keep_only_the_files(body, call.requests, self._llm.settings)
        check_shared_options(call.requests, self._llm.settings)
        if self._owner:  # here, so that no format can forget it
            call.requests = [self._owner.apart(request) for request in call.requests]
        return call

    async def _generate(self, call: WireFormat) -> Replies:
        """Any number of requests go through a batch's worth of places, and at most half of those that are free."""

        async def complete(index: int) -> list[Reply]:
            with errors_renamed(partial(call.rename_error, index=index)):
                return await self._follow(time.monotonic(), await self._submit(call, index))

        at_once = min(self._llm.settings.max_batch_size, 1 + self._llm.free_places_for(self._owner) // 2)
        return await in_order(complete, range(len(call.requests)), max(at_once // call.choices, 1))

    async def _events(self, call: WireFormat, replies: "asyncio.Task[list[Reply]]") -> AsyncIterator[bytes]:
        yield events(call.opening())
        written = 0  # of the scores
        while True:
            # All that has come since the last write goes out in one.
            batch = [await self._deltas.get(), *(self._deltas.get_nowait() for _ in range(self._deltas.qsize()))]
            scores, written = self._scores.total - written, self._scores.total
            yield await _write(scores, events, (event for item in batch if item for event in call.of_delta(*item)))
            if batch[-1] is None:
                break
        try:
            with errors_renamed(call.rename_error):  # a grammar can fail part-way
                choices = await replies
        except MistralServeError as error:
            yield events(call.failing(str(error)))
            raise  # for the log, and for the error event on which clients raise
        closing = await _write(self._scores.generated, lambda: events(call.closing(choices)))
        yield closing + (DONE if call.ends_with_done else b"")

    async def _submit(self, call: WireFormat, index: int) -> list[Generation]:
        # A table's first row takes the reserved place. The others wait for theirs, since the table has been accepted.
        reservation, self._reservation = self._reservation, None
        request = call.requests[index]
        generations = await self._llm.submit_choices(request, call.choices, reservation, self._identity, self._owner)
        self._running.update(generations)
        self._tokens["prompt_tokens"] += generations[0].prompt_tokens
        return generations

    async def _follow(self, began: float, generations: list[Generation]) -> list[Reply]:
        async def follow(choice: int) -> Reply:
            generation = generations[choice]
            position = 0
            try:
                async for delta in generation:
                    self._metrics.count_token(generation, position, began, self._owner)
                    self._tokens["completion_tokens"] += 1
                    self._scores.add(delta)
                    self._notes.setdefault("first_token_at", generation.timings.tokens[0])
                    if self._streaming:
                        self._deltas.put_nowait((delta, choice))
                    position += 1
                reply = generation.result()
            except Exception:
                self._end(generation, "error")
                raise
            self._end(generation, reply.finish_reason)
            self._metrics.count_reply(reply, began)
            return reply

        return await in_order(follow, range(len(generations)), len(generations))

    def _end_stream(self, replies: "asyncio.Task[list[Reply]]") -> None:
        self._deltas.put_nowait(None)
        if not replies.cancelled():
            replies.exception()  # or asyncio would log it as unread, where the client has left

    def _end(self, generation: Generation, reason: str) -> None:
        if generation in self._running:
            self._running.remove(generation)
            generation.cancel()
            self._metrics.count_ending(reason)


async def _write(scores: int, write: Callable[..., bytes], *arguments: Any) -> bytes:
    """Text is quick to write. Many scores would hold up every stream, so those go to a worker."""
    return await TEXT_WORKERS.run(100 * scores, write, *arguments) if scores > 1000 else write(*arguments)


async def _caller(request: Request) -> AsyncIterator[Caller]:
    """FastAPI resumes this once the response has been sent, or has failed."""
    service: Service = request.app.state.service
    owner: Owner | None = request.state.owner
    service.llm.reserve(owner).release()  # a full server says so before the upload, not after it
    body = await service.uploads.read(request)
    with service.llm.reserve(owner) as reservation:  # only now, so that a slow upload takes no place from an answer
        caller = Caller(service, body, reservation, request.scope["state"])
        del body
        try:
            yield caller
        finally:
            caller.close()
            service.callers_gone += 1


TheCaller = Annotated[Caller, Depends(_caller)]
