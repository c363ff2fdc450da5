"""compressed-tensors' `pack-quantized`, as LLM Compressor saves it. Its codes and zeros are signed, and stored plus 8.

A scheme for activations or for the cache is left out: not to round those is only more exact.
"""

from typing import Any, Literal

import torch
from pydantic import BaseModel, Field, model_validator
from torch import Tensor

from mistral_serve.quant.int4 import WHOLE_ROW, GroupSize, Int4, MatrixInt4, nibbles


class _Weights(BaseModel, frozen=True):
    num_bits: Literal[4]
    type: Literal["int"] = "int"
    strategy: Literal["group", "channel"]
    group_size: GroupSize | None = None
    symmetric: bool = True


class _Scheme(BaseModel):
    weights: _Weights


class _Sparsity(BaseModel):
    format: Literal["dense"] = "dense"


class CompressedTensors(Int4):
    title, named_by = "int4 by compressed-tensors", ("quant_method", "compressed-tensors")
    parts = ("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")
    format: Literal["pack-quantized"]
    config_groups: dict[str, _Scheme] = Field(min_length=1)
    sparsity_config: _Sparsity | None = None
    transform_config: dict[str, Any] | None = Field(default=None, max_length=0)  # rotations, which inputs need too
    group_size: int = WHOLE_ROW  # this and the next are the schemes'
    symmetric: bool = True

    @model_validator(mode="after")
    def _take_the_scheme(self) -> "CompressedTensors":
        weights, *others = {scheme.weights for scheme in self.config_groups.values()}
        if others:
            raise ValueError("its config_groups must all round weights alike")
        self.group_size, self.symmetric = weights.group_size or WHOLE_ROW, weights.symmetric
        return self

    def shape_of(self, codes: Tensor) -> tuple[int, int]:
        return len(codes), 8 * codes.shape[1]

    def convert(self, tensors: dict[str, Tensor]) -> tuple[MatrixInt4, Tensor | None]:
        packed, scales = tensors["weight_packed"].view(torch.uint8), tensors["weight_scale"]
        if self.symmetric:
            zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        elif (stored := tensors["weight_zero_point"]).dtype == torch.int32:  # packed along the outputs
            zeros = nibbles(stored.T).T[: len(packed)]
        else:
            zeros = (stored + 8).to(torch.uint8)
        return MatrixInt4(packed, scales, zeros, self.group_size), tensors.get("weight_g_idx")
