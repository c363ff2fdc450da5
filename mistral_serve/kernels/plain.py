"""Each operation in plain PyTorch: the twin of its kernel, and what runs where there is none.

A layer's cache is [blocks, BLOCK_SIZE, 2 * kv_heads, dim]: each token's keys, then its values. It may be narrower
than the activations.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mistral_serve.kernels.chunks import Chunks
from mistral_serve.schemas.paging import blocks_for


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
    cache.flatten(0, 1).index_copy_(0, slots, qkv[:, -2 * kv_heads :].to(cache.dtype))
    queries = qkv[:, : -2 * kv_heads]
    return queries if scales is None else queries.mul_(scales[:, None, None])


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate).mul_(up)


def gather_attention(queries: Tensor, cache: Tensor, tables: Tensor, positions: Tensor) -> Tensor:
    """One query [heads, dim] a row, over its blocks up to its position. This copies them, and the kernel does not."""
    context = cache.index_select(0, tables.flatten()).view(len(tables), -1, *cache.shape[2:]).to(queries.dtype)
    visible = torch.arange(context.shape[1], device=context.device) <= positions.view(-1, 1, 1, 1)
    # A slot past the position holds whatever another request left there, and the mask would not stop a NaN.
    context = context.transpose(1, 2).masked_fill_(~visible.mT, 0)
    keys, values = context.chunk(2, dim=1)  # [rows, kv_heads, context, dim]
    # The heads that share a key stand in for query positions. `enable_gqa` with a mask takes a slow kernel.
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    return F.scaled_dot_product_attention(grouped, keys, values, visible).flatten(1, 2)


def gather_prompts(queries: Tensor, cache: Tensor, chunks: Chunks) -> Tensor:
    """Each chunk's queries [tokens, heads, dim], over a copy of its sequence's blocks."""
    outputs, parts = [], queries.split([end - start for start, end in chunks.bounds])
    for part, table, (_, end), mask in zip(parts, chunks.tables, chunks.bounds, chunks.masks, strict=True):
        context = cache.index_select(0, table[: blocks_for(end)]).flatten(0, 1)[:end].to(queries.dtype)
        keys, values = context.transpose(0, 1)[:, None].chunk(2)  # [kv_heads, 1, context, dim]
        grouped = part.transpose(0, 1).unflatten(0, (len(keys), -1))  # [kv_heads, group, tokens, dim]
        keys, values = (each.expand(-1, grouped.shape[1], -1, -1) for each in (keys, values))
        output = F.scaled_dot_product_attention(grouped, keys, values, mask, is_causal=mask is None)
        outputs.append(output.flatten(0, 1).transpose(0, 1))
    return torch.cat(outputs)
