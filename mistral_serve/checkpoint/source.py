"""A checkpoint's weights as the model that they mean. A LoRA adapter is merged as each is read, before quantizing."""

import logging
import mmap
import re
import zlib
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from mistral_serve.checkpoint.adapter import ADAPTER_WEIGHTS, read_adapter_config
from mistral_serve.checkpoint.config import servable_config
from mistral_serve.checkpoint.files import StoredTensors
from mistral_serve.checkpoint.locate import MANIFEST, Checkpoint
from mistral_serve.checkpoint.prepared.manifest import advise_on
from mistral_serve.errors import SetupError
from mistral_serve.quant import Dense, Matrices, Matrix, Quantizer, Tensors, quantizer_for
from mistral_serve.schemas.model_config import EMBEDDINGS, HEAD, ModelConfig, is_quantized, name_of
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

# What an adapter's tensor is to a weight, by how its key ends. The first that fits counts.
_PARTS = {
    "A": r"lora_A\.weight|lora_embedding_A",
    "B": r"lora_B\.weight|lora_embedding_B",
    "magnitude": r"lora_magnitude_vector(?:\.weight)?",  # DoRA's length for each row
    "whole": r"(?:base_layer\.)?(?:weight|bias)",  # a module that was trained in full, or saved along
}


def read_matrices(checkpoint: Checkpoint, settings: Settings) -> Matrices:
    """Call `fetch_weights` first."""
    base, config = checkpoint.base or checkpoint, servable_config(checkpoint, settings)
    if (base.folder / MANIFEST).exists():
        advise_on(base.folder)
    if checkpoint.adapter is None:
        return OnDisk(config, StoredTensors(base.folder))
    log.info("Merging the adapter %s into the weights of %s", checkpoint.name, base.name)
    return Merged(config, StoredTensors(base.folder), checkpoint.adapter, quantizer_for(config, settings.quantization))


class OnDisk(Matrices):
    def fetch(self, start: str) -> None:
        for key in self._tensors:
            if name_of(key).startswith(start):
                self._tensors[key].flatten().view(torch.uint8)[:: mmap.PAGESIZE].clone()  # a byte of each page


class Merged(OnDisk):
    def __init__(self, config: ModelConfig, base: Tensors, folder: Path, quantizer: Quantizer | None) -> None:
        """`quantizer` is what the decoder's matrices will go through."""
        super().__init__(config, base)
        self._options, self._adapter = read_adapter_config(folder), StoredTensors(folder / ADAPTER_WEIGHTS)
        self._quantizer, key_of = quantizer, {name_of(key): key for key in self.keys}
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)  # the adapter's keys, by the base's key and by part
        for own_key in self._adapter:
            name, part = _target(own_key)
            if name in (EMBEDDINGS, HEAD) and HEAD not in key_of:
                raise _misfit("it changes the embeddings or the head, which are one tied tensor in its base")
            if name not in key_of:
                raise _misfit(f"its base has no weight for {own_key}")
            self._parts[key_of[name]][part] = own_key
        if not self._parts:
            raise _misfit(f"its {ADAPTER_WEIGHTS} is empty")
        for key in self._parts:
            self._require_fit(key)

    def read(self, key: str, device: torch.device) -> Matrix:
        base = super().read(key, device)
        if key not in self._parts:
            return base
        weight = self._adapted(key, base.expanded())
        if self._quantizer and is_quantized(key):
            return self._quantizer.changed(base, weight, seed=zlib.crc32(key.encode()))
        return Dense(weight)

    def _adapted(self, key: str, weight: Tensor) -> Tensor:
        keys = self._parts[key]
        parts = {part: self._adapter[keys[part]].to(weight.device, torch.float32) for part in keys}
        weight = parts.get("whole", weight).to(torch.float32, copy=True)
        rows = weight.T if _is_table(key) else weight.view(len(weight), -1)  # [outputs, inputs], in the same memory
        if "A" in parts:
            module = keys["A"].removeprefix("base_model.model.").rpartition(".lora_")[0]
            scale = self._options.scale(module, rank=len(parts["A"]))
            rows.addmm_(parts["B"].flatten(1), parts["A"].flatten(1), alpha=scale)
        if "magnitude" in parts:
            rows.mul_(parts["magnitude"].view(-1, 1) / rows.norm(dim=1, keepdim=True))
        return weight

    def _require_fit(self, key: str) -> None:
        """By the headers alone, so that a wrong base shows before any weight is read."""
        shape = list(self.stored(key).shape)
        found = {part: list(self._adapter[own_key].shape) for part, own_key in self._parts[key].items()}
        if ("A" in found) != ("B" in found):
            raise _misfit(f"it has only one of the two matrices for {key}")
        outputs, *inputs = shape[::-1] if _is_table(key) else shape
        rank = found.get("A", [0])[0]
        expected = {"whole": shape, "A": [rank, *inputs], "B": [outputs, rank], "magnitude": [outputs]}
        for part in found:
            # A convolution's tensors have further axes of size 1.
            if _squeezed(found[part]) != _squeezed(expected[part]):
                raise _misfit(f"its {self._parts[key][part]} has the shape {found[part]}, for a weight of {shape}")


def _target(own_key: str) -> tuple[str, str]:
    """The name of the weight that an adapter's tensor belongs to, in either release's layout, and its part in it."""
    for part, ending in _PARTS.items():
        if match := re.fullmatch(rf"(?:base_model\.)?(.+?)\.(?:{ending})", own_key):
            return name_of(f"{match[1]}.{'bias' if own_key.endswith('.bias') else 'weight'}"), part
    raise _misfit(f"{own_key} is not a tensor of LoRA's")


def _is_table(key: str) -> bool:
    """An embedding is stored as [inputs, outputs], the other way round from a projection."""
    return bool(re.search(r"\b(embed_tokens|position_embedding)\.weight", key))


def _squeezed(shape: list[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _misfit(cause: str) -> SetupError:
    return SetupError(
        f"model: the adapter cannot be merged: {cause}. Check that base_model_name_or_path in adapter_config.json is "
        "the model that it was trained on, or merge it with PEFT's merge_and_unload() and name the saved result."
    )
