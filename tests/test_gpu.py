"""What only a GPU can show. The weights are random, so nothing is downloaded."""

import logging
from collections import defaultdict
from contextlib import closing
from itertools import chain, product

import numpy as np
import pytest
import torch

from mistral_serve import EngineError, Settings
from mistral_serve.checkpoint.budget import Budget, GiB
from mistral_serve.checkpoint.config import parse_config
from mistral_serve.checkpoint.prepared.write import prepare
from mistral_serve.engine.start import build_engine, start_engine, warm_up
from mistral_serve.kernels.gpu.repacked import Repacked
from mistral_serve.kernels.gpu.repacked_int4 import RepackedInt4
from mistral_serve.model.batch import Span
from mistral_serve.model.calibration import held_projections
from mistral_serve.model.weights import Weights
from mistral_serve.quant import Matrices, int4, nf4
from mistral_serve.runtime import hardware
from mistral_serve.schemas.tokens import Prompt, PromptImage
from testbed import models
from testbed.engines import (
    RandomTensors,
    drain,
    engine_for,
    generate,
    random_ids,
    random_model,
    relative_error,
    request,
    submit,
)

pytestmark = pytest.mark.gpu

SMALL = models.mistral3_config(models.MINIATURE_TEXT, models.SMALL_VISION)
REAL_WIDTH = models.mistral3_config(models.REAL_TEXT | {"num_hidden_layers": 2})


@pytest.fixture
def device():
    return hardware.choose_device(Settings())


def parts(source, **settings):
    settings = Settings(**{"kv_cache_tokens": 16384} | settings)
    device = hardware.choose_device(settings)
    tensors = RandomTensors(source, device, hardware.choose_dtype(settings, device))
    return Matrices(parse_config(source), tensors), settings


def warm_engine(source, **settings):
    matrices, settings = parts(source, **settings)
    engine = build_engine(matrices, settings)
    warm_up(settings, engine)
    return engine


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_tiling_of_the_matmul_is_right_and_gives_a_row_the_same_bits_among_any_others(device, dtype):
    from mistral_serve.kernels.gpu.packed_matmul import TILINGS, expand, new_counters, packed_matmul, splits_for

    generator = torch.Generator(device).manual_seed(0)
    for shape in [*parse_config(REAL_WIDTH).matrix_shapes.values(), (1008, 576)]:
        matrix, counters = nf4.random_matrix(shape, generator), new_counters(shape, device)
        repacked, x = (
            Repacked.of(matrix, dtype),
            torch.randn(200, shape[1], generator=generator, device=device).to(dtype),
        )
        assert relative_error(expand(repacked), matrix.expanded()) < 0.005
        for splits in (1, splits_for(shape, hardware.card(device).multiprocessors)):
            first = packed_matmul(repacked, x, TILINGS[16][0], splits, counters)
            assert relative_error(first, x.float() @ matrix.expanded().T) < 0.005, (shape, splits)
            for tiling, rows in product(chain(*TILINGS.values()), (1, 3, 17, 64, 200)):
                again = (packed_matmul(repacked, x[-rows:], tiling, splits, counters) for _ in range(5))
                assert all(torch.equal(y, first[-rows:]) for y in again), (shape, splits, tiling, rows)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("group_size", [32, 64, 128, -1])
def test_the_int4_matmul_is_right(device, dtype, group_size):
    from mistral_serve.kernels.gpu.packed_matmul import TILINGS, expand, new_counters, packed_matmul

    generator, shape = torch.Generator(device).manual_seed(0), (6144, 5120)
    matrix = int4.random_matrix(shape, group_size, generator)
    repacked, x = (
        RepackedInt4.of(matrix, dtype),
        torch.randn(70, shape[1], generator=generator, device=device).to(dtype),
    )
    assert torch.equal(expand(repacked), matrix.expanded(dtype))
    for tiling, splits in product(chain(*TILINGS.values()), (1, 3)):
        y = packed_matmul(repacked, x, tiling, splits, new_counters(shape, device))
        assert relative_error(y, x.float() @ matrix.expanded().T) < 0.005, (tiling, splits)


@pytest.mark.parametrize("samples", [[], [Prompt(random_ids(300))]], ids=["by default", "calibrated"])
def test_quantizing_gives_the_same_bytes_each_time_and_weights_near_the_original(device, samples):
    weights = Weights(parts(SMALL)[0], device, torch.bfloat16, "nf4")
    first, again = (list(chain(*held_projections(weights, samples))) for _ in range(2))
    original = [part for _, _, stored in weights.projections() for part in stored]
    for one, other, values in zip(first, again, original, strict=True):
        assert torch.equal(one.expanded(), other.expanded())
        assert relative_error(one.expanded(), values.expanded()) < 0.2


def test_a_request_gets_the_same_bits_alone_in_a_crowd_from_the_cache_and_chunked_anyhow():
    engine = warm_engine(REAL_WIDTH, kv_cache_tokens=1 << 16)
    pixels = np.random.default_rng(0).standard_normal((3, 280, 420), dtype=np.float32)
    pictured = Prompt(random_ids(200), (PromptImage(pixels.copy, list(range(1, 151)), b"noise"),))
    prompts = [pictured, *(Prompt(random_ids(length, length)) for length in (1, 17, 33, 130, 600, 2100, 9000))]

    def answers(groups, salt, tokens_per_step=4096, strangers=0):
        engine.scheduler.tokens_per_step, tokens = tokens_per_step, defaultdict(list)
        for group in groups:
            for prompt in group:
                # This penalty makes it repeat itself, so that a lone stream's guesses are taken.
                submit(engine, prompt.salted(salt), 24, tokens[prompt].append, top_logprobs=3, frequency_penalty=-2)
            for seed in range(strangers):
                submit(engine, random_ids(5 + seed, 10000 + seed), 1 + seed % 30)
            drain(engine)
        return [tokens[prompt] for prompt in prompts]

    one_by_one = [[prompt] for prompt in prompts]
    alone = answers(one_by_one, "cold")
    assert answers(one_by_one, "cold") == alone  # from the cache
    for tokens_per_step, strangers in [(4096, 0), (4096, 56), (1500, 9), (700, 20), (530, 3), (97, 30)]:
        assert answers([prompts], f"{tokens_per_step} {strangers}", tokens_per_step, strangers) == alone


@pytest.mark.parametrize("custom_kernels", [True, False])
@pytest.mark.parametrize("cuda_graphs", [True, False])
def test_float32_answers_as_transformers_does(device, custom_kernels, cuda_graphs):
    model, prompts = random_model(SMALL, device, torch.float32), [random_ids(n, seed=n) for n in (1, 17, 90, 600, 1500)]
    greedy = {"max_new_tokens": 16, "do_sample": False, "eos_token_id": None}
    expected = [model.generate(torch.tensor([p], device=device), **greedy)[0, -16:].tolist() for p in prompts]

    options = {"custom_kernels": custom_kernels, "cuda_graphs": cuda_graphs, "tokens_per_step": 256}
    engine = warm_engine(SMALL, dtype="float32", quantization="none", **options)
    assert bool(engine.runner.graphs) == cuda_graphs
    assert generate(engine, prompts, 16) == expected
    assert [generate(engine, [prompt], 16)[0] for prompt in prompts] == expected


@torch.no_grad()
def test_no_fast_path_fails_and_nf4_logits_stay_close_to_transformers_in_prefill_and_in_every_graph(device, caplog):
    dtype, token_ids, table = hardware.choose_dtype(Settings(), device), random_ids(300), list(range(1, 20))
    model, weights = random_model(REAL_WIDTH, device, dtype), Weights(parts(REAL_WIDTH)[0], device, dtype, "nf4")
    for name, matrix in zip(weights.config.projection_names, chain(*held_projections(weights)), strict=True):
        model.get_parameter(f"model.language_model.{name}").copy_(matrix.expanded(dtype))  # by bitsandbytes
    expected = model(torch.tensor([token_ids], device=device)).logits[0]

    runner = warm_engine(REAL_WIDTH).runner
    runner.forward([Span(token_ids[:120], 0, table, outputs=0)])
    assert relative_error(runner.forward([Span(token_ids[120:200], 120, table, outputs=1)]), expected[199:200]) < 0.05
    assert runner.graphs
    for graph in runner.graphs:
        end = 200 + len(graph.inputs)
        assert relative_error(graph.run([Span(token_ids[200:end], 200, table, end - 200)]), expected[200:end]) < 0.05
    ours = [record for record in caplog.records if record.name.startswith("mistral_serve")]
    assert [record.getMessage() for record in ours if record.levelno >= logging.WARNING] == []
    assert set(runner.decoder.kernels.names.values()) == {"triton"}


def test_a_full_size_image_and_every_kind_of_sampling_share_a_batch_and_all_memory_comes_back(device):
    pixels = np.random.default_rng(0).standard_normal((3, 1540, 1540), dtype=np.float32)
    pictured = Prompt(random_ids(3100), (PromptImage(pixels.copy, list(range(1, 3026)), b"noise"),))
    kinds = [{}, {"top_k": 40}, {"top_p": 0.9}, {"repetition_penalty": 1.2, "top_logprobs": 5}]
    requests = [request(random_ids(50, n), 30, temperature=1, **kinds[n % 4]) for n in range(70)]
    sequences, replies = zip(*requests, request(pictured, 30), strict=True)
    before = hardware.free_memory(device)
    with closing(start_engine(*parts(REAL_WIDTH))) as engine:
        engine.add(*sequences)
        assert [len(reply.result(timeout=120)) for reply in replies] == [30] * 71
        assert engine.stats().blocks_used == 0
    assert before - hardware.free_memory(device) < GiB  # CUDA keeps its kernels and workspaces


def test_a_folder_gives_the_same_tokens_fresh_and_prepared_in_the_memory_that_the_budget_says(device, tmp_path):
    source = models.mistral3_config(models.REAL_TEXT | {"num_hidden_layers": 2, "vocab_size": 8192})
    random_model(source, device, torch.bfloat16).save_pretrained(tmp_path / "fresh")
    settings, answers = Settings(model=str(tmp_path / "fresh")), []
    budget = Budget.here(parse_config(source), settings)
    for folder in (tmp_path / "fresh", prepare(settings, tmp_path / "prepared")):
        hardware.release_memory(device)
        before = torch.cuda.memory_allocated()
        engine = engine_for(folder, device="cuda", dtype="auto", quantization="nf4", expand_weights=False)
        hardware.release_memory(device)
        held = torch.cuda.memory_allocated() - before
        assert held == pytest.approx(budget.weight_bytes + 2048 * budget.token_bytes, rel=0.05)
        answers.append(generate(engine, [random_ids(20, vocabulary=8192)], 8))
        del engine
    assert answers[0] == answers[1]


def test_running_out_of_memory_fails_that_request_alone(device):
    engine = warm_engine(REAL_WIDTH, tokens_per_step=16000)
    ballast = torch.empty(hardware.free_memory(device) - 3 * GiB // 2, dtype=torch.uint8, device=device)
    large, small = submit(engine, random_ids(16000), 4)[1], submit(engine, random_ids(8), 4)[1]
    drain(engine)
    del ballast
    with pytest.raises(EngineError, match="memory ran out"):
        large.result(timeout=0)
    assert len(small.result(timeout=0)) == 4


def test_a_failed_capture_leaves_an_engine_that_runs_eagerly(caplog):
    """Last, since a broken capture can leave torch's random generator unusable."""
    engine = warm_engine(SMALL, dtype="float32", quantization="none", cuda_graphs=False)
    expected, head = generate(engine, [[1, 2000]], 8), engine.runner.decoder.head
    engine.runner.decoder.head = lambda x: head(x) + 0 * x.sum().item()  # a capture may not wait for the device
    warm_up(Settings(), engine)
    assert engine.runner.graphs == []
    assert "CUDA graphs are off" in caplog.text
    assert generate(engine, [[1, 2000]], 8) == expected
