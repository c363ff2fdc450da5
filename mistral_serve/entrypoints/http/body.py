"""Reading a request's JSON body, within the limits on its size, its pace and what it unpacks to."""

import asyncio
from typing import Any

from starlette.requests import Request

from mistral_serve.entrypoints.http.refusals import Refusal
from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas import parse_json
from mistral_serve.settings import Settings


async def read_body(request: Request, settings: Settings) -> dict[str, Any]:
    """Whatever its Content-Type says: `curl -d` calls it a form."""
    _check_size(int(request.headers.get("content-length", 0)), settings)
    body, pieces = bytearray(), request.stream()
    try:
        while piece := await asyncio.wait_for(anext(pieces), settings.body_stall_seconds):
            _check_size(len(body) + len(piece), settings)  # a chunked body announces no length
            body += piece
    except asyncio.TimeoutError:
        message = f"body: nothing came for {settings.body_stall_seconds:g} seconds (body_stall_seconds)"
        raise Refusal(408, message, "body", headers={"Connection": "close"}) from None
    return await asyncio.to_thread(_parse, bytes(body), settings)


def _check_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        message = f"body: it is larger than the limit of {settings.max_body_bytes:,} bytes (max_body_bytes)"
        raise Refusal(413, message, "body", "request_too_large")


def _parse(text: bytes, settings: Settings) -> dict[str, Any]:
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
