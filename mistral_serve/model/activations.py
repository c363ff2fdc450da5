"""Sample prompts on their way through the decoder, a matrix at a time, so that no more than one need be in memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mistral_serve.kernels import plain
from mistral_serve.model.rope import Rope
from mistral_serve.model.weights import Weights

NORMS = {"qkv": "input_layernorm", "gate_up": "post_attention_layernorm"}  # the other matrices add to the stream


class Activations:
    def __init__(self, weights: Weights, embedded: list[Tensor]) -> None:
        """Each prompt is [tokens, width], in the type to compute in."""
        self._weights, self._lengths = weights, [len(prompt) for prompt in embedded]
        self.stream = torch.cat(embedded)
        self._inner: dict[str, Tensor] = {}  # by the role that reads it
        self._rope = Rope(weights.config, weights.device, self.stream.dtype)

    def inputs(self, layer: int, role: str) -> Tensor:
        """[tokens, inputs]: what a matrix reads, after all before it have been passed."""
        if role not in NORMS:
            return self._inner.pop(role)  # gigabytes, which go as soon as the caller is done. So asking again fails.
        gains = self._weights.exact_norm(f"layers.{layer}.{NORMS[role]}").to(self.stream)
        return F.rms_norm(self.stream, gains.shape, gains, self._weights.config.norm_eps)

    def advance(self, role: str, outputs: Tensor) -> None:
        if role == "qkv":
            self._inner["out"] = torch.cat([self._attend(prompt) for prompt in outputs.split(self._lengths)])
        elif role == "gate_up":
            self._inner["down"] = plain.swiglu(outputs)
        else:
            self.stream = self.stream + outputs

    def _attend(self, qkv: Tensor) -> Tensor:
        config, positions = self._weights.config, torch.arange(len(qkv), device=qkv.device)
        cache = qkv.new_empty(1, len(qkv), 2 * config.kv_heads, config.head_dim)  # one block, as long as the prompt
        cos, sin = self._rope.rotation(positions)
        queries = plain.rope_and_store(qkv, cos, sin, positions, cache, self._rope.query_scales(positions))
        keys, values = cache.transpose(1, 2).repeat_interleave(config.heads // config.kv_heads, dim=1).chunk(2, dim=1)
        attended = F.scaled_dot_product_attention(queries.transpose(0, 1)[None], keys, values, is_causal=True)
        return attended[0].transpose(0, 1).flatten(1)


def product(inputs: Tensor, parts: list[Tensor]) -> Tensor:
    """With the rows of all parts, of which only a piece at a time is in the inputs' type."""
    at_once = 256 if inputs.device.type == "cpu" else 8192
    return torch.cat([F.linear(inputs, rows.to(inputs.dtype)) for part in parts for rows in part.split(at_once)], dim=1)
