"""A response's bytes. FastAPI's EventSourceResponse would send its 200 before a request could be refused."""

import json
from collections.abc import Iterable
from typing import Any

from fastapi.sse import format_sse_event

from mistral_serve.protocols.base import Event

HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or nginx holds the stream back
DONE = format_sse_event(data_str="[DONE]")

# ASCII only: some clients split a stream at U+2028 and U+0085 too, or read it as Latin-1.
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False, ensure_ascii=False).encode


def in_pieces(body: Any) -> bytes:
    """JSON, written a choice at a time, since no other thread runs during one call of the encoder."""

    def written(value: Any) -> str:
        return f"[{','.join(map(_compact, value))}]" if isinstance(value, list) else _compact(value)

    if not isinstance(body, dict):
        return written(body).encode()
    return ("{" + ",".join(f"{_compact(name)}:{written(value)}" for name, value in body.items()) + "}").encode()


def events(values: Iterable[Event]) -> bytes:
    return b"".join(format_sse_event(data_str=encode(value), event=value.get("type")) for value in values)
