"""A prepared folder is the model that quantizing at load time gives, to transformers and to our engine."""

import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit

from mistral_serve import LLM, Settings
from mistral_serve.checkpoint.prepared.write import prepare
from mistral_serve.schemas.model_config import is_quantized
from testbed import pictures
from testbed.engines import relative_error
from tests.checkpoint.oracle import TEXT, ours, theirs

TYPES = ["mistral3", "idefics3", "mistral", "llama"]
SEEING = TYPES[:2]


def load(folder, model_type, **options):
    loader = transformers.AutoModelForImageTextToText if model_type in SEEING else transformers.AutoModelForCausalLM
    model, report = loader.from_pretrained(folder, device_map="cpu", output_loading_info=True, **options)
    assert not any(report.values())
    return model


def inputs(model):
    torch.manual_seed(0)
    if model.config.model_type == "mistral3":
        seen = {"pixel_values": torch.randn(1, 3, 28, 56).to(model.dtype), "image_sizes": torch.tensor([[28, 56]])}
        return {"input_ids": torch.tensor([[1, 10, 10, 13, 2000]]), **seen}
    if model.config.model_type == "idefics3":
        seen = {"pixel_values": torch.randn(1, 1, 3, 512, 512).to(model.dtype)}
        return {"input_ids": torch.tensor([[1, *[model.config.image_token_id] * 64, 2000]]), **seen}
    return {"input_ids": torch.tensor([[1, 500, 2000]])}


def assert_same(prepared, fresh, model_type):
    torch.testing.assert_close(prepared.state_dict(), fresh.state_dict(), rtol=0, atol=0)
    assert (prepared.lm_head.weight is prepared.get_input_embeddings().weight) == (model_type in ("llama", "idefics3"))
    with torch.no_grad():
        assert torch.equal(prepared(**inputs(prepared)).logits, fresh(**inputs(fresh)).logits)


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [*((name, "auto") for name in TYPES), ("mistral3", "float32"), ("mistral3", "float16")],
)
def test_plain_transformers_loads_it_with_only_the_projections_rounded(sources, tmp_path, model_type, dtype):
    folder = prepare(Settings(model=str(sources[model_type]), dtype=dtype, device="cpu"), tmp_path / "out")
    prepared, original = load(folder, model_type), load(sources[model_type], model_type)
    assert prepared.dtype == (torch.bfloat16 if dtype == "auto" else getattr(torch, dtype))
    assert (prepared.lm_head.weight is prepared.get_input_embeddings().weight) == (model_type in ("llama", "idefics3"))
    for key, weight in prepared.named_parameters():
        expected = original.get_parameter(key).to(prepared.dtype)
        if is_quantized(key):
            assert 0.05 < relative_error(dequantize_4bit(weight.data, weight.quant_state), expected) < 0.12
        else:
            assert torch.equal(weight, expected)
    with torch.no_grad():
        assert prepared(**inputs(prepared)).logits.isfinite().all()


@pytest.mark.parametrize("model_type", ["mistral3", "llama"])
def test_plain_transformers_gives_the_tokens_of_our_start(sources, tmp_path, model_type):
    folder = prepare(Settings(model=str(sources[model_type]), dtype="float32", device="cpu"), tmp_path / "out")
    assert ours(sources[model_type], [TEXT], quantization="nf4") == theirs(
        load(folder, model_type).dequantize(), [TEXT]
    )


def test_without_quantization_the_weights_are_kept(sources, tmp_path):
    folder = prepare(Settings(model=str(sources["mistral3"]), quantization="none"), tmp_path / "out")
    assert_same(load(folder, "mistral3"), load(sources["mistral3"], "mistral3"), "mistral3")


def answer(model_type, **settings):
    image = [pictures.image_part(pictures.noise(60, 40))] if model_type in SEEING else []
    with LLM(Settings(device="cpu", kv_cache_tokens=512, **settings)) as llm:
        reply = llm.chat([{"role": "user", "content": [*image, "Hi"]}], max_tokens=8, temperature=0, logprobs=True)
    return reply.prompt_token_ids, reply.token_ids, [entry.logprob for entry in reply.logprobs]


@pytest.mark.parametrize(
    ("model_type", "dtype"), [("mistral3", "float32"), ("idefics3", "auto"), ("mistral", "bfloat16")]
)
def test_our_engine_gives_the_same_tokens(sources, tmp_path, model_type, dtype):
    source = str(sources[model_type])
    folder = prepare(Settings(model=source, device="cpu"), tmp_path / "out")
    assert answer(model_type, model=str(folder), dtype=dtype) == answer(model_type, model=source, dtype=dtype)


def test_a_start_with_a_volume_gives_the_same_tokens(source, tmp_path):
    volume = tmp_path / "volume"
    assert answer("llama", model=str(source), prepared_dir=str(volume)) == answer("llama", model=str(source))
    assert len(list(volume.glob("*/prepared.json"))) == 1


def test_a_prepared_source_is_not_quantized_again(source, tmp_path):
    first = prepare(Settings(model=str(source)), tmp_path / "first")
    second = prepare(Settings(model=str(first)), tmp_path / "second")
    assert_same(load(second, "llama"), load(first, "llama"), "llama")
