"""The formats in which weights are stored and multiplied. A new one is a file here, and a line in `FORMATS`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from pydantic import ValidationError

from mistral_serve.errors import SetupError, first_mistake
from mistral_serve.quant import awq, compressed, fp8, gptq, nf4, unquantized
from mistral_serve.quant.base import Dense, Matrix, Quantizer, Reordered, Tensors, WeightFormat
from mistral_serve.schemas.model_config import ModelConfig

__all__ = ["Dense", "Matrix", "Quantizer", "Reordered", "Tensors", "WeightFormat"]

# A tensor belongs to the first that owns it.
FORMATS: list[type[WeightFormat]] = [
    nf4.Nf4,
    compressed.CompressedTensors,
    gptq.Gptq,
    awq.Awq,
    fp8.Fp8,
    unquantized.Unquantized,
]


def stored_format(quantization: Mapping[str, Any]) -> WeightFormat:
    """The one that a config's `quantization_config` names."""
    for kind in FORMATS:
        if kind.named_by in (quantization or {"quant_method": "none"}).items():
            return _variant(kind, quantization)
    known = ", ".join(kind.title for kind in FORMATS)
    raise SetupError(
        f"model: it has a quantization other than those that this engine reads ({quantization.get('quant_method')}); "
        f"choose a model that has one of: {known}"
    )


def _variant(kind: type[WeightFormat], quantization: Mapping[str, Any]) -> WeightFormat:
    try:
        return kind.model_validate(quantization)
    except ValidationError as error:
        mistake, finding = first_mistake(error), error.errors()[0]
        given = "" if finding["type"] == "missing" else f" is {finding['input']!r:.80}"
        cause = f"{mistake.field}{given}: {mistake.cause}" if finding["loc"] else mistake.cause
        raise SetupError(
            f"model: its quantization_config is a variant that this engine does not read as {kind.title} ({cause}); "
            "choose another build of the model, or the original"
        ) from None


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
        kinds = [kind for kind in FORMATS if isinstance(named, kind) or not kind.needs_config]
        formats = [named if isinstance(named, kind) else kind() for kind in kinds]
        owners = ((key, next(each for each in formats if each.owns(key, tensors))) for key in tensors)
        self._format_of = {weight: owner for key, owner in owners if (weight := owner.weight_key(key))}
        self.config, self.keys, self._tensors = config, list(self._format_of), tensors

    def stored(self, key: str) -> Matrix:
        """As it lies in its file, so that asking for its shape costs next to nothing."""
        with _damage_named(key):
            return self._format_of[key].read(key, self._tensors)

    def read(self, key: str, device: torch.device) -> Matrix:
        with _damage_named(key):
            return self.stored(key).to(device)

    def fetch(self, start: str) -> None:
        """Get the tensors whose names start so from the disk, if they are on one, so that `read` need not wait."""


@contextmanager
def _damage_named(key: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, ValueError) as error:
        raise SetupError(f"model: its weight {key} is damaged ({error}); download it again") from None
