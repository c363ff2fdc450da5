"""From the `model` setting to a folder, with no more downloaded than is needed."""

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from mistral_serve.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, combined_folder, read_adapter_config
from mistral_serve.checkpoint.files import sha256_of
from mistral_serve.checkpoint.hub import PINNED_REVISIONS, HubError, HubModel, published_files
from mistral_serve.errors import SetupError
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

MANIFEST = "prepared.json"
CONFIG_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
SYSTEM_PROMPT = "SYSTEM_PROMPT.txt"
SMALL_FILES = [*CONFIG_FILES, SYSTEM_PROMPT]
# Not *.safetensors: Mistral's repositories hold the same weights twice, the second time as consolidated.safetensors.
WEIGHT_FILES = "model*.safetensors"
OTHER_FORMATS = {"*.gguf": "GGUF, llama.cpp's format", "consolidated*.safetensors": "Mistral's own layout"}
_THINKING = re.compile(rb"\[THINK\]|<think>")
_NAME_ANOTHER = f"Name the same model in transformers' layout, with config.json and {WEIGHT_FILES}."


@dataclass(frozen=True)
class Checkpoint:
    name: str  # the hub id, or the folder as the user gave it
    revision: str | None  # the hub's commit; None for a folder
    folder: Path  # has the config and the tokenizer, and also the weights unless there is a base
    adapter: Path | None = None  # the folder of a LoRA adapter
    base: "Checkpoint | None" = None  # what that is merged into


class WeightsAndAdapter(SetupError):
    """No file says whether the weights hold the adapter already, and a wrong guess gives wrong answers."""

    def __init__(self, message: str, revision: str | None = None) -> None:
        super().__init__(message)
        self.revision = revision  # the hub's commit that holds both


def find_checkpoint(settings: Settings, *, weights: bool) -> Checkpoint:
    """Locate the model's config and tokenizer, and with `weights` its weights too. A hub model is downloaded."""
    model = HubModel.of(settings)
    checkpoint = _locate(model)
    if _has_adapter(checkpoint):
        base = _find_base(checkpoint, settings.base_revision, model.token)
        files = [*portable_files(base.folder), *portable_files(checkpoint.folder)]
        folder = combined_folder(base.folder, checkpoint.folder, files)
        checkpoint = replace(checkpoint, folder=folder, adapter=checkpoint.folder, base=base)
    else:
        _require_layout(checkpoint)
    if weights:
        fetch_weights(checkpoint, settings)
    return checkpoint


def fetch_weights(checkpoint: Checkpoint, settings: Settings) -> Path:
    """Get the weights of the checkpoint's commit, even if the branch has moved since. Returns its folder."""
    if checkpoint.revision:
        model = HubModel(checkpoint.name, checkpoint.revision, HubModel.of(settings).token)
        model.download([ADAPTER_WEIGHTS if checkpoint.base else WEIGHT_FILES])
    if checkpoint.base:
        fetch_weights(checkpoint.base, settings)
    else:
        require_weights(checkpoint)
    return checkpoint.folder


def require_weights(checkpoint: Checkpoint) -> None:
    """By their names, so they need not be downloaded."""
    if not _has_weights(checkpoint):
        raise SetupError(
            f"model: {checkpoint.name} has no {WEIGHT_FILES} files, and no other format is read. {_NAME_ANOTHER}"
        )


def local_folder(name: str) -> Path | None:
    """The folder that a model's name means, or None if it is for the hub to say."""
    try:
        path = Path(name).expanduser()
        if path.is_dir():
            return path.resolve()
        if not (path.exists() or name.startswith(("/", ".", "~"))):
            return None
    except (OSError, RuntimeError) as error:  # such as too long a name, or the home of an unknown user
        raise SetupError(f"model: {name:.200} cannot be opened: {error!s:.200}") from None
    _refuse_other_formats(name, {path.name})
    raise SetupError(f"model: there is no folder {name}")


def files_matching(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def portable_files(folder: Path) -> list[Path]:
    """The small files that stay true when the weights are written anew."""
    files = files_matching(folder, SMALL_FILES)
    return [path for path in files if path.name not in (ADAPTER_CONFIG, MANIFEST) and not path.match("*.index.json")]


def folder_fingerprint(folder: Path) -> list[tuple[str, int, int | str]]:
    """What stands in for a folder's revision: its files' names, sizes and times. Hashing 48 GB would take minutes.

    Prepared folders and batch journals store digests of this, so its form is part of both formats. A file may join it
    only where it changes the answers: an adapter, and the system prompt of a model that thinks.
    """
    files = files_matching(folder, [*CONFIG_FILES, WEIGHT_FILES])
    files += [path for path in files_matching(folder, [SYSTEM_PROMPT]) if _THINKING.search(path.read_bytes())]
    stamps: list[tuple[str, int, int | str]]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    if not (folder / ADAPTER_CONFIG).is_file():
        return stamps
    # All adapters of one training run have the same size, and an image or an archive may give them the same time.
    hashed = [(path.name, path.stat().st_size, sha256_of(path)) for path in files_matching(folder, [ADAPTER_WEIGHTS])]
    return [*stamps, *hashed]


def _locate(model: HubModel) -> Checkpoint:
    if folder := local_folder(model.name):
        return Checkpoint(model.name, None, folder)
    folder = model.download(SMALL_FILES)
    return Checkpoint(model.name, folder.name, folder)


def _require_layout(checkpoint: Checkpoint) -> None:
    """A folder with no weights at all passes, since `check` and `plan` need none."""
    if not _has_weights(checkpoint):
        _refuse_other_formats(checkpoint.name, _file_names(checkpoint))
    if not (checkpoint.folder / "config.json").is_file():
        raise SetupError(
            f"model: {checkpoint.name} has no config.json, so it is not a model in transformers' layout, "
            f"and no {ADAPTER_CONFIG} with {ADAPTER_WEIGHTS}, so it is not a PEFT adapter"
        )


def _refuse_other_formats(model: str, files: set[str]) -> None:
    for pattern, kind in OTHER_FORMATS.items():
        if found := [name for name in files if PurePosixPath(name.lower()).match(pattern)]:
            raise SetupError(
                f"model: {model} has its weights only in {kind} ({min(found)}), which is not read. {_NAME_ANOTHER}"
            )


def _file_names(checkpoint: Checkpoint) -> set[str]:
    """Those that are yet to be downloaded too. Where the hub listed none, there is no folder."""
    published = published_files(checkpoint.name, checkpoint.revision) if checkpoint.revision else []
    present = [*checkpoint.folder.glob("*"), *checkpoint.folder.glob("*/*.gguf")]  # often a folder for each precision
    return {*published, *(path.relative_to(checkpoint.folder).as_posix() for path in present)}


def _has_weights(checkpoint: Checkpoint) -> bool:
    return any("/" not in name and PurePosixPath(name).match(WEIGHT_FILES) for name in _file_names(checkpoint))


def _has_adapter(checkpoint: Checkpoint) -> bool:
    found = _file_names(checkpoint) & {ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin"}
    if not found:
        return False
    if found > {ADAPTER_CONFIG} and _has_weights(checkpoint):
        raise WeightsAndAdapter(
            f"model: {checkpoint.name} holds both full weights and an adapter, and nothing says whether the adapter is "
            f"merged into them already. If it is, remove {' and '.join(sorted(found))}. If it is not, move those to a "
            "folder of their own, see that base_model_name_or_path there names these weights, and serve that folder.",
            checkpoint.revision,
        )
    if found >= {ADAPTER_CONFIG, ADAPTER_WEIGHTS}:
        read_adapter_config(checkpoint.folder)
        return True
    missing = ADAPTER_WEIGHTS if ADAPTER_CONFIG in found else ADAPTER_CONFIG
    if not _has_weights(checkpoint):
        raise SetupError(f"model: {checkpoint.name} has no {missing}; save the adapter again with PEFT")
    # People leave one half of an adapter beside weights that they have merged.
    log.warning("%s has %s and no %s, so no adapter is merged", checkpoint.name, min(found), missing)
    return False


def _find_base(adapter: Checkpoint, revision: str | None, token: str | None) -> Checkpoint:
    config = read_adapter_config(adapter.folder)
    way_out = f"Its base is the base_model_name_or_path in {adapter.folder / ADAPTER_CONFIG}."
    name = config.base_model_name_or_path
    if not name:
        raise SetupError(f"model: the adapter {adapter.name} names no base. {way_out}")
    # A relative path is tried from the adapter first, so that the two can be moved together.
    if adapter.revision is None and os.path.isdir(adapter.folder / name):
        name = os.path.normpath(adapter.folder / name)
    try:
        base = _locate(HubModel(name, revision or config.revision or PINNED_REVISIONS.get(name), token))
        if _has_adapter(base):
            raise SetupError(f"model: {name} has an adapter too, so it cannot be a base; `prepare` it first")
        _require_layout(base)
    except SetupError as error:
        kind = HubError if isinstance(error, HubError) else SetupError
        raise kind(f"{error}\n{adapter.name} is an adapter. {way_out}") from None
    return base
