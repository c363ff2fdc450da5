"""Faults, cancellation and guesses. A fault is planted in the model's tensors or in torch, as a real one arises."""

import pytest
import torch

from mistral_serve import EngineError
from testbed.engines import drain, engine_for, generate, random_ids, step, submit


@pytest.fixture
def engine(miniature):
    return engine_for(miniature)


def is_empty(engine):
    return engine.scheduler.pool.free == engine.scheduler.pool.size


def test_a_step_that_runs_out_of_memory_fails_only_the_request_that_is_too_large(engine):
    prompts = [random_ids(8, seed) for seed in range(5)]
    expected, layer = generate(engine, prompts, 6), engine.runner.decoder.layers[0]

    def limited(x, is_prompt, matmul=layer.gate_up):
        if len(x) > 50:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return matmul(x)

    layer.gate_up = limited
    _, large = submit(engine, random_ids(80, seed=9), 6)
    assert generate(engine, prompts, 6) == expected
    with pytest.raises(EngineError, match="memory ran out"):
        large.result(timeout=0)
    assert is_empty(engine)


@pytest.mark.parametrize("faulty", [{"prompt": [1, 999_999]}, {"prompt": [1], "on_token": lambda token: 1 / 0}])
@pytest.mark.parametrize("queues_work", [False, True])
def test_a_fault_in_one_request_spares_its_neighbours(engine, faulty, monkeypatch, queues_work):
    monkeypatch.setattr(type(engine.runner), "queues_work", queues_work)
    expected = generate(engine, [[1, 2000]], 6)
    _, bad = submit(engine, max_tokens=6, **faulty)
    assert generate(engine, [[1, 2000]], 6) == expected
    with pytest.raises(EngineError, match="this request failed"):
        bad.result(timeout=0)


@pytest.mark.parametrize("settings", [{}, {"dtype": "auto", "quantization": "nf4"}], ids=["exact", "our kernels"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "top_k": 5}], ids=["greedy", "sampled"])
def test_nan_fails_its_request_and_leaves_no_trace_in_the_cache(miniature, settings, sampling):
    engine, prompts = engine_for(miniature, kv_cache_tokens=64, **settings), [[1, 2000], [1, 3000]]
    expected = generate(engine, prompts, 20)
    embeddings = engine.runner.decoder.embeddings
    engine.runner.decoder.embeddings = lambda ids: embeddings(ids).masked_fill(ids[:, None] == 77, torch.nan)

    for _ in range(2):  # the second must not find the first one's blocks
        _, bad = submit(engine, [77, *random_ids(40)], 6, **sampling)
        assert generate(engine, prompts[:1], 6) == [expected[0][:6]]
        with pytest.raises(EngineError, match="NaN"):
            bad.result(timeout=0)
    assert generate(engine, prompts, 20) == expected


def test_a_cancelled_request_gets_no_further_step(engine):
    running, first = submit(engine, [1], 2000, temperature=1)
    for _ in range(3):
        step(engine)
    waiting, second = submit(engine, [1], 2000)
    running.cancelled = waiting.cancelled = True
    assert drain(engine) == 0
    assert (len(first.result(timeout=0)), second.result(timeout=0)) == (3, [])
    assert is_empty(engine)


@pytest.mark.parametrize(("queues_work", "order"), [(True, "LLTWLTWT"), (False, "LTWLTWLT")])
def test_text_is_read_and_readers_are_woken_once_the_device_has_its_next_step(engine, monkeypatch, queues_work, order):
    events, forward = [], engine.runner.forward
    monkeypatch.setattr(type(engine.runner), "queues_work", queues_work)
    monkeypatch.setattr(engine.runner, "forward", lambda spans: events.append("L") or forward(spans))
    sequence, _ = submit(engine, [1, 2000], 3, lambda token: events.append("T"), temperature=1)
    sequence.wake_reader = lambda: events.append("W")
    drain(engine)
    assert "".join(events) == order


@pytest.mark.parametrize("queues_work", [False, True])
def test_a_reply_ends_on_a_stop_token_or_when_its_reader_says_so(engine, monkeypatch, queues_work):
    monkeypatch.setattr(type(engine.runner), "queues_work", queues_work)
    [expected] = generate(engine, [[1, 2000]], 6)
    reasons = []
    stopping, stopped = submit(engine, [1, 2000], 6, on_token=lambda token: reasons.append(token.finish_reason))
    stopping.stop_ids = frozenset([expected[2]])
    _, cut = submit(engine, [1, 2000], 6, on_token=lambda token: token.id == expected[1])
    drain(engine)
    assert (stopped.result(timeout=0), cut.result(timeout=0)) == (expected[:3], expected[:2])
    assert reasons == [None, None, "stop"]
    assert is_empty(engine)


@pytest.mark.parametrize("max_tokens", [9, 10, 11, 40])
def test_prompt_lookup_saves_steps_and_changes_no_token(miniature, max_tokens):
    def answer(prompt_lookup):
        engine = engine_for(miniature, prompt_lookup=prompt_lookup)
        # These penalties make it repeat itself, and then break off as the counts grow.
        _, reply = submit(engine, random_ids(3) * 4, max_tokens, repetition_penalty=0.01, frequency_penalty=2)
        return drain(engine), reply.result(timeout=0)

    (fewer, guessed), (steps, plain) = answer(True), answer(False)
    assert guessed == plain
    assert fewer < steps == max_tokens
