"""What a logged model remembers, as its `model_config`: which model it is, and nothing of the logging machine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mistral_serve.checkpoint.locate import Checkpoint
from mistral_serve.errors import SetupError
from mistral_serve.settings import Settings

# The format is the keys below, the artifact's name, and the two classes in `models` that a logged model imports.
FORMAT_VERSION = 1
WEIGHTS = "weights"


def describe(checkpoint: Checkpoint, settings: Settings) -> dict[str, Any]:
    config = {
        "format_version": FORMAT_VERSION,
        "model": checkpoint.name if checkpoint.revision else checkpoint.folder.name,
        "revision": checkpoint.revision,
        "quantization": settings.quantization,
        "dtype": settings.dtype,
    }
    if checkpoint.base and checkpoint.base.revision:
        config["base_revision"] = checkpoint.base.revision
    return config


def pinned_settings(config: Mapping[str, Any], weights: str | Path | None) -> dict[str, str]:
    """The settings that the logged model decides. The place where it is served decides the rest."""
    pinned = {"model": str(weights)} if weights else {"model": config["model"], "revision": config["revision"]}
    if "base_revision" in config and not weights:
        pinned["base_revision"] = config["base_revision"]
    pinned["quantization"] = config["quantization"]
    if config["dtype"] != "auto":
        pinned["dtype"] = config["dtype"]
    return pinned


def read_settings(config: Mapping[str, Any], artifacts: Mapping[str, str]) -> Settings:
    # A logged model carries its own code, but a process that has imported another release of it keeps that one.
    version = config.get("format_version")
    if not isinstance(version, int):
        raise SetupError("this logged model's `model_config` has no `format_version`; log the model again")
    if version > FORMAT_VERSION:
        raise SetupError(
            f"this logged model has format version {version}, and this mistral-serve reads up to version "
            f"{FORMAT_VERSION}. Upgrade mistral-serve, or load the model in a process that has not imported it."
        )
    return Settings.parse(pinned_settings(config, artifacts.get(WEIGHTS)))
