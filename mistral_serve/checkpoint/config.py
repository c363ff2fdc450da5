"""What config.json says of a model, or why the engine cannot serve it.

It is read here, and not by transformers, whose import takes longer than all else that a text answer needs.
"""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import BaseModel, PositiveInt, ValidationError

from mistral_serve.checkpoint.locate import Checkpoint, find_checkpoint
from mistral_serve.errors import SetupError, first_mistake
from mistral_serve.quant import held_format, stored_format
from mistral_serve.schemas.model_config import ModelConfig, QueryScale, Yarn
from mistral_serve.settings import DEFAULT_MODEL, Settings


class Family(NamedTuple):
    decoder: str  # the type of its text decoder, where the config names none
    vision_modules: tuple[str, ...] = ()
    ties_from_outside: bool = False  # whether the outer config can tie a head that the text config calls separate


class DecoderType(NamedTuple):
    # What transformers assumes where a config is silent. Its older releases saved only what differs from these.
    defaults: dict[str, Any]
    scales_queries: bool = False


# A relative that computes what these do needs only a row here.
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
# The sizes in the default model's config.json, so that it can be judged with no token and no network.
_DEFAULT_TEXT = {
    "num_hidden_layers": 40, "hidden_size": 5120, "intermediate_size": 32768, "num_attention_heads": 32,
    "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 131072, "max_position_embeddings": 131072,
    "sliding_window": None,
}  # fmt: skip
DEFAULT_MODEL_CONFIG = {"model_type": "mistral3", "text_config": _DEFAULT_TEXT}


class _Text(BaseModel):
    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    sliding_window: int | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: float = 10000.0
    rope_scaling: dict[str, Any] | None = None  # transformers 4's name for the next
    rope_parameters: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None  # transformers looks here too

    @property
    def rope(self) -> dict[str, Any]:
        given = self.rope_scaling or self.rope_parameters or {}
        return {"original_max_position_embeddings": self.max_position_embeddings} | given

    @property
    def rope_type(self) -> str:
        return self.rope.get("rope_type", self.rope.get("type", "default"))


class _Tower(BaseModel):
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_hidden_layers: PositiveInt = 24

    def parameters(self, text_width: int) -> int:
        layer = self.hidden_size * (4 * self.hidden_size + 3 * self.intermediate_size)
        projector = 4 * self.hidden_size**2 + (self.hidden_size + text_width) * text_width
        return self.num_hidden_layers * layer + projector


class _File(BaseModel):
    model_type: str | None = None
    text_config: dict[str, Any] | None = None
    vision_config: _Tower = _Tower()
    vision_feature_layer: Any = -1
    tie_word_embeddings: bool = False
    quantization_config: dict[str, Any] | None = None
    compression_config: dict[str, Any] | None = None  # LLM Compressor's earlier name for it


def config_of(settings: Settings) -> ModelConfig:
    """For planning, which fetches no weights."""
    if settings.model == DEFAULT_MODEL and not settings.revision:
        return parse_config(DEFAULT_MODEL_CONFIG)
    return servable_config(find_checkpoint(settings, weights=False), settings)


def servable_config(checkpoint: Checkpoint, settings: Settings) -> ModelConfig:
    try:
        config = parse_config(json.loads((checkpoint.folder / "config.json").read_bytes()))
    except (OSError, ValueError) as error:
        raise SetupError(f"model: its config.json cannot be read: {error}") from None
    if checkpoint.adapter:  # the merged weights are new ones, whatever their base is stored in
        return replace(config, is_packed=False)
    if config.is_packed and settings.quantization == "none":
        title = held_format(config, settings.quantization).title
        raise SetupError(f"quantization: this model is stored in {title}; use nf4, or name the unquantized model")
    return config


def parse_config(source: Any) -> ModelConfig:
    try:
        file = _File.model_validate(source)
        if file.model_type not in FAMILIES:
            ours = ", ".join(FAMILIES)
            raise SetupError(f"model: its architecture, {file.model_type}, is not supported; choose one of type {ours}")
        family = FAMILIES[file.model_type]
        given = {"model_type": family.decoder, "tie_word_embeddings": file.tie_word_embeddings}
        given |= (file.text_config or {}) if family.vision_modules else source
        decoder = DECODER_TYPES.get(str(given["model_type"]))
        if decoder is None:
            raise _unsupported(f"a text decoder of type {given['model_type']}")
        text = _Text.model_validate(decoder.defaults | given)
        yarn = Yarn.model_validate(text.rope) if text.rope_type == "yarn" else None
        query_scale = QueryScale.model_validate(text.rope) if decoder.scales_queries else None
        quantization = file.quantization_config or text.quantization_config or file.compression_config or {}
        stored = stored_format(quantization)
    except ValidationError as error:
        raise SetupError(f"model: its config.json cannot be read: {first_mistake(error)}") from None
    _refuse_what_would_be_computed_wrongly(file, text)
    return ModelConfig(
        model_type=file.model_type,
        layers=text.num_hidden_layers,
        width=text.hidden_size,
        mlp_width=text.intermediate_size,
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads or text.num_attention_heads,
        head_dim=text.head_dim or text.hidden_size // text.num_attention_heads,
        vocabulary_size=text.vocab_size,
        max_positions=text.max_position_embeddings,
        norm_eps=text.rms_norm_eps,
        rope_theta=text.rope.get("rope_theta", text.rope_theta),
        yarn=yarn,
        query_scale=query_scale,
        # transformers saves every Mistral3 as tied on the outside, so only its text config tells.
        tied_head=text.tie_word_embeddings or (family.ties_from_outside and file.tie_word_embeddings),
        quantization=quantization,
        is_packed=stored.is_packed,
        vision_modules=family.vision_modules,
        vision_parameters=file.vision_config.parameters(text.hidden_size) if family.vision_modules else 0,
        source=source,
    )


def _refuse_what_would_be_computed_wrongly(file: _File, text: _Text) -> None:
    unsupported = {
        "sliding-window attention": text.sliding_window,
        f"scaled RoPE ({text.rope_type})": text.rope_type not in ("default", "yarn"),
        "RoPE on only a part of each head": text.rope.get("partial_rotary_factor", 1) != 1,
        "biases in its decoder": text.attention_bias or text.mlp_bias,
        f"the activation {text.hidden_act}": text.hidden_act != "silu",
        "image features from an inner layer": file.vision_feature_layer != -1,
    }
    if found := [feature for feature, present in unsupported.items() if present]:
        raise _unsupported(found[0])


def _unsupported(feature: str) -> SetupError:
    return SetupError(f"model: it has {feature}, which this engine does not support; choose another model")
