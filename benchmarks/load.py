"""Whether one caller can shut out another: six kinds of heavy or slow callers, against `mistral-serve serve`.

Each trial gets a new server, on the miniature and with default settings, so that none inherits memory or a cache.
It needs Linux, and exits with 1 if a trial misses its bound.
"""

import argparse
import base64
import contextlib
import functools
import json
import os
import select
import selectors
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx2
import numpy as np
import psutil
from PIL import Image

from benchmarks.common import MiB, hardware_name, print_table
from mistral_serve import Settings
from testbed import models, pictures

CHAT = "/v1/chat/completions"
A4 = (2480, 3508)  # at 300 dots an inch
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
WATCHED_CPU_SECONDS = 20
SLACK_SECONDS = 2  # by which a deadline may be late

Body = dict[str, Any]


@dataclass(frozen=True)
class Finding:
    trial: str
    measured: str
    bound: str
    met: bool


class Server:
    def __init__(self, process: psutil.Process, port: int) -> None:
        self.process = process
        self._port = port

    def post(self, body: Body | bytes) -> int:
        """The status of the answer."""
        with self.send(body) as connection:
            return _status(connection)

    def send(self, body: Body | bytes, announced: int | None = None) -> socket.socket:
        """Send a request and read nothing. To close the socket is to hang up."""
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        head = f"POST {CHAT} HTTP/1.1\r\nHost: load\r\nContent-Length: {announced or len(content)}\r\n\r\n"
        connection = self.connect()
        connection.sendall(head.encode() + content)
        return connection

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self._port))

    def answer_together(self, bodies: list[Body]) -> float:
        """The seconds until all have their answers."""
        began = time.monotonic()
        with ThreadPoolExecutor(len(bodies)) as pool:
            statuses = set(pool.map(self.post, bodies))
        if statuses != {200}:
            raise RuntimeError(f"the server answered {statuses}")
        return time.monotonic() - began

    def is_healthy(self) -> bool:
        with contextlib.suppress(httpx2.TransportError):
            return httpx2.get(f"http://127.0.0.1:{self._port}/health", trust_env=False).status_code == 200
        return False

    def cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system

    def seconds_until_idle(self) -> float:
        began = time.monotonic()
        while True:
            looked_at, used = time.monotonic(), self.cpu_seconds()
            time.sleep(0.2)
            if self.cpu_seconds() - used <= 0.02:
                return looked_at - began

    def memory(self) -> int:
        return self.process.memory_info().rss


@contextlib.contextmanager
def new_server() -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "mistral_serve", "serve", f"--model={models.miniature()}", f"--port={port}"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MISTRAL_SERVE_")}
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, env=environment, stderr=log) as process:
        try:
            server = Server(psutil.Process(process.pid), port)
            while not server.is_healthy():
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"the server did not start:\n{log.read()}")
                time.sleep(0.2)
            # The first picture loads the vision tower, which is no part of any trial.
            server.answer_together([HELLO, _asking([pictures.image_part(pictures.noise(30, 30))])])
            yield server
        finally:
            process.kill()


@contextlib.contextmanager
def sampling(read: Callable[[], int]) -> Iterator[list[int]]:
    """What `read` gives, every 10 ms of the block."""
    samples, done = [read()], threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            samples.append(read())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()


def rise_in_mib(memory: list[int]) -> float:
    """The peak over the idle server's size, which would otherwise hide most of a difference."""
    return (max(memory) - memory[0]) / MiB


def scans() -> list[Finding]:
    """Watched while all still wait, since a CPU takes minutes to answer them."""
    rises = {}
    for callers in (4, 32):
        bodies = [json.dumps(_scans(caller)).encode() for caller in range(callers)]
        with new_server() as server, sampling(server.memory) as memory, ThreadPoolExecutor(callers) as pool:
            enough = server.cpu_seconds() + WATCHED_CPU_SECONDS
            connections = list(pool.map(server.send, bodies))
            while server.cpu_seconds() < enough and not (answered := select.select(connections, [], [], 0.2)[0]):
                pass
            if any(_status(connection) != 200 for connection in answered):
                raise RuntimeError("the server refused a scan")
        rises[callers] = rise_in_mib(memory)
    ratio = rises[32] / rises[4]
    measured = f"memory rises by {rises[32]:,.0f} MiB, which is {ratio:.2f} times the {rises[4]:,.0f} MiB of 4 callers"
    return [Finding("32 callers, each with 3 A4 scans of 2 MB", measured, "at most 2 times", ratio <= 2)]


def hang_ups() -> list[Finding]:
    bodies = [_scans(caller) for caller in range(17)]
    with new_server() as server:
        with sampling(server.memory) as memory:
            connections = [server.send(body) for body in bodies[:16]]
            time.sleep(0.5)
            for connection in connections:
                connection.close()
            busy = server.seconds_until_idle()
        one = server.answer_together(bodies[16:])
    measured = f"idle {busy:.1f} s later; memory rose by {rise_in_mib(memory):,.0f} MiB"
    bound = f"less than one such request takes alone ({one:.1f} s)"
    return [Finding("16 such callers hang up after 0.5 s", measured, bound, busy < one)]


def slow_uploads() -> list[Finding]:
    deadline = Settings.model_fields["body_seconds"].default
    others: list[int] = []
    ended: list[tuple[int, float]] = []
    with new_server() as server, selectors.DefaultSelector() as uploads:
        for _ in range(256):
            connection = server.send(b"{", announced=10_000)
            uploads.register(connection, selectors.EVENT_READ, (connection, time.monotonic()))
        give_up = time.monotonic() + 2 * deadline
        while uploads.get_map() and time.monotonic() < give_up:
            others.append(server.post(HELLO))
            time.sleep(1)
            for key, _ in uploads.select(0):
                connection, began = uploads.unregister(key.fileobj).data
                with connection:
                    ended.append((_status(connection), time.monotonic() - began))
            for key in uploads.get_map().values():
                key.data[0].sendall(b" ")

    cut_off = [seconds for status, seconds in ended if status == 408]
    last = max(cut_off, default=float("inf"))
    measured = f"{others.count(200)} of {len(others)} other requests answered; {len(cut_off)} got 408 by {last:.0f} s"
    met = set(others) == {200} and len(cut_off) == 256 and last <= deadline + SLACK_SECONDS
    return [Finding("256 uploads that send a byte a second", measured, f"all answered; cut off at {deadline} s", met)]


def silent_connections() -> list[Finding]:
    deadline = Settings.model_fields["header_seconds"].default
    starts = {"A connection that sends nothing": b"", "A connection that sends half a request line": b"POST /v1/ch"}

    def stay_silent(trial: str) -> Finding:
        with server.connect() as connection:
            began = time.monotonic()
            connection.sendall(starts[trial])
            connection.settimeout(2 * deadline)
            with contextlib.suppress(TimeoutError):
                connection.recv(1)
        seconds = time.monotonic() - began
        met = seconds <= deadline + SLACK_SECONDS
        return Finding(trial, f"open for {seconds:.1f} s", f"closed at {deadline} s", met)

    with new_server() as server, ThreadPoolExecutor() as pool:
        return list(pool.map(stay_silent, starts))


def schemas() -> list[Finding]:
    """A large schema is tried in a process of its own, so the server's children count its compiles."""
    at_once = Settings.model_fields["max_compiles"].default
    seen: set[int] = set()

    def count_children() -> int:
        children = server.process.children()
        seen.update(child.pid for child in children)
        return len(children)

    with new_server() as server:
        one = server.answer_together([_with_schema("alone")])
        with sampling(count_children):
            same = server.answer_together([_with_schema("same")] * 32)
        compiles = len(seen)
        with sampling(count_children) as children:
            different = server.answer_together([_with_schema(f"own{caller}") for caller in range(32)])
    return [
        Finding(
            "32 callers bring the same new 200-field schema",
            f"{compiles} process and {same:.1f} s; one caller takes {one:.1f} s",
            "1 compile",
            compiles == 1,
        ),
        Finding(
            "32 callers each bring their own",
            f"{max(children)} processes at once, and {different:.1f} s",
            f"{at_once} at once",
            0 < max(children) <= at_once,
        ),
    ]


def many_messages() -> list[Finding]:
    body = json.dumps({"messages": [{"role": "user", "content": "word"}] * 200_000}).encode()
    with new_server() as server:
        began = time.monotonic()
        status = server.post(body)
        seconds = time.monotonic() - began
    measured = f"{status} in {seconds:.2f} s"
    return [Finding("200,000 one-word messages", measured, "400 within 1 s", status == 400 and seconds <= 1)]


def _status(connection: socket.socket) -> int:
    with connection.makefile("rb") as answer:
        return int(answer.readline().split()[1])


def _asking(content: list[Body]) -> Body:
    return HELLO | {"messages": [{"role": "user", "content": content}]}


def _scans(caller: int) -> Body:
    """Each file ends in a mark of its own, or the server would encode one picture and remember it."""
    files = (base64.b64encode(_scan() + bytes([caller, number])).decode() for number in range(3))
    return _asking([{"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{file}"}} for file in files])


@functools.cache
def _scan() -> bytes:
    """With the grain of paper, which is what makes a scan's file large."""
    grain = np.random.default_rng(0).integers(228, 256, A4[::-1], dtype=np.uint8)
    return pictures.encoded(Image.fromarray(grain).convert("RGB"), "JPEG", quality=83)


def _with_schema(name: str) -> Body:
    fields = {f"{name}_{index}": {"type": "string", "title": "A field of a form"} for index in range(200)}
    schema = {"type": "object", "properties": fields}
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}}


TRIALS = {
    trial.__name__: trial for trial in (scans, hang_ups, slow_uploads, silent_connections, schemas, many_messages)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TRIALS, default=list(TRIALS))
    findings = [finding for name in parser.parse_args().only for finding in TRIALS[name]()]

    print(f"The miniature with default settings, on {hardware_name()}\n")
    rows = [(each.trial, each.measured, each.bound, "yes" if each.met else "**no**") for each in findings]
    print_table(["Trial", "Measured", "Bound", "Met"], rows)
    if not all(finding.met for finding in findings):
        sys.exit(1)


if __name__ == "__main__":
    main()
