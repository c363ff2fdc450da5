"""The C functions, as Python calls them. A call releases the GIL."""

from collections.abc import Sequence
from ctypes import c_char_p, c_float, c_int, c_long, c_void_p

import torch
from torch import Tensor

from mistral_serve.kernels.cpu import build

_SIGNATURES = {
    "variant": (c_char_p, []),
    "tiles_bytes": (c_long, [c_long] * 2),
    "scratch_bytes": (c_long, [c_long] * 2),
    "nf4_pack": (None, [c_void_p] * 3 + [c_long] * 2 + [c_int]),
    "nf4_matmul": (None, [c_void_p] * 4 + [c_long] * 3 + [c_int]),
    "bfloat16_matmul": (None, [c_void_p] * 4 + [c_long] * 3 + [c_int]),
    "add_norm": (None, [c_void_p] * 5 + [c_float] + [c_long] * 2 + [c_int]),
    "rope_and_store": (None, [c_void_p] * 7 + [c_long] * 4 + [c_int]),
    "swiglu": (None, [c_void_p] * 2 + [c_long] * 2 + [c_int]),
    "paged_attention": (None, [c_void_p] * 5 + [c_long] * 5 + [c_int]),
}


class Library:
    def __init__(self, dtype: torch.dtype, target: tuple[str, ...] = build.NATIVE) -> None:
        """Its activations are in bfloat16 if `dtype` is that, and else in float32."""
        self.dtype = dtype if dtype == torch.bfloat16 else torch.float32
        self.functions = build.load_library((*target, "-DBFLOAT16") if dtype == torch.bfloat16 else target)
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self.functions, name)
            function.restype, function.argtypes = result, arguments
        self.variant: str = self.functions.variant().decode()

    def run(self, name: str, tensors: Sequence[Tensor | None], *sizes: float) -> None:
        """Every kernel takes its tensors, then their sizes, then the number of threads, which is torch's."""
        # What a kernel writes to is contiguous already.
        dense = [None if tensor is None else tensor.contiguous() for tensor in tensors]
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in dense]
        getattr(self.functions, name)(*pointers, *sizes, torch.get_num_threads())
