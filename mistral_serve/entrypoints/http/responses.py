"""Bodies as bytes: one JSON value, or a stream of them as server-sent events."""

import json
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from starlette.responses import Response, StreamingResponse

# ASCII only: some clients split a stream at U+2028 and U+0085 too, or read it as Latin-1.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_encode(body), status, headers, "application/json")


def events(values: Iterable[Any]) -> bytes:
    return "".join(f"data: {_encode(value)}\n\n" for value in values).encode()


def named_events(values: Iterable[Any]) -> bytes:
    return "".join(f"event: {value['type']}\ndata: {_encode(value)}\n\n" for value in values).encode()


def event_stream(batches: AsyncIterator[list[Any]], named: bool = False) -> Response:
    """Sends each batch of values in one write. Events that have no names end with `[DONE]`."""

    async def content() -> AsyncIterator[bytes]:
        async for batch in batches:
            if batch:
                yield named_events(batch) if named else events(batch)
        if not named:
            yield b"data: [DONE]\n\n"

    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx holds the stream back
    return StreamingResponse(content(), headers=headers, media_type="text/event-stream")
