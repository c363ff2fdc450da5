"""Server-sent events. FastAPI's EventSourceResponse would send its 200 before a request could be refused."""

import json
from collections.abc import Iterable

from fastapi.sse import format_sse_event

from mistral_serve.protocols.base import Event

HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx holds the stream back
DONE = format_sse_event(data_str="[DONE]")

# ASCII only: some clients split a stream at U+2028 and U+0085 too, or read it as Latin-1.
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def events(values: Iterable[Event]) -> bytes:
    return b"".join(format_sse_event(data_str=encode(value), event=value.get("type")) for value in values)
