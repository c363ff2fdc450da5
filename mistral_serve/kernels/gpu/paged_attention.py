# mypy: disable-error-code="no-untyped-def"
"""Attention that reads the cache in place, through the block tables.

A row's context is cut into tiles and splits by position alone, so its bits do not depend on the other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mistral_serve.kernels.chunks import Chunks

TILE = 64  # tokens that a program takes at a time
# One stream has only 8 KV heads to spread over the card, so a context is split among several programs. A graph fixes
# how many are launched. Each takes as many splits as the row's real length leaves it, which may be none.
SPLIT_TOKENS, MAX_SPLITS = 256, 32  # a row gets one split for so many tokens
PROGRAMS = 2048  # in all
DECODE = {"num_warps": 4, "num_stages": 3}
PROMPT = {"num_warps": 4, "num_stages": 3}


def paged_attention(queries: Tensor, cache: Tensor, tables: Tensor, positions: Tensor) -> Tensor:
    rows, heads, dim = queries.shape
    block_size, kv_heads = cache.shape[1], cache.shape[2] // 2
    shares = queries.new_empty((rows, heads, MAX_SPLITS, dim), dtype=torch.float32)
    log_weights = queries.new_empty((rows, heads, MAX_SPLITS), dtype=torch.float32)
    output = queries.new_empty((rows, heads, dim))
    _attend_splits[kv_heads, rows, min(triton.cdiv(PROGRAMS, rows * kv_heads), MAX_SPLITS)](
        queries, cache, tables, positions, shares, log_weights, queries.stride(0), tables.stride(0),
        positions.stride(0), kv_heads, heads // kv_heads, dim, block_size, TILE, SPLIT_TOKENS, MAX_SPLITS, **DECODE,
    )  # fmt: skip
    _merge_splits[rows, heads](
        shares, log_weights, positions, output, positions.stride(0), dim, SPLIT_TOKENS, MAX_SPLITS
    )
    return output


def prompt_attention(queries: Tensor, cache: Tensor, chunks: Chunks) -> Tensor:
    _, heads, dim = queries.shape
    block_size, kv_heads = cache.shape[1], cache.shape[2] // 2
    output = queries.new_empty(queries.shape)
    _attend_prompt[heads, len(chunks.runs)](
        queries, cache, chunks.tables, chunks.runs, output, queries.stride(0), chunks.tables.stride(0),
        kv_heads, heads // kv_heads, dim, block_size, TILE, chunks.RUN, **PROMPT,
    )  # fmt: skip
    return output


@triton.jit
def _attend(
    query, positions, cache, table, first, end, leap,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Online softmax over one KV head's tiles from `first` on. Returns the result and the log2 of its weight.

    A tile that lies past a query's position changes none of its bits.
    """
    peak = tl.full([query.shape[0]], -1e30, tl.float32)
    total = tl.zeros([query.shape[0]], tl.float32)
    weighted = tl.zeros(query.shape, tl.float32)
    for start in range(first, end, leap):
        tokens = start + tl.arange(0, TILE)
        live = tokens < end
        slots = tl.load(table + tokens // BLOCK_SIZE, live, 0) * BLOCK_SIZE + tokens % BLOCK_SIZE
        at = cache + slots[:, None] * (2 * KV_HEADS * DIM) + tl.arange(0, DIM)[None, :]
        keys, values = tl.load(at, live[:, None], 0.0), tl.load(at + KV_HEADS * DIM, live[:, None], 0.0)

        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * (DIM**-0.5 * 1.4426950408889634)  # log2(e)
        scores = tl.where(tokens[None, :] <= positions, scores, -1e30)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None], input_precision="ieee")
        peak = new_peak
    return weighted / total[:, None], peak + tl.log2(total)


# Specializing on what varies between steps would stall a request on the compiler.
@triton.jit(do_not_specialize=["tables", "positions", "table_stride", "position_stride"])
def _attend_splits(
    queries, cache, tables, positions, shares, log_weights, query_stride, table_stride, position_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr, SPLIT_TOKENS: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    """Some splits of one row's context, for the query heads of one KV head."""
    kv_head, row = tl.program_id(0), tl.program_id(1)
    position = tl.load(positions + row * position_stride).to(tl.int32)
    splits = tl.minimum(position // SPLIT_TOKENS + 1, MAX_SPLITS)
    if tl.program_id(2) >= splits:
        return
    member, dims = tl.arange(0, 16), tl.arange(0, DIM)[None, :]  # tl.dot takes no fewer than 16 rows
    heads, real = kv_head * GROUP + member, member < GROUP
    query = tl.load(queries + row * query_stride + heads[:, None] * DIM + dims, real[:, None], 0.0)
    for split in range(tl.program_id(2), splits, tl.num_programs(2)):
        share, log_weight = _attend(
            query, position, cache + kv_head * DIM, tables + row * table_stride,
            split * TILE, position + 1, splits * TILE, KV_HEADS, DIM, BLOCK_SIZE, TILE,
        )  # fmt: skip
        index = (row * KV_HEADS * GROUP + heads) * MAX_SPLITS + split
        tl.store(shares + index[:, None] * DIM + dims, share, real[:, None])
        tl.store(log_weights + index, log_weight, real)


@triton.jit(do_not_specialize=["positions", "position_stride"])
def _merge_splits(
    shares, log_weights, positions, output, position_stride,
    DIM: tl.constexpr, SPLIT_TOKENS: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    row, split, dims = tl.program_id(0), tl.arange(0, MAX_SPLITS), tl.arange(0, DIM)
    head = row * tl.num_programs(1) + tl.program_id(1)
    index, worked = head * MAX_SPLITS + split, split <= tl.load(positions + row * position_stride) // SPLIT_TOKENS
    logs = tl.load(log_weights + index, worked, -1e30)
    parts = tl.load(shares + index[:, None] * DIM + dims[None, :], worked[:, None], 0.0)
    weights = tl.exp2(logs - tl.max(logs, 0))
    merged = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + head * DIM + dims, merged.to(output.dtype.element_ty))


@triton.jit(do_not_specialize=["table_stride"])
def _attend_prompt(
    queries, cache, tables, runs, output, query_stride, table_stride,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    TILE: tl.constexpr, RUN: tl.constexpr,
):  # fmt: skip
    """One head of one run of queries."""
    head, run = tl.program_id(0), runs + tl.program_id(1) * 4
    chunk, first = tl.load(run), tl.load(run + 1)
    start, end = tl.load(run + 2).to(tl.int32), tl.load(run + 3).to(tl.int32)
    member, dims = tl.arange(0, RUN)[:, None], head * DIM + tl.arange(0, DIM)[None, :]
    real = start + member < end
    query = tl.load(queries + (first + member) * query_stride + dims, real, 0.0)
    attended, _ = _attend(
        query, start + member, cache + head // GROUP * DIM, tables + chunk * table_stride,
        0, end, TILE, KV_HEADS, DIM, BLOCK_SIZE, TILE,
    )  # fmt: skip
    tl.store(output + (first + member) * (KV_HEADS * GROUP * DIM) + dims, attended.to(output.dtype.element_ty), real)
