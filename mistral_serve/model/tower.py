"""Pixels to embeddings, by the layers of transformers' own vision tower and projector.

The layers are called one by one, so that an encoding can pause between them, and so that no attention mask is made:
for one full-size picture Pixtral's would be 279 MiB of zeros, and would rule out flash attention.
"""

import copy
from collections.abc import Generator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mistral_serve.model.steady import Steady
from mistral_serve.model.weights import Weights
from mistral_serve.runtime.hardware import upload

Encoding = Generator[None, None, Tensor]  # pauses after each layer, and returns the embeddings [tokens, width]


class Tower:
    """Its weights are loaded at the start, and its modules only for the first picture: importing them takes seconds."""

    def __init__(self, weights: Weights) -> None:
        self.device, self._dtype, self._config = weights.device, weights.dtype, weights.config
        self._build, self._encode = _KINDS[weights.config.model_type]
        self._states = [weights.vision_module(name) for name in weights.config.vision_modules]
        self.modules: list[Any] = []
        self._steady = Steady() if self.device.type == "cpu" else None

    def build(self) -> None:
        """Call it before `encode`, from one thread at a time."""
        if self.modules:
            return
        import transformers

        config = transformers.CONFIG_MAPPING[self._config.model_type].from_dict(copy.deepcopy(self._config.source))
        modules = self._build(config)
        for module, state in zip(modules, self._states, strict=True):
            missing = module.load_state_dict(state, strict=False, assign=True).missing_keys
            if missing:
                raise ValueError(f"the model's files lack {len(missing)} weights for pictures, such as {missing[0]}")
        self.modules = [module.eval().requires_grad_(False) for module in modules]

    def encode(self, pixels: np.ndarray) -> Encoding:
        tower, projector = self.modules
        encoding = self._encode(tower, projector, upload(pixels[None], self.device, np.float32).to(self._dtype))
        return _steadily(encoding, self._steady) if self._steady else encoding

    def embed(self, pixels: np.ndarray) -> Tensor:
        """With no pause."""
        encoding = self.encode(pixels)
        try:
            while True:
                next(encoding)
        except StopIteration as end:
            return end.value


def _steadily(encoding: Encoding, steady: Steady) -> Encoding:
    try:
        while True:
            yield steady.run(encoding.__next__)
    except StopIteration as end:
        return end.value


def _build_pixtral(config: Any) -> list[Any]:
    from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector
    from transformers.models.pixtral.modeling_pixtral import PixtralVisionModel

    with torch.device("meta"):
        return [PixtralVisionModel(config.vision_config), Mistral3MultiModalProjector(config)]


def _encode_pixtral(tower: Any, projector: Any, pixels: Tensor) -> Encoding:
    patches = tower.patch_conv(pixels)  # [1, width, rows, columns]
    hidden = tower.ln_pre(patches.flatten(2).transpose(1, 2))
    angles = _patch_angles(tower.config, patches.shape[2], patches.shape[3], pixels.device)
    rotation = angles.cos().to(hidden.dtype), angles.sin().to(hidden.dtype)
    for layer in tower.transformer.layers:
        hidden = layer(hidden, None, position_embeddings=rotation)
        yield
    return projector(hidden[0], torch.tensor([pixels.shape[2:]]))


def _patch_angles(config: Any, rows: int, columns: int, device: torch.device) -> Tensor:
    """RoPE in two axes, [patches, dim]. The even frequencies turn with a patch's row, and the odd with its column."""
    dim = config.hidden_size // config.num_attention_heads
    frequencies = 1.0 / config.rope_parameters["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    frequencies, patch = upload(frequencies, device, np.float32), torch.arange(rows * columns, device=device)[:, None]
    row, column = patch // columns, patch % columns
    return torch.cat([row * frequencies[0::2], column * frequencies[1::2]] * 2, dim=1)


def _build_idefics3(config: Any) -> list[Any]:
    from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

    with torch.device("meta"):
        return [Idefics3VisionTransformer(config.vision_config), Idefics3Connector(config)]


def _encode_idefics3(tower: Any, connector: Any, pixels: Tensor) -> Encoding:
    grid = [side // tower.patch_size for side in pixels.shape[2:]]
    hidden = tower.embeddings(pixels, pixels.new_ones(1, *grid, dtype=torch.bool))
    for layer in tower.encoder.layers:
        hidden = layer(hidden, None)
        yield
    return connector(tower.post_layernorm(hidden))[0]


# By model type: what makes the tower and the projector, with no weights yet, and what runs them.
_KINDS = {"mistral3": (_build_pixtral, _encode_pixtral), "idefics3": (_build_idefics3, _encode_idefics3)}
