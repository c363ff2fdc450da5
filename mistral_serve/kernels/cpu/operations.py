"""What lies between a layer's matmuls, in C. In torch it is dozens of calls, which dominate a small model's step."""

from torch import Tensor

from mistral_serve.kernels.cpu.library import Library


class Operations:
    """Each method has the name and the meaning of its twin in `Kernels`. Activations must be in the library's type."""

    def __init__(self, library: Library) -> None:
        self._run = library.run

    def add_norm(self, stream: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        rows, width = stream.shape
        added, normed = stream.new_empty(rows, width), stream.new_empty(rows, width)
        self._run("add_norm", [stream, update, weight, added, normed], eps, rows, width)
        return added, normed

    def rope_and_store(
        self, qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, cache: Tensor, scales: Tensor | None
    ) -> Tensor:
        kv_heads, dim = cache.shape[2] // 2, cache.shape[3]
        tokens, heads = qkv.shape[0], qkv.shape[1] // dim - 2 * kv_heads
        queries = qkv.new_empty(tokens, heads, dim)
        self._run("rope_and_store", [qkv, cos, sin, slots, cache, scales, queries], tokens, heads, kv_heads, dim)
        return queries

    def swiglu(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape[0], gate_up.shape[1] // 2
        product = gate_up.new_empty(rows, width)
        self._run("swiglu", [gate_up, product], rows, width)
        return product

    def decode_attention(self, queries: Tensor, cache: Tensor, tables: Tensor, positions: Tensor) -> Tensor:
        rows, heads, dim = queries.shape
        kv_heads, output = cache.shape[2] // 2, queries.new_empty(rows, heads, dim)
        tensors = [queries, cache, tables, positions, output]
        self._run("paged_attention", tensors, *tables.shape, kv_heads, heads // kv_heads, dim)
        return output
