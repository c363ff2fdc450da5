# mypy: disable-error-code="no-untyped-def"
"""What lies between a layer's matmuls, each in one launch. Each has the name and the meaning of its plain twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor

HEADS_AT_ONCE = 16  # that a program of RoPE takes
COLUMNS = 1024  # that a program of SwiGLU takes


def add_norm(stream: Tensor, update: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, width = stream.shape
    stream, update = stream.contiguous(), update.contiguous()
    added, normed = torch.empty_like(stream), torch.empty_like(stream)
    _add_norm[(rows,)](stream, update, weight, added, normed, eps, width, triton.next_power_of_2(width), num_warps=8)
    return added, normed


@triton.jit
def _add_norm(stream, update, weight, added, normed, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    columns = tl.arange(0, PADDED)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    total = tl.load(stream + at, real, 0.0).to(tl.float32) + tl.load(update + at, real, 0.0).to(tl.float32)
    total = total.to(added.dtype.element_ty)  # the norm is of what the stream will hold
    tl.store(added + at, total, real)

    values = total.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 0) / WIDTH + eps)
    values *= tl.load(weight + columns, real, 0.0).to(tl.float32)
    tl.store(normed + at, values.to(normed.dtype.element_ty), real)


def rope_and_store(
    qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, cache: Tensor, scales: Tensor | None
) -> Tensor:
    kv_heads, dim = cache.shape[2] // 2, cache.shape[3]
    tokens, all_heads = len(qkv), qkv.shape[1] // dim
    heads = all_heads - 2 * kv_heads
    queries = qkv.new_empty(tokens, heads, dim)
    _rope_and_store[tokens, triton.cdiv(all_heads, HEADS_AT_ONCE)](
        qkv.contiguous(), cos.contiguous(), sin.contiguous(), slots, cache, scales, queries, slots.stride(0),
        heads, kv_heads, dim // 2, triton.next_power_of_2(dim // 2), HEADS_AT_ONCE,
    )  # fmt: skip
    return queries


# `slots` is a column of the step's input matrix. Specializing on its place would stall a request on the compiler.
@triton.jit(do_not_specialize=["slots", "slot_stride"])
def _rope_and_store(
    qkv, cos, sin, slots, cache, scales, queries, slot_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PADDED: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    """A program takes a few of one token's heads, which lie in the order queries, keys, values."""
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None], tl.arange(0, PADDED)[None, :]
    real = (head < HEADS + 2 * KV_HEADS) & (pair < HALF)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + pair
    first, second = tl.load(source, real, 0.0).to(tl.float32), tl.load(source + HALF, real, 0.0).to(tl.float32)

    is_value = head >= HEADS + KV_HEADS  # these turn by no angle
    cosine = tl.where(is_value, 1.0, tl.load(cos + token * HALF + pair, pair < HALF, 0.0).to(tl.float32))
    sine = tl.where(is_value, 0.0, tl.load(sin + token * HALF + pair, pair < HALF, 0.0).to(tl.float32))
    if scales is not None:  # decided when the kernel is compiled
        scale = tl.where(head < HEADS, tl.load(scales + token).to(tl.float32), 1.0)
        cosine, sine = cosine * scale, sine * scale
    new_first = (first * cosine - second * sine).to(cache.dtype.element_ty)
    new_second = (second * cosine + first * sine).to(cache.dtype.element_ty)

    to_queries = queries + (token * HEADS + head) * 2 * HALF + pair
    tl.store(to_queries, new_first, real & (head < HEADS))
    tl.store(to_queries + HALF, new_second, real & (head < HEADS))
    to_cache = cache + (tl.load(slots + token * slot_stride) * 2 * KV_HEADS + head - HEADS) * 2 * HALF + pair
    tl.store(to_cache, new_first, real & (head >= HEADS))
    tl.store(to_cache + HALF, new_second, real & (head >= HEADS))


def swiglu(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    product = gate_up.new_empty(rows, width)
    _swiglu[rows, triton.cdiv(width, COLUMNS)](gate_up.contiguous(), product, width, COLUMNS)
    return product


@triton.jit
def _swiglu(gate_up, product, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, real, 0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, real, 0.0).to(tl.float32)
    tl.store(product + row * WIDTH + columns, (gate * tl.sigmoid(gate) * up).to(product.dtype.element_ty), real)
