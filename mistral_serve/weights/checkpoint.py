"""From the `model` setting to a folder, with no more downloaded than is needed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from mistral_serve.errors import SetupError
from mistral_serve.settings import DEFAULT_MODEL, Settings

DEMO_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PINNED_REVISIONS = {DEFAULT_MODEL: "68faf511d618ef198fef186659617cfd2eb8e33a"}

CONFIG_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
SYSTEM_PROMPT = "SYSTEM_PROMPT.txt"
SMALL_FILES = [*CONFIG_FILES, SYSTEM_PROMPT]
# Not *.safetensors: Mistral's repositories hold the same weights twice, the second time as consolidated.safetensors.
WEIGHT_FILES = ["model*.safetensors"]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # the hub id, or the folder as the user gave it
    revision: str | None  # the hub's commit; None for a folder
    folder: Path


@dataclass(frozen=True)
class HubModel:
    """What to ask the hub for."""

    name: str
    revision: str | None
    token: str | None

    @classmethod
    def of(cls, settings: Settings) -> "HubModel":
        name = DEMO_MODEL if settings.model == "demo" else settings.model
        token = settings.hf_token.get_secret_value() if settings.hf_token else None
        return cls(name, settings.revision or PINNED_REVISIONS.get(name), token)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn whatever the hub's client raises about this model into a `SetupError`."""
        import httpx2
        from huggingface_hub import errors

        try:
            yield
        except errors.HFValidationError:
            raise SetupError(f"model: {self.name!r} is neither a folder nor a hub id such as {DEMO_MODEL}") from None
        except errors.RevisionNotFoundError:
            raise SetupError(f"revision: {self.name} has no revision {self.revision}") from None
        except (OSError, httpx2.HTTPError) as error:
            raise SetupError(_explain_hub_error(self.name, error)) from error


def find_checkpoint(settings: Settings, *, weights: bool) -> Checkpoint:
    """Locate the model's config and tokenizer, and with `weights` its weights too. A hub model is downloaded."""
    model = HubModel.of(settings)
    name, path = model.name, Path(model.name).expanduser()
    if path.is_dir():
        checkpoint = Checkpoint(name, None, path.resolve())
    elif path.exists() or name.startswith(("/", ".", "~")):
        raise SetupError(f"model: there is no folder {name}")
    else:
        folder = _download(model, SMALL_FILES)
        checkpoint = Checkpoint(name, folder.name, folder)

    if not (checkpoint.folder / "config.json").is_file():
        raise SetupError(f"model: {name} has no config.json, so it is not a model in transformers' layout")
    if weights:
        fetch_weights(checkpoint, settings)
    return checkpoint


def fetch_weights(checkpoint: Checkpoint, settings: Settings) -> Path:
    """The checkpoint's folder, with its weights in it. They are those of its commit, even if the branch has moved."""
    if checkpoint.revision:
        _download(replace(HubModel.of(settings), revision=checkpoint.revision), WEIGHT_FILES)
    if not any(checkpoint.folder.glob(WEIGHT_FILES[0])):
        raise SetupError(
            f"model: {checkpoint.name} has no {WEIGHT_FILES[0]} files; other weight formats are not supported"
        )
    return checkpoint.folder


def files_matching(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def folder_fingerprint(folder: Path) -> list[tuple[str, int, int]]:
    """What stands in for a folder's revision: its files' names, sizes and times. Hashing 48 GB would take minutes.

    Prepared folders and batch journals store digests of this, so its form is part of both formats.
    """
    files = files_matching(folder, CONFIG_FILES + WEIGHT_FILES)
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _download(model: HubModel, patterns: list[str]) -> Path:
    os.environ.setdefault("HF_XET_HIGH_PERFORMANCE", "1")  # the hub's fast transfer
    from huggingface_hub import snapshot_download

    with model.explaining_errors():
        folder = snapshot_download(
            model.name, revision=model.revision, token=model.token, allow_patterns=patterns, ignore_patterns="*/*"
        )
    return Path(str(folder))


def _explain_hub_error(name: str, error: BaseException) -> str:
    # Where the hub refuses, the client looks in its cache, and reports that miss with the refusal as its cause.
    responses = (getattr(link, "response", None) for link in (error, error.__cause__))
    status = next((response.status_code for response in responses if response is not None), None)
    if status in (401, 403):
        return (
            f"model: the hub refused {name} (HTTP {status}), so it is gated, private or misspelt. Accept its terms at "
            f"https://huggingface.co/{name}, and set HF_TOKEN to a read token of that account."
        )
    if status == 404:
        return f"model: there is no folder {name}, and the hub has no such model; check the spelling"
    return f"model: {name} could not be downloaded: {error}"
