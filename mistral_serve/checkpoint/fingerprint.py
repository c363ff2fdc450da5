"""As JSON, all that sets one model's answers apart from another's. A batch journal's keys are digests of it."""

from typing import Any

from mistral_serve.checkpoint.locate import Checkpoint, folder_fingerprint
from mistral_serve.checkpoint.prepared.manifest import check_prepared, recipe_for
from mistral_serve.settings import Settings


def fingerprint_of(checkpoint: Checkpoint, settings: Settings) -> list[Any]:
    model = [_version(checkpoint), _version(checkpoint.base)] if checkpoint.base else _version(checkpoint)
    return [model, settings.quantization, settings.dtype]


def fingerprint_on_volume(checkpoint: Checkpoint, settings: Settings) -> list[Any]:
    """The same for the start that makes a volume's copy and for those that find it, which know only its recipe."""
    stored = None if checkpoint.revision else check_prepared(checkpoint.folder)
    recipe = stored or recipe_for(checkpoint, settings.quantization, settings.dtype)
    model = [recipe.model, recipe.revision]
    return [[model, recipe.base.rsplit("@", 1)] if recipe.base else model, recipe.quantization, settings.dtype]


def _version(checkpoint: Checkpoint) -> Any:
    if checkpoint.revision:
        return [checkpoint.name, checkpoint.revision]
    return folder_fingerprint(checkpoint.adapter or checkpoint.folder)
