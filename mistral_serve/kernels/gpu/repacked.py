"""NF4 in the order in which the GPU's kernels read it, and the PTX that turns it into weights.

A *step* is 128 inputs of one output: two blocks, or four *quarters* of 32 weights. Each 32-bit word of its codes holds
two neighbours from each quarter, a byte for each. Tensor cores want two neighbours in a register too, so a thread
loads the words as if they were 16-bit weights, and each gives it four operands with no shuffling between threads.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mistral_serve.quant import Matrix, nf4
from mistral_serve.quant.nf4 import Matrix4bit

DTYPES = (torch.bfloat16, torch.float16)
STEP = 2 * nf4.BLOCK
WIDEST_TILE = 128  # outputs are padded to a multiple of this, and inputs to whole steps, so that no load is masked
_BYTES_AT_ONCE = 1 << 24  # a lookup in torch takes four times as much for its indices


@dataclass
class Steps(Matrix):
    """What the kernels read, in any format."""

    codes: Tensor  # int16 [steps, outputs, 32]
    scales: Tensor  # int32 [steps * words, outputs], with 1, 2 or 4 words for a step's quarters
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    @abstractmethod
    def of(cls, matrix: Any, dtype: torch.dtype) -> "Steps": ...

    @staticmethod
    @abstractmethod
    def ptx(dtype: torch.dtype, quarter: int) -> str:
        """It puts a quarter's two weights into $0, from a word of codes in $1 and the quarter's scales in $2."""


@dataclass
class Repacked(Steps):
    """A step's one word of scales has both blocks' in `dtype`, which is exact for ours."""

    @classmethod
    def of(cls, matrix: Matrix4bit, dtype: torch.dtype) -> "Repacked":
        outputs, inputs = matrix.shape
        more_outputs, more_blocks = -outputs % WIDEST_TILE, -inputs % STEP // nf4.BLOCK
        codes = _renumbered(matrix.packed, _order(dtype).argsort()).view(outputs, -1)
        codes = F.pad(codes, (0, more_blocks * nf4.BLOCK // 2, 0, more_outputs)).unflatten(1, (-1, 4, 16))
        scales = F.pad(matrix.absmax.to(dtype).view(outputs, -1), (0, more_blocks, 0, more_outputs))
        codes = codes.permute(1, 0, 3, 2).flatten(2).contiguous().view(torch.int16)
        return cls(codes, scales.view(torch.int32).T.contiguous(), matrix.shape, dtype)

    def restored(self) -> Matrix4bit:
        outputs, inputs = self.shape
        codes = self.codes.view(torch.uint8).unflatten(2, (16, 4)).permute(1, 0, 3, 2).flatten(1)
        packed = _renumbered(codes[:outputs, : inputs // 2], _order(self.dtype))
        scales = self.scales.T.flatten().view(self.dtype).view(len(codes), -1)[:outputs, : inputs // nf4.BLOCK]
        return Matrix4bit(packed[:, None], scales.float().flatten(), self.shape)

    def expanded(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.restored().expanded(dtype)

    @staticmethod
    def ptx(dtype: torch.dtype, quarter: int) -> str:
        return _lookup_ptx(dtype, quarter)


def _renumbered(packed: Tensor, new_codes: Tensor) -> Tensor:
    new_bytes = (new_codes[:, None] << 4 | new_codes).flatten().to(packed)
    return torch.cat([new_bytes.index_select(0, part.int()) for part in packed.flatten().split(_BYTES_AT_ONCE)])


def _value_bytes(dtype: torch.dtype) -> Tensor:
    """[16, 2]: each value's low and high byte. Zero is negative, for `_order`."""
    return torch.tensor([value or -0.0 for value in nf4.VALUES], dtype=dtype).view(torch.uint8).view(16, 2)


@cache
def _order(dtype: torch.dtype) -> Tensor:
    """NF4's codes, by ours. In bfloat16, values i and i + 8 then agree in the top bits of both their bytes."""
    low, high = (_value_bytes(dtype) >> 7).unbind(1)
    return (low + 2 * high).argsort(stable=True).view(8, 2).T.flatten()


def _lookup_ptx(dtype: torch.dtype, quarter: int) -> str:
    """`prmt` picks four of eight bytes, by four nibbles. So the table is cut into two planes, of low and of high
    bytes, and each plane into two halves. Two quarters share all but their last lines, which ptxas runs only once.
    """
    lower, upper = _value_bytes(dtype)[_order(dtype)].chunk(2)
    lines = ["mov.b32 codes, $1;"]
    if dtype == torch.bfloat16:
        # For a nibble of 8 or more, `prmt` repeats the top bit of the byte that it picks. So the wrong half gives 0x00
        # or 0xFF, which the table allows for, and the halves can be XORed. That saves a tenth of the instructions.
        upper = upper ^ (lower >> 7) * 255
        lines += ["xor.b32 other, codes, 0x88888888;"]
        upper_by, join, multiply = "other", "xor.b32 {}, a, b;", "fma.rn.bf16x2"
    else:  # float16's values don't pair up in that way. Three bits look in both halves, and the fourth picks one.
        lines += ["shr.b32 other, codes, 1;", "and.b32 other, other, 0x44444444;", "or.b32 other, other, 0x32103210;"]
        lines += ["and.b32 codes, codes, 0x77777777;"]
        upper_by, join, multiply = "codes", "prmt.b32 {}, a, b, other;", "fma.rn.f16x2"
    if quarter >= 2:
        # The upper half, as a dot product with (0, 1). A shift would take the integer pipe, which is full.
        lines += [f"dp2a.lo.u32.u32 {word}, {word}, 0x0100, 0;" for word in ("codes", "other")]

    # Of two constants, ptxas copies one into a register anew for each `prmt`. It keeps a word that it takes to vary.
    lines += ["mov.b32 a, %lanemask_lt;", "mov.b32 b, %lanemask_gt;", "and.b32 zero, a, b;"]
    for plane, name in enumerate(("low", "high")):
        for half, result, by in ((lower, "a", "codes"), (upper, "b", upper_by)):
            first, second = half[:, plane].contiguous().view(torch.uint32).tolist()
            lines += [f"or.b32 word, zero, {first:#x};", f"prmt.b32 {result}, word, {second:#x}, {by};"]
        lines += [join.format(name)]

    lines += [f"prmt.b32 a, low, high, {'0x6273' if quarter % 2 else '0x4051'};"]  # a byte's high nibble comes first
    lines += [f"prmt.b32 b, $2, 0, {'0x3232' if quarter >= 2 else '0x1010'};"]
    # It adds -0.0, as an A100 has no plain product.
    lines += ["mov.b32 word, 0x80008000;", f"{multiply} $0, a, b, word;"]
    return "\n".join(["{", ".reg .b32 codes, other, zero, word, a, b, low, high;", *lines, "}"])
