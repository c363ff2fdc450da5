"""The formats in which weights are stored and multiplied. A new one is a file here, and a line in `FORMATS`."""

from collections.abc import Mapping
from typing import Any

import torch

from mistral_serve.errors import SetupError
from mistral_serve.quant import fp8, nf4, unquantized
from mistral_serve.quant.base import Dense, Matrix, Quantizer, Tensors, WeightFormat
from mistral_serve.schemas.model_config import ModelConfig

__all__ = ["Dense", "Matrix", "Quantizer", "Tensors"]

# A tensor belongs to the first that owns it.
FORMATS: list[type[WeightFormat]] = [nf4.Nf4, fp8.Fp8, unquantized.Unquantized]


def stored_format(quantization: Mapping[str, Any]) -> WeightFormat:
    """The one that a config's `quantization_config` names."""
    for kind in FORMATS:
        if kind.named_by in (quantization or {"quant_method": "none"}).items():
            return kind.model_validate(quantization)
    known = ", ".join(kind.title for kind in FORMATS)
    raise SetupError(
        f"model: it has a quantization other than those that this engine reads ({quantization.get('quant_method')}); "
        f"choose a model that has one of: {known}"
    )


def held_format(config: ModelConfig, setting: str) -> WeightFormat:
    """That of the decoder's matrices in memory, under the `quantization` setting."""
    return stored_format(config.quantization) if config.is_packed else {kind.name: kind for kind in FORMATS}[setting]()


def quantizer_for(config: ModelConfig, setting: str) -> Quantizer | None:
    """What rounds the decoder's matrices, if anything does. To round packed ones again would only add error."""
    held = held_format(config, setting)
    return held if isinstance(held, Quantizer) and not config.is_packed else None


class Matrices:
    """A checkpoint's weights, each in its own format, under the keys and in the order of an unquantized model's."""

    def __init__(self, config: ModelConfig, tensors: Tensors) -> None:
        named = stored_format(config.quantization)
        formats = [named if isinstance(named, kind) else kind() for kind in FORMATS]
        owners = ((key, next(each for each in formats if each.owns(key, tensors))) for key in tensors)
        self._format_of = {weight: owner for key, owner in owners if (weight := owner.weight_key(key))}
        self.config, self.keys, self._tensors = config, list(self._format_of), tensors

    def stored(self, key: str) -> Matrix:
        """As it lies in its file, so that asking for its shape costs next to nothing."""
        try:
            return self._format_of[key].read(key, self._tensors)
        except (KeyError, ValueError) as error:
            raise SetupError(f"model: its weight {key} is damaged ({error}); download it again") from None

    def read(self, key: str, device: torch.device) -> Matrix:
        return self.stored(key).to(device)
