"""For readers whose work is done in worker processes. A job that outlasts its lane starts again in the next, where only
its like wait."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from mistral_serve.documents.document import Reader
from mistral_serve.documents.limits import Refused
from mistral_serve.documents.worker import Answer
from mistral_serve.documents.worker_process import TooSlow, run_job
from mistral_serve.runtime.workers import Workers

T = TypeVar("T")

BRIEF_CPU_SECONDS = 0.5  # an ordinary page takes a fifth of this
QUICK_SECONDS = 2.0

BRIEF, QUICK, SLOW = range(3)
_LANES = Workers("file-readers", {BRIEF: 2, QUICK: 1, math.inf: 1})


@dataclass(eq=False)
class InLanes(Reader):
    """`doing` says what a job is for, in the refusal of a file that takes too long."""

    _first_lane: int = BRIEF  # a file that was slow once stays out of the others' way

    async def _answer(self, doing: str, task: str, *arguments: Any) -> Answer:
        return await self._in_a_lane(lambda lane: self._run(lane, doing, task, *arguments))

    async def _in_a_lane(self, job: Callable[[int], T]) -> T:
        for lane in range(self._first_lane, SLOW):
            try:
                return await _LANES.run(lane, job, lane)
            except TooSlow:
                self._first_lane = QUICK
        return await _LANES.run(SLOW, job, SLOW)

    def _run(self, lane: int, doing: str, task: str, *arguments: Any) -> Answer:
        seconds = self.limits.settings.document_seconds
        if lane != SLOW:
            cpu_seconds = BRIEF_CPU_SECONDS if lane == BRIEF else math.inf
            return run_job(task, self.data, arguments, min(QUICK_SECONDS, seconds), cpu_seconds)
        try:
            return run_job(task, self.data, arguments, seconds)
        except TooSlow:
            raise Refused(f"it takes more than {seconds:g} s to {doing} (document_seconds)") from None
