import shutil

import pytest
import torch
import transformers

from mistral_serve.checkpoint.prepared import shards
from mistral_serve.quant import nf4
from testbed.models import CHATML_TEMPLATE

TEXT = {
    "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2, "vocab_size": 49280,
}  # fmt: skip
VISION = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(scope="session")
def sources(tmp_path_factory, miniature, transplant, demo):
    """A small checkpoint of each model type, as transformers saves it. llama and idefics3 have tied heads."""
    seeing = transformers.AutoConfig.from_pretrained(demo)
    seeing.text_config.update(TEXT | {"tie_word_embeddings": True})
    seeing.vision_config.update(VISION)
    seeing.tie_word_embeddings = True
    configs = {
        "llama": transformers.LlamaConfig(**TEXT, tie_word_embeddings=True),
        "mistral": transformers.MistralConfig(**TEXT, sliding_window=None),
        "idefics3": seeing,
    }
    folders = {"mistral3": miniature}
    for name, config in configs.items():
        folder = folders[name] = tmp_path_factory.mktemp(name)
        if config is seeing:
            loader, files = transformers.AutoModelForImageTextToText, demo.glob("*.json")
        else:
            loader, files = transformers.AutoModelForCausalLM, transplant.glob("tokenizer*.json")
            (folder / "chat_template.jinja").write_text(CHATML_TEMPLATE)
        torch.manual_seed(0)
        loader.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for path in files:
            if path.name != "config.json":
                shutil.copyfile(path, folder / path.name)
    return folders


@pytest.fixture
def source(sources, tmp_path):
    """A copy that a test may change."""
    return shutil.copytree(sources["llama"], tmp_path / "source")


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    """So that small models too have several shards, and matrices of several pieces."""
    monkeypatch.setattr(shards, "SHARD_BYTES", 1 << 20)
    monkeypatch.setattr(nf4, "_VALUES_AT_ONCE", 5 * 512)
