"""What a prepared folder was made from: its name on a volume, and the file that shows whether it is whole."""

import hashlib
import json
import logging
import os
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from mistral_serve.checkpoint.hub import HubModel
from mistral_serve.checkpoint.locate import MANIFEST, Checkpoint, folder_fingerprint
from mistral_serve.errors import SetupError
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
NEAREST = "nearest"  # bitsandbytes' rounding, which a manifest that names none has


class Recipe(BaseModel, frozen=True):
    """What a prepared folder is a copy of. A volume's copy serves for it, however its weights were rounded."""

    model: str
    revision: str
    quantization: str
    dtype: str
    base: str | None = None  # an adapter's, as model@revision

    @property
    def folder_name(self) -> str:
        """One name for each recipe and format, so that old and new deployments can share a volume."""
        digest = _digest([FORMAT_VERSION, self.model_dump(exclude_none=True)])
        return f"{_short_name(self.model)}-{self.quantization}-{self.dtype}-{digest}"


class _Versioned(BaseModel):
    format_version: int


class Manifest(_Versioned):
    recipe: Recipe
    asked_for: str | None = None  # the branch, tag or commit that led to the recipe's revision
    rounding: str = NEAREST  # or `searched`, `calibrated on` a digest of the samples, or `none` if we rounded nothing
    # Bytes by name. Only the weights are listed: people mend a chat template or a stop token by hand.
    weights: dict[str, int]


def recipe_for(source: Checkpoint, quantization: str, dtype: str) -> Recipe:
    model, revision = _origin(source)
    base = "@".join(_origin(source.base)) if source.base else None
    return Recipe(model=model, revision=revision, quantization=quantization, dtype=dtype, base=base)


def _origin(source: Checkpoint) -> tuple[str, str]:
    folder = source.adapter or source.folder
    return (source.name, source.revision) if source.revision else (folder.name, folder_revision(folder))


def folder_revision(folder: Path) -> str:
    return _digest(folder_fingerprint(folder))


def likely_prepared_files(settings: Settings) -> list[Path]:
    """A guess at the prepared weights that a start will load, made before torch or the hub is asked."""
    named, volume = Path(os.path.expanduser(HubModel.of(settings).name)), settings.prepared_dir
    pattern = f"{_short_name(named.name)}-{settings.quantization}-*/{MANIFEST}"
    try:
        copies = list(Path(os.path.expanduser(volume)).glob(pattern)) if volume else []
        folder = max(copies, key=os.path.getmtime).parent if copies else named
        return [folder / name for name in read_manifest(folder).weights]
    except (OSError, SetupError):
        return []


def _short_name(model: str) -> str:
    return re.sub(r"[^\w.-]", "-", model.rpartition("/")[2])[:60]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def write_manifest(folder: Path, recipe: Recipe, asked_for: str, rounding: str) -> None:
    weights = {path.name: path.stat().st_size for path in sorted(folder.glob("model*.safetensors*"))}
    manifest = Manifest(
        format_version=FORMAT_VERSION, recipe=recipe, asked_for=asked_for, rounding=rounding, weights=weights
    )
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2, exclude_none=True) + "\n", encoding="utf-8")


def check_prepared(folder: Path) -> Recipe | None:
    """Refuse a prepared folder of a newer format, or with a shard missing or cut. Any other folder gives None."""
    return read_manifest(folder).recipe if (folder / MANIFEST).exists() else None


def advise_on(folder: Path) -> None:
    """Log what preparing a folder again would mend."""
    manifest = read_manifest(folder)
    recipe = manifest.recipe
    if recipe.base == f"{recipe.model}@{recipe.revision}":
        log.warning(
            "%s was prepared from full weights and an adapter in one folder. If those weights were merged already, it "
            "holds the adapter twice: remove the adapter's files from %s, and prepare it again.",
            folder,
            recipe.model,
        )
    if (manifest.rounding, recipe.quantization) == (NEAREST, "nf4"):
        log.info(
            "%s is used as it is. To get 4-bit weights that lose less, delete it and prepare the original model again.",
            folder,
        )


def is_whole(folder: Path, recipe: Recipe) -> bool:
    try:
        return read_manifest(folder).recipe == recipe
    except (SetupError, OSError):
        return False


def read_manifest(folder: Path) -> Manifest:
    """That of a whole folder. Any other is refused."""
    path, way_out = folder / MANIFEST, "copy the folder again, or delete it and run `mistral-serve prepare`"
    try:
        content = path.read_bytes()
        if (version := _Versioned.model_validate_json(content).format_version) > FORMAT_VERSION:
            raise SetupError(
                f"model: {folder} is a prepared folder of format {version}, and this release reads format "
                f"{FORMAT_VERSION}; upgrade mistral-serve, or prepare the model again with this release"
            )
        manifest = Manifest.model_validate_json(content)
    except (OSError, ValidationError):
        raise SetupError(f"model: {path} is damaged or unreadable; {way_out}") from None
    for name, size in manifest.weights.items():
        if not (folder / name).is_file():
            raise SetupError(f"model: {folder / name} is missing; {way_out}")
        if (found := (folder / name).stat().st_size) != size:
            raise SetupError(f"model: {folder / name} has {found:,} bytes instead of {size:,}; {way_out}")
    return manifest
