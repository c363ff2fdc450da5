"""Quantize a model once, into a folder in transformers' layout that later starts load as it is."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import torch

from mistral_serve.checkpoint.config import servable_config
from mistral_serve.checkpoint.files import INDEX, weight_files
from mistral_serve.checkpoint.hub import HubModel
from mistral_serve.checkpoint.locate import Checkpoint, fetch_weights, files_matching, find_checkpoint, portable_files
from mistral_serve.checkpoint.prepared.manifest import (
    Recipe,
    advise_on,
    check_prepared,
    is_whole,
    read_manifest,
    recipe_for,
    write_manifest,
)
from mistral_serve.checkpoint.prepared.shards import require_room, write_shards
from mistral_serve.checkpoint.prepared.staging import one_writer, staged
from mistral_serve.checkpoint.source import read_matrices
from mistral_serve.errors import SetupError
from mistral_serve.quant import quantizer_for, stored_format
from mistral_serve.runtime.hardware import choose_device
from mistral_serve.schemas.tokens import Prompt
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)


def prepare(settings: Settings, folder: Path, samples: Sequence[Prompt] = ()) -> Path:
    """Make `folder`, which must be new or empty, or already hold just what these settings and samples would make."""
    source = find_checkpoint(settings, weights=False)
    config = servable_config(source, settings)
    if samples and (stored_format(config.quantization).is_packed or settings.quantization == "none"):
        raise SetupError("--calibrate: it chooses how weights go to 4 bits, so it needs the original model, and nf4")
    # Whatever this machine would compute in, the folder is most likely meant for a GPU.
    recipe = recipe_for(source, settings.quantization, "bfloat16" if settings.dtype == "auto" else settings.dtype)
    folder = folder.expanduser().resolve()
    try:
        if not _is_done(folder, recipe, samples):
            with one_writer(folder.parent, wait=True):
                if not _is_done(folder, recipe, samples):
                    make_folder(folder, source, recipe, settings, samples)
                    return folder
    except OSError as error:
        raise SetupError(f"cannot write {folder}: {error}") from None
    except torch.OutOfMemoryError:
        fewer = "calibrate on fewer rows, " if samples else ""
        raise SetupError(f"The GPU ran out of memory. End other programs on it, {fewer}or add --device cpu.") from None
    log.info("%s is already prepared", folder)
    advise_on(folder)
    return folder


def _is_done(folder: Path, recipe: Recipe, samples: Sequence[Prompt]) -> bool:
    """Whether a folder that the user named holds this recipe. One that holds anything else is refused."""
    if not folder.exists():
        return False
    if found := check_prepared(folder):
        differences = [f"{name} {value or 'none'}" for name, value in found if value != getattr(recipe, name)]
        if samples and (rounding := read_manifest(folder).rounding) != _rounding(samples):
            differences.append(f"rounding {rounding}")
        if not differences:
            return True
        raise SetupError(f"{folder} was prepared with {', '.join(differences)}; delete it, or name another folder")
    if not folder.is_dir() or any(folder.iterdir()):
        raise SetupError(f"{folder} exists and is not an empty folder; name a new one, such as {folder / 'model'}")
    if os.path.ismount(folder) or folder == Path.cwd():
        raise SetupError(f"{folder} is in use and cannot be replaced; name a folder in it, such as {folder / 'model'}")
    return False


def make_folder(
    folder: Path, source: Checkpoint, recipe: Recipe, settings: Settings, samples: Sequence[Prompt] = ()
) -> None:
    fetch_weights(source, settings)
    log.info("Preparing %s (%s, %s) in %s", source.name, recipe.quantization, recipe.dtype, folder)
    try:
        with staged(folder) as partial:
            rounding = _write_model(source, partial, recipe, settings, samples)
            write_manifest(partial, recipe, HubModel.of(settings).revision or "main", rounding)
    except OSError:
        if not is_whole(folder, recipe):  # a machine that does not see our lock may have been faster
            raise


def _rounding(samples: Sequence[Prompt]) -> str:
    content = [(prompt.token_ids, [image.digest for image in prompt.images]) for prompt in samples]
    return f"calibrated on {hashlib.sha256(repr(content).encode()).hexdigest()[:16]}" if samples else "searched"


def _write_model(
    source: Checkpoint, folder: Path, recipe: Recipe, settings: Settings, samples: Sequence[Prompt]
) -> str:
    """Returns the manifest's word for how the weights were rounded."""
    for path in portable_files(source.folder):
        shutil.copyfile(path, folder / path.name)
    matrices = read_matrices(source, settings)
    model = matrices.config
    if model.is_packed:
        files = weight_files(source.folder) + files_matching(source.folder, [INDEX])
        require_room(folder, sum(path.stat().st_size for path in files))
        for path in files:
            shutil.copyfile(path, folder / path.name)
        return read_manifest(source.folder).rounding if check_prepared(source.folder) else "none"

    dtype, quantizer = getattr(torch, recipe.dtype), quantizer_for(model, recipe.quantization)
    write_shards(matrices, recipe.quantization, samples, folder, dtype, choose_device(settings))
    config = model.source
    for section in (config, config.get("text_config", {}), config.get("vision_config", {})):
        for outdated in ("torch_dtype", "quantization_config", "compression_config"):
            section.pop(outdated, None)
        section["dtype"] = recipe.dtype
    if quantizer:
        config["quantization_config"] = quantizer.quantization_config(model.vision_modules, dtype).to_dict()
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return _rounding(samples) if quantizer else "none"
