"""Rewrite a checkpoint's weights in NF4, a tensor at a time, in the layout that transformers saves."""

import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm import tqdm

from mistral_serve.checkpoint.files import INDEX, Tensors
from mistral_serve.quant import nf4
from mistral_serve.schemas.model_config import is_quantized

SHARD_BYTES = 1 << 30  # what is held in memory before it is written


@dataclass(frozen=True)
class Entry:
    key: str
    quantized: bool
    size: int  # in bytes once prepared, give or take the header


def plan_shards(source: Tensors, quantize: bool, dtype: torch.dtype) -> list[list[Entry]]:
    """Share the weights out among new shards, from the files' headers alone."""
    shards: list[list[Entry]] = [[]]
    for key, shape in source.shapes.items():
        quantized = quantize and is_quantized(key)
        size = int(math.prod(shape) * (nf4.BYTES_PER_WEIGHT if quantized else dtype.itemsize))
        if shards[-1] and size + sum(entry.size for entry in shards[-1]) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(Entry(key, quantized, size))
    return shards


def write_shards(
    source: Tensors, shards: list[list[Entry]], folder: Path, dtype: torch.dtype, device: torch.device
) -> None:
    weight_map: dict[str, str] = {}
    total = sum(entry.size for shard in shards for entry in shard)
    interval = 0.1 if sys.stderr.isatty() else 10  # a container's log keeps every update
    with tqdm(desc="Preparing", total=total, unit="B", unit_scale=True, delay=0, mininterval=interval) as progress:
        for number, shard in enumerate(shards, start=1):
            tensors: dict[str, torch.Tensor] = {}
            for entry in shard:
                tensors |= _convert(entry, source[entry.key], dtype, device)
                progress.update(entry.size)
            path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
            try:
                save_file(tensors, path, metadata={"format": "pt"})
            except SafetensorError as error:  # how it reports a full disk
                raise OSError(str(error)) from None
            # It writes through a private temporary file, and a replica may run as another user.
            path.chmod(folder.stat().st_mode & 0o666)
            weight_map |= dict.fromkeys(tensors, path.name)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))


def _convert(entry: Entry, tensor: torch.Tensor, dtype: torch.dtype, device: torch.device) -> dict[str, torch.Tensor]:
    if entry.quantized:
        return nf4.to_stored(entry.key, nf4.quantize(tensor, dtype, device), dtype)
    return {entry.key: tensor.to("cpu", dtype) if tensor.is_floating_point() else tensor}
