"""What a token's position does to its queries and keys: RoPE, stretched by YaRN, and Ministral 3's query scale."""

import math

import torch
from torch import Tensor

from mistral_serve.schemas.model_config import ModelConfig, Yarn


class Rope:
    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        self._dtype, self._query_scale = dtype, config.query_scale
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        frequencies, self._amplitude = 1.0 / config.rope_theta**exponents, 1.0
        if config.yarn:
            slowed = _slowed_share(config.yarn, config.rope_theta, config.head_dim)
            frequencies = frequencies * (1 - slowed + slowed / config.yarn.factor)
            self._amplitude = _amplitude(config.yarn)
        self._frequencies = frequencies.to(device)

    def rotation(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each [tokens, dim / 2]."""
        angles = positions[:, None] * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        if self._amplitude != 1:
            cos, sin = cos * self._amplitude, sin * self._amplitude
        return cos.to(self._dtype), sin.to(self._dtype)

    def query_scales(self, positions: Tensor) -> Tensor | None:
        """[tokens]. They keep attention sharp as it spreads over more keys, and are 1 within the original context."""
        if self._query_scale is None:
            return None
        contexts = positions // self._query_scale.original_max_position_embeddings
        return (1 + self._query_scale.llama_4_scaling_beta * contexts.log1p()).to(self._dtype)


def _slowed_share(yarn: Yarn, theta: float, dim: int) -> Tensor:
    """For each pair of a head: 0 if it turns often within the original context, rising to 1 if it hardly does."""

    def pair_that_turns(times: float) -> float:
        return dim * math.log(yarn.original_max_position_embeddings / (2 * math.pi * times)) / (2 * math.log(theta))

    first, last = pair_that_turns(yarn.beta_fast or 32), pair_that_turns(yarn.beta_slow or 1)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return ((torch.arange(dim // 2) - first) / (last - first or 0.001)).clamp(0, 1)


def _amplitude(yarn: Yarn) -> float:
    """Mistral sets both `mscale`s to 1, so that its models have 1 here, and not the usual 1 + 0.1 ln(factor)."""

    def grown(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(yarn.factor)

    if yarn.attention_factor is not None:
        return yarn.attention_factor
    return grown(yarn.mscale) / grown(yarn.mscale_all_dim) if yarn.mscale and yarn.mscale_all_dim else grown(1)
