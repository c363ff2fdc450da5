"""Each relative's layout against transformers, and the mistakes that these comparisons must catch."""

import json
import shutil
from functools import cache

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.ministral3 import modeling_ministral3

from mistral_serve import LLM, Settings, SetupError
from mistral_serve.checkpoint.config import parse_config
from mistral_serve.checkpoint.files import StoredTensors
from mistral_serve.checkpoint.prepared.write import prepare
from mistral_serve.entrypoints.cli import main
from mistral_serve.model import rope
from testbed import family, models, pictures
from testbed.engines import all_logits, engine_for, random_ids, relative_error
from tests.checkpoint.oracle import LONG_TEXT, PICTURE, TEXT, ours, theirs


def prompts_for(layout):
    _, sees, _ = family.LAYOUTS[layout]
    crossing = random_ids(family.SHORT_CONTEXT - 2)  # its answer passes the original context while it decodes
    return [TEXT, LONG_TEXT, crossing, *([PICTURE] if sees else [])]


@cache
def expected(layout):
    return theirs(family.reference(family.relative(layout)), prompts_for(layout))


@pytest.mark.parametrize("layout", family.LAYOUTS)
def test_greedy_tokens_are_transformers(layout):
    assert ours(family.relative(layout), prompts_for(layout)) == expected(layout)


@pytest.mark.slow
def test_they_are_past_a_published_original_context_too():
    folder, prompts = family.relative("devstral-small-2"), [random_ids(8192 + 20)]
    answers = ours(folder, prompts, kv_cache_tokens=8400, tokens_per_step=1024)
    assert answers == theirs(family.reference(folder), prompts)


def test_plain_rope_would_be_caught_even_on_a_short_prompt(monkeypatch):
    monkeypatch.setattr(rope, "_slowed_share", lambda *_: 0)
    assert ours(family.relative("short-ministral"), [TEXT]) != expected("short-ministral")[:1]


def test_a_missing_query_scale_would_be_caught_past_the_original_context(monkeypatch):
    monkeypatch.setattr(rope.Rope, "query_scales", lambda *_: None)
    short, long = ours(family.relative("short-ministral"), [TEXT, LONG_TEXT])
    assert short == expected("short-ministral")[0]
    assert long != expected("short-ministral")[1]


def changed(layout, folder, change):
    """A copy, in which `change(key, tensor)` has replaced each tensor, or dropped it with None."""
    shutil.copytree(family.relative(layout), folder, ignore=shutil.ignore_patterns("t*.json"), dirs_exist_ok=True)
    tensors = {key: change(key, tensor.clone()) for key, tensor in load_file(folder / "model.safetensors").items()}
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("mistake", [torch.ones_like, torch.reciprocal], ids=["left out", "divided by"])
def test_a_wrong_fp8_scale_would_be_caught(tmp_path, mistake):
    folder = changed("ministral-3b", tmp_path, lambda key, tensor: mistake(tensor) if "scale_inv" in key else tensor)
    assert ours(folder, [TEXT]) != expected("ministral-3b")[:1]


def test_fp8_scales_under_vllms_names(tmp_path):
    folder = changed("ministral-3b", tmp_path, lambda key, tensor: tensor)
    tensors = {
        key.replace("weight_scale_inv", "weight_scale").replace("activation_scale", "input_scale"): tensor.clone()
        for key, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    assert ours(folder, [TEXT]) == expected("ministral-3b")[:1]


@pytest.mark.parametrize(
    ("layout", "change", "cause"),
    [
        ("ministral-3b", lambda key, tensor: None if "up_proj.weight_scale" in key else tensor, "has no scale"),
        ("fp8-in-blocks", lambda key, tensor: tensor[1:] if "scale_inv" in key else tensor, "weight_block_size"),
    ],
)
def test_fp8_without_its_scales_is_refused(tmp_path, layout, change, cause):
    with pytest.raises(SetupError, match=cause):
        engine_for(changed(layout, tmp_path, change))


def test_a_lost_head_is_not_made_up_for_by_the_outer_config(tmp_path):
    folder = changed("short-ministral", tmp_path, lambda key, tensor: None if "lm_head" in key else tensor)
    text = family.LAYOUTS["short-ministral"][0] | {"tie_word_embeddings": False}
    family.edit_json(folder / "config.json", tie_word_embeddings=True, text_config=text)
    with pytest.raises(SetupError, match="such as lm_head"):
        engine_for(folder)


YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "llama_4_scaling_beta": 0.2}
YARN |= {"original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    "text",
    [
        family.MINISTRAL_3B,
        family.MINISTRAL_14B,
        family.DEVSTRAL_SMALL_2,
        {"model_type": "ministral3"},
        *(
            {"model_type": "ministral3", "max_position_embeddings": 16384, "rope_parameters": YARN | options}
            for options in (
                {},
                {"attention_factor": 1.5, "beta_fast": 16.0, "beta_slow": 2.0},
                {"mscale": 0.7, "mscale_all_dim": 1.0, "truncate": False},
            )
        ),
    ],
)
def test_the_rotation_and_the_query_scale_at_real_sizes(text):
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(text)))
    positions = torch.tensor([0, 1, 900, 4095, 4096, 8191, 8192, 16384, 262143])
    cos, sin = modeling_ministral3.Ministral3RotaryEmbedding(config)(torch.zeros(1), positions[None])
    beta, original = (
        config.rope_parameters[key] for key in ("llama_4_scaling_beta", "original_max_position_embeddings")
    )
    scales = modeling_ministral3.get_llama_4_attn_scale(positions[None], beta, original)

    mine = rope.Rope(parse_config(text), torch.device("cpu"), torch.float32)

    # A frequency's last bit, times the position, is an angle.
    torch.testing.assert_close(mine.rotation(positions), (cos[0, :, :64], sin[0, :, :64]), atol=2e-3, rtol=0)
    torch.testing.assert_close(mine.query_scales(positions), scales.flatten())


def test_the_c_kernels_scale_queries():
    folder = family.relative("short-ministral")
    fused = engine_for(folder, dtype="auto").runner
    assert fused.decoder.kernels.names["rope"] == "c"
    plain = engine_for(folder, dtype="auto", custom_kernels=False).runner
    exact = family.reference(folder)(torch.tensor([LONG_TEXT])).logits[0]
    errors = [relative_error(all_logits(runner, LONG_TEXT), exact) for runner in (fused, plain)]
    assert errors[0] < max(1.5 * errors[1], 0.01)


def test_fp8_is_prepared_as_transformers_would_expand_it_and_quantized_as_that_is(tmp_path):
    source = family.relative("ministral-3b")
    settings = {"model": str(source), "dtype": "float32", "device": "cpu"}
    whole = prepare(Settings(**settings, quantization="none"), tmp_path / "whole")
    assert "quantization_config" not in json.loads((whole / "config.json").read_bytes())
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(family.reference(whole).state_dict(), family.reference(source).state_dict(), **exactly)

    packed = prepare(Settings(**settings), tmp_path / "packed")
    from_whole = prepare(Settings(**settings | {"model": str(whole)}), tmp_path / "from whole")
    torch.testing.assert_close(dict(StoredTensors(packed)), dict(StoredTensors(from_whole)), **exactly)
    assert ours(packed, [TEXT, PICTURE], quantization="nf4") == ours(source, [TEXT, PICTURE], quantization="nf4")


@pytest.mark.parametrize(("layout", "sees"), [("magistral-2506", False), ("ministral-3b", True)])
def test_a_relative_passes_the_check_and_chats(layout, sees):
    folder, picture = str(family.relative(layout)), [pictures.image_part(pictures.noise(28, 28))]
    assert main(["check", "--model", folder]) == 0
    with LLM(Settings(model=folder, device="cpu", kv_cache_tokens=256)) as llm:
        assert llm.sees == sees
        reply = llm.chat([{"role": "user", "content": [*picture * sees, "Hi"]}], max_tokens=3, temperature=0)
    assert len(reply.token_ids) == 3


@pytest.mark.parametrize(
    ("text", "billions"), [(family.MINISTRAL_3B, 3.4), (family.MINISTRAL_8B, 8.5), (family.MINISTRAL_14B, 13.5)]
)
def test_the_sizes_behind_the_docs_table_give_the_published_counts(text, billions):
    config = parse_config(models.mistral3_config(text))
    layers = config.layers * sum(rows * columns for rows, columns in config.matrix_shapes.values())
    tables = (1 if config.tied_head else 2) * config.vocabulary_size * config.width
    assert (layers + tables) / 1e9 == pytest.approx(billions, abs=0.05)
