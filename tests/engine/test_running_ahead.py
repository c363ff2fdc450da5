"""A step is launched before the last one's tokens are read. Recorded tapes of operators stand in for CUDA graphs."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mistral_serve import ChatRequest, EngineError
from mistral_serve.engine.blocks import BlockPool
from mistral_serve.engine.guessing import Guessing
from mistral_serve.engine.sampling import Sample
from mistral_serve.engine.scheduler import Scheduler
from mistral_serve.model import graphs
from mistral_serve.runtime.blocking import wait_for
from testbed.engines import drain, engine_for, generate, random_ids, step, submit
from tests.support.modes import tape_capture

BLOCKS = 24
POISON = 77  # a token whose embedding is NaN


@pytest.fixture(scope="module")
def both(miniature):
    """An engine with graphs, the events of its device, and an engine without."""
    queueing, plain, events = engine_for(miniature), engine_for(miniature, prompt_lookup=False), []
    decoder, embeddings = queueing.runner.decoder, queueing.runner.decoder.embeddings

    def capture(work):
        replay, logits = tape_capture(work)
        return lambda: (events.append("pass"), replay()), logits

    decoder.embeddings = lambda ids: embeddings(ids).masked_fill(ids[:, None] == POISON, torch.nan)
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "GATHER_CONTEXTS", [64])
        queueing.runner.graphs = graphs.capture_graphs(decoder, queueing.runner.cache, capture, max_rows=8)
    assert queueing.runner.graphs
    return queueing, events, plain


def afresh(both, blocks=BLOCKS, seats=8, copied_rows=8):
    engine, events, plain = both
    engine.scheduler = Scheduler(BlockPool(blocks), seats, 64, True, Guessing(8, copied_rows, 2))
    events.clear()
    return engine, events, plain


def test_the_device_has_its_next_pass_whenever_tokens_are_read_and_runs_none_twice(both, monkeypatch):
    (engine, events, _), read = afresh(both), Sample.read
    monkeypatch.setattr(Sample, "read", lambda sample: events.append("read") or read(sample))
    generate(engine, [[1, 2000], [1, 3000]], 6, temperature=1)
    assert events == ["read", "pass", *["pass", "read"] * 4, "read"]


@pytest.mark.parametrize(("context", "tokens"), [(2, [0, 1]), (70, [1, 2])], ids=["one pass", "none past the graphs"])
def test_a_newcomer_waits_only_for_a_pass_that_is_under_way(both, context, tokens):
    engine, _, _ = afresh(both)
    submit(engine, random_ids(context), 30, temperature=1)
    for _ in range(4):
        step(engine)
    newcomer, _ = submit(engine, [1, 3000], 5)
    assert [step(engine) and newcomer.generated for _ in range(2)] == tokens


def test_an_answer_that_may_call_a_tool_runs_ahead_while_it_writes_text(both, default_llm):
    engine, _, _ = afresh(both)
    tools = [{"type": "function", "function": {"name": "f", "strict": True}}]
    request = ChatRequest.parse({"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "max_tokens": 9})
    [(sequence, _)] = wait_for(default_llm._admission.admit(request.model_copy(update={"temperature": 0}), 1))
    engine.scheduler.waiting.append(sequence)
    step(engine)
    assert sequence.constraint
    assert engine.scheduler.plan(engine.runner.can_run_ahead).repeats


@pytest.mark.parametrize("streams", [1, 3])
def test_answers_that_copy_still_guess(both, streams):
    engine, events, _ = afresh(both)
    generate(engine, [[1, 2000 + stream] for stream in range(streams)], 40, repetition_penalty=0.01)
    assert len(events) < 25


def test_what_a_schema_dictates_still_costs_no_pass(both, default_llm):
    keys = ["is_the_invoice_already_paid", "has_a_purchase_order_number"]
    schema = {"type": "object", "properties": {key: {"type": "string", "maxLength": 30} for key in keys}}
    fields = {"messages": [{"role": "user", "content": "Hi"}], "json_schema": schema | {"required": keys}}

    def steps(has_graphs):
        engine, _, plain = afresh(both)
        plain.scheduler.guessing = engine.scheduler.guessing
        engine = engine if has_graphs else plain
        [(sequence, _)] = wait_for(default_llm._admission.admit(ChatRequest.parse(fields | {"temperature": 0}), 1))
        sequence.max_tokens = 60
        engine.scheduler.waiting.append(sequence)
        return drain(engine), sequence.token_ids

    assert steps(True) == steps(False)


REQUESTS = st.fixed_dictionaries(
    {
        "prompt": st.integers(1, 40).map(random_ids),
        "max_tokens": st.integers(1, 30),
        "sampling": st.sampled_from([{}, {"temperature": 1, "seed": "1"}, {"repetition_penalty": 0.01}]),
        "ending": st.sampled_from(["length", "stop token", "stop string", "cancelled"]),
        "caller": st.sampled_from(["one", "one", "another"]),
        "pause": st.integers(0, 9),
    }
)


@settings(max_examples=15)
@given(st.lists(REQUESTS, min_size=2, max_size=5), st.integers(5, 10), st.integers(1, 4), st.sampled_from([0, 8]))
def test_no_token_changes_as_requests_come_stop_and_are_displaced(both, requests, blocks, seats, copied_rows):
    engine, _, plain = afresh(both, blocks, seats, copied_rows)
    replies, expected = [], []
    for request in requests:
        arguments, ending = (request["prompt"], request["max_tokens"]), request["ending"]
        [alone] = generate(plain, [request["prompt"]], request["max_tokens"], **request["sampling"])
        last = alone[len(alone) // 2]
        sequence, reply = submit(engine, *arguments, **request["sampling"])
        sequence.caller = request["caller"]
        if ending == "stop token":
            sequence.stop_ids = frozenset([last])
        elif ending == "stop string":
            sequence.on_token = lambda token, last=last: token.id == last
        for _ in range(request["pause"]):
            step(engine)
        if ending == "cancelled":
            sequence.cancelled, alone = True, alone[: sequence.generated]
        replies.append(reply)
        expected.append(alone[: alone.index(last) + 1] if "stop" in ending else alone)
    drain(engine)
    assert [reply.result(timeout=0) for reply in replies] == expected
    assert engine.scheduler.pool.free == blocks


@pytest.mark.parametrize("stops", [False, True], ids=["it fails its request", "it comes after the end"])
def test_nan_in_a_pass_that_ran_ahead_reaches_nobody_else(both, stops):
    engine, _, plain = afresh(both, blocks=4, copied_rows=0)
    prompts = [[1, 2000], [1, 3000], [1, 4000], [1, 5000]]
    sequence, reply = submit(engine, random_ids(8), 9, temperature=1)
    _, its_reply = submit(engine, prompts[0], 12)
    for _ in range(3):
        step(engine)
    sequence.sampling = type(sequence.sampling)(bias=([POISON], [1e4]))
    sequence.stop_ids = frozenset([POISON] if stops else [])
    drain(engine)
    if stops:
        assert reply.result(timeout=0)[3:] == [POISON]
    else:
        with pytest.raises(EngineError, match="NaN"):
            reply.result(timeout=0)
    assert [its_reply.result(timeout=0)] == generate(plain, prompts[:1], 12)
    assert [generate(engine, [prompt] * 2, 4) for prompt in prompts] == [generate(plain, [p] * 2, 4) for p in prompts]
