"""Buckets, padding and the start-up check, with a recorded tape of operators in place of a CUDA graph."""

from functools import partial

import pytest
import torch

from mistral_serve.model import graphs
from testbed import family, models
from testbed.engines import engine_for, generate, random_ids
from tests.support.modes import tape_capture


@pytest.fixture(autouse=True)
def _short_contexts(monkeypatch):
    monkeypatch.setattr(graphs, "GATHER_CONTEXTS", [48, 96])


@torch.no_grad()
def graphs_for(engine, capture):
    return graphs.capture_graphs(engine.runner.decoder, engine.runner.cache, capture, max_rows=8)


@pytest.mark.parametrize(
    "build", [models.miniature, partial(family.relative, "short-ministral")], ids=["plain", "yarn"]
)
def test_replayed_graphs_give_the_eager_answers(build):
    prompts = [random_ids(length, seed=length) for length in (3, 9, 20, 30, 31, 45, 80)]
    engine, used = engine_for(build(), quantization="nf4", prefix_cache=False), set()

    def capture(step):
        replay, logits = tape_capture(step)
        return lambda: (used.add(len(logits)), replay()), logits

    def answers():
        together = [generate(engine, prompts[:count], 24) for count in (3, 7)]
        # This penalty makes it repeat itself, so that guesses fill the rows.
        return together, generate(engine, prompts[:1], 30, repetition_penalty=0.01)

    expected = answers()
    engine.runner.graphs = graphs_for(engine, capture)
    assert [len(graph.inputs) for graph in engine.runner.graphs[::2]] == [1, 2, 3, 4, 5, 8]
    used.clear()
    assert answers() == expected
    assert used >= {1, 2, 3, 8}


def failing_capture(step):
    raise RuntimeError("operation not permitted when stream is capturing")


def frozen_capture(step):
    return lambda: None, step()


@pytest.mark.parametrize(("capture", "reason"), [(failing_capture, "not permitted"), (frozen_capture, "differs")])
def test_a_bad_graph_is_logged_and_not_used(miniature, capture, reason, caplog):
    engine = engine_for(miniature)
    assert graphs_for(engine, capture) == []
    assert len(generate(engine, [[1, 2]], 3)[0]) == 3
    assert reason in caplog.text
