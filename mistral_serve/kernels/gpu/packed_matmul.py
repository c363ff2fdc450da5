# mypy: disable-error-code="no-untyped-def"
"""x @ W.T from repacked weights. They are the tensor cores' first operand, so they go from the lookup straight in.

A row's sum runs over the inputs in their order, whatever the tiling and whichever rows come with it. So its bits depend
only on the number of splits.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mistral_serve.kernels.gpu.repacked import STEP, Steps


class Tiling(NamedTuple):
    """What one program takes, and with which means."""

    rows: int
    outputs: int
    warps: int
    stages: int


# Those that race, by the most rows that they are for. Beyond the last, several programs share a tile's rows.
TILINGS = {
    16: [Tiling(16, 128, 4, 4), Tiling(16, 64, 4, 4)],
    32: [Tiling(32, 128, 4, 4), Tiling(32, 64, 4, 4)],
    64: [Tiling(64, 128, 8, 3)],  # four warps would run out of registers
    128: [Tiling(128, 128, 8, 2)],
}


def splits_for(shape: tuple[int, ...], multiprocessors: int) -> int:
    """A narrow matrix has too few tiles to fill a card, so its inputs are split too. No race may decide this."""
    return max(min(3 * multiprocessors // triton.cdiv(shape[0], 128), shape[1] // (4 * STEP)), 1)


def new_counters(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """For each tile, how many of its splits are done. A call leaves them at zero, so calls in turn can share them."""
    return torch.zeros(triton.cdiv(shape[0], 64), dtype=torch.int32, device=device)


def packed_matmul(matrix: Steps, x: Tensor, tiling: Tiling, splits: int, counters: Tensor) -> Tensor:
    rows, (outputs, inputs), (steps, stride, _) = len(x), matrix.shape, matrix.codes.shape
    if splits > 1 and rows > tiling.rows:  # they would share their counters
        return torch.cat([packed_matmul(matrix, part, tiling, splits, counters) for part in x.split(tiling.rows)])
    if inputs % STEP:
        x = torch.nn.functional.pad(x, (0, -inputs % STEP))
    y = x.new_empty(rows, outputs)
    parts = x.new_empty((splits, rows, outputs) if splits > 1 else 4, dtype=torch.float32)
    _matmul[triton.cdiv(rows, tiling.rows), triton.cdiv(outputs, tiling.outputs), splits](
        x.contiguous(), matrix.codes, matrix.scales, y, parts, counters, rows, outputs, steps * STEP, stride,
        tiling.rows, tiling.outputs, tiling.stages, *_format(matrix), num_warps=tiling.warps,
    )  # fmt: skip
    return y


def expand(matrix: Steps) -> Tensor:
    """The very weights that `packed_matmul` multiplies by."""
    steps, stride, _ = matrix.codes.shape
    weights = matrix.codes.new_empty((stride, steps * STEP), dtype=matrix.dtype)
    _expand[steps, stride // 64](matrix.codes, matrix.scales, weights, stride, steps * STEP, *_format(matrix))
    return weights[: matrix.shape[0], : matrix.shape[1]]


def _format(matrix: Steps) -> tuple[int | str, ...]:
    return len(matrix.scales) // len(matrix.codes), *_lookups(type(matrix), matrix.dtype)


@cache
def _lookups(kind: type[Steps], dtype: torch.dtype) -> list[str]:
    """Passed as arguments. As globals, Triton 3.3's cache would miss a change in them."""
    return [kind.ptx(dtype, quarter) for quarter in range(4)]


@triton.jit
def _weights(codes, scales, like, LOOKUP: tl.constexpr):
    return tl.inline_asm_elementwise(LOOKUP, "=r,r,r,r", [codes, scales], like.dtype.element_ty, True, 2)


@triton.jit
def _scales(at, stride, WORDS: tl.constexpr):
    """Of a step's four quarters."""
    first = tl.load(at)
    second = tl.load(at + stride) if WORDS == 4 else first
    third = tl.load(at + WORDS // 2 * stride) if WORDS > 1 else first
    return first, second, third, tl.load(at + 3 * stride) if WORDS == 4 else third


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x, codes, scales, y, parts, counters, rows, outputs, inputs, stride,
    ROWS: tl.constexpr, TILE: tl.constexpr, STAGES: tl.constexpr, WORDS: tl.constexpr,
    Q0: tl.constexpr, Q1: tl.constexpr, Q2: tl.constexpr, Q3: tl.constexpr,
):  # fmt: skip
    tile, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    output, row = tile * TILE + tl.arange(0, TILE)[:, None], tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    first, last = split * (inputs // 128) // splits, (split + 1) * (inputs // 128) // splits
    x, codes, scales = x + first * 128, codes + first * stride * 32, scales + first * stride * WORDS
    code_at, x_at = output * 32 + tl.arange(0, 32)[None, :], row * inputs + tl.arange(0, 32)[:, None]

    total = tl.zeros((TILE, ROWS), tl.float32)
    for _ in tl.range(first, last, num_stages=STAGES):
        words = tl.load(codes + code_at)
        s0, s1, s2, s3 = _scales(scales + output, stride, WORDS)
        total = tl.dot(_weights(words, s0, x, Q0), tl.load(x + x_at, row < rows, 0.0), total)
        total = tl.dot(_weights(words, s1, x, Q1), tl.load(x + 32 + x_at, row < rows, 0.0), total)
        total = tl.dot(_weights(words, s2, x, Q2), tl.load(x + 64 + x_at, row < rows, 0.0), total)
        total = tl.dot(_weights(words, s3, x, Q3), tl.load(x + 96 + x_at, row < rows, 0.0), total)
        x, codes, scales = x + 128, codes + stride * 32, scales + stride * WORDS

    at, real = row * outputs + output, (row < rows) & (output < outputs)
    if splits > 1:
        # The split that ends last adds up all, in their order. Atomic adds would round differently from run to run,
        # and a second kernel would cost a launch.
        tl.store(parts + split * rows * outputs + at, total, real)
        tl.debug_barrier()  # every thread has stored before one of them counts
        if tl.atomic_add(counters + tile, 1, sem="acq_rel") == splits - 1:  # Triton 3.3 cannot return early from here
            tl.store(counters + tile, 0)
            whole = tl.zeros((TILE, ROWS), tl.float32)
            for other in range(splits):
                whole += tl.load(parts + other * rows * outputs + at, real, 0.0, cache_modifier=".cg")
            tl.store(y + at, whole.to(y.dtype.element_ty), real)
    else:
        tl.store(y + at, total.to(y.dtype.element_ty), real)


@triton.jit
def _expand(
    codes, scales, weights, stride, inputs,
    WORDS: tl.constexpr, Q0: tl.constexpr, Q1: tl.constexpr, Q2: tl.constexpr, Q3: tl.constexpr,
):  # fmt: skip
    step, column = tl.program_id(0), tl.arange(0, 32)[None, :]
    output = tl.program_id(1) * 64 + tl.arange(0, 64)[:, None]
    words = tl.load(codes + (step * stride + output) * 32 + column)
    s0, s1, s2, s3 = _scales(scales + step * stride * WORDS + output, stride, WORDS)
    at = weights + output * inputs + step * 128 + column
    tl.store(at, _weights(words, s0, weights, Q0))
    tl.store(at + 32, _weights(words, s1, weights, Q1))
    tl.store(at + 64, _weights(words, s2, weights, Q2))
    tl.store(at + 96, _weights(words, s3, weights, Q3))
