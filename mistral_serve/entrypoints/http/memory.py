"""The server's own memory. glibc keeps what each thread has freed, so after a burst it would stay at its peak size."""

import asyncio
import contextlib
import gc
from collections.abc import AsyncIterator, Sequence

from fastapi import FastAPI

from mistral_serve.documents.fetch import decode_in_place
from mistral_serve.runtime.host import return_freed_memory
from mistral_serve.schemas import ChatRequest
from mistral_serve.settings import Settings

QUIET_SECONDS = 1
LARGE_BODY = 2 << 20  # its pictures take far longer than the pages that a step must then fault in again


def settle_in() -> None:
    """Once all is loaded. Or each full collection would walk the libraries' objects while every stream waits."""
    gc.collect()
    gc.freeze()


def keep_only_the_files(body: bytearray, requests: Sequence[ChatRequest], settings: Settings) -> None:
    """Of a body that was parsed. A scan comes as a body, as base64 text and as bytes, and may wait long."""
    is_large = len(body) >= LARGE_BODY
    body.clear()
    decode_in_place(requests, settings)
    if is_large:
        return_freed_memory()


@contextlib.asynccontextmanager
async def return_memory_when_quiet(app: FastAPI) -> AsyncIterator[None]:
    """Once after each burst, and not during one, whose steps would only have to fault the pages in again."""

    async def watch() -> None:
        gone = gone_at_last_trim = 0
        while True:
            await asyncio.sleep(QUIET_SECONDS)
            if service := app.state.service:  # once the model is loaded
                idle = service.llm.free_places == service.llm.settings.max_in_flight
                if idle and service.callers_gone == gone != gone_at_last_trim:
                    await asyncio.to_thread(return_freed_memory)
                    gone_at_last_trim = gone
                gone = service.callers_gone

    watching = asyncio.create_task(watch())
    yield
    watching.cancel()
