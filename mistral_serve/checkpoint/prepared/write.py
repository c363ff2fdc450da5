"""Quantize a model once, into a folder that later starts load as it is."""

import filecmp
import json
import logging
import os
import shutil
import tempfile
from pathlib import Path

import torch

from mistral_serve import quant
from mistral_serve.checkpoint.config import servable_config
from mistral_serve.checkpoint.files import INDEX, weight_files
from mistral_serve.checkpoint.hub import HubModel
from mistral_serve.checkpoint.locate import (
    MANIFEST,
    Checkpoint,
    fetch_weights,
    files_matching,
    find_checkpoint,
    portable_files,
)
from mistral_serve.checkpoint.prepared.manifest import (
    Recipe,
    check_prepared,
    folder_name,
    is_whole,
    recipe_for,
    write_manifest,
)
from mistral_serve.checkpoint.prepared.shards import require_room, write_shards
from mistral_serve.checkpoint.prepared.staging import discard, one_writer, staged
from mistral_serve.checkpoint.source import read_matrices
from mistral_serve.errors import SetupError
from mistral_serve.runtime.hardware import choose_device, choose_dtype
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)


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
                    _make(folder, source, recipe, settings)
                    return folder
    except OSError as error:
        raise SetupError(f"cannot write {folder}: {error}") from None
    log.info("%s is already prepared", folder)
    return folder


def prepared_folder(source: Checkpoint, settings: Settings) -> Path:
    """The folder to load, found or made under `settings.prepared_dir`. If that volume is no use, the model's own."""
    if source.revision is None and (source.folder / MANIFEST).exists():
        return source.folder
    recipe = recipe_for(source, settings.quantization, dtype_on_volume(settings))
    folder = volume_of(settings) / folder_name(recipe)
    try:
        if not is_whole(folder, recipe):
            # Loading afresh is no slower than waiting for the replica that is at work, and cannot hang on it.
            with one_writer(folder.parent, wait=False):
                if folder.exists() and not is_whole(folder, recipe):
                    log.warning("%s is damaged, and is made again", folder)
                    _save_edits(folder, source)
                    discard(folder)
                if not is_whole(folder, recipe):
                    _make(folder, source, recipe, settings)
        return folder
    except BlockingIOError:
        log.info("Another process is preparing a model in %s, so this start loads the original weights", folder.parent)
    except OSError as error:
        log.warning("prepared_dir: cannot write %s (%s), so this start loads the original weights", folder, error)
    return fetch_weights(source, settings)


def volume_of(settings: Settings) -> Path:
    assert settings.prepared_dir
    return Path(settings.prepared_dir).expanduser().resolve()


def dtype_on_volume(settings: Settings) -> str:
    """A volume's copy is made for the machine at hand."""
    return str(choose_dtype(settings, choose_device(settings))).removeprefix("torch.")


def _save_edits(copy: Path, source: Checkpoint) -> None:
    """People mend a copy's template or stop tokens by hand. Damage can look the same, so it is only set aside."""
    names = [path.name for path in portable_files(copy) if path.name != "config.json"]
    _, changed, added = filecmp.cmpfiles(copy, source.folder, names, shallow=False)
    if edited := changed + added:
        kept = tempfile.mkdtemp(prefix=f"{copy.name}-edits-", dir=copy.parent)
        for name in edited:
            shutil.copy(copy / name, kept)
        log.warning("These files differed from the model's own, and are kept in %s: %s", kept, ", ".join(edited))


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


def _make(folder: Path, source: Checkpoint, recipe: Recipe, settings: Settings) -> None:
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
        require_room(folder, sum(path.stat().st_size for path in files))
        for path in files:
            shutil.copyfile(path, folder / path.name)
        return

    dtype, quantizer = getattr(torch, recipe.dtype), quant.quantizer(model, recipe.quantization)
    write_shards(matrices, quantizer, folder, dtype, choose_device(settings))
    config = model.source
    for section in (config, config.get("text_config", {}), config.get("vision_config", {})):
        section.pop("torch_dtype", None)
        section["dtype"] = recipe.dtype
    config.pop("quantization_config", None)  # the source's
    if quantizer:
        config["quantization_config"] = quantizer.quantization_config(model.vision_modules, dtype).to_dict()
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
