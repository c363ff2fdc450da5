"""Weights that are stored as their values."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mistral_serve.quant.base import Matrix, Tensors, WeightFormat


@dataclass
class Dense(Matrix):
    values: Tensor

    def __post_init__(self) -> None:
        self.shape = tuple(self.values.shape)

    @property
    def layout(self) -> str | None:
        return "bfloat16" if self.values.dtype == torch.bfloat16 and self.shape[-1] % 32 == 0 else None

    def expanded(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.values.to(dtype=dtype)

    def for_inputs_in(self, dtype: torch.dtype) -> Matrix:
        return Dense(self.expanded(dtype))


class Unquantized(WeightFormat):
    name, title, named_by = "none", "none", ("quant_method", "none")

    def owns(self, key: str, tensors: Tensors) -> bool:
        return True

    def read(self, key: str, tensors: Tensors) -> Matrix:
        values = tensors[key]
        if values.is_floating_point() and values.itemsize == 1:
            raise ValueError("it is in 8 bits, and has no scale")
        return Dense(values)
