"""int4 in the order in which the GPU's kernels read it. `repacked` says what steps and quarters are."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from mistral_serve.kernels.gpu.repacked import STEP, WIDEST_TILE, Steps
from mistral_serve.quant.int4 import MatrixInt4, nibbles, paired, run_length

# A number whose lowest bit is worth 1, so that a code in its lowest bits is added to it.
BASES = {torch.bfloat16: 128, torch.float16: 1024}


@dataclass
class RepackedInt4(Steps):
    """Each 16 bits of its codes hold one weight of each quarter. A word of its scales is a run's: the scale in the low
    half, and in the high half what takes the base and the zero point off."""

    @classmethod
    def of(cls, matrix: MatrixInt4, dtype: torch.dtype) -> "RepackedInt4":
        (outputs, inputs), (scales, zeros) = matrix.shape, matrix.by_run()
        more_outputs, more_inputs = -outputs % WIDEST_TILE, -inputs % STEP
        codes = nibbles(F.pad(matrix.packed, (0, more_inputs // 2, 0, more_outputs)))
        codes = paired(codes.unflatten(1, (-1, 4, 32)).transpose(2, 3).flatten(1)).view(torch.int16)
        words = torch.stack([scales.to(dtype), -BASES[dtype] - zeros.to(dtype)], dim=2).view(torch.int32)[..., 0]
        words = F.pad(words, (0, more_inputs // run_length(matrix.group_size), 0, more_outputs))
        return cls(codes.unflatten(1, (-1, 32)).transpose(0, 1).contiguous(), words.T.contiguous(), matrix.shape, dtype)

    def expanded(self, dtype: torch.dtype | None = None) -> Tensor:
        codes = nibbles(self.codes.transpose(0, 1).flatten(1)).unflatten(1, (-1, 32, 4)).transpose(2, 3).flatten(1)
        scales, offsets = self.scales.T.contiguous().view(self.dtype).unflatten(1, (-1, 2)).unbind(2)
        zeros, run = (-BASES[self.dtype] - offsets).clamp(min=0).to(torch.uint8), codes.shape[1] // len(self.scales)
        return MatrixInt4(paired(codes), scales, zeros, run).expanded(dtype)[: self.shape[0], : self.shape[1]]

    @staticmethod
    def ptx(dtype: torch.dtype, quarter: int) -> str:
        base, one = (torch.tensor([value] * 2, dtype=dtype).view(torch.uint32).item() for value in (BASES[dtype], 1))
        multiply = "fma.rn.bf16x2" if dtype == torch.bfloat16 else "fma.rn.f16x2"  # an A100 has no plain sum or product
        lines = [
            f"shr.b32 a, $1, {4 * quarter};",
            f"lop3.b32 a, a, 0x000f000f, {base:#x}, 0xea;",  # (a & mask) | base
            "prmt.b32 b, $2, 0, 0x3232;",
            f"mov.b32 word, {one:#x};",
            f"{multiply} a, a, word, b;",  # code - zero, exactly
            "prmt.b32 b, $2, 0, 0x1010;",
            "mov.b32 word, 0x80008000;",
            f"{multiply} $0, a, b, word;",
        ]
        return "\n".join(["{", ".reg .b32 word, a, b;", *lines, "}"])
