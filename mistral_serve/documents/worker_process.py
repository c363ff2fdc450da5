"""Gives `worker` its jobs. A file can crash a parser, stall it or fill the memory, and pdfium is not thread-safe.

So each thread has a process of its own, which starts at its first file and ends with the thread. multiprocessing would
not do: a fork copies the engine's locks, and a spawn runs the caller's script again.
"""

import contextlib
import json
import math
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mistral_serve.documents.limits import Refused
from mistral_serve.errors import EngineError

MEMORY = 2 << 30  # for one process. A picture at the default limit on payload takes a quarter of it.

_PROGRAM = Path(__file__).with_name("worker.py")
# The path is set before any import, since `-c` starts it with the working folder, which may hold strangers' files.
_START = """
import sys
_, program, memory, *sys.path[:] = sys.argv
import runpy
runpy.run_path(program)["serve"](int(memory))
"""
_own = threading.local()


class TooSlow(Exception):
    """The job's time ran out."""


def run_job(
    task: str, data: bytes, arguments: Sequence[Any], seconds: float, cpu_seconds: float = math.inf
) -> tuple[Any, bytes]:
    if getattr(_own, "worker", None) is None or not _own.worker.alive():
        _own.worker = _Worker()
    try:
        return _own.worker.run(
            {"task": task, "arguments": arguments, "seconds": seconds, "cpu_seconds": cpu_seconds}, data
        )
    except BaseException:
        _own.worker.end()  # the next file gets a process that no bad one has touched
        raise


class _Worker:
    def __init__(self) -> None:
        # In a session of its own, so that Ctrl-C and a signal to the server's group leave it to us.
        self._process: Any = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, [_PROGRAM, MEMORY, *sys.path, _PROGRAM.parents[2]])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self.end = weakref.finalize(self, _end, self._process, os.getpid())
        self._held: bytes | None = None  # the last job's file, which is not sent again for its next page

    def alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: dict[str, Any], data: bytes) -> tuple[Any, bytes]:
        jobs, answers = self._process.stdin, self._process.stdout
        held, self._held = data is self._held, data
        with contextlib.suppress(BrokenPipeError):
            jobs.write(json.dumps({**job, "bytes": None if held else len(data)}).encode() + b"\n")
            jobs.write(b"" if held else data)
            jobs.flush()
        line = answers.readline()
        if not line.endswith(b"\n"):
            raise self._cause_of_death()
        answer = json.loads(line)  # not a pickle, by which a process that a file has taken over could run code here
        if "refusal" in answer:
            raise Refused(answer["refusal"])
        payload = answers.read(answer["bytes"])
        if len(payload) < answer["bytes"]:
            raise self._cause_of_death()
        return answer["result"], payload

    def _cause_of_death(self) -> Exception:
        status = self._process.wait()
        if -status in (signal.SIGALRM, signal.SIGPROF):
            return TooSlow()
        if status == 1:  # Python's, for an exception
            return EngineError("the program that reads files failed; its error is in the log")
        return Refused(f"the file is damaged, or needs more than {MEMORY >> 20:,} MiB of memory to read")


def _end(process: Any, parent: int) -> None:
    if os.getpid() == parent:  # and not a fork of it
        with contextlib.suppress(BrokenPipeError), process:  # which then closes the pipes, and waits
            process.kill()
