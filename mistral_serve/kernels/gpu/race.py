"""Candidates for a job are checked and timed on the card at hand. The times are saved, so a later start only checks."""

import contextlib
import logging
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from mistral_serve.kernels.check import Work, require_close

log = logging.getLogger(__name__)

_TIMES = TypeAdapter(dict[str, float])


class Race:
    def __init__(self, record: Path, clock: Callable[[Work], float]) -> None:
        """`record` must be named for all that the times depend on. `clock` gives the seconds that some work takes."""
        self._record, self._clock = record, clock
        self._failed: set[str] = set()
        try:
            self._saved = _TIMES.validate_json(record.read_bytes())
        except (OSError, ValidationError):
            self._saved = {}
        self.times = dict(self._saved)

    def ranking(self, job: str, candidates: Mapping[str, Work]) -> dict[str, float]:
        """Seconds by candidate, fastest first. One that fails is left out, and is tried again at the next start."""
        seconds = {}
        for name, work in candidates.items():
            key = f"{job}: {name}"
            try:
                if key not in self.times:
                    self.times[key] = self._clock(work)
                seconds[name] = self.times[key]
            except Exception as error:
                self._report(job, name, error)
        return dict(sorted(seconds.items(), key=lambda entry: entry[1]))

    def passes(self, job: str, name: str, work: Work, expected: Tensor) -> bool:
        try:
            for _ in range(2):  # a kernel may leave state that spoils only its next call
                require_close(work(), expected)
        except Exception as error:
            self._report(job, name, error)
            return False
        return True

    def save(self) -> None:
        if self.times == self._saved:
            return
        partial = self._record.with_suffix(f".{uuid.uuid4().hex}")  # replicas may share the folder
        with contextlib.suppress(OSError):  # the next start then times them again
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_TIMES.dump_json(self.times, indent=1))
            partial.replace(self._record)

    def _report(self, job: str, name: str, error: Exception) -> None:
        # One cause, such as a missing compiler, fails every shape and tiling.
        cause = f"{error!r:.500}"
        level = logging.DEBUG if cause in self._failed else logging.WARNING
        self._failed.add(cause)
        log.log(level, "For %s, %s is not used, which may cost speed: %s", job, name, cause)
