"""A checkpoint in FP8, read as if it were not. An A100 has no FP8 arithmetic, so it runs in NF4 or in 16 bits."""

import math

import torch
from torch import Tensor

from mistral_serve.checkpoint.files import Tensors
from mistral_serve.errors import SetupError

# After a weight's key, in transformers' spelling and in vLLM's. The weight is multiplied by either.
SCALES = ("_scale_inv", "_scale")


class Dequantized(Tensors):
    def __init__(self, stored: Tensors, block: tuple[int, int], device: torch.device) -> None:
        # The scales for rounding activations and the cache to FP8, which we never do, end alike and are left out too.
        self.shapes = {key: shape for key, shape in stored.shapes.items() if not key.endswith(SCALES)}
        self._stored, self._block, self._device = stored, block, device

    def __getitem__(self, key: str) -> Tensor:
        weight = self._stored[key]
        if not (weight.is_floating_point() and weight.itemsize == 1):
            return weight
        scale_key = next((key + ending for ending in SCALES if key + ending in self._stored), None)
        if scale_key is None:
            raise SetupError(f"model: its FP8 weight {key} has no scale, {key}{SCALES[0]}; download it again")
        weight, scales = weight.to(self._device).float(), self._stored[scale_key].to(self._device).float()
        if scales.numel() == 1:
            return weight.mul_(scales)
        if list(scales.shape) != [math.ceil(size / side) for size, side in zip(weight.shape, self._block, strict=True)]:
            raise SetupError(f"model: the scales of {key} do not fit its config's weight_block_size, {self._block}")
        height, width = self._block
        for rows, row_scales in zip(weight.split(height), scales, strict=True):
            rows.mul_(row_scales.repeat_interleave(width)[: weight.shape[1]])
        return weight
