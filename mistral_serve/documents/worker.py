"""The program that parses strangers' files, in a process of its own, with limits on its time and its memory.

It answers one job at a time, from stdin to stdout. A job and an answer are each a line of JSON, and then `bytes` bytes.
A job's task is a function of the file's bytes, named as `module:function` within this package.
"""

import contextlib
import json
import os
import resource
import signal
import sys
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from mistral_serve.documents.refusal import Refused

Answer = tuple[Any, bytes]  # what JSON can hold, and what it cannot


def serve(memory: int) -> None:
    for kind, limit in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, memory):
        with contextlib.suppress(ValueError):  # not every system has each limit
            resource.setrlimit(kind, (limit, limit))
    # Left to its default, an alarm ends the process even in the middle of pdfium, and even if the parent has died.
    for alarm in signal.SIGALRM, signal.SIGPROF:
        signal.signal(alarm, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [alarm])
    jobs, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that a library prints is taken for an answer
    # openpyxl imports it if it can, and its thread for each core would use up the address space.
    sys.modules["numpy"] = None  # type: ignore[assignment]
    sys.setrecursionlimit(5000)  # tags that are never closed nest a web page hundreds deep

    while line := jobs.readline():
        job = json.loads(line)
        if job["bytes"] is not None:  # or it is for the last job's file
            data = jobs.read(job["bytes"])
        task = resolve_name(f"mistral_serve.documents.{job['task']}")  # before the alarms: no file is to blame for it
        _set_alarms(job["seconds"], job["cpu_seconds"])
        answer, payload = _answer(task, data, job["arguments"])
        _set_alarms(0, 0)
        answers.write(json.dumps({**answer, "bytes": len(payload)}).encode() + b"\n")
        answers.write(payload)
        answers.flush()
        del answer, payload


def _set_alarms(seconds: float, cpu_seconds: float) -> None:
    signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e6))  # it takes no infinity
    signal.setitimer(signal.ITIMER_PROF, min(cpu_seconds, 1e6))


def _answer(task: Callable[..., Answer], data: bytes, arguments: list[Any]) -> tuple[dict[str, Any], bytes]:
    try:
        result, payload = task(data, *arguments)
    except Refused as cause:
        return {"refusal": str(cause)}, b""
    except MemoryError:
        os.abort()  # as pdfium does
    return {"result": result}, payload
