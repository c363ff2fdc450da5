"""The device: which one, in which type, with how much memory. Every `torch.cuda` call of the engine is here."""

import contextlib
import functools
import gc
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from mistral_serve.errors import SetupError
from mistral_serve.runtime import host
from mistral_serve.settings import Settings

DRIVER_ADVICE = (
    "If nvidia-smi shows one, its driver may be too old for this torch; try: pip install torch==2.7.1 torchvision"
)

Replay = Callable[[], object]
Capture = Callable[[Callable[[], torch.Tensor]], tuple[Replay, torch.Tensor]]


def choose_device(settings: Settings) -> torch.device:
    if settings.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if settings.device == "cuda":
        raise SetupError(
            f"device: torch sees no CUDA GPU ({_why_no_gpu()}). A container must be given one, as by `docker run "
            f"--gpus all`. {DRIVER_ADVICE}. To run on the CPU, set MISTRAL_SERVE_DEVICE=cpu, or add --device cpu."
        )
    return torch.device("cpu")


def _why_no_gpu() -> str:
    """`is_available` keeps its reason to itself: no driver, an old one, no card, or a torch without CUDA."""
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:
        return str(error).partition(". ")[0]
    return "none is visible"


def choose_dtype(settings: Settings, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.bfloat16 if cpu_has_bfloat16() else torch.float32


def choose_cache_dtype(settings: Settings, device: torch.device) -> torch.dtype:
    """Beside 4-bit weights, a CPU that computes in float32 would gain nothing by a cache of twice the size."""
    narrow = device.type == "cpu" and settings.dtype == "auto" and settings.quantization != "none"
    return torch.bfloat16 if narrow else choose_dtype(settings, device)


def cpu_has_bfloat16() -> bool:
    """Without these instructions bfloat16 is emulated, and a prompt takes several times as long as in float32."""
    return torch.cpu._is_avx512_bf16_supported()


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        release_memory(device)
        return torch.cuda.mem_get_info(device)[0]
    return host.available_memory()


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
    else:
        host.return_freed_memory()


def empty_on_host(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A large tensor gets huge pages, which fill sooner, are read faster, and go back to the system with it."""
    size = math.prod(shape) * dtype.itemsize
    if size < host.HUGE_PAGE:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(host.huge_pages(size), dtype=dtype).view(shape)


def adopt(device: torch.device) -> None:
    """Make a GPU the calling thread's own. Triton and graphs take no device argument."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # Newer torch may pick cuDNN's attention, which stops to build a plan for each length that it has not seen.
        torch.backends.cuda.enable_cudnn_sdp(False)


class Card(NamedTuple):
    name: str
    multiprocessors: int
    generation: int = 8  # its compute capability's first number: 7 for a T4, 8 for an A100


def card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.name, properties.multi_processor_count, properties.major)


def synchronize(device: torch.device) -> None:
    """Wait for the device. This raises if a fault has left it unusable."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def mark(device: torch.device) -> Callable[[], None]:
    """A function that waits for the work that is queued now, and not for what is queued later."""
    return torch.cuda.current_stream(device).record_event().synchronize if device.type == "cuda" else lambda: None


def upload(values: object, device: torch.device, dtype: type = np.int64) -> torch.Tensor:
    """Copy host values to the device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(np.asarray(values, dtype=dtype))
    # From pageable memory, the driver returns at once only for a small copy.
    pin = device.type == "cuda" and tensor.nbytes > 1 << 16
    return (tensor.pin_memory() if pin else tensor).to(device, non_blocking=True)


def download(*tensors: torch.Tensor) -> Callable[[], list[list[Any]]]:
    """Queue copies to the host. The function waits for them, and gives their values."""
    arrays = [tensor.to("cpu", non_blocking=True).numpy() for tensor in tensors]
    wait = mark(tensors[0].device)

    def values() -> list[list[Any]]:
        wait()
        return [array.tolist() for array in arrays]

    return values


def upload_flags(flags: np.ndarray, device: torch.device) -> torch.Tensor:
    """Rows of booleans. To a GPU they travel as bits."""
    if device.type == "cpu":
        return torch.from_numpy(flags)
    return flags_of(upload(np.packbits(flags, axis=1, bitorder="little"), device, np.uint8), flags.shape[1])


def flags_of(bits: torch.Tensor, count: int) -> torch.Tensor:
    places = 1 << torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits[:, :, None] & places).flatten(1)[:, :count] != 0


def cuda_capture(device: torch.device) -> Capture:
    """A function that records a step as a CUDA graph. Its graphs share one memory pool."""
    pool, stream = torch.cuda.graph_pool_handle(), _capture_stream(device)

    def capture(step: Callable[[], torch.Tensor]) -> tuple[Replay, torch.Tensor]:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(device)
        with torch.cuda.stream(stream):
            step()  # compiles kernels and makes cuBLAS's workspace, which a capture may not do
            torch.cuda.synchronize(device)
            # Not `torch.cuda.graph`, which collects garbage on each entry.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                _end_capture(graph, device, pool)
        return graph.replay, output

    return capture


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # one for all captures, as cuBLAS keeps a workspace for each stream


def _end_capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # torch 2.7 raises before it tells its allocator that the capture is over, and `empty_cache` would then fail.
        for name in ("_cuda_endAllocateCurrentStreamToPool", "_cuda_endAllocateToPool"):
            with contextlib.suppress(AttributeError, RuntimeError):
                getattr(torch._C, name)(device.index, pool)
        raise


def seconds_of(work: Callable[[], torch.Tensor], device: torch.device, *, as_graph: bool) -> float:
    """The best of a few runs. Outside a graph, a small kernel's time is mostly that of Python launching it."""
    run = cuda_capture(device)(work)[0] if as_graph else work
    times = []
    for _ in range(6):
        synchronize(device)
        began = time.perf_counter()
        run()
        synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)
