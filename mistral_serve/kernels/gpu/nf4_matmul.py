# mypy: disable-error-code="no-untyped-def"
"""x @ W.T for a few rows, from bitsandbytes' own bytes.

bitsandbytes looks each weight up in shared memory. Here the sixteen values sit in registers, and the weights are the
first operand of the tensor cores' instruction, so they go from there straight into the product.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from mistral_serve.quant import nf4
from mistral_serve.quant.nf4 import Matrix4bit

MAX_ROWS = 64
DTYPES = (torch.bfloat16, torch.float16)


def lookup_ptx(dtype: torch.dtype, high: bool) -> str:
    """PTX that turns the four bytes in $2 into the values of their high or low nibbles, two in $0 and two in $1.

    `prmt` picks four of eight bytes, by four nibbles. So the table is cut into its values' low and high bytes, each of
    those planes is looked up by a nibble's three low bits in both of its halves, and the fourth bit picks the half.
    """
    table = torch.tensor(nf4.VALUES, dtype=torch.float32).to(dtype)
    planes = table.view(torch.uint8).view(16, 2).T.contiguous().view(torch.int32).tolist()
    lines = ["{", ".reg .b32 codes, index, pick, lower, upper, plane0, plane1;", "mov.b32 codes, $2;"]
    for result in ("$0", "$1"):
        lines += ["and.b32 index, codes, 0x7777;"]
        lines += ["shr.b32 pick, codes, 1;", "and.b32 pick, pick, 0x4444;", "or.b32 pick, pick, 0x3210;"]
        for plane, words in enumerate(planes):
            a, b, c, d = (hex(word & 0xFFFFFFFF) for word in words)
            lines += [f"prmt.b32 lower, {a}, {b}, index;", f"prmt.b32 upper, {c}, {d}, index;"]
            lines += [f"prmt.b32 plane{plane}, lower, upper, pick;"]
        lines += [f"prmt.b32 {result}, plane0, plane1, {'0x7351' if high else '0x6240'};", "shr.b32 codes, codes, 16;"]
    return "\n".join([*lines, "}"])


# One block of PTX with two results would send one through shared memory. Of two blocks, ptxas merges the common part.
_LOOKUPS = {dtype: (lookup_ptx(dtype, high=True), lookup_ptx(dtype, high=False)) for dtype in DTYPES}


@dataclass(frozen=True)
class Tiling:
    """How a matrix is cut into programs. A narrow one has too few tiles to fill a card, so its inputs are split too."""

    outputs: int  # of one program
    splits: int


def tilings(shape: tuple[int, ...], multiprocessors: int) -> list[Tiling]:
    """Those worth timing: about two, four and eight programs for each multiprocessor."""
    found = []
    for outputs in (64, 128):
        tiles, most = triton.cdiv(shape[0], outputs), max(shape[1] // (4 * nf4.BLOCK), 1)
        for programs in (2, 4, 8):
            found.append(Tiling(outputs, min(max(programs * multiprocessors // tiles, 1), most)))
    return list(dict.fromkeys(found))


def new_counters(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """For each tile, how many of its splits are done. A call leaves them at zero, so calls in turn can share them."""
    return torch.zeros(triton.cdiv(shape[0], 64), dtype=torch.int32, device=device)


def nf4_matmul(matrix: Matrix4bit, x: Tensor, tiling: Tiling, counters: Tensor) -> Tensor:
    rows, (outputs, inputs) = len(x), matrix.shape
    y = x.new_empty(rows, outputs)
    parts = x.new_empty((tiling.splits, rows, outputs) if tiling.splits > 1 else 4, dtype=torch.float32)
    _matmul[triton.cdiv(outputs, tiling.outputs), tiling.splits](
        x.contiguous(), matrix.packed, matrix.absmax, y, parts, counters, rows, outputs, inputs,
        max(triton.next_power_of_2(rows), 16), tiling.outputs, outputs % tiling.outputs != 0, *_LOOKUPS[x.dtype],
        num_warps=4, num_stages=4,
    )  # fmt: skip
    return y


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    x, packed, absmax, y, parts, counters, rows, outputs, inputs,
    ROWS: tl.constexpr, TILE: tl.constexpr, RAGGED: tl.constexpr, HIGH: tl.constexpr, LOW: tl.constexpr,
):  # fmt: skip
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    output, row = tile * TILE + tl.arange(0, TILE), tl.arange(0, ROWS)
    source = tl.minimum(output, outputs - 1) if RAGGED else output  # the row of the matrix that it reads
    blocks = inputs // 64
    # Spelt out so that the compiler sees the alignment, and copies 16 bytes at a time.
    code_rows = packed + (source * blocks * 32)[:, None] + tl.arange(0, 32)[None, :]
    x_rows = x + row[:, None] * inputs + tl.arange(0, 64)[None, :]

    total = tl.zeros((TILE, ROWS), tl.float32)
    for block in range(split * blocks // splits, (split + 1) * blocks // splits):
        codes, scales = tl.load(code_rows + block * 32), tl.load(absmax + source * blocks + block)
        even = tl.inline_asm_elementwise(HIGH, "=r,=r,r", [codes], x.dtype.element_ty, True, 4)
        odd = tl.inline_asm_elementwise(LOW, "=r,=r,r", [codes], x.dtype.element_ty, True, 4)
        x_even, x_odd = tl.split(tl.load(x_rows + block * 64, row[:, None] < rows, 0.0).reshape(ROWS, 32, 2))
        total += tl.dot(odd, x_odd.T, tl.dot(even, x_even.T)) * scales[:, None]

    at, real = row[None, :] * outputs + output[:, None], (row[None, :] < rows) & (output[:, None] < outputs)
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
