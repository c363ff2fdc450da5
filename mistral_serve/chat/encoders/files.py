"""What a checkpoint's small files say about its chat format."""

from pathlib import Path

from mistral_serve.schemas.model_files import find_template, read_optional_json

TEKKEN_FILE = "tekken.json"
NO_TEMPLATE = (
    "It has no chat template, so it is probably a base model, which continues text and cannot chat. Use its Instruct "
    "or Chat variant. If it was tuned for chat, save the template that it was tuned with as chat_template.jinja."
)


def follows_tekken(folder: Path) -> bool:
    """Merging tools copy tekken.json along, also to a model that was tuned to another format, such as ChatML."""
    return (folder / TEKKEN_FILE).is_file() and "[INST]" in (find_template(folder) or "[INST]")


def find_stop_ids(folder: Path, tokenizer_eos: int | None) -> frozenset[int]:
    """The tokens on which transformers' `generate` stops or, where the configs name none, the tokenizer's."""
    config = read_optional_json(folder / "config.json")
    sources = (read_optional_json(folder / "generation_config.json"), config, config.get("text_config") or {})
    named = [source["eos_token_id"] for source in sources if source.get("eos_token_id") is not None]
    found = named[0] if named else tokenizer_eos
    ids = found if isinstance(found, list) else [found]
    return frozenset(id_ for id_ in ids if isinstance(id_, int) and id_ >= 0)
