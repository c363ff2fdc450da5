"""What a client sends: a body, within the limits on its size, its pace and what it unpacks to, and then a hang-up."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

import anyio
from starlette.requests import ClientDisconnect, Request

from mistral_serve.errors import InvalidRequest, Overloaded
from mistral_serve.protocols.refusals import Refusal
from mistral_serve.schemas.json_text import parse_json
from mistral_serve.settings import Settings

T = TypeVar("T")


class Uploads:
    """The bodies that are still arriving. They share a room of `max_upload_bytes`, counted as the bytes come.

    When it is full, the key that holds the most loses its oldest upload. Refusing the newest would let a few stalled
    ones keep everyone out.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._room = max(settings.max_upload_bytes, settings.max_body_bytes)
        self._bodies: dict[anyio.CancelScope, bytearray] = {}  # oldest first
        self._owners: dict[anyio.CancelScope, object] = {}
        self._sizes = Counter[object]()  # by owner

    @property
    def size(self) -> int:
        return self._sizes.total()

    async def read(self, request: Request) -> bytearray:
        if request.headers.get("content-encoding", "").strip().lower() not in ("", "identity"):
            message = "body: it is compressed; send it as it is, with no Content-Encoding"
            raise Refusal(415, message, "body", headers={"Accept-Encoding": "identity"})
        self._check_size(int(request.headers.get("content-length", 0)))
        seconds = self._settings.body_seconds
        with anyio.move_on_after(seconds) as deadline, anyio.CancelScope() as upload:
            body = self._bodies[upload] = bytearray()
            self._owners[upload] = request.state.owner
            try:
                await self._receive(request.stream(), upload)
            finally:
                self._forget(upload)
        if deadline.cancelled_caught:
            raise _too_slow(f"it did not arrive within {seconds:g} seconds (body_seconds)")
        if upload.cancel_called:
            raise Overloaded(f"the limit of {self._room:,} bytes of uploads at once is reached (max_upload_bytes)")
        return body

    async def _receive(self, pieces: AsyncIterator[bytes], upload: anyio.CancelScope) -> None:
        body = self._bodies[upload]
        while (piece := await self._next_piece(pieces)) and not upload.cancel_called:
            self._check_size(len(body) + len(piece))  # a chunked body announces no length
            body += piece
            self._sizes[self._owners[upload]] += len(piece)
            while self.size > self._room:
                [(greediest, _)] = self._sizes.most_common(1)
                oldest = next(each for each in self._bodies if self._owners[each] == greediest)
                oldest.cancel()
                self._forget(oldest)

    async def _next_piece(self, pieces: AsyncIterator[bytes]) -> bytes:
        seconds = self._settings.body_stall_seconds
        with anyio.move_on_after(seconds):
            return await anext(pieces)
        raise _too_slow(f"nothing came for {seconds:g} seconds (body_stall_seconds)")

    def _forget(self, upload: anyio.CancelScope) -> None:
        if upload in self._bodies:
            self._sizes -= Counter({self._owners.pop(upload): len(self._bodies.pop(upload))})

    def _check_size(self, size: int) -> None:
        limit = self._settings.max_body_bytes
        if size > limit:
            message = f"body: it is larger than the limit of {limit:,} bytes (max_body_bytes)"
            raise Refusal(413, message, "body", "request_too_large")


def parse_body(text: bytearray, settings: Settings) -> dict[str, Any]:
    """As JSON, whatever its Content-Type says: `curl -d` calls it a form."""
    # Counted before parsing: 64 MiB of `[],` would unpack to over a gigabyte, and stop every other thread meanwhile.
    if sum(text.count(mark) for mark in b",[{") > settings.max_body_values:
        raise InvalidRequest(
            "body",
            f"it has more than {settings.max_body_values:,} commas and opening brackets (max_body_values); "
            "send a shorter prompt or fewer rows",
        )
    body = parse_json(text, "body", settings.max_json_depth)
    if not isinstance(body, dict):
        raise InvalidRequest("body", "must be a JSON object")
    return body


async def unless_hung_up(request: Request, work: Awaitable[T]) -> T:
    """Stops the work for a client that has sent its body and left. Starlette stops only a stream that has begun."""
    working, listening = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    listening.add_done_callback(lambda _: working.cancel())
    try:
        return await working
    except asyncio.CancelledError:
        if listening.done() and not listening.cancelled():  # a server that shuts down cancels both
            raise ClientDisconnect from None
        raise
    finally:
        listening.cancel()


def _too_slow(cause: str) -> Refusal:
    return Refusal(408, f"body: {cause}", "body", headers={"Connection": "close"})
