"""The test that each fast path passes at start-up, and the sample work for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mistral_serve.kernels.chunks import Chunks
from mistral_serve.schemas.model_config import ModelConfig
from mistral_serve.schemas.paging import BLOCK_SIZE

Work = Callable[[], Tensor]
Probe = Callable[[Any], Work]  # from a form of the operation to a call of it, whose result shows all that it did


def require_close(actual: Tensor, expected: Tensor) -> None:
    """Every row must be within 2% of the plain path's. Rounding makes about 1% at most."""
    if actual.shape != expected.shape:
        raise ArithmeticError(f"its result has the shape {tuple(actual.shape)}, not {tuple(expected.shape)}")
    actual, expected = actual.flatten(1).float(), expected.flatten(1).float()
    error = ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).max().item()
    if not error <= 0.02:  # NaN fails too
        raise ArithmeticError(f"its result differs from the plain path's by {error:.1%}")


class Probes:
    """At a model's own shapes. Each method has the name of its operation in `Kernels`, and takes the number of rows."""

    def __init__(
        self,
        config: ModelConfig,
        device: torch.device,
        dtype: torch.dtype,
        blocks: int,
        cache_dtype: torch.dtype | None = None,
    ) -> None:
        """`blocks` is the size of the sample cache."""
        self._config, self._device, self._dtype, self._blocks = config, device, dtype, blocks
        self._cache_dtype = cache_dtype or dtype
        self._generator = torch.Generator().manual_seed(0)

    def add_norm(self, rows: int) -> Probe:
        stream, update = self._noise(rows, self._config.width), self._noise(rows, self._config.width)
        weight = self._noise(self._config.width)
        return lambda add_norm: lambda: torch.cat(add_norm(stream, update, weight, self._config.norm_eps), dim=1)

    def rope_and_store(self, rows: int) -> Probe:
        qkv = self._noise(rows, self._config.matrix_shapes["qkv"][0])
        angles = self._noise(rows, self._config.head_dim // 2)
        cos, sin = angles.cos(), angles.sin()
        scales = 1 + self._noise(rows).abs() if self._config.query_scale else None
        slots = torch.randperm(self._blocks * BLOCK_SIZE, generator=self._generator)[:rows].to(self._device)

        def probe(rope_and_store: Callable[..., Tensor]) -> Work:
            cache = torch.zeros_like(self._cache())

            def work() -> Tensor:
                queries = rope_and_store(qkv.clone(), cos, sin, slots, cache, scales)
                return torch.cat([queries, cache.flatten(0, 1).index_select(0, slots)], dim=1)

            return work

        return probe

    def swiglu(self, rows: int) -> Probe:
        gate_up = self._noise(rows, 2 * self._config.mlp_width)
        return lambda swiglu: lambda: swiglu(gate_up)

    def decode_attention(self, rows: int) -> Probe:
        """The rows' lengths run from nearly the whole cache down to one token."""
        tables = torch.randint(self._blocks, (rows, self._blocks), generator=self._generator).to(self._device)
        positions = torch.linspace(self._blocks * BLOCK_SIZE - 3, 0, rows).long().to(self._device)
        queries, cache = self._noise(rows, self._config.heads, self._config.head_dim), self._cache()
        return lambda attention: lambda: attention(queries, cache, tables, positions)

    def prompt_attention(self, rows: int) -> Probe:
        """A prompt's first chunk, and another's that ends with the cache."""
        tables, end = (
            torch.randint(self._blocks, (2, self._blocks), generator=self._generator),
            self._blocks * BLOCK_SIZE,
        )
        chunks = Chunks([(0, rows), (end - 3 * rows, end)], tables.tolist(), self._device)
        queries, cache = self._noise(4 * rows, self._config.heads, self._config.head_dim), self._cache()
        return lambda attention: lambda: attention(queries, cache, chunks)

    def _cache(self) -> Tensor:
        shape = self._blocks, BLOCK_SIZE, 2 * self._config.kv_heads, self._config.head_dim
        return self._noise(*shape).to(self._cache_dtype)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._device, self._dtype)
