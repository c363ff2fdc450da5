"""The relatives of Mistral Small 3.1: their published sizes, a miniature in each one's layout, and LoRA adapters."""

import json
import shutil
from functools import partial
from pathlib import Path

from testbed import models, scripted

TINY = Path(__file__).parents[1] / "tests" / "stored" / "0.1.0" / "tiny"  # a Mistral3 whose tokenizer loads at once


def _ministral3(theta, factor, original, **sizes):
    rope = {
        "rope_type": "yarn", "type": "yarn", "rope_theta": theta, "factor": factor, "beta_fast": 32.0, "beta_slow": 1.0,
        "original_max_position_embeddings": original, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
    }  # fmt: skip
    text = {name: value for name, value in models.REAL_TEXT.items() if name != "rope_theta"}
    positions = int(factor * original)
    return text | {"model_type": "ministral3", "rope_parameters": rope, "max_position_embeddings": positions} | sizes


def _sizes(width, mlp_width, layers):
    return {"hidden_size": width, "intermediate_size": mlp_width, "num_hidden_layers": layers}


MINISTRAL_3B = _ministral3(1e6, 16.0, 16384, **_sizes(3072, 9216, 26), tie_word_embeddings=True)
MINISTRAL_8B = _ministral3(1e6, 16.0, 16384, **_sizes(4096, 14336, 34))
MINISTRAL_14B = _ministral3(1e9, 16.0, 16384, **_sizes(5120, 16384, 40))
DEVSTRAL_SMALL_2 = _ministral3(1e8, 48.0, 8192)
TEXT_ONLY = models.REAL_TEXT | {"architectures": ["MistralForCausalLM"], "dtype": "bfloat16"}
FP8 = {
    "quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None,
    "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
}  # fmt: skip

_SMALL = {name: value for name, value in models.MINIATURE_TEXT.items() if value != models.REAL_TEXT[name]}
SHORT_CONTEXT = 48
# The text config of each miniature, whether it sees, and how it is quantized.
LAYOUTS = {
    "ministral-3b": (MINISTRAL_3B | _SMALL, True, FP8),
    "devstral-small-2": (DEVSTRAL_SMALL_2 | _SMALL, True, FP8),
    "magistral-2506": (TEXT_ONLY | _SMALL, False, None),
    # A Ministral whose original context is soon passed, and one as transformers' own FP8 quantizer would save it.
    "short-ministral": (_ministral3(1e6, 16.0, SHORT_CONTEXT, **_SMALL), True, None),
    "fp8-in-blocks": (MINISTRAL_8B | _SMALL, False, {"quant_method": "fp8", "weight_block_size": [32, 16]}),
}


def relative(name):
    """The miniature's weights in one of the `LAYOUTS`, with that model's version of tekken."""
    return models.built(name, partial(_build_relative, models.miniature(), *LAYOUTS[name]))


def _build_relative(miniature, text, sees, quantization, folder):
    from safetensors.torch import save_file

    from mistral_serve.checkpoint.files import StoredTensors

    left_out = ["model*", "config.json", "tekken.json", "tokenizer.json", *([] if sees else ["*processor_config.json"])]
    shutil.copytree(miniature, folder, ignore=shutil.ignore_patterns(*left_out), dirs_exist_ok=True)
    config = models.mistral3_config(text, models.SMALL_VISION) if sees else dict(text)
    tensors = dict(StoredTensors(miniature))
    if text.get("tie_word_embeddings"):  # small embeddings, or the head would find the last token again and again
        tensors["language_model.model.embed_tokens.weight"] = tensors.pop("language_model.lm_head.weight") / 8
    if quantization:
        config["quantization_config"] = quantization
        for key in [key for key in tensors if key.startswith("language_model.") and key.endswith("_proj.weight")]:
            tensors |= _in_fp8(key.removesuffix(".weight"), tensors[key].float(), quantization["weight_block_size"])
    if not sees:
        tensors = {key.removeprefix("language_model."): tensors[key] for key in tensors if "language_model." in key}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tekken.json").write_text(json.dumps(scripted.tekken(13 if text["model_type"] == "ministral3" else 11)))


def _in_fp8(module, weight, block):
    import torch

    height, width = block or weight.shape
    blocks = weight.view(-1, height, weight.shape[1] // width, width)
    scales = (blocks.abs().amax(dim=(1, 3), keepdim=True) / 440).bfloat16()  # FP8 reaches 448
    stored = {"weight": (blocks / scales).view(weight.shape).to(torch.float8_e4m3fn)}
    if block:
        stored["weight_scale_inv"] = scales.float().squeeze((1, 3))
    else:
        stored |= {"weight_scale_inv": scales.squeeze(), "activation_scale": torch.tensor(0.02, dtype=torch.bfloat16)}
    return {f"{module}.{name}": tensor for name, tensor in stored.items()}


def reference(folder, **options):
    """The model in transformers, in float32."""
    import torch
    import transformers

    sees = "vision_config" in json.loads((folder / "config.json").read_bytes())
    loader = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32, **options)


def adapter(base, folder, seed=0, strength=0.1, **options):
    """Have PEFT save a random adapter for `base` in `folder`. Returns PEFT's model, not yet merged."""
    import peft
    import torch

    torch.manual_seed(seed)
    # These names end the tower's modules too.
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj", "down_proj"]} | options
    model = peft.get_peft_model(reference(base), peft.LoraConfig(**options))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += strength * torch.randn_like(parameter)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
