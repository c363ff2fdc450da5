"""A model with a LoRA adapter merged into it, a tensor at a time and before anything is quantized."""

import re
import zlib
from collections import defaultdict
from pathlib import Path

import torch
from torch import Tensor

from mistral_serve.checkpoint.adapter import ADAPTER_WEIGHTS, read_adapter_config
from mistral_serve.checkpoint.files import StoredTensors, Tensors
from mistral_serve.errors import SetupError
from mistral_serve.quant import nf4
from mistral_serve.schemas.model_config import EMBEDDINGS, HEAD, is_quantized, name_of

# What an adapter's tensor is to a weight, by how its key ends. The first that fits counts.
_PARTS = {
    "A": r"lora_A\.weight|lora_embedding_A",
    "B": r"lora_B\.weight|lora_embedding_B",
    "magnitude": r"lora_magnitude_vector(?:\.weight)?",  # DoRA's length for each row
    "whole": r"(?:base_layer\.)?(?:weight|bias)",  # a module that was trained in full, or saved along
}


class Merged(Tensors):
    """`for_nf4` says that the decoder's matrices will be quantized. What is stored in 4-bit comes out expanded."""

    def __init__(self, base: Tensors, folder: Path, device: torch.device, *, for_nf4: bool) -> None:
        self._base, self._device, self._for_nf4 = base, device, for_nf4
        self._config, self._adapter = read_adapter_config(folder), StoredTensors(folder / ADAPTER_WEIGHTS)
        self.shapes = {key: _full_shape(key, base) for key in base if not nf4.is_companion(key)}

        key_of = {name_of(key): key for key in self.shapes}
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

    def __getitem__(self, key: str) -> Tensor:
        packed = nf4.from_stored(key, self._base)
        weight = packed.copied_to(self._device).expanded(torch.float32) if packed else self._base[key]
        if key not in self._parts:
            return weight
        weight = self._adapted(key, weight)
        if packed and self._for_nf4 and is_quantized(key):
            # These weights lay on NF4's grid, and the adapter moves them by far less than a step of it. Rounding to the
            # nearest value would put each one back, and so serve the base model.
            nf4.round_at_random(weight, torch.Generator(self._device).manual_seed(zlib.crc32(key.encode())))
        return weight

    def _adapted(self, key: str, weight: Tensor) -> Tensor:
        keys = self._parts[key]
        parts = {part: self._adapter[keys[part]].to(self._device, torch.float32) for part in keys}
        weight = parts.get("whole", weight).to(self._device, torch.float32, copy=True)
        rows = weight.T if _is_table(key) else weight.view(len(weight), -1)  # [outputs, inputs], in the same memory
        if "A" in parts:
            module = keys["A"].removeprefix("base_model.model.").rpartition(".lora_")[0]
            scale = self._config.scale(module, rank=len(parts["A"]))
            rows.addmm_(parts["B"].flatten(1), parts["A"].flatten(1), alpha=scale)
        if "magnitude" in parts:
            rows.mul_(parts["magnitude"].view(-1, 1) / rows.norm(dim=1, keepdim=True))
        return weight

    def _require_fit(self, key: str) -> None:
        """By the headers alone, so that a wrong base shows before any weight is read."""
        shape = self.shapes[key]
        found = {part: self._adapter.shapes[own_key] for part, own_key in self._parts[key].items()}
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


def _full_shape(key: str, tensors: Tensors) -> list[int]:
    state = nf4.stored_state(key, tensors)
    return state["shape"] if state else tensors.shapes[key]


def _squeezed(shape: list[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _misfit(cause: str) -> SetupError:
    return SetupError(
        f"model: the adapter cannot be merged: {cause}. Check that base_model_name_or_path in adapter_config.json is "
        "the model that it was trained on, or merge it with PEFT's merge_and_unload() and name the saved result."
    )
