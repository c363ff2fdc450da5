"""The life of a request that generates: it takes a place on arrival, and however it ends, all it held is freed."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from mistral_serve.entrypoints.http.body import read_body
from mistral_serve.entrypoints.http.metrics import Metrics
from mistral_serve.errors import Overloaded
from mistral_serve.generation import Generation
from mistral_serve.schemas import ChatRequest, Delta, Reply

if TYPE_CHECKING:
    from mistral_serve.llm import LLM

T = TypeVar("T")


class Places:
    """`LLM` counts what is in flight too, but only once it is parsed, when a body's memory is already spent."""

    def __init__(self, limit: int) -> None:
        self.limit = self.free = limit
        self.changes = 0

    def take(self, count: int) -> None:
        if count > self.free:
            raise Overloaded(f"the limit of {self.limit} requests in flight is reached")
        self.free -= count
        self.changes += 1


class Call:
    """A route's way to the model. It is used from the event loop only."""

    def __init__(self, llm: "LLM", places: Places, metrics: Metrics) -> None:
        self.llm, self.places, self._metrics = llm, places, metrics
        self.tokens: Counter[str] = Counter()  # for the log
        self._held = 0
        self._tasks: set[asyncio.Task[Any]] = set()
        self._running: set[Generation] = set()

    def hold(self, places: int) -> None:
        """Take or give back places, so as to hold this many. Raises `Overloaded` if there are not enough."""
        self.places.take(places - self._held)
        self._held = places

    def spawn(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """A task that ends with the call."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def complete(self, request: ChatRequest, choices: int = 1) -> list[Reply]:
        return await (await self._start(request, choices, lambda index, delta: None))

    async def stream(
        self, request: ChatRequest, choices: int
    ) -> tuple[AsyncIterator[list[tuple[int, Delta]]], "asyncio.Future[list[Reply]]"]:
        """Batches of (choice, delta), and the replies, which raise if a choice failed. A bad request raises here."""
        queue: asyncio.Queue[tuple[int, Delta] | None] = asyncio.Queue()
        replies = await self._start(request, choices, lambda index, delta: queue.put_nowait((index, delta)))

        def end(_: object) -> None:
            self.hold(0)  # now, and not when a slow reader has caught up
            queue.put_nowait(None)

        async def batches() -> AsyncIterator[list[tuple[int, Delta]]]:
            while True:
                batch = [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]
                yield [item for item in batch if item]
                if None in batch:
                    return

        replies.add_done_callback(end)
        return batches(), replies

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for generation in list(self._running):
            self._end(generation, "abort")
        self.hold(0)

    async def _start(
        self, request: ChatRequest, choices: int, on_delta: Callable[[int, Delta], None]
    ) -> "asyncio.Future[list[Reply]]":
        began = time.monotonic()
        generations = await self.llm._submit_async(request, choices)
        self._running.update(generations)
        self.tokens["prompt_tokens"] += generations[0]._sequence.prompt_length

        async def follow(index: int, generation: Generation) -> Reply:
            position = 0
            try:
                async for delta in generation:
                    self._metrics.count_token(generation, position, began)
                    self.tokens["completion_tokens"] += 1
                    on_delta(index, delta)
                    position += 1
                reply = generation.result()
            except Exception:
                self._end(generation, "error")
                raise
            self._end(generation, reply.finish_reason)
            self._metrics.count_reply(reply, began)
            return reply

        return gather(*(self.spawn(follow(index, generation)) for index, generation in enumerate(generations)))

    def _end(self, generation: Generation, reason: str) -> None:
        if generation in self._running:
            self._running.remove(generation)
            generation.cancel()
            self._metrics.count_ending(reason)


def gather(*tasks: "asyncio.Task[T]") -> "asyncio.Future[list[T]]":
    """`asyncio.gather`, without its complaint in the log when a client leaves before anyone has read the outcome."""
    future = asyncio.gather(*tasks)
    future.add_done_callback(lambda _: future.cancelled() or future.exception())
    return future


Route = Callable[[Call, dict[str, Any]], Awaitable[ASGIApp]]


class Endpoint:
    """Runs a route as an ASGI app, until it has answered or its client has hung up."""

    def __init__(self, route: Route, llm: "LLM", places: Places, metrics: Metrics) -> None:
        self._route, self._llm, self._places, self._metrics = route, llm, places, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, call = Request(scope, receive), Call(self._llm, self._places, self._metrics)
        request.state.tokens = call.tokens

        async def answer(body: dict[str, Any]) -> None:
            response = await self._route(call, body)
            await response(scope, receive, send)

        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        try:
            call.hold(1)
            answering = call.spawn(answer(await read_body(request, self._llm.settings)))
            await asyncio.wait([answering, call.spawn(hang_up())], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                raise ClientDisconnect
            answering.result()
        finally:
            call.close()
