"""How a device's memory is shared among the weights, a step's work and the KV cache.

The same sums plan for a card, refuse a model before it is downloaded and size the cache after it is loaded, so the
three agree.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations

from mistral_serve.errors import SetupError
from mistral_serve.quant import held_format
from mistral_serve.runtime import hardware
from mistral_serve.runtime.cards import CARDS, CUDA_GIB
from mistral_serve.schemas.model_config import ModelConfig
from mistral_serve.schemas.paging import BLOCK_SIZE, blocks_for
from mistral_serve.settings import Settings

GiB = 1 << 30
FEWEST_TOKENS = 1024  # a smaller cache is of no use, unless it was asked for


@dataclass(frozen=True)
class Budget:
    config: ModelConfig
    settings: Settings
    on_gpu: bool
    itemsize: int  # of the compute type
    cache_itemsize: int
    free: int  # bytes, before anything is loaded
    copy_bytes: int = 0  # of expanded copies of the packed weights

    @classmethod
    def here(cls, config: ModelConfig, settings: Settings) -> "Budget":
        device = hardware.choose_device(settings)
        sizes = hardware.choose_dtype(settings, device).itemsize, hardware.choose_cache_dtype(settings, device).itemsize
        return cls(config, settings, device.type != "cpu", *sizes, hardware.free_memory(device))

    @classmethod
    def of_card(cls, gib: float, config: ModelConfig, settings: Settings) -> "Budget":
        """For a card that the process has to itself."""
        itemsize = 4 if settings.dtype == "float32" else 2
        return cls(config, settings, True, itemsize, itemsize, max(int((gib - CUDA_GIB) * GiB), 0))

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
        return self.config.layers * 2 * self.config.kv_heads * self.config.head_dim * self.cache_itemsize

    @property
    def shortfall(self) -> str | None:
        """What does not fit, if the model would leave no room for its cache. Ask it before the cache's size."""
        if self.weight_bytes > self.free:
            return f"the weights need {self.weight_bytes / GiB:.1f} GiB, and {self.free / GiB:.1f} GiB is free"
        return self._cache_shortfall(self.free - self.weight_bytes)

    @property
    def room_for_copies(self) -> int:
        """What expanded copies may take. They never cost the context, or a cache that was asked for."""
        if not (self.on_gpu and self.settings.expand_weights):
            return 0
        tokens = self.settings.kv_cache_tokens or self.config.max_positions
        return max(self._spare(self.free - self.weight_bytes) - tokens * self.token_bytes, 0)

    def tokens_in(self, left: int) -> int:
        """The size of the cache, given what is free beside the weights."""
        if finding := self._cache_shortfall(left):
            raise too_little_memory(finding)
        return self._wanted_tokens(left)

    @property
    def cache_tokens(self) -> int:
        return blocks_for(self.tokens_in(self.free - self.weight_bytes - self.copy_bytes)) * BLOCK_SIZE

    @property
    def context(self) -> int:
        return min(self.config.max_positions, self.cache_tokens)

    def callers(self, tokens: int) -> int:
        """How many requests of this length, prompt and answer together, run at once if they share no prefix."""
        if tokens > self.context:
            return 0
        # The scheduler admits a request only if each one that is running has a block to grow into.
        fitting = (self.cache_tokens // BLOCK_SIZE + 1) // (blocks_for(tokens) + 1)
        return min(fitting, self.settings.max_batch_size)

    def with_most_copies(self) -> "Budget":
        """The least that a GPU's cache can get. Which matrices are copied is settled by a race at start-up."""
        if not held_format(self.config, self.settings.quantization).is_packed:
            return self
        sizes = [self.config.layers * math.prod(shape) * self.itemsize for shape in self.config.matrix_shapes.values()]
        totals = (sum(chosen) for count in range(len(sizes) + 1) for chosen in combinations(sizes, count))
        return replace(self, copy_bytes=max(total for total in totals if total <= self.room_for_copies))

    def cards_that_fit(self, cards: Iterable[str]) -> list[str]:
        return [card for card in cards if not self.of_card(CARDS[card], self.config, self.settings).shortfall]

    def _wanted_tokens(self, left: int) -> int:
        offered = self._spare(left) if self.on_gpu else min(self._spare(left), GiB)
        usable = self.settings.max_batch_size * self.config.max_positions
        return self.settings.kv_cache_tokens or max(min(offered // self.token_bytes, usable), FEWEST_TOKENS)

    def _cache_shortfall(self, left: int) -> str | None:
        tokens, spare = self._wanted_tokens(left), self._spare(left)
        if tokens * self.token_bytes <= spare:
            return None
        return (
            f"a KV cache of {tokens:,} tokens needs {tokens * self.token_bytes / GiB:.1f} GiB, "
            f"and {spare / GiB:.1f} GiB is left beside the weights and a step's work"
        )

    def _spare(self, left: int) -> int:
        """What is left, less room for a step's activations, the vision tower's, and the graphs."""
        working = max(5 * GiB // 2, left // 10) if self.on_gpu else left // 4
        return max(left - working, 0)


def too_little_memory(finding: str) -> SetupError:
    return SetupError(
        f"Too little memory: {finding}. Keep --quantization nf4, lower --kv-cache-tokens, end other programs on the "
        "device, or use a larger one: Mistral Small 3.1 needs a GPU with 24 GB."
    )
