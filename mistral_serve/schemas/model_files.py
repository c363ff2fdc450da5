"""Reading a checkpoint's configs and chat template, which both the codec and the weights need."""

import json
from pathlib import Path
from typing import Any

from mistral_serve.errors import SetupError


def read_optional_json(path: Path) -> dict[str, Any]:
    """Empty where the checkpoint has no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise SetupError(f"model: {path} cannot be read: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"model: {path} must hold a JSON object")
    return content


def find_template(folder: Path) -> str:
    """The chat template, from wherever this or an earlier version of transformers saved it. Empty if there is none."""
    path = folder / "chat_template.jinja"
    if path.is_file():
        return path.read_text(encoding="utf-8-sig", errors="replace")
    for name in ("chat_template.json", "processor_config.json", "tokenizer_config.json"):
        template = read_optional_json(folder / name).get("chat_template")
        if isinstance(template, list):
            template = {entry.get("name"): entry.get("template") for entry in template}
        if isinstance(template, dict):
            template = template.get("default")
        if template:
            return template
    return ""
