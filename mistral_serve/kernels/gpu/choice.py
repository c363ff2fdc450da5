"""The kernels for a GPU. One that fails, is wrong or is slower than its twin costs speed, and never an answer."""

import hashlib
import logging
import math
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from mistral_serve.kernels import JOBS, Kernels, Projection, Tables, plain_tables
from mistral_serve.kernels.check import Probes
from mistral_serve.kernels.gpu.borrowed import borrow
from mistral_serve.kernels.gpu.heat import RACED, Heat, Shape
from mistral_serve.kernels.gpu.race import Race
from mistral_serve.kernels.gpu.repacked import DTYPES
from mistral_serve.kernels.gpu.surroundings import prepare_for_triton
from mistral_serve.quant import Matrix, held_format
from mistral_serve.quant.nf4 import BLOCK
from mistral_serve.runtime import hardware
from mistral_serve.schemas.model_config import ModelConfig
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

CHECKED_ROWS, TIMED_ROWS = (1, 5, 64), 5
PROBED_BLOCKS = 72  # enough for attention to split a row many times
TIMED_CALLS = 20  # one takes microseconds, less than the clock's own overhead
HEAD_ROWS = 64
NEED_PRODUCTS = ("decode_attention", "prompt_attention")


def gpu_kernels(
    config: ModelConfig, settings: Settings, device: torch.device, dtype: torch.dtype, room_for_copies: int
) -> Kernels:
    race = _new_race(config, settings, device, dtype)
    with_triton = settings.custom_kernels and _triton_imports()
    with_products = with_triton and hardware.card(device).generation >= 8  # Triton leaves a T4's tensor cores unused
    entrants = _fused_kernels() if with_triton else {}
    entrants = {name: kernel for name, kernel in entrants.items() if with_products or name not in NEED_PRODUCTS}
    fused = _choose_operations(race, entrants, Probes(config, device, dtype, PROBED_BLOCKS))
    held = held_format(config, settings.quantization)
    shapes = [shape for shape in config.matrix_shapes.values() if held.name in RACED and not shape[1] % BLOCK]
    copy_bytes = {shape: shapes.count(shape) * config.layers * math.prod(shape) * dtype.itemsize for shape in shapes}
    heats = [Heat(race, held, shape, device, dtype) for shape in copy_bytes]
    ours = _choose_multipliers(heats) if with_products and dtype in DTYPES else {}
    borrowed = borrow([heat for heat in heats if heat.shape not in ours], copy_bytes, room_for_copies)
    race.save()

    names = {job: "triton" if operation in fused else "torch" for operation, job in JOBS.items()}
    kinds = {name for choice in borrowed.values() for name in choice.names} | ({"triton"} if ours else set())
    names["matmul"] = "+".join(sorted(kinds)) or "torch"

    def projection(matrix: Matrix) -> Projection:
        if matrix.layout != held.name or matrix.shape not in copy_bytes:
            return Projection(matrix.matmul)
        if matrix.shape in borrowed:
            return Projection(borrowed[matrix.shape].linear(matrix, dtype))
        kind, library = RACED[held.name]
        repacked, multiplier = kind.of(matrix, dtype), ours[matrix.shape]
        ways = (partial(way, repacked) for way in (multiplier.of_answers, multiplier.of_prompts))
        return Projection(*(_guarded("matmul", way, repacked.matmul, library, names) for way in ways))

    for operation, kernel in fused.items():
        fused[operation] = _guarded(JOBS[operation], kernel, getattr(Kernels(), operation), "torch", names)
    cheap = all(choice.extra_rows_are_cheap for choice in borrowed.values())
    apart = bool(ours) and "decode_attention" in fused
    tables = _steady_tables if ours else plain_tables
    return Kernels(projection, tables, **fused, extra_rows_are_cheap=cheap, prompts_apart=apart, names=names)


def _steady_tables(embeddings: torch.Tensor, head: torch.Tensor) -> Tables:
    return Tables.of(embeddings, partial(_in_equal_parts, head))


def _in_equal_parts(head: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """cuBLAS orders its sums by the number of rows, so it always gets as many. The time goes to reading the head."""
    parts = [F.linear(part, head) for part in F.pad(x, (0, 0, 0, -len(x) % HEAD_ROWS)).split(HEAD_ROWS)]
    return (parts[0] if len(parts) == 1 else torch.cat(parts))[: len(x)]


def _guarded(job: str, kernel: Callable, twin: Callable, twin_name: str, names: dict[str, str]) -> Callable:
    """A kernel that passed its check can still fail later, as when its compiler meets a full disk. Its twin takes over.

    `names` says what does each job. It is kept up to date, and all of a job's kernels give way together.
    """

    def call(*arguments: Any) -> Any:
        if names[job] == twin_name:
            return twin(*arguments)
        try:
            return kernel(*arguments)
        except torch.OutOfMemoryError:
            raise  # the twin would need more
        except Exception as error:
            result = twin(*arguments)  # if this fails too, the kernel was not to blame
            log.warning("For %s, %s takes over from Triton, which failed: %r", job, twin_name, error)
            names[job] = twin_name
            return result

    return call


def _new_race(config: ModelConfig, settings: Settings, device: torch.device, dtype: torch.dtype) -> Race:
    versions = [metadata.version("bitsandbytes"), torch.__version__]  # torch demands one version of Triton
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    shapes = [config.matrix_shapes, config.head_dim, held_format(config, settings.quantization)]
    facts = [hardware.card(device), versions, sources, shapes, dtype, settings.cuda_graphs]
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    record = prepare_for_triton(settings) / f"mistral-serve-times-{digest}.json"
    return Race(record, partial(hardware.seconds_of, device=device, as_graph=settings.cuda_graphs))


def _choose_multipliers(heats: list[Heat]) -> dict[Shape, Any]:
    from mistral_serve.kernels.gpu.multiplier import tuned_multiplier

    return {heat.shape: multiplier for heat in heats if (multiplier := tuned_multiplier(heat))}


def _choose_operations(race: Race, entrants: dict[str, Any], probes: Probes) -> dict[str, Any]:
    """Those of the fused kernels that are right and faster than their twins."""
    chosen = {}
    for operation, kernel in entrants.items():
        job, twin, probe_for = JOBS[operation], getattr(Kernels(), operation), getattr(probes, operation)
        checks = [probe_for(rows) for rows in CHECKED_ROWS]
        if all(race.passes(job, "triton", probe(kernel), probe(twin)()) for probe in checks):
            timed = probe_for(TIMED_ROWS)
            ranking = race.ranking(job, {"triton": _repeated(timed(kernel)), "torch": _repeated(timed(twin))})
            if next(iter(ranking), None) == "triton":
                chosen[operation] = kernel
    return chosen


def _repeated(work: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    return lambda: [work() for _ in range(TIMED_CALLS)][-1]


def _fused_kernels() -> dict[str, Any]:
    from mistral_serve.kernels.gpu.operations import add_norm, rope_and_store, swiglu
    from mistral_serve.kernels.gpu.paged_attention import paged_attention, prompt_attention

    return dict(zip(JOBS, (add_norm, rope_and_store, swiglu, paged_attention, prompt_attention), strict=True))


def _triton_imports() -> bool:
    try:
        import triton  # noqa: F401
    except Exception as error:
        log.warning("Triton cannot be imported, so our kernels are off and answers are slower: %r", error)
        return False
    return True
