"""glibc keeps what each thread has freed for that thread, so after a burst the server would stay at its peak size."""

import asyncio
import ctypes
import sys

from mistral_serve.entrypoints.http.call import Places

QUIET_SECONDS = 1


async def return_memory_when_quiet(places: Places) -> None:
    """Once after each burst, and never during one, whose steps would only have to fault the pages in again."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    trimmed = places.changes
    while trim:
        before = places.changes
        await asyncio.sleep(QUIET_SECONDS)
        if places.free == places.limit and trimmed != before == places.changes:
            await asyncio.to_thread(trim, 0)
            trimmed = before
