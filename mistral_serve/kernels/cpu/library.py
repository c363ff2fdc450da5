"""The C kernels, as Python calls them. A call releases the GIL."""

from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_float, c_int, c_long, c_void_p
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mistral_serve.kernels import Linear, Tables
from mistral_serve.kernels.chunks import Chunks
from mistral_serve.kernels.cpu import build
from mistral_serve.quant import Dense, int4, nf4
from mistral_serve.runtime import hardware

_SIGNATURES = {
    "variant": (c_char_p, []),
    "matrix_bytes": (c_long, [c_long] * 3),
    "scratch_bytes": (c_long, [c_long] * 2),
    "pack": (None, [c_void_p] * 4 + [c_long] * 3 + [c_int]),
    "pack_bytes": (None, [c_void_p] * 2 + [c_long] * 2 + [c_int]),
    "rows_of_bytes": (None, [c_void_p] * 3 + [c_long] * 2 + [c_int]),
    "packed_matmul": (None, [c_void_p] * 4 + [c_long] * 4 + [c_int]),
    "bfloat16_matmul": (None, [c_void_p] * 4 + [c_long] * 3 + [c_int]),
    "add_norm": (None, [c_void_p] * 5 + [c_float] + [c_long] * 2 + [c_int]),
    "rope_and_store": (None, [c_void_p] * 7 + [c_long] * 4 + [c_int]),
    "swiglu": (None, [c_void_p] * 2 + [c_long] * 2 + [c_int]),
    "decode_attention": (None, [c_void_p] * 5 + [c_long] * 5 + [c_int]),
    "prompt_attention": (None, [c_void_p] * 5 + [c_long] * 6 + [c_int]),
}
_NF4, _INT8 = 0, 8  # as tiles.h names them
_KEPT_SCRATCH = 1 << 19  # bytes; a matmul that needs more takes so long that allocating them does not show
_ROWS_AT_ONCE = 1024  # of a table, that are widened to be rounded; a whole number of tiles


class Library:
    """Its matmuls share one scratch space, so they are for one thread at a time.

    The other operations have the names and the meanings of their twins in `Kernels`, and need the library's type.
    In torch they are dozens of calls, which dominate a small model's step.
    """

    def __init__(
        self, dtype: torch.dtype, target: tuple[str, ...] = build.NATIVE, cache_dtype: torch.dtype | None = None
    ) -> None:
        """Its activations are in bfloat16 if `dtype` is that, and else in float32. So is its cache."""
        self.dtype = dtype if dtype == torch.bfloat16 else torch.float32
        self.cache_dtype = torch.bfloat16 if cache_dtype == torch.bfloat16 else self.dtype
        types = {"-DBFLOAT16": self.dtype, "-DBFLOAT16_CACHE": self.cache_dtype}
        self._functions = build.load_library((*target, *(flag for flag in types if types[flag] == torch.bfloat16)))
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(self._functions, name)
            function.restype, function.argtypes = result, arguments
        self.variant: str = self._functions.variant().decode()
        self.by_layout: dict[str | None, Callable[[Any], Linear]] = {
            "nf4": self.nf4,
            "int4": self.int4,
            "bfloat16": self.bfloat16,
        }
        self._scratch = torch.empty(_KEPT_SCRATCH, dtype=torch.uint8)

    def nf4(self, matrix: nf4.Matrix4bit) -> Linear:
        return self._packed([matrix.packed, matrix.absmax.bfloat16(), None], (*matrix.shape, _NF4))

    def int4(self, matrix: int4.MatrixInt4) -> Linear:
        scales, zeros = matrix.by_run()
        return self._packed([matrix.packed, scales.float(), zeros], (*matrix.shape, int4.run_length(matrix.group_size)))

    def bfloat16(self, matrix: Dense) -> Linear:
        return partial(self._multiply, "bfloat16_matmul", matrix.values, matrix.shape, matrix.shape[1] * 4)  # float32

    def in_8_bits(self, table: Tensor) -> Tables:
        """Both uses of one copy, in which each 64 values share a scale. The width must be a multiple of that."""
        (outputs, width), size = table.shape, self._functions.matrix_bytes
        tiles = hardware.empty_on_host((size(outputs, width, _INT8),), torch.uint8)
        for start in range(0, outputs, _ROWS_AT_ONCE):
            rows = table[start : start + _ROWS_AT_ONCE].float()
            self._run("pack_bytes", [rows, tiles[size(start, width, _INT8) :]], *rows.shape)

        def embeddings(token_ids: Tensor) -> Tensor:
            if not all(0 <= token_id < outputs for token_id in token_ids.tolist()):  # C would read anywhere
                raise IndexError("a token id is not in the vocabulary")
            rows = self._empty(len(token_ids), width)
            self._run("rows_of_bytes", [tiles, token_ids, rows], *rows.shape)
            return rows

        return Tables(embeddings, self._of_tiles(tiles, (outputs, width, _INT8)))

    def add_norm(self, stream: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        rows, width = stream.shape
        added, normed = self._empty(rows, width), self._empty(rows, width)
        self._run("add_norm", [stream, update, weight, added, normed], eps, rows, width)
        return added, normed

    def rope_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, cache: Tensor, scales: Tensor | None
    ) -> Tensor:
        kv_heads, dim = cache.shape[2] // 2, cache.shape[3]
        tokens, heads = qkv.shape[0], qkv.shape[1] // dim - 2 * kv_heads
        queries = self._empty(tokens, heads, dim)
        self._run("rope_and_store", [qkv, cos, sin, slots, cache, scales, queries], tokens, heads, kv_heads, dim)
        return queries

    def swiglu(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape[0], gate_up.shape[1] // 2
        product = self._empty(rows, width)
        self._run("swiglu", [gate_up, product], rows, width)
        return product

    def decode_attention(self, queries: Tensor, cache: Tensor, tables: Tensor, positions: Tensor) -> Tensor:
        rows, heads, dim = queries.shape
        kv_heads, output = cache.shape[2] // 2, self._empty(rows, heads, dim)
        tensors = [queries, cache, tables, positions, output]
        self._run("decode_attention", tensors, *tables.shape, kv_heads, heads // kv_heads, dim)
        return output

    def prompt_attention(self, queries: Tensor, cache: Tensor, chunks: Chunks) -> Tensor:
        _, heads, dim = queries.shape
        kv_heads, output = cache.shape[2] // 2, self._empty(*queries.shape)
        sizes = len(chunks.runs), chunks.RUN, chunks.tables.shape[1], kv_heads, heads // kv_heads, dim
        self._run("prompt_attention", [queries, cache, chunks.tables, chunks.runs, output], *sizes)
        return output

    def _packed(self, tensors: list[Tensor | None], sizes: tuple[int, ...]) -> Linear:
        """The layer holds the same 4 bits in another order, so the matrix can go."""
        tiles = hardware.empty_on_host((self._functions.matrix_bytes(*sizes),), torch.uint8)
        self._run("pack", [*tensors, tiles], *sizes)
        return self._of_tiles(tiles, sizes)

    def _of_tiles(self, tiles: Tensor, sizes: tuple[int, ...]) -> Linear:
        return partial(self._multiply, "packed_matmul", tiles, sizes, self._functions.scratch_bytes(1, sizes[1]))

    def _multiply(self, kernel: str, weights: Tensor, sizes: tuple[int, ...], row_scratch: int, x: Tensor) -> Tensor:
        """`sizes` start with the outputs and the inputs."""
        if x.dtype != self.dtype:  # a step comes here hundreds of times, and a `to` that changes nothing is not free
            return self._multiply(kernel, weights, sizes, row_scratch, x.to(self.dtype)).to(x.dtype)
        rows, width = x.shape
        if width != sizes[1]:  # C would read past its end
            raise ValueError(f"a matrix with {sizes[1]} inputs was given {width}")
        y, needed = self._empty(rows, sizes[0]), rows * row_scratch
        scratch = self._scratch if needed <= _KEPT_SCRATCH else hardware.empty_on_host((needed,), torch.uint8)
        self._run(kernel, [weights, x, y, scratch], rows, *sizes)
        return y

    def _empty(self, *shape: int) -> Tensor:
        return hardware.empty_on_host(shape, self.dtype)

    def _run(self, name: str, tensors: Sequence[Tensor | None], *sizes: float) -> None:
        """Every kernel takes its tensors, then their sizes, then the number of threads, which is torch's."""
        # What a kernel writes to is contiguous already.
        dense = [None if tensor is None else tensor.contiguous() for tensor in tensors]
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in dense]
        getattr(self._functions, name)(*pointers, *sizes, torch.get_num_threads())
