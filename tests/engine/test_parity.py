"""The engine against transformers' `generate`, which is given its own processor's ids and pixels."""

import hashlib

import pytest
import torch
import transformers

from mistral_serve import Settings
from mistral_serve.checkpoint.prepared.write import prepare
from mistral_serve.schemas.tokens import Prompt, PromptImage
from testbed import models, pictures
from testbed.engines import all_logits, engine_for, generate, random_ids, relative_error

TOKENS = 12


def load(folder, dtype=torch.float32, **options):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, **options)


def greedy(model, token_ids, tokens=TOKENS, **inputs):
    ids = torch.tensor([token_ids])
    options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs, **options)[
        0, ids.shape[1] :
    ].tolist()


def case(model, processor, text, images=(), **options):
    """A prompt for the engine, and transformers' answer to it."""
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": text}]
    rendered = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(
        text=rendered, images=list(images) or None, add_special_tokens=False, return_tensors="pt", **options
    )
    token_ids = inputs.pop("input_ids")[0].tolist()
    places = [index for index, token_id in enumerate(token_ids) if token_id == model.config.image_token_id]
    parts = []
    for index in range(len(images)):
        if "image_sizes" in inputs:
            height, width = inputs["image_sizes"][index].tolist()
            pixels, count = inputs["pixel_values"][index, :, :height, :width].numpy(), height * width // 28**2
        else:
            pixels, count = inputs["pixel_values"][0, index].numpy(), len(places)
        parts.append(PromptImage(pixels.copy, places[:count], hashlib.sha256(pixels.tobytes()).digest()))
        places = places[count:]
    del inputs["attention_mask"]
    return Prompt(token_ids, tuple(parts)), greedy(model, token_ids, **inputs)


@pytest.fixture(scope="module")
def miniature_cases(miniature):
    model, processor = load(miniature), transformers.AutoProcessor.from_pretrained(miniature, fix_mistral_regex=True)
    first, second, wide = pictures.noise(140, 84, seed=1), pictures.noise(140, 84, seed=2), pictures.noise(300, 50)
    cases = [
        case(model, processor, "Hi"),
        case(model, processor, "One, two, three. " * 40),
        case(model, processor, "What is this?", [first]),
        case(model, processor, "What is this?", [second]),
        case(model, processor, "And these?", [first, wide]),
    ]
    assert cases[2][0].token_ids == cases[3][0].token_ids
    assert cases[2][1] != cases[3][1], "the picture must matter, or these cases prove nothing"
    return [list(column) for column in zip(*cases, strict=True)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokens_per_step": 1},
        {"tokens_per_step": 7, "max_batch_size": 2},
        {"prefix_cache": False, "prompt_lookup": False, "tokens_per_step": 10},
    ],
    ids=str,
)
def test_miniature_answers_as_transformers_does_in_a_batch_and_alone(miniature, miniature_cases, settings):
    prompts, expected = miniature_cases
    engine = engine_for(miniature, **settings)
    assert generate(engine, prompts, TOKENS) == expected
    assert [generate(engine, [prompt], TOKENS)[0] for prompt in prompts] == expected


def test_a_full_cache_delays_and_recomputes_but_changes_no_answer(miniature, miniature_cases):
    model, prompts = load(miniature), [random_ids(10, seed) for seed in range(3)]
    pictured, answer = miniature_cases[0][2], miniature_cases[1][2]
    engine = engine_for(miniature, kv_cache_tokens=128)
    *answers, last = generate(engine, [*prompts, pictured], 60)
    assert answers == [greedy(model, prompt, 60) for prompt in prompts]
    assert last[:TOKENS] == answer
    assert engine.scheduler.preemptions > 0
    assert engine.scheduler.pool.free == 128 // 16


@pytest.mark.parametrize(
    "name", [pytest.param("transplant", marks=pytest.mark.runtime), pytest.param("demo", marks=pytest.mark.slow)]
)
def test_real_weights_answer_as_transformers_does_in_a_batch_and_alone(name, request):
    folder = request.getfixturevalue(name)
    model, processor = load(folder), transformers.AutoProcessor.from_pretrained(folder)
    picture = {"transplant": {}, "demo": {"do_image_splitting": False}}[name]
    cases = [
        case(model, processor, "What is the capital of France?"),
        case(model, processor, "Repeat this: the quick brown fox jumps over the lazy dog by the old mill."),
        case(model, processor, "What word is this?", [pictures.word("HELLO").resize((128, 64))], **picture),
    ]
    prompts, expected = zip(*cases, strict=True)
    engine = engine_for(folder, tokens_per_step=24, prefix_cache=False)
    assert generate(engine, prompts, TOKENS) == list(expected)
    assert [generate(engine, [prompt], TOKENS)[0] for prompt in prompts[:2]] == list(expected[:2])


@pytest.mark.parametrize(("kind", "tied"), [("llama", True), ("mistral", False)])
def test_text_only_models_answer_as_transformers_does(kind, tied, tmp_path):
    shape = models.MINIATURE_TEXT | {"model_type": kind, "vocab_size": 2000, "initializer_range": 0.2}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**shape, tie_word_embeddings=tied)
    )
    model.save_pretrained(tmp_path)
    prompt = random_ids(20, vocabulary=2000)
    engine = engine_for(tmp_path)
    assert generate(engine, [prompt], TOKENS) == [greedy(model.eval(), prompt)]


def in_4_bit(folder, **options):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32} | options
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    return load(folder, quantization_config=config, device_map="cpu")


@pytest.fixture(scope="module")
def nf4_logits(miniature, tmp_path_factory):
    token_ids, prepared = random_ids(40), prepare(Settings(model=str(miniature)), tmp_path_factory.mktemp("nf4"))
    with torch.no_grad():
        expected = load(prepared, device_map="cpu")(torch.tensor([token_ids])).logits[0]
        assert relative_error(load(miniature)(torch.tensor([token_ids])).logits[0], expected) > 0.15, "4 bits must show"
    return token_ids, expected


@pytest.mark.parametrize("custom_kernels", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.02), ("auto", 0.05), ("bfloat16", 0.05)])
def test_nf4_logits_stay_close_to_transformers(miniature, nf4_logits, dtype, tolerance, custom_kernels):
    token_ids, expected = nf4_logits
    engine = engine_for(miniature, quantization="nf4", dtype=dtype, custom_kernels=custom_kernels)
    assert relative_error(all_logits(engine.runner, token_ids), expected) < tolerance


@pytest.mark.parametrize(
    "options",
    [
        {"bnb_4bit_use_double_quant": True},
        {"llm_int8_skip_modules": ["k_proj", "lm_head"]},
        {"bnb_4bit_quant_type": "fp4", "llm_int8_skip_modules": ["patch_conv"]},  # the head too is in 4 bits
        {"bnb_4bit_quant_storage": torch.bfloat16},
    ],
    ids=str,
)
def test_folders_that_others_quantized_are_read_rightly(miniature, tmp_path, options):
    """Each of these has its vision tower in 4 bits too."""
    model, token_ids, pixels = (
        in_4_bit(miniature, **options),
        random_ids(40),
        torch.linspace(-2, 2, 3 * 28 * 56).view(1, 3, 28, 56).sin(),
    )
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = model(torch.tensor([token_ids])).logits[0]
        sizes = torch.tensor([[28, 56]])
        seen = model(torch.tensor([[1, 10, 10, 5]]), pixel_values=pixels, image_sizes=sizes).logits[0, -1]
    for dtype, tolerance in [("auto", 0.05), ("float32", 0.02)]:
        engine = engine_for(tmp_path, quantization="nf4", dtype=dtype)
        assert relative_error(all_logits(engine.runner, token_ids), expected) < tolerance
    [[token_id]] = generate(engine, [Prompt([1, 10, 10, 5], (PromptImage(pixels[0].numpy, [1, 2], b"a"),))], 1)
    assert seen[token_id] > seen.max() - 0.2
