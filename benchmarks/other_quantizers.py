"""What bitsandbytes and llama.cpp make of a matrix. Each takes its values and its inputs' mean squares."""

import ctypes
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

Rounding = Callable[[Tensor, Tensor], Tensor]
GGML_TYPES = {"q4_0": 2, "q4_K": 12}  # both take 4.5 bits a weight, as NF4 does


def by_bitsandbytes(values: Tensor, squares: Tensor) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    return dequantize_4bit(*quantize_4bit(values, blocksize=64, quant_type="nf4"))


def ggml_library() -> Path | None:
    """The one that `pip install llama-cpp-python` builds."""
    package = find_spec("llama_cpp")
    return Path(package.origin).parent / "lib" / "libggml-base.so" if package and package.origin else None


def by_llama_cpp(library: Path) -> dict[str, Rounding]:
    ggml = ctypes.CDLL(str(library))
    return {
        "llama.cpp, Q4_0": partial(_by_ggml, ggml, "q4_0", False),
        "llama.cpp, Q4_K": partial(_by_ggml, ggml, "q4_K", False),
        "llama.cpp, Q4_K with an importance matrix": partial(_by_ggml, ggml, "q4_K", True),
    }


def _by_ggml(ggml: ctypes.CDLL, kind: str, weighted: bool, values: Tensor, squares: Tensor) -> Tensor:
    """Four rows go as one, since a small model's do not fill blocks of 256."""
    rows, importance = values.reshape(-1, 4 * values.shape[1]), squares.repeat(4)
    packed, result = torch.empty(values.numel(), dtype=torch.uint8), torch.empty_like(values)
    source, middle, target, weights = (ctypes.c_void_p(each.data_ptr()) for each in (rows, packed, result, importance))
    sizes = map(ctypes.c_int64, (0, *rows.shape))
    ggml.ggml_quantize_chunk(GGML_TYPES[kind], source, middle, *sizes, weights if weighted else None)
    getattr(ggml, f"dequantize_row_{kind}")(middle, target, ctypes.c_int64(values.numel()))
    return result
