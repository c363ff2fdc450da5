"""Quantize a model once, a tensor at a time, into a folder in transformers' layout that later starts load as it is."""

import errno
import json
import logging
import math
import os
import shutil
import sys
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm import tqdm

from mistral_serve.checkpoint.config import servable_config
from mistral_serve.checkpoint.files import INDEX, weight_files
from mistral_serve.checkpoint.hub import HubModel
from mistral_serve.checkpoint.locate import Checkpoint, fetch_weights, files_matching, find_checkpoint, portable_files
from mistral_serve.checkpoint.prepared.manifest import Recipe, check_prepared, is_whole, recipe_for, write_manifest
from mistral_serve.checkpoint.prepared.staging import one_writer, staged
from mistral_serve.checkpoint.source import read_matrices
from mistral_serve.errors import SetupError
from mistral_serve.quant import Matrices, Quantizer, quantizer_for
from mistral_serve.runtime.hardware import choose_device
from mistral_serve.schemas.model_config import is_quantized
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

SHARD_BYTES = 1 << 30  # what is held in memory before it is written


def prepare(settings: Settings, folder: Path) -> Path:
    """Make `folder`, which must be new or empty, or already hold just what these settings would make."""
    source = find_checkpoint(settings, weights=False)
    servable_config(source, settings)
    # Whatever this machine would compute in, the folder is most likely meant for a GPU.
    recipe = recipe_for(source, settings.quantization, "bfloat16" if settings.dtype == "auto" else settings.dtype)
    folder = folder.expanduser().resolve()
    try:
        if not _is_done(folder, recipe):
            with one_writer(folder.parent, wait=True):
                if not _is_done(folder, recipe):
                    make_folder(folder, source, recipe, settings)
                    return folder
    except OSError as error:
        raise SetupError(f"cannot write {folder}: {error}") from None
    log.info("%s is already prepared", folder)
    return folder


def _is_done(folder: Path, recipe: Recipe) -> bool:
    """Whether a folder that the user named holds this recipe. One that holds anything else is refused."""
    if not folder.exists():
        return False
    if found := check_prepared(folder):
        if found == recipe:
            return True
        differences = ", ".join(f"{name} {value or 'none'}" for name, value in found if value != getattr(recipe, name))
        raise SetupError(f"{folder} was prepared with {differences}; delete it, or name another folder")
    if not folder.is_dir() or any(folder.iterdir()):
        raise SetupError(f"{folder} exists and is not an empty folder; name a new one, such as {folder / 'model'}")
    if os.path.ismount(folder) or folder == Path.cwd():
        raise SetupError(f"{folder} is in use and cannot be replaced; name a folder in it, such as {folder / 'model'}")
    return False


def make_folder(folder: Path, source: Checkpoint, recipe: Recipe, settings: Settings) -> None:
    fetch_weights(source, settings)
    log.info("Preparing %s (%s, %s) in %s", source.name, recipe.quantization, recipe.dtype, folder)
    try:
        with staged(folder) as partial:
            _write_model(source, partial, recipe, settings)
            write_manifest(partial, recipe, asked_for=HubModel.of(settings).revision or "main")
    except OSError:
        if not is_whole(folder, recipe):  # a machine that does not see our lock may have been faster
            raise


def _write_model(source: Checkpoint, folder: Path, recipe: Recipe, settings: Settings) -> None:
    for path in portable_files(source.folder):
        shutil.copyfile(path, folder / path.name)
    matrices = read_matrices(source, settings)
    model = matrices.config
    if model.is_packed:
        files = weight_files(source.folder) + files_matching(source.folder, [INDEX])
        _require_room(folder, sum(path.stat().st_size for path in files))
        for path in files:
            shutil.copyfile(path, folder / path.name)
        return

    dtype, quantizer = getattr(torch, recipe.dtype), quantizer_for(model, recipe.quantization)
    _write_shards(matrices, quantizer, folder, dtype, choose_device(settings))
    config = model.source
    for section in (config, config.get("text_config", {}), config.get("vision_config", {})):
        section.pop("torch_dtype", None)
        section["dtype"] = recipe.dtype
    config.pop("quantization_config", None)  # the source's
    if quantizer:
        config["quantization_config"] = quantizer.quantization_config(model.vision_modules, dtype).to_dict()
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _write_shards(
    source: Matrices, quantizer: Quantizer | None, folder: Path, dtype: torch.dtype, device: torch.device
) -> None:
    shards = _plan(source, quantizer, dtype)
    weight_map: dict[str, str] = {}
    total = sum(sum(shard.values()) for shard in shards)
    _require_room(folder, total)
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


def _require_room(folder: Path, size: int) -> None:
    """Or each start on a small volume would quantize for minutes, and only then give up."""
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(errno.ENOSPC, f"the model needs {size / 1e6:,.0f} MB, and the disk has {free / 1e6:,.0f} MB free")
