"""Bodies as bytes: one JSON value, or a stream of them as server-sent events."""

import json
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

# ASCII only: some clients split a stream at U+2028 and U+0085 too, or read it as Latin-1.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def events(values: Iterable[Any]) -> bytes:
    return "".join(f"data: {_encode(value)}\n\n" for value in values).encode()


class EventStream:
    """Sends each batch of values in one write, and then `[DONE]`. Watching for a hang-up is left to `Endpoint`."""

    HEADERS = (
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
    )

    def __init__(self, batches: AsyncIterator[list[Any]]) -> None:
        self._batches = batches

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.HEADERS})
        async for batch in self._batches:
            if batch:
                await send({"type": "http.response.body", "body": events(batch), "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
