"""A count of things in flight, shared by threads and event loops. A library's semaphore wakes only its own loop."""

import asyncio
import math
import threading
from collections import Counter, deque
from collections.abc import Hashable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass

OVERDRAFT = 1 / 8  # of the limit


class Places:
    """First come, first served: while anyone waits, a newcomer finds no place free.

    A *team* is the requests of one key, and None is no team. A team that is alone may take every place. Keeping some
    back would cost it throughput, and taking one away would lose an answer. So room for the others is made past the
    limit, until the first team's requests end.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held = Counter[Hashable]()  # by team
        self._queue: deque[tuple[int, Hashable, Future[None]]] = deque()  # how many places each waiter wants
        self._lock = threading.RLock()

    @property
    def free(self) -> int:
        return self.free_for(None)

    def free_for(self, team: Hashable) -> int:
        with self._lock:
            return max(0 if self._queue else self._unused, self._owed_to(team), 0)

    def try_take(self, count: int = 1, team: Hashable = None) -> bool:
        with self._lock:
            if count > self.free_for(team):
                return False
            self._held += Counter({team: count})
            return True

    async def take(self, count: int = 1, team: Hashable = None) -> None:
        """Wait for all of them at once, so that two callers cannot each sit on half of what they need."""
        if self.try_take(count, team):
            return
        turn: Future[None] = Future()
        with self._lock:
            self._queue.append((count, team, turn))
            self._serve_queue()
        try:
            await asyncio.wrap_future(turn)
        except asyncio.CancelledError:
            was_served = not turn.cancel()
            self.give_back(count if was_served else 0, team)
            raise

    def give_back(self, count: int = 1, team: Hashable = None) -> None:
        with self._lock:
            self._held -= Counter({team: count})  # which forgets a team that holds none
            self._serve_queue()

    @property
    def _unused(self) -> int:
        return self._limit - self._held.total()

    def _owed_to(self, team: Hashable) -> int:
        """What a team lacks of an equal share, as far as the overdraft goes. It is always owed its first place."""
        if team is None:
            return 0
        share = self._limit // len({team, *self._held})
        lacking = min(share - self._held[team], self._unused + math.ceil(self._limit * OVERDRAFT))
        return max(lacking, 1 - self._held[team])

    def _serve_queue(self) -> None:
        while self._queue:
            count, team, turn = self._queue[0]
            if count > max(self._unused, self._owed_to(team)) and not turn.cancelled():
                return
            self._queue.popleft()
            if turn.set_running_or_notify_cancel():
                self._held[team] += count
                turn.set_result(None)


@dataclass
class Reservation(AbstractContextManager["Reservation"]):
    """Places that one caller has taken. Those that it has not handed over go back at the end of a `with` block."""

    places: Places
    count: int
    team: Hashable = None

    def try_grow_to(self, count: int) -> bool:
        if grown := self.places.try_take(count - self.count, self.team):
            self.count = count
        return grown

    def release(self) -> None:
        self.places.give_back(self.count, self.team)
        self.count = 0

    def __exit__(self, *exception: object) -> None:
        self.release()
