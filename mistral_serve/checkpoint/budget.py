"""How a device's memory is shared among the weights, a step's work and the KV cache.

The same sums plan for a card, refuse a model before it is downloaded and size the cache after it is loaded, so the
three agree.
"""

import math
from dataclasses import dataclass

import torch

from mistral_serve.errors import SetupError
from mistral_serve.quant import held_format
from mistral_serve.runtime import hardware
from mistral_serve.schemas.model_config import ModelConfig
from mistral_serve.settings import Settings

GiB = 1 << 30
FEWEST_TOKENS = 1024  # a smaller cache is of no use, unless it was asked for


@dataclass(frozen=True)
class Budget:
    config: ModelConfig
    settings: Settings
    on_gpu: bool
    itemsize: int  # of the compute type

    @classmethod
    def on(cls, device: torch.device, config: ModelConfig, settings: Settings) -> "Budget":
        itemsize = hardware.choose_dtype(settings, device).itemsize
        return cls(config, settings, on_gpu=device.type == "cuda", itemsize=itemsize)

    @property
    def weight_bytes(self) -> int:
        config = self.config
        each = held_format(config, self.settings.quantization).bytes_per_weight(self.itemsize)
        layers = config.layers * sum(map(math.prod, config.matrix_shapes.values())) * each
        tables = (1 if config.tied_head else 2) * config.vocabulary_size * config.width
        return int(layers) + (tables + config.vision_parameters) * self.itemsize

    @property
    def token_bytes(self) -> int:
        """Of one token's keys and values in the cache."""
        return self.config.layers * 2 * self.config.kv_heads * self.config.head_dim * self.itemsize

    def shortfall(self, free: int) -> str | None:
        """Before loading: what does not fit, if the model would leave no room for its cache."""
        if self.weight_bytes > free:
            return f"the weights need {self.weight_bytes / GiB:.1f} GiB, and {free / GiB:.1f} GiB is free"
        return self._cache_shortfall(free - self.weight_bytes)

    def require_room(self, free: int) -> None:
        if finding := self.shortfall(free):
            raise too_little_memory(finding)

    def room_for_copies(self, free: int) -> int:
        """Before loading: what expanded copies may take. They never cost the context, or a cache that was asked for."""
        if not (self.on_gpu and self.settings.expand_weights):
            return 0
        tokens = self.settings.kv_cache_tokens or self.config.max_positions
        return max(self._spare(free - self.weight_bytes) - tokens * self.token_bytes, 0)

    def cache_tokens(self, free: int) -> int:
        """The size of the cache, given what is free beside the weights."""
        if finding := self._cache_shortfall(free):
            raise too_little_memory(finding)
        return self._wanted_tokens(free)

    def _wanted_tokens(self, free: int) -> int:
        offered = self._spare(free) if self.on_gpu else min(self._spare(free), GiB)
        usable = self.settings.max_batch_size * self.config.max_positions
        return self.settings.kv_cache_tokens or max(min(offered // self.token_bytes, usable), FEWEST_TOKENS)

    def _cache_shortfall(self, free: int) -> str | None:
        tokens, spare = self._wanted_tokens(free), self._spare(free)
        if tokens * self.token_bytes <= spare:
            return None
        return (
            f"a KV cache of {tokens:,} tokens needs {tokens * self.token_bytes / GiB:.1f} GiB, "
            f"and {spare / GiB:.1f} GiB is left beside the weights and a step's work"
        )

    def _spare(self, free: int) -> int:
        """What is free, less room for a step's activations, the vision tower's, and the graphs."""
        working = max(5 * GiB // 2, free // 10) if self.on_gpu else free // 4
        return max(free - working, 0)


def too_little_memory(finding: str) -> SetupError:
    return SetupError(
        f"Too little memory: {finding}. Keep --quantization nf4, lower --kv-cache-tokens, end other programs on the "
        "device, or use a larger one: Mistral Small 3.1 needs a GPU with 24 GB."
    )
