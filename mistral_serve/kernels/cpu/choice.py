"""The kernels for a CPU: ours in C, if they build and are right, and else their plain twins."""

import logging
from typing import Any

import torch

from mistral_serve.kernels import JOBS, Kernels, Projection, Tables
from mistral_serve.kernels.check import Probes, require_close
from mistral_serve.kernels.cpu.library import Library
from mistral_serve.quant import Dense, Matrix, int4, nf4
from mistral_serve.runtime import hardware
from mistral_serve.schemas.model_config import ModelConfig
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)


def cpu_kernels(config: ModelConfig, settings: Settings, dtype: torch.dtype) -> Kernels:
    cache_dtype = hardware.choose_cache_dtype(settings, torch.device("cpu"))
    # Our 4-bit matmul rounds its inputs to 8 bits, which whoever asks for float32 does not want.
    ours = _checked_library(dtype, cache_dtype) if settings.custom_kernels and settings.dtype != "float32" else None
    # Ours is made for an answer's few rows. With those instructions, torch is faster on an unquantized model's prompts.
    leave_dense = dtype == torch.bfloat16 and hardware.cpu_has_bfloat16() and settings.quantization == "none"
    fused = _checked_operations(ours, config) if ours and ours.dtype == dtype else {}
    names = {job: "c" if operation in fused else "torch" for operation, job in JOBS.items()}

    def projection(matrix: Matrix) -> Projection:
        """The first matrix is a layer's, and names the matmul."""
        if ours and not leave_dense and (kernel := ours.by_layout.get(matrix.layout)):
            names.setdefault("matmul", f"c-{ours.variant}")
            return Projection(kernel(matrix))
        names.setdefault("matmul", matrix.library)
        return Projection(matrix.for_inputs_in(dtype).matmul)

    def tables(embeddings: torch.Tensor, head: torch.Tensor) -> Tables:
        if not ours or settings.quantization == "none" or config.width % nf4.BLOCK:
            return Tables.of(embeddings, projection(Dense(head)).linear)
        first = ours.in_8_bits(embeddings)
        return first if head is embeddings else Tables(first.embeddings, ours.in_8_bits(head).head)

    return Kernels(projection, tables, **fused, cache_dtype=cache_dtype, names=names)


def _checked_library(dtype: torch.dtype, cache_dtype: torch.dtype) -> Library | None:
    """Its matmuls are held to float32, on shapes that fill no tile and no pass of rows evenly."""
    generator = torch.Generator().manual_seed(0)
    matrix, x = nf4.random_matrix((150, 320), generator), torch.randn(71, 320, generator=generator)
    exact, uniform = nf4.plainly_expanded(matrix), int4.random_matrix(matrix.shape, 128, generator)
    try:
        library = Library(dtype, cache_dtype=cache_dtype)
        for rows in (x, x[:1]):  # a lone row takes another way
            require_close(library.nf4(matrix)(rows), rows @ exact.T)
        require_close(library.int4(uniform)(x), uniform.matmul(x))
        require_close(library.bfloat16(Dense(exact.bfloat16()))(x), x @ exact.T)
        table = library.in_8_bits(exact)
        require_close(table.head(x), x @ exact.T)
        require_close(table.embeddings(torch.arange(len(exact))), exact)
    except Exception as error:
        advice = "Install gcc, with OpenMP and the C headers: apt install gcc libc6-dev"
        log.warning("The 4-bit kernel is off, so answers are many times slower (%s). %s", error, advice)
        return None
    return library


def _checked_operations(library: Library, config: ModelConfig) -> dict[str, Any]:
    probes, right = Probes(config, torch.device("cpu"), library.dtype, 5, library.cache_dtype), {}
    for operation, job in JOBS.items():
        kernel, twin = getattr(library, operation), getattr(Kernels(), operation)
        probe = getattr(probes, operation)(rows=9)
        try:
            require_close(probe(kernel)(), probe(twin)())
        except ArithmeticError as error:
            log.warning("For %s, our kernel is not used, which may cost speed: %s", job, error)
        else:
            right[operation] = kernel
    return right
