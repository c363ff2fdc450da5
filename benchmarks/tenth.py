"""A tenth of the 24B model: 4 of its 40 layers at the real widths, and a tenth of its vocabulary and vision tower.

The weights are random, which changes no kernel's speed. Its files take 9 GB, and are kept beside the test models.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from mistral_serve import Settings
from mistral_serve.checkpoint.prepared.write import prepare
from testbed import models
from testbed.engines import RandomTensors

VOCABULARY = 13312
TEXT = models.REAL_TEXT | {"num_hidden_layers": 4, "vocab_size": VOCABULARY}
CONFIG = models.mistral3_config(TEXT, models.REAL_VISION | {"num_hidden_layers": 2}) | {"tie_word_embeddings": False}


def original() -> Path:
    """In bfloat16, as the model is published."""
    return models.built("tenth", _write)


def prepared() -> Path:
    return prepare(Settings(model=str(original())), models.CACHE / "tenth-prepared")


def _write(folder: Path) -> None:
    tekken = models.tekken()
    tekken["config"] |= {"default_vocab_size": VOCABULARY, "num_vocab_tokens": VOCABULARY}
    tekken["vocab"] = tekken["vocab"][:VOCABULARY]
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "chat_template.jinja").write_text(models.MISTRAL_TEMPLATE)
    save_file(dict(RandomTensors(CONFIG, "cpu", torch.bfloat16)), folder / "model.safetensors", {"format": "pt"})
