"""A PEFT adapter's small files: what its config asks for, and how they combine with its base's. `source` merges it."""

import atexit
import json
import math
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from mistral_serve.errors import SetupError, first_mistake
from mistral_serve.schemas.model_files import find_template, read_optional_json

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# These matter only in training, or say what the tensors themselves show. Any other option may change the answer.
_NEEDING_NOTHING = {
    "auto_mapping", "ensure_weight_tying", "eva_config", "exclude_modules", "inference_mode", "layers_pattern",
    "layers_to_transform", "lora_dropout", "megatron_core", "modules_to_save", "peft_version", "qalora_group_size", "r",
    "rank_pattern", "runtime_config", "target_modules", "task_type", "use_dora",
}  # fmt: skip
# The other ways to initialize, such as PiSSA and LoftQ, change the base, so the adapter does not fit the published one.
_ALLOWED_VALUES: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal"],
}


class AdapterConfig(BaseModel, frozen=True):
    base_model_name_or_path: str | None = None
    revision: str | None = None  # the base's
    lora_alpha: float = 8
    alpha_pattern: dict[re.Pattern[str], float] | None = None
    use_rslora: bool = False

    def scale(self, module: str, rank: int) -> float:
        """What multiplies the product of a module's two matrices."""
        patterns = (self.alpha_pattern or {}).items()
        matching = (alpha for ending, alpha in patterns if re.fullmatch(rf"(.*\.)?({ending.pattern})", module))
        return next(matching, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter_config(folder: Path) -> AdapterConfig:
    source = read_optional_json(folder / ADAPTER_CONFIG)
    for option in sorted(source, key=lambda option: option != "peft_type"):
        known = option in _NEEDING_NOTHING or option in AdapterConfig.model_fields
        if source[option] and not (known or source[option] in _ALLOWED_VALUES.get(option, [])):
            raise SetupError(
                f"model: its adapter has {option} = {json.dumps(source[option]):.80}, which this engine cannot merge. "
                "Merge it with PEFT's merge_and_unload(), save the result, and name that folder."
            )
    try:
        return AdapterConfig.model_validate(source)
    except ValidationError as error:
        raise SetupError(f"model: its {ADAPTER_CONFIG} cannot be read: {first_mistake(error)}") from None


def combined_folder(base: Path, adapter: Path, files: list[Path]) -> Path:
    """The small files of the merged model, in a folder that lasts as long as this process. Later `files` win."""
    scratch = tempfile.mkdtemp(prefix="mistral-serve-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    folder = Path(scratch) / adapter.name
    folder.mkdir()

    linked = {path.name: path for path in files} | {"config.json": base / "config.json"}
    own_template, base_template = find_template(adapter), find_template(base)
    if template := own_template or base_template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        linked.pop("chat_template.json", None)
    # Trainers save the base's template beside every adapter. Only another one means that it learned another format.
    if template.strip() != base_template.strip() and not (adapter / "tekken.json").is_file():
        tekken = linked.pop("tekken.json", None)
        if tekken and "tokenizer.json" not in linked:  # under this name it gives the tokens, and not the format
            linked["vocabulary-tekken.json"] = tekken
    for name, path in linked.items():
        if not (folder / name).exists():
            (folder / name).symlink_to(path)
    return folder
