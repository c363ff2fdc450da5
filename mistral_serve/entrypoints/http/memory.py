"""glibc keeps what each thread has freed for that thread, so after a burst the server would stay at its peak size."""

import asyncio

from starlette.datastructures import State

from mistral_serve.runtime.host import return_freed_memory

QUIET_SECONDS = 1


async def return_memory_when_quiet(app_state: State) -> None:
    """Once after each burst, and never during one, whose steps would only have to fault the pages in again."""
    while app_state.service is None:  # the model is loading
        await asyncio.sleep(QUIET_SECONDS)
    service, llm = app_state.service, app_state.service.llm
    gone_at_last_trim = 0
    while True:
        gone = service.callers_gone
        await asyncio.sleep(QUIET_SECONDS)
        quiet = gone == service.callers_gone and llm.free_places == llm.settings.max_in_flight
        if quiet and gone != gone_at_last_trim:
            await asyncio.to_thread(return_freed_memory)
            gone_at_last_trim = gone
