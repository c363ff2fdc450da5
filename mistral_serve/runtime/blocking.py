"""Async code for callers that block.

Not anyio's portal: a lasting one hangs in a fork, and one for each call runs out of files when many threads wait.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

# By process, since a fork inherits a loop without its thread. There is no lock, which a fork could inherit as held.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run it in a background thread, since the caller's may already run an event loop, as a notebook's does."""
    future = asyncio.run_coroutine_threadsafe(coroutine, _background_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C


def _background_loop() -> asyncio.AbstractEventLoop:
    process = os.getpid()
    if process not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(process, loop) is loop:
            threading.Thread(target=loop.run_forever, name="admission", daemon=True).start()
        else:  # another thread came first
            loop.close()
    return _loops[process]
