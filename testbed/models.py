"""Small models in Mistral Small 3.1's exact layout, built once into a cache outside the checkout.

`miniature` has the real tokenizer and random weights, for exact parity. `transplant` has SmolLM2's weights under
Mistral3's keys, for real answers through the real class; it is blind.
"""

import json
import os
import shutil
import tempfile
from importlib.resources import files
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "mistral-serve" / "test-models-1"

REAL_TEXT = {
    "model_type": "mistral", "hidden_size": 5120, "intermediate_size": 32768, "num_hidden_layers": 40,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1e9, "hidden_act": "silu",
    "vocab_size": 131072, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "sliding_window": None,
}  # fmt: skip
REAL_VISION = {
    "model_type": "pixtral", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
    "num_attention_heads": 16, "head_dim": 64, "patch_size": 14, "image_size": 1540, "rope_theta": 10000.0,
    "hidden_act": "silu",
}  # fmt: skip
SMALL_VISION = REAL_VISION | {
    "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 32,
}  # fmt: skip
MINIATURE_TEXT = REAL_TEXT | {
    "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 32,
}  # fmt: skip
TRANSPLANT_TEXT = REAL_TEXT | {
    "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9,
    "num_key_value_heads": 3, "head_dim": 64, "rope_theta": 1e5, "vocab_size": 49152, "max_position_embeddings": 8192,
}  # fmt: skip

_CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}[IMG]{% endif %}{% endfor %}{% endif %}"
)
MISTRAL_TEMPLATE = (
    "<s>{% for m in messages %}{{ {'system': '[SYSTEM_PROMPT]', 'user': '[INST]', 'assistant': ''}[m.role] }}"
    + _CONTENT
    + "{{ {'system': '[/SYSTEM_PROMPT]', 'user': '[/INST]', 'assistant': '</s>'}[m.role] }}{% endfor %}"
)
CHATML_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}" + _CONTENT + "{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def mistral3_config(text=REAL_TEXT, vision=REAL_VISION, image_token=10):
    return {
        "model_type": "mistral3",
        "architectures": ["Mistral3ForConditionalGeneration"],
        "dtype": "bfloat16",
        "image_token_index": image_token,
        "spatial_merge_size": 2,
        "projector_hidden_act": "gelu",
        "multimodal_projector_bias": False,
        "vision_feature_layer": -1,
        "text_config": dict(text),
        "vision_config": dict(vision),
    }


def miniature():
    return built("miniature", _build_miniature)


def transplant():
    return built("transplant", _build_transplant)


def built(name, build):
    from filelock import FileLock

    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                (Path(scratch) / name).mkdir()
                build(Path(scratch) / name)
                shutil.move(Path(scratch) / name, folder)
    return folder


def tekken():
    """The model's own tokenizer file, made from the one that mistral-common ships."""
    content = json.loads((files("mistral_common") / "data" / "tekken_240718.json").read_bytes())
    content["config"]["version"] = "v7"
    return content | {"multimodal": {"image_patch_size": 14, "max_image_size": 1540, "spatial_merge_size": 2}}


def _build_miniature(folder):
    from transformers.integrations.mistral import convert_tekken_tokenizer

    _write(folder / "tekken.json", tekken())
    convert_tekken_tokenizer(str(folder / "tekken.json")).backend_tokenizer.save(str(folder / "tokenizer.json"))

    draw = _Draw()
    weights = _vision_weights(draw, text_width=64, gain=1.5)
    text = "language_model.model"
    weights[f"{text}.embed_tokens"] = draw.matrix(131072, 64, gain=8)
    weights[f"{text}.norm"] = draw.norm(64)
    weights["language_model.lm_head"] = draw.matrix(131072, 64, gain=4)
    weights["language_model.lm_head"][:1000] = 0  # no control token wins, so it never stops by itself
    for index in range(2):
        layer = f"{text}.layers.{index}"
        weights |= draw.attention(f"{layer}.self_attn", 64, queries=128, keys=64) | draw.mlp(f"{layer}.mlp", 64, 192)
        weights |= {f"{layer}.{name}_layernorm": draw.norm(64) for name in ("input", "post_attention")}
    config = mistral3_config(MINIATURE_TEXT, SMALL_VISION)
    _write_checkpoint(folder, config, weights, MISTRAL_TEMPLATE, ("<s>", "</s>", "<pad>"))


def _build_transplant(folder):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    donor = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = json.loads(Path(hf_hub_download(donor, "tokenizer.json")).read_bytes())
    added, vocabulary = {token["id"]: token for token in tokenizer["added_tokens"]}, tokenizer["model"]["vocab"]
    for token_id, name in enumerate(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], start=3):
        vocabulary[name] = vocabulary.pop(added[token_id]["content"])
        added[token_id]["content"] = name
    _write(folder / "tokenizer.json", tokenizer)

    weights = _vision_weights(_Draw(), text_width=576, gain=0.1)
    for key, tensor in load_file(hf_hub_download(donor, "model.safetensors")).items():
        weights[f"language_model.{key.removesuffix('.weight')}"] = tensor
    weights["language_model.lm_head"] = weights["language_model.model.embed_tokens"].clone()
    config = mistral3_config(TRANSPLANT_TEXT, SMALL_VISION, image_token=3)
    _write_checkpoint(folder, config, weights, CHATML_TEMPLATE, ("<|im_start|>", "<|im_end|>", "<|im_end|>"))


class _Draw:
    """Weights large enough to make attention sharp. transformers' usual 0.02 leaves it flat, which hides bugs."""

    def __init__(self):
        import torch

        self.torch, self.generator = torch, torch.Generator().manual_seed(0)

    def matrix(self, outputs, inputs, gain=1.0):
        return self.torch.randn(outputs, inputs, generator=self.generator) * gain / inputs**0.5

    def norm(self, width):
        return self.torch.rand(width, generator=self.generator) + 0.5

    def attention(self, prefix, width, queries, keys):
        shapes = {"q": (queries, width, 1.5), "k": (keys, width, 1.5), "v": (keys, width), "o": (width, queries, 2)}
        return {f"{prefix}.{name}_proj": self.matrix(*shape) for name, shape in shapes.items()}

    def mlp(self, prefix, width, inner):
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return {f"{prefix}.{name}_proj": self.matrix(*shape) for name, shape in shapes.items()}


def _vision_weights(draw, text_width, gain):
    weights = {
        "vision_tower.patch_conv": draw.matrix(64, 3 * 14 * 14).view(64, 3, 14, 14),
        "vision_tower.ln_pre": draw.norm(64),
        "multi_modal_projector.norm": draw.norm(64),
        "multi_modal_projector.patch_merger.merging_layer": draw.matrix(64, 256),
        "multi_modal_projector.linear_1": draw.matrix(text_width, 64),
        "multi_modal_projector.linear_2": draw.matrix(text_width, text_width, gain),
    }
    for index in range(2):
        layer = f"vision_tower.transformer.layers.{index}"
        weights |= draw.attention(f"{layer}.attention", 64, 64, 64) | draw.mlp(f"{layer}.feed_forward", 64, 128)
        weights |= {f"{layer}.{name}_norm": draw.norm(64) for name in ("attention", "ffn")}
    return weights


def _write_checkpoint(folder, config, weights, template, bos_eos_pad):
    from safetensors.torch import save_file

    keys, weight_map = sorted(weights), {}
    for number, shard in enumerate([keys[: len(keys) // 2], keys[len(keys) // 2 :]], start=1):
        name = f"model-{number:05}-of-00002.safetensors"
        tensors = {f"{key}.weight": weights[key].bfloat16().contiguous() for key in shard}
        save_file(tensors, folder / name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
    size = sum(2 * tensor.numel() for tensor in weights.values())
    processor = {"processor_class": "PixtralProcessor", "patch_size": 14}
    special = dict(zip(("bos_token", "eos_token", "pad_token"), bos_eos_pad, strict=True))
    for name, content in {
        "model.safetensors.index": {"metadata": {"total_size": size}, "weight_map": weight_map},
        "config": config,
        "processor_config": processor | {"spatial_merge_size": 2},
        "preprocessor_config": processor
        | {"image_processor_type": "PixtralImageProcessorFast", "size": {"longest_edge": 1540}},
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", **special},
        "generation_config": {"bos_token_id": 1, "eos_token_id": 2},
        "chat_template": {"chat_template": template},
    }.items():
        _write(folder / f"{name}.json", content)


def _write(path, content):
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False), encoding="utf-8")
