"""A few threads for one kind of slow work. A job that waits holds no thread, and is dropped if its caller leaves."""

import asyncio
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

IDLE_SECONDS = 60  # after which a thread ends


class Workers:
    """Jobs queue in lanes by their size, so that no number of large ones can hold up a small one."""

    def __init__(self, name: str, threads_by_size: Mapping[float, int]) -> None:
        """Each entry is a lane: the largest job that it takes, and its threads. The last size is infinity."""
        self._name = name
        self._threads_by_size = threads_by_size
        # By process too, since a fork inherits no thread, and a lock that one of them held would stay held.
        self._lanes: dict[tuple[int, float], _Lane] = {}

    def submit(self, size: float, function: Callable[..., T], *arguments: Any) -> "Future[T]":
        largest, threads = next(lane for lane in self._threads_by_size.items() if size <= lane[0])
        lane = self._lanes.setdefault((os.getpid(), largest), _Lane(self._name, threads))
        return lane.submit(partial(function, *arguments))

    async def run(self, size: float, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self.submit(size, function, *arguments))


class _Lane:
    """A ThreadPoolExecutor refuses work once the main thread has ended, and anyio's limiters serve one event loop."""

    def __init__(self, name: str, threads: int) -> None:
        self._name = name
        self._unstarted = threads
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._changed = threading.Condition()

    def submit(self, job: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        with self._changed:
            self._jobs.append((future, job))
            if self._unstarted:
                threading.Thread(target=self._work, name=self._name, daemon=True).start()
                self._unstarted -= 1
            self._changed.notify_all()
        return future

    def _work(self) -> None:
        while self._run_next_job():
            pass

    def _run_next_job(self) -> bool:
        with self._changed:
            if not self._changed.wait_for(lambda: self._jobs, IDLE_SECONDS):
                self._unstarted += 1
                return False
            future, job = self._jobs.popleft()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:  # a panic in a Rust library is no Exception
                future.set_exception(error)
        return True


# For parsing, decoding base64 and tokenizing, by characters.
TEXT_WORKERS = Workers("text", {30_000: 2, 300_000: 2, 3_000_000: 2, math.inf: 1})
