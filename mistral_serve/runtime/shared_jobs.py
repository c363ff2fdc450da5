"""Work that many callers ask for, done once. anyio's `lru_cache` starts again in each loop, and if the first leaves."""

import asyncio
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass
class _Job(Generic[T]):
    future: "Future[T]"
    callers: int = 0


class SharedJobs(Generic[T]):
    """Callers with the same key share one job, under way or done. The latest results are kept, but no exception."""

    def __init__(self, kept: int) -> None:
        self._kept = kept
        self._jobs: dict[Hashable, _Job[T]] = {}
        self._lock = threading.Lock()

    async def result(self, key: Hashable, submit: Callable[[], "Future[T]"]) -> T:
        with self._lock:
            job = self._jobs.pop(key, None)
            if job is None or (job.future.done() and job.future.exception()):
                job = _Job(submit())
            job.callers += 1
            self._jobs[key] = job  # as the newest
        try:
            return await asyncio.shield(asyncio.wrap_future(job.future))  # one caller's leaving must not cancel it
        finally:
            with self._lock:
                job.callers -= 1
                if not job.callers and job.future.cancel():  # it had not begun, and nobody wants it now
                    del self._jobs[key]
                for oldest in [key for key, job in self._jobs.items() if not job.callers][: -self._kept]:
                    del self._jobs[oldest]
