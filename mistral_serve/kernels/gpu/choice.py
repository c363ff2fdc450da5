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

from mistral_serve.kernels import JOBS, Kernels, Linear
from mistral_serve.kernels.check import Probes
from mistral_serve.kernels.gpu.matmuls import BITSANDBYTES, Heat, Matmul, Shape, choose_matmuls
from mistral_serve.kernels.gpu.race import Race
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


def gpu_kernels(
    config: ModelConfig, settings: Settings, device: torch.device, dtype: torch.dtype, room_for_copies: int
) -> Kernels:
    race = _new_race(config, settings, device, dtype)
    with_triton = settings.custom_kernels and _triton_imports()
    fused = _choose_operations(race, Probes(config, device, dtype, PROBED_BLOCKS)) if with_triton else {}
    in_nf4 = held_format(config, settings.quantization).name == "nf4"  # the one layout that has candidates to race
    shapes = [shape for shape in config.matrix_shapes.values() if in_nf4 and not shape[1] % BLOCK]
    copy_bytes = {shape: shapes.count(shape) * config.layers * math.prod(shape) * dtype.itemsize for shape in shapes}
    ours = {shape: triton_matmuls(shape, device, dtype) if with_triton else {} for shape in shapes}
    heats = [Heat(race, shape, ours[shape], device, dtype) for shape in ours]
    matmuls = choose_matmuls(heats, copy_bytes, room_for_copies)
    race.save()

    names = {job: "triton" if operation in fused else "torch" for operation, job in JOBS.items()}
    kinds = {name.partition(" ")[0] for choice in matmuls.values() for name in choice.names}
    names["matmul"] = "+".join(sorted(kinds)) or "torch"

    def linear(matrix: Matrix) -> Linear:
        choice = matmuls.get(matrix.shape) if matrix.layout == "nf4" else None
        if choice is None:
            return matrix.matmul
        return _guarded("matmul", choice.linear(matrix, dtype), matrix.matmul, BITSANDBYTES, names)

    for operation, kernel in fused.items():
        fused[operation] = _guarded(JOBS[operation], kernel, getattr(Kernels(), operation), "torch", names)
    # Only bitsandbytes' time grows over the first few rows.
    cheap = all(choice.name_for(rows) != BITSANDBYTES for choice in matmuls.values() for rows in (2, 5))
    return Kernels(linear, **fused, extra_rows_are_cheap=cheap, names=names)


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
    shapes = [config.matrix_shapes, config.head_dim]
    facts = [hardware.card(device), versions, sources, shapes, dtype, settings.cuda_graphs]
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    record = prepare_for_triton(settings) / f"mistral-serve-times-{digest}.json"
    return Race(record, partial(hardware.seconds_of, device=device, as_graph=settings.cuda_graphs))


def triton_matmuls(shape: Shape, device: torch.device, dtype: torch.dtype) -> dict[str, Matmul]:
    from mistral_serve.kernels.gpu.nf4_matmul import DTYPES, new_counters, nf4_matmul, tilings

    counters = new_counters(shape, device)
    return {
        f"triton {tiling.outputs} outputs {tiling.splits} splits": partial(nf4_matmul, tiling=tiling, counters=counters)
        for tiling in tilings(shape, hardware.card(device).multiprocessors)
        if dtype in DTYPES
    }


def _choose_operations(race: Race, probes: Probes) -> dict[str, Any]:
    """Those of the fused kernels that are right and faster than their twins."""
    chosen = {}
    for operation, kernel in _fused_kernels().items():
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
    from mistral_serve.kernels.gpu.paged_attention import paged_attention

    return dict(zip(JOBS, (add_norm, rope_and_store, swiglu, paged_attention), strict=True))


def _triton_imports() -> bool:
    try:
        import triton  # noqa: F401
    except Exception as error:
        log.warning("Triton cannot be imported, so our kernels are off and answers are slower: %r", error)
        return False
    return True
