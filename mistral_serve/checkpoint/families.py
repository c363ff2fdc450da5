"""The model types that the engine serves. A relative that computes what these do needs only a row here."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Family:
    decoder: str  # the type of its text decoder, where the config names none
    vision_modules: tuple[str, ...] = ()  # the tower, and the projector into the decoder's width
    ties_from_outside: bool = False  # whether the outer config can tie a head that the text config calls separate


@dataclass(frozen=True)
class DecoderType:
    # What transformers assumes where a config is silent. Its older releases saved only what differs from these.
    defaults: dict[str, Any]
    scales_queries: bool = False


FAMILIES = {
    "mistral3": Family("mistral", ("vision_tower", "multi_modal_projector")),
    "idefics3": Family("llama", ("vision_model", "connector"), ties_from_outside=True),
    "mistral": Family("mistral"),
    "ministral3": Family("ministral3"),
    "llama": Family("llama"),
}

_MISTRAL = {"intermediate_size": 14336, "num_key_value_heads": 8}
_MINISTRAL3 = _MISTRAL | {
    "vocab_size": 131072, "num_hidden_layers": 34, "head_dim": 128, "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384,
        "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
    },
}  # fmt: skip
DECODER_TYPES = {
    "mistral": DecoderType(_MISTRAL | {"max_position_embeddings": 131072, "sliding_window": 4096}),
    "ministral3": DecoderType(_MINISTRAL3, scales_queries=True),
    "llama": DecoderType({"intermediate_size": 11008, "max_position_embeddings": 2048}),
}
