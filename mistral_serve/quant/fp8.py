"""FP8, which is expanded as it is read. An A100 has no FP8 arithmetic, so it runs in NF4 or in 16 bits."""

import math
from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor

from mistral_serve.quant.base import Dense, Matrix, Tensors, WeightFormat

# After a weight's key, in transformers' spelling and in vLLM's. The weight is multiplied by either.
SCALES = ("_scale_inv", "_scale")


@dataclass
class Matrix8bit(Matrix):
    values: Tensor
    scales: Tensor  # one for each block, or one in all
    block: tuple[int, int]

    def __post_init__(self) -> None:
        self.shape = tuple(self.values.shape)
        blocks = [math.ceil(size / side) for size, side in zip(self.shape, self.block, strict=False)]
        if self.scales.numel() > 1 and list(self.scales.shape) != blocks:
            raise ValueError(f"its scales do not fit its config's weight_block_size, {self.block}")

    def expanded(self, dtype: torch.dtype | None = None) -> Tensor:
        weight, scales, (height, width) = self.values.float(), self.scales.float(), self.block
        if scales.numel() == 1:
            return weight.mul_(scales).to(dtype=dtype)
        for rows, row_scales in zip(weight.split(height), scales, strict=True):
            rows.mul_(row_scales.repeat_interleave(width)[: weight.shape[1]])
        return weight.to(dtype=dtype)


class Fp8(WeightFormat):
    name, title, named_by = "fp8", "fp8", ("quant_method", "fp8")
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None

    def owns(self, key: str, tensors: Tensors) -> bool:
        # The scales for rounding activations and the cache to FP8, which we never do, end alike and are left out too.
        return key.endswith(SCALES) or any(key + ending in tensors for ending in SCALES)

    def weight_key(self, key: str) -> str | None:
        return None if key.endswith(SCALES) else key

    def read(self, key: str, tensors: Tensors) -> Matrix:
        values, scales = tensors[key], next(tensors[key + ending] for ending in SCALES if key + ending in tensors)
        if values.itemsize > 1:  # a weight that was expanded, and saved beside its scale
            return Dense(values)
        return Matrix8bit(values, scales, self.weight_block_size or (128, 128))
