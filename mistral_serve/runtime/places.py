"""A count of things in flight, shared by threads and event loops. A library's semaphore wakes only its own loop."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass


class Places:
    """First come, first served: while anyone waits, a newcomer finds no place free."""

    def __init__(self, limit: int) -> None:
        self._unused = limit
        self._queue: deque[tuple[int, Future[None]]] = deque()  # how many places each waiter wants
        self._lock = threading.RLock()

    @property
    def free(self) -> int:
        with self._lock:
            return 0 if self._queue else self._unused

    def try_take(self, count: int = 1) -> bool:
        with self._lock:
            if count > self.free:
                return False
            self._unused -= count
            return True

    async def take(self, count: int = 1) -> None:
        """Wait for all of them at once, so that two callers cannot each sit on half of what they need."""
        if self.try_take(count):
            return
        turn: Future[None] = Future()
        with self._lock:
            self._queue.append((count, turn))
            self._serve_queue()
        try:
            await asyncio.wrap_future(turn)
        except asyncio.CancelledError:
            was_served = not turn.cancel()
            self.give_back(count if was_served else 0)
            raise

    def give_back(self, count: int = 1) -> None:
        with self._lock:
            self._unused += count
            self._serve_queue()

    def _serve_queue(self) -> None:
        while self._queue:
            count, turn = self._queue[0]
            if count > self._unused and not turn.cancelled():
                return
            self._queue.popleft()
            if turn.set_running_or_notify_cancel():
                self._unused -= count
                turn.set_result(None)


@dataclass
class Reservation(AbstractContextManager["Reservation"]):
    """Places that one caller has taken. Those that it has not handed over go back at the end of a `with` block."""

    places: Places
    count: int

    def try_grow_to(self, count: int) -> bool:
        if grown := self.places.try_take(count - self.count):
            self.count = count
        return grown

    def release(self) -> None:
        self.places.give_back(self.count)
        self.count = 0

    def __exit__(self, *exception: object) -> None:
        self.release()
