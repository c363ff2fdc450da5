"""A count of things in flight, shared by threads and event loops. A library's semaphore wakes only its own loop."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future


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


class Reservation:
    """Places that one caller has taken. Those that it has not handed over go back at the end of a `with` block."""

    def __init__(self, places: Places, count: int) -> None:
        self._places = places
        self._count = count

    def try_grow_to(self, count: int) -> bool:
        if not self._places.try_take(count - self._count):
            return False
        self._count = count
        return True

    def hand_over(self, count: int) -> None:
        """These places now belong to something else, which will give them back."""
        self._count -= count

    def release(self) -> None:
        self._places.give_back(self._count)
        self._count = 0

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
