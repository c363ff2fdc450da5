"""What an engine would hold on a device, worked out from the model's config before any weight is fetched."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import combinations

from mistral_serve.checkpoint.budget import Budget
from mistral_serve.checkpoint.config import parse_config, servable_config
from mistral_serve.checkpoint.locate import find_checkpoint
from mistral_serve.quant import held_format
from mistral_serve.runtime import hardware
from mistral_serve.runtime.cards import CARDS, free_bytes
from mistral_serve.schemas.model_config import ModelConfig
from mistral_serve.schemas.paging import BLOCK_SIZE, blocks_for
from mistral_serve.settings import DEFAULT_MODEL, Settings

# The sizes in the default model's config.json, so that it can be judged with no token and no network.
DEFAULT_MODEL_CONFIG = {
    "model_type": "mistral3",
    "text_config": {
        "num_hidden_layers": 40,
        "hidden_size": 5120,
        "intermediate_size": 32768,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 131072,
        "max_position_embeddings": 131072,
        "sliding_window": None,
    },
}


@dataclass(frozen=True)
class Capacity:
    """Ask for `shortfall` first. Where there is one, the cache has no size."""

    budget: Budget
    free: int  # bytes, before anything is loaded
    copy_bytes: int = 0  # of expanded copies of the 4-bit weights

    @classmethod
    def of_card(cls, gib: float, config: ModelConfig, settings: Settings) -> "Capacity":
        itemsize = 4 if settings.dtype == "float32" else 2
        return cls(Budget(config, settings, on_gpu=True, itemsize=itemsize), free_bytes(gib))

    @classmethod
    def here(cls, config: ModelConfig, settings: Settings) -> "Capacity":
        device = hardware.choose_device(settings)
        return cls(Budget.on(device, config, settings), hardware.free_memory(device))

    @property
    def shortfall(self) -> str | None:
        return self.budget.shortfall(self.free)

    @property
    def cache_tokens(self) -> int:
        left = self.free - self.budget.weight_bytes - self.copy_bytes
        return blocks_for(self.budget.cache_tokens(left)) * BLOCK_SIZE

    @property
    def context(self) -> int:
        return min(self.budget.config.max_positions, self.cache_tokens)

    def callers(self, tokens: int) -> int:
        """How many requests of this length, prompt and answer together, run at once if they share no prefix."""
        if tokens > self.context:
            return 0
        # The scheduler admits a request only if each one that is running has a block to grow into.
        fitting = (self.cache_tokens // BLOCK_SIZE + 1) // (blocks_for(tokens) + 1)
        return min(fitting, self.budget.settings.max_batch_size)

    def with_most_copies(self) -> "Capacity":
        """The least that a GPU's cache can get. Which matrices are copied is settled by a race at start-up."""
        budget, config = self.budget, self.budget.config
        if not budget.on_gpu or not held_format(config, budget.settings.quantization).is_packed:
            return self
        sizes = [config.layers * math.prod(shape) * budget.itemsize for shape in config.matrix_shapes.values()]
        totals = (sum(chosen) for count in range(len(sizes) + 1) for chosen in combinations(sizes, count))
        return replace(self, copy_bytes=max(total for total in totals if total <= budget.room_for_copies(self.free)))


def config_of(settings: Settings) -> ModelConfig:
    if settings.model == DEFAULT_MODEL and not settings.revision:
        return parse_config(DEFAULT_MODEL_CONFIG)
    return servable_config(find_checkpoint(settings, weights=False), settings)


def cards_that_fit(cards: Iterable[str], config: ModelConfig, settings: Settings) -> list[str]:
    return [card for card in cards if not Capacity.of_card(CARDS[card], config, settings).shortfall]
