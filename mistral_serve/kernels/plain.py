"""Each operation in plain PyTorch: the twin of its kernel, and what runs where there is none.

A layer's cache is [blocks, BLOCK_SIZE, 2 * kv_heads, dim]: each token's keys, then its values.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Attend = Callable[[Tensor, Tensor], Tensor]  # queries [tokens, heads, dim] and a layer's cache, to the queries' shape


def add_norm(stream: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The residual stream with the update added, and its RMSNorm."""
    stream = stream + update
    return stream, F.rms_norm(stream, weight.shape, weight, eps)


def rope_and_store(
    qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, cache: Tensor, scales: Tensor | None
) -> Tensor:
    """Turn queries and keys by their angles, put keys and values into their slots, and return the queries.

    `qkv` is [tokens, (heads + 2 * kv_heads) * dim], and is used up. `cos` and `sin` are [tokens, dim / 2].
    `scales` is [tokens], and multiplies the queries alone.
    """
    kv_heads, dim = cache.shape[2] // 2, cache.shape[3]
    qkv = qkv.unflatten(1, (-1, dim))
    first, second = qkv[:, :-kv_heads].chunk(2, dim=2)
    cos, sin = cos[:, None], sin[:, None]
    first_by_sin = first * sin
    first.mul_(cos).addcmul_(second, sin, value=-1)
    second.mul_(cos).add_(first_by_sin)
    cache.flatten(0, 1).index_copy_(0, slots, qkv[:, -2 * kv_heads :])
    queries = qkv[:, : -2 * kv_heads]
    return queries if scales is None else queries.mul_(scales[:, None, None])


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate).mul_(up)


def gather_attention(queries: Tensor, cache: Tensor, tables: Tensor, positions: Tensor) -> Tensor:
    """One query [heads, dim] a row, over its blocks up to its position. This copies them, and the kernel does not."""
    context = cache.index_select(0, tables.flatten()).view(len(tables), -1, *cache.shape[2:])
    keys, values = context.transpose(1, 2).chunk(2, dim=1)  # [rows, kv_heads, context, dim]
    visible = torch.arange(keys.shape[2], device=keys.device) <= positions.view(-1, 1, 1, 1)
    # The heads that share a key stand in for query positions. `enable_gqa` with a mask takes a slow kernel.
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    return F.scaled_dot_product_attention(grouped, keys, values, visible).flatten(1, 2)


def gather_prefill(table: Tensor, start: int, end: int) -> Attend:
    """A prompt's attention, which has no kernel: the queries of one sequence, at positions `start` to `end`."""
    # `is_causal` aligns the mask with the first key, which is wrong after cached tokens.
    mask = _mask_after_cached_tokens(start, end, table.device) if start else None

    def attend(queries: Tensor, cache: Tensor) -> Tensor:
        context = cache.index_select(0, table).flatten(0, 1)[:end]
        keys, values = context.transpose(0, 1)[:, None].chunk(2)  # [kv_heads, 1, context, dim]
        grouped = queries.transpose(0, 1).unflatten(0, (len(keys), -1))  # [kv_heads, group, tokens, dim]
        keys, values = (part.expand(-1, grouped.shape[1], -1, -1) for part in (keys, values))
        output = F.scaled_dot_product_attention(grouped, keys, values, mask, is_causal=mask is None)
        return output.flatten(0, 1).transpose(0, 1)

    return attend


def _mask_after_cached_tokens(start: int, end: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.arange(end) <= torch.arange(start, end)[:, None]
    # This one only names the shape, so flash attention can take it. It takes seconds to import, for no gain on a CPU.
    from torch.nn.attention.bias import causal_lower_right

    return causal_lower_right(end - start, end)
