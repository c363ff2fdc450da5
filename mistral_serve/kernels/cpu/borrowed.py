"""Other libraries' matmuls for a CPU. They serve exact float32, unquantized models, and machines with no compiler."""

import logging

import torch

from mistral_serve.kernels import Linear, plain
from mistral_serve.kernels.check import require_close
from mistral_serve.quant.nf4 import Matrix4bit, repacked_for_cpu
from mistral_serve.runtime import hardware

log = logging.getLogger(__name__)


def dense(weight: torch.Tensor, *, halve: bool) -> Linear:
    """The fastest plain matmul for a few rows. `halve` lets it hold a float32 matrix in float16."""
    # A decode step is bound by reading the weights. FBGEMM reads float16, and computes in float32.
    if halve and weight.dtype == torch.float32 and torch.backends.quantized.engine in ("x86", "fbgemm"):
        halved = torch.ops.quantized.linear_prepack_fp16(weight, None)
        return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, halved)
    # oneDNN lays the matrix out once, where F.linear does so at every call. It is not used for float32, where it
    # gains little and its cache of a kernel for each row count grows by 200 MB.
    if weight.dtype == torch.bfloat16 and hardware.cpu_has_bfloat16() and torch.backends.mkldnn.is_available():
        blocked = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, blocked, None, "none", [], "")
    return plain.linear(weight)


def repacked(matrix: Matrix4bit) -> Linear:
    """bitsandbytes' fused kernel for CPUs with AVX512-BF16. It needs a private layout, so it is checked first."""
    try:
        fast = repacked_for_cpu(matrix)
        probe = torch.randn(2, matrix.shape[1], generator=torch.Generator().manual_seed(0)).bfloat16()
        require_close(fast(probe), matrix.matmul(probe))
    except Exception as error:
        log.debug("bitsandbytes' CPU kernel is not used for a %s matrix: %r", matrix.shape, error)
        return matrix.matmul
    return fast
