"""Write a checkpoint's weights anew, a tensor at a time, in the layout that transformers saves."""

import errno
import json
import math
import shutil
import sys
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm import tqdm

from mistral_serve.checkpoint.files import INDEX
from mistral_serve.quant import Matrices, Quantizer
from mistral_serve.schemas.model_config import is_quantized

SHARD_BYTES = 1 << 30  # what is held in memory before it is written


def write_shards(
    source: Matrices, quantizer: Quantizer | None, folder: Path, dtype: torch.dtype, device: torch.device
) -> None:
    shards = _plan(source, quantizer, dtype)
    weight_map: dict[str, str] = {}
    total = sum(sum(shard.values()) for shard in shards)
    require_room(folder, total)
    interval = 0.1 if sys.stderr.isatty() else 10  # a container's log keeps every update
    with tqdm(desc="Preparing", total=total, unit="B", unit_scale=True, delay=0, mininterval=interval) as progress:
        for number, shard in enumerate(shards, start=1):
            tensors: dict[str, torch.Tensor] = {}
            for key, size in shard.items():
                values = source.read(key, device).expanded()
                if quantizer and is_quantized(key):
                    tensors |= quantizer.to_stored(key, quantizer.quantize(values, dtype, device), dtype)
                else:
                    tensors[key] = values.to("cpu", dtype if values.is_floating_point() else values.dtype)
                progress.update(size)
            path = folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
            try:
                save_file(tensors, path, metadata={"format": "pt"})
            except SafetensorError as error:  # how it reports a full disk
                raise OSError(str(error)) from None
            # It writes through a private temporary file, and a replica may run as another user.
            path.chmod(folder.stat().st_mode & 0o666)
            weight_map |= dict.fromkeys(tensors, path.name)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))


def _plan(source: Matrices, quantizer: Quantizer | None, dtype: torch.dtype) -> list[dict[str, int]]:
    """For each new shard, its weights' bytes by their keys, give or take the header. No weight is read for it."""
    shards: list[dict[str, int]] = [{}]
    for key in source.keys:
        each = quantizer.bytes_per_weight(dtype.itemsize) if quantizer and is_quantized(key) else dtype.itemsize
        size = int(math.prod(source.stored(key).shape) * each)
        if shards[-1] and size + sum(shards[-1].values()) > SHARD_BYTES:
            shards.append({})
        shards[-1][key] = size
    return shards


def require_room(folder: Path, size: int) -> None:
    """Or each start on a small volume would quantize for minutes, and only then give up."""
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(errno.ENOSPC, f"the model needs {size / 1e6:,.0f} MB, and the disk has {free / 1e6:,.0f} MB free")
