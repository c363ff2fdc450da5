"""config.json as we read it, against transformers' reading."""

import json

import pytest
import transformers

from mistral_serve import Settings, SetupError
from mistral_serve.checkpoint.config import parse_config, servable_config
from mistral_serve.checkpoint.locate import Checkpoint
from testbed import models


def config_with(text=(), **changes):
    return models.mistral3_config(models.REAL_TEXT | dict(text)) | changes


@pytest.mark.parametrize(
    "source",
    [
        config_with(),
        config_with({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "rope_scaling": None}),
        {"model_type": "llama"},
        {"model_type": "ministral3"},
        {"model_type": "llama", "num_attention_heads": 8, "head_dim": None, "rope_theta": 7, "rope_scaling": None},
        {"model_type": "mistral", "sliding_window": None},
        {"model_type": "mistral3", "text_config": {"sliding_window": None, "hidden_size": 64}, "vision_config": {}},
        {"model_type": "idefics3", "text_config": {"hidden_size": 64}, "vision_config": {}},
    ],
)
def test_what_a_config_leaves_out_is_what_transformers_assumes(tmp_path, source):
    (tmp_path / "config.json").write_text(json.dumps(source))
    ours, text = (
        servable_config(Checkpoint("model", None, tmp_path), Settings()),
        transformers.AutoConfig.from_pretrained(tmp_path).get_text_config(),
    )
    names = {
        "layers": "num_hidden_layers", "width": "hidden_size", "mlp_width": "intermediate_size",
        "heads": "num_attention_heads", "kv_heads": "num_key_value_heads", "head_dim": "head_dim",
        "vocabulary_size": "vocab_size", "max_positions": "max_position_embeddings", "norm_eps": "rms_norm_eps",
    }  # fmt: skip
    assert {name: getattr(ours, name) for name in names} == {name: getattr(text, names[name]) for name in names}
    assert ours.rope_theta == text.rope_parameters["rope_theta"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (config_with(model_type="gpt2"), "gpt2, is not supported; choose one of type mistral3"),
        (config_with({"model_type": "qwen2"}), "decoder of type qwen2"),
        (config_with({"sliding_window": 4096}), "sliding-window"),
        ({"model_type": "mistral"}, "sliding-window"),
        (config_with({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}), r"scaled RoPE \(linear\)"),
        (config_with({"rope_scaling": {"type": "dynamic"}}), r"scaled RoPE \(dynamic\)"),
        (config_with({"rope_parameters": {"rope_type": "yarn"}}), "factor: field required"),
        (config_with({"rope_parameters": {"partial_rotary_factor": 0.5}}), "part of each head"),
        (config_with({"model_type": "llama", "attention_bias": True}), "biases"),
        (config_with({"hidden_act": "gelu"}), "activation gelu"),
        (config_with(vision_feature_layer=-2), "inner layer"),
        (config_with(quantization_config={"quant_method": "hqq"}), r"quantization other than .*\(hqq\)"),
        (config_with({"hidden_size": "wide"}), "cannot be read: hidden_size: input should be a valid integer"),
        ([], "config.json cannot be read"),
    ],
)
def test_what_the_decoder_cannot_compute_is_refused_by_name(source, cause):
    with pytest.raises(SetupError, match=cause):
        parse_config(source)


def test_a_model_that_is_stored_in_4_bits_cannot_be_had_in_16(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config_with(quantization_config={"load_in_4bit": True})))
    assert servable_config(Checkpoint("model", None, tmp_path), Settings()).is_packed
    with pytest.raises(SetupError, match="stored in 4-bit"):
        servable_config(Checkpoint("model", None, tmp_path), Settings(quantization="none"))
