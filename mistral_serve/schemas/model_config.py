"""A model's shapes and the names of its weights, which both a checkpoint and the model's own code speak."""

import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

EMBEDDINGS, HEAD = "embed_tokens.weight", "lm_head.weight"
# The projections that are stacked into each of a layer's matrices.
PROJECTIONS = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


class Yarn(BaseModel, frozen=True):
    """How RoPE is stretched past the context that the model was first trained on. The names are the config's."""

    factor: float = Field(ge=1)
    original_max_position_embeddings: PositiveInt
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None


class QueryScale(BaseModel, frozen=True):
    llama_4_scaling_beta: float
    original_max_position_embeddings: PositiveInt


@dataclass(frozen=True)
class ModelConfig:
    model_type: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary_size: int
    max_positions: int
    norm_eps: float
    rope_theta: float
    yarn: Yarn | None
    query_scale: QueryScale | None
    tied_head: bool
    quantization: dict[str, Any]  # how the weights are stored, in the file's words, which quant/ reads
    is_packed: bool  # whether they are served just so, and never rounded again
    vision_modules: tuple[str, ...]  # the tower, and the projector into the decoder's width
    vision_parameters: int  # near enough for a memory budget; 0 if the model cannot see
    source: dict[str, Any] = field(repr=False)  # the whole file

    @property
    def matrix_shapes(self) -> dict[str, tuple[int, ...]]:
        """Outputs and inputs of a layer's four matmuls. Projections that read the same input are one matrix."""
        return {
            "qkv": ((self.heads + 2 * self.kv_heads) * self.head_dim, self.width),
            "out": (self.width, self.heads * self.head_dim),
            "gate_up": (2 * self.mlp_width, self.width),
            "down": (self.width, self.mlp_width),
        }

    @property
    def projection_names(self) -> list[str]:
        """In the order in which the decoder meets them."""
        return [
            f"layers.{layer}.{name}.weight" for layer in range(self.layers) for name in sum(PROJECTIONS.values(), ())
        ]


def name_of(key: str) -> str:
    """A key without the wrappers that differ between model types and releases, such as `layers.0.mlp...`."""
    return re.sub(r"^((model|language_model|text_model)\.)+", "", key)


def is_quantized(key: str) -> bool:
    """Only the text decoder's projections go to 4 bits. The embeddings, the head and the vision tower do not."""
    return bool(re.fullmatch(r"layers\.\d+\.(self_attn|mlp)\.\w+_proj\.weight", name_of(key)))
