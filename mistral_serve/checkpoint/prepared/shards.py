"""A model's weights into safetensors files, with no more than one file's worth in memory."""

import errno
import json
import math
import shutil
import sys
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm import tqdm

from mistral_serve.checkpoint.files import INDEX
from mistral_serve.model.calibration import held_projections
from mistral_serve.model.weights import Weights
from mistral_serve.quant import Matrices, Matrix, held_format
from mistral_serve.schemas.model_config import name_of
from mistral_serve.schemas.tokens import Prompt

SHARD_BYTES = 1 << 30


def write_shards(
    source: Matrices,
    quantization: str,
    samples: Sequence[Prompt],
    folder: Path,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    weights = Weights(source, device, torch.float32, quantization)  # the type in which it sees the samples' pictures
    key_of = {name_of(key): key for key in source.keys}
    projections = [key_of.pop(name) for name in source.config.projection_names]
    held = held_format(source.config, quantization).bytes_per_weight(dtype.itemsize)
    sizes = {key: _size(source, key, dtype.itemsize) for key in key_of.values()}
    sizes |= {key: _size(source, key, held) for key in projections}
    require_room(folder, total := sum(sizes.values()))

    def plain(key: str, matrix: Matrix) -> dict[str, torch.Tensor]:
        values = matrix.expanded()
        return {key: values.to("cpu", dtype if values.is_floating_point() else values.dtype).contiguous()}

    def stored() -> Iterator[dict[str, torch.Tensor]]:
        """In the order of `sizes`."""
        for key in key_of.values():
            yield plain(key, source.read(key, device))
        for key, matrix in zip(projections, chain.from_iterable(held_projections(weights, samples)), strict=True):
            yield weights.quantizer.to_stored(key, matrix, dtype) if weights.quantizer else plain(key, matrix)

    shards, in_turn, weight_map = _plan(sizes), stored(), dict[str, str]()
    interval = 0.1 if sys.stderr.isatty() else 10  # a container's log keeps every update
    with tqdm(desc="Preparing", total=total, unit="B", unit_scale=True, delay=0, mininterval=interval) as progress:
        for number, shard in enumerate(shards, start=1):
            tensors: dict[str, torch.Tensor] = {}
            for size in shard:
                tensors |= next(in_turn)
                progress.update(size)
            name = f"model-{number:05}-of-{len(shards):05}.safetensors"
            _save(tensors, folder / name)
            weight_map |= dict.fromkeys(tensors, name)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))


def _size(source: Matrices, key: str, bytes_per_weight: float) -> int:
    """Give or take the header. No weight is read for it."""
    return int(math.prod(source.stored(key).shape) * bytes_per_weight)


def _plan(sizes: dict[str, int]) -> list[list[int]]:
    shards: list[list[int]] = [[]]
    for size in sizes.values():
        if shards[-1] and size + sum(shards[-1]) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(size)
    return shards


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:  # how it reports a full disk
        raise OSError(str(error)) from None
    # It writes through a private temporary file, and a replica may run as another user.
    path.chmod(path.parent.stat().st_mode & 0o666)


def require_room(folder: Path, size: int) -> None:
    """Or each start on a small volume would quantize for minutes, and only then give up."""
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(errno.ENOSPC, f"the model needs {size / 1e6:,.0f} MB, and the disk has {free / 1e6:,.0f} MB free")
