"""glibc keeps what each thread has freed for that thread, so after a burst the server would stay at its peak size."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI

from mistral_serve.runtime.host import return_freed_memory

QUIET_SECONDS = 1


@contextlib.asynccontextmanager
async def return_memory_when_quiet(app: FastAPI) -> AsyncIterator[None]:
    """Once after each burst, and never during one, whose steps would only have to fault the pages in again."""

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
