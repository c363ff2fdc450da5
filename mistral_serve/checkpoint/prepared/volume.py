"""A volume's prepared copy: found with or without the hub, or made. The tokenizer and the template are its own too."""

import contextlib
import filecmp
import glob
import logging
import shutil
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

from mistral_serve.checkpoint import locate
from mistral_serve.checkpoint.adapter import ADAPTER_CONFIG
from mistral_serve.checkpoint.hub import HubError, HubModel
from mistral_serve.checkpoint.locate import MANIFEST, SYSTEM_PROMPT, Checkpoint, WeightsAndAdapter
from mistral_serve.checkpoint.prepared.manifest import Manifest, folder_revision, is_whole, read_manifest, recipe_for
from mistral_serve.checkpoint.prepared.staging import discard, one_writer
from mistral_serve.checkpoint.prepared.write import make_folder
from mistral_serve.errors import SetupError
from mistral_serve.runtime.hardware import choose_device, choose_dtype
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)


def copy_or_source(settings: Settings) -> Checkpoint:
    """The whole copy under `settings.prepared_dir` if there is one, and else the model that it is to be made from."""
    model = HubModel.of(settings)
    for folder, manifest in _copies_of(model, settings) if model.revision else []:
        if manifest.asked_for == manifest.recipe.revision == model.revision:  # a commit, so the hub could add nothing
            return Checkpoint(model.name, None, folder)
    try:
        source = locate.find_checkpoint(settings, weights=False)
    except (HubError, WeightsAndAdapter) as error:
        if isinstance(error, WeightsAndAdapter):  # a stored copy of just this source goes on serving
            model = replace(model, revision=error.revision)
        if not (copies := _copies_of(model, settings)):
            raise
        folder, manifest = copies[0]
        log.warning("Starting from %s, of revision %s, despite this: %s", folder, manifest.recipe.revision, error)
        return Checkpoint(model.name, None, folder)

    recipe = recipe_for(source, settings.quantization, _dtype_on_volume(settings))
    folder = _volume_of(settings) / recipe.folder_name
    if not is_whole(folder, recipe):
        return source
    _add_system_prompt(source.folder, folder)
    return Checkpoint(model.name, None, folder)


def prepared_folder(source: Checkpoint, settings: Settings) -> Path:
    """The folder to load, found or made under `settings.prepared_dir`. If that volume is no use, the model's own."""
    if source.revision is None and (source.folder / MANIFEST).exists():
        return source.folder
    recipe = recipe_for(source, settings.quantization, _dtype_on_volume(settings))
    folder = _volume_of(settings) / recipe.folder_name
    try:
        if not is_whole(folder, recipe):
            # Loading afresh is no slower than waiting for the replica that is at work, and cannot hang on it.
            with one_writer(folder.parent, wait=False):
                if folder.exists() and not is_whole(folder, recipe):
                    log.warning("%s is damaged, and is made again", folder)
                    _save_edits(folder, source)
                    discard(folder)
                if not is_whole(folder, recipe):
                    make_folder(folder, source, recipe, settings)
        return folder
    except BlockingIOError:
        log.info("Another process is preparing a model in %s, so this start loads the original weights", folder.parent)
    except OSError as error:
        log.warning("prepared_dir: cannot write %s (%s), so this start loads the original weights", folder, error)
    return locate.fetch_weights(source, settings)


def _volume_of(settings: Settings) -> Path:
    assert settings.prepared_dir
    return Path(settings.prepared_dir).expanduser().resolve()


def _dtype_on_volume(settings: Settings) -> str:
    """A volume's copy is made for the machine at hand."""
    return str(choose_dtype(settings, choose_device(settings))).removeprefix("torch.")


def _save_edits(copy: Path, source: Checkpoint) -> None:
    """People mend a copy's template or stop tokens by hand. Damage can look the same, so it is only set aside."""
    names = [path.name for path in locate.portable_files(copy) if path.name != "config.json"]
    _, changed, added = filecmp.cmpfiles(copy, source.folder, names, shallow=False)
    if edited := changed + added:
        kept = tempfile.mkdtemp(prefix=f"{copy.name}-edits-", dir=copy.parent)
        for name in edited:
            shutil.copy(copy / name, kept)
        log.warning("These files differed from the model's own, and are kept in %s: %s", kept, ", ".join(edited))


def _copies_of(model: HubModel, settings: Settings) -> list[tuple[Path, Manifest]]:
    """The whole copies that these settings may have made, as far as can be told without the hub. Newest first."""
    # A folder needs the hub only if it is an adapter, for its base.
    own = locate.local_folder(model.name)
    name, revision = (own.name, folder_revision(own)) if own else (model.name, model.revision or "main")
    wanted, volume, copies = (name, settings.quantization, _dtype_on_volume(settings)), _volume_of(settings), []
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
    """A stored copy may lack it, and a model that thinks needs it."""
    if not (source / SYSTEM_PROMPT).is_file() or (copy / SYSTEM_PROMPT).exists():
        return
    partial = copy / f".{uuid.uuid4().hex}"
    try:
        shutil.copyfile(source / SYSTEM_PROMPT, partial)
        partial.rename(copy / SYSTEM_PROMPT)
    except OSError as error:
        log.warning("prepared_dir: %s cannot be added to %s (%s), so it is not used", SYSTEM_PROMPT, copy, error)
