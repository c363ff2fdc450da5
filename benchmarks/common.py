"""What the benchmarks share: the machine's name, peak memory, a fresh process, and a table."""

import multiprocessing
import platform
import re
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from mistral_serve.runtime.hardware import cpu_has_bfloat16, seconds_of

T = TypeVar("T")
MiB = 1 << 20


def hardware_name() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    bfloat16 = "with" if cpu_has_bfloat16() else "no"
    name = named[1] if named else platform.processor()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}, {bfloat16} AVX512-BF16)"


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second that a plain sum reads."""
    block = torch.ones(1 << 28, device=device)
    return block.nbytes / seconds_of(block.sum, device, as_graph=False)


class PeakMemory:
    """The most memory in use during a `with` block: torch's on a GPU, the process's resident size on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.mib = device, 0.0
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch)

    def __enter__(self) -> "PeakMemory":
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        else:
            self._watcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self.device.type == "cuda":
            self.mib = torch.cuda.max_memory_allocated() / MiB
        else:
            self._done.set()
            self._watcher.join()

    def _watch(self) -> None:
        process = psutil.Process()
        while True:
            self.mib = max(self.mib, process.memory_info().rss / MiB)
            if self._done.wait(0.02):
                return


def in_new_process(function: Callable[..., T], *arguments: Any) -> T:
    """So that no contender inherits another's memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
