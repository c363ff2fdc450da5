"""GPTQ, as AutoGPTQ, GPTQModel and transformers save it. Every tensor is transposed."""

from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator
from torch import Tensor

from mistral_serve.quant.int4 import Int4, MatrixInt4, nibbles

Version = Literal["gptq", "gptq_v2"]


def _only_exclusions(rules: dict[str, Any] | None) -> dict[str, Any] | None:
    if not all(pattern.startswith("-:") for pattern in rules or {}):
        raise ValueError("it may leave modules out, but not give them options of their own")
    return rules


class GptqModelOptions(Int4):
    """GPTQModel writes both GPTQ and AWQ. These are its options that change what the tensors mean."""

    bits: Literal[4]
    pack_dtype: Literal["int32"] = "int32"
    dynamic: Annotated[dict[str, Any] | None, AfterValidator(_only_exclusions)] = None
    rotation: None = None
    adapter: None = None


class Gptq(GptqModelOptions):
    title, named_by = "int4 by GPTQ", ("quant_method", "gptq")
    parts = ("qweight", "scales", "qzeros", "g_idx")
    checkpoint_format: Version | None = None
    format: Version | None = None  # a later name for the same
    is_marlin_format: Literal[False] = False

    def shape_of(self, codes: Tensor) -> tuple[int, int]:
        return codes.shape[1], 8 * len(codes)

    def convert(self, tensors: dict[str, Tensor]) -> tuple[MatrixInt4, Tensor | None]:
        zeros = tensors["qzeros"]
        if (self.checkpoint_format or self.format) != "gptq_v2":
            zeros = zeros + 0x11111111  # each is stored less one, and a zero has borrowed from its neighbour
        packed = tensors["qweight"].T.contiguous().view(torch.uint8)
        return MatrixInt4(packed, tensors["scales"].T, nibbles(zeros).T, self.group_size), tensors.get("g_idx")
