"""Start from a volume's prepared copy, with or without the hub. The tokenizer and the template are the copy's too."""

import contextlib
import glob
import logging
import shutil
import uuid
from dataclasses import replace
from pathlib import Path

from mistral_serve.checkpoint.adapter import ADAPTER_CONFIG
from mistral_serve.checkpoint.hub import HubError, HubModel
from mistral_serve.checkpoint.locate import (
    MANIFEST,
    SYSTEM_PROMPT,
    Checkpoint,
    WeightsAndAdapter,
    find_checkpoint,
    local_folder,
)
from mistral_serve.checkpoint.prepared.manifest import (
    Manifest,
    folder_name,
    folder_revision,
    is_whole,
    read_manifest,
    recipe_for,
)
from mistral_serve.checkpoint.prepared.write import dtype_on_volume, volume_of
from mistral_serve.errors import SetupError
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)


def copy_or_source(settings: Settings) -> Checkpoint:
    """The whole copy under `settings.prepared_dir` if there is one, and else the model that it is to be made from."""
    model = HubModel.of(settings)
    for folder, manifest in _copies_of(model, settings) if model.revision else []:
        if manifest.asked_for == manifest.recipe.revision == model.revision:  # a commit, so the hub could add nothing
            return Checkpoint(model.name, None, folder)
    try:
        source = find_checkpoint(settings, weights=False)
    except (HubError, WeightsAndAdapter) as error:
        if isinstance(error, WeightsAndAdapter):  # a stored copy of just this source goes on serving
            model = replace(model, revision=error.revision)
        if not (copies := _copies_of(model, settings)):
            raise
        folder, manifest = copies[0]
        log.warning("Starting from %s, of revision %s, despite this: %s", folder, manifest.recipe.revision, error)
        return Checkpoint(model.name, None, folder)

    recipe = recipe_for(source, settings.quantization, dtype_on_volume(settings))
    folder = volume_of(settings) / folder_name(recipe)
    if not is_whole(folder, recipe):
        return source
    _add_system_prompt(source.folder, folder)
    return Checkpoint(model.name, None, folder)


def _copies_of(model: HubModel, settings: Settings) -> list[tuple[Path, Manifest]]:
    """The whole copies that these settings may have made, as far as can be told without the hub. Newest first."""
    # A folder needs the hub only if it is an adapter, for its base.
    own = local_folder(model.name)
    name, revision = (own.name, folder_revision(own)) if own else (model.name, model.revision or "main")
    wanted, volume, copies = (name, settings.quantization, dtype_on_volume(settings)), volume_of(settings), []
    # Unlike Path.glob, this one skips hidden folders, which are still being written, and a volume that cannot be read.
    for found in glob.glob(f"*/{MANIFEST}", root_dir=volume):
        folder = (volume / found).parent
        with contextlib.suppress(SetupError, OSError):
            manifest = read_manifest(folder)
            recipe = manifest.recipe
            if (
                (recipe.model, recipe.quantization, recipe.dtype) == wanted
                and revision in (recipe.revision, manifest.asked_for or "main")
                and (not settings.base_revision or (recipe.base or "").endswith(f"@{settings.base_revision}"))
                and not (folder / ADAPTER_CONFIG).exists()  # such a copy was made without its adapter
            ):
                copies.append(((folder / MANIFEST).stat().st_mtime_ns, folder, manifest))
    return [(folder, manifest) for _, folder, manifest in sorted(copies, reverse=True)]


def _add_system_prompt(source: Path, copy: Path) -> None:
    """Earlier releases did not copy it."""
    if not (source / SYSTEM_PROMPT).is_file() or (copy / SYSTEM_PROMPT).exists():
        return
    partial = copy / f".{uuid.uuid4().hex}"
    try:
        shutil.copyfile(source / SYSTEM_PROMPT, partial)
        partial.rename(copy / SYSTEM_PROMPT)
    except OSError as error:
        log.warning("prepared_dir: %s cannot be added to %s (%s), so it is not used", SYSTEM_PROMPT, copy, error)
