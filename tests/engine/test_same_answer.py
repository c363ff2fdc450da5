"""One request, one answer: on the default settings, tokens and log-probabilities are equal to the bit."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mistral_serve import ChatRequest
from mistral_serve.checkpoint.config import parse_config
from mistral_serve.engine.blocks import BlockPool
from mistral_serve.engine.guessing import Guessing
from mistral_serve.engine.scheduler import Scheduler
from mistral_serve.model.tower import Tower
from mistral_serve.model.weights import Weights
from mistral_serve.quant import Matrices
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import TextRequest
from testbed import models, pictures
from testbed.engines import RandomTensors, drain, engine_for, step

STORY = "One, two, three, and then once more. "
KEYS = ["is_the_invoice_already_paid", "has_a_purchase_order_number", "mentions_a_late_payment_fee"]
RECORD = {"type": "object", "properties": {key: {"type": "boolean"} for key in KEYS}, "required": KEYS}
ITEM = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 9}, "count": {"type": "integer"}}}
ITEMS = {"type": "array", "items": ITEM | {"required": ["name", "count"]}, "minItems": 2}
REPEATING = {"frequency_penalty": -2}  # so that guesses are right
SMALLEST_POOL = 12  # blocks, which the longest request needs


def ask(*content, **options):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else pictures.image_part(part) for part in content]
    defaults = {"max_tokens": 20, "temperature": 0, "seed": 1, "top_logprobs": 3}
    return ChatRequest.parse({"messages": [{"role": "user", "content": parts}], **defaults, **options})


REQUESTS = [
    ask("Hi", **REPEATING),
    ask(STORY * 9),
    ask(STORY * 9, "Again.", temperature=0.3, top_logprobs=0, **REPEATING),
    ask(STORY, temperature=1, top_k=40, repetition_penalty=0.3, top_logprobs=20),
    ask(STORY * 4, temperature=1.5, top_p=0.5, min_p=0.01, max_tokens=6),
    ask(pictures.noise(200, 150), "What is this?"),
    ask(pictures.noise(200, 150), "And this?", pictures.noise(56, 28), **REPEATING),
    ask("Judge it.", json_schema=RECORD, confidence=True, max_tokens=40),
    ask("List them.", json_schema=ITEMS, confidence=True, temperature=0.5, max_tokens=30, **REPEATING),
    TextRequest(prompt=STORY * 4, echo=True, top_logprobs=2, max_tokens=3, temperature=0),
]


@pytest.fixture(autouse=True)
def _threads_as_before():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


class Bench:
    """An engine that each trial gives a new scheduler, and so an empty cache."""

    def __init__(self, llm, engine):
        self._llm, self.engine = llm, engine
        self.alone = [self.answers([(index, 0)])[0] for index in range(len(REQUESTS))]

    def answers(self, arrivals, blocks=128, seats=8, tokens_per_step=512, guessing=False, threads=1):
        """`arrivals` are a request's number, and the steps until the next comes."""
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        guessing = Guessing(64, 32, 2) if guessing else Guessing()
        self.engine.scheduler = scheduler = Scheduler(BlockPool(blocks), seats, tokens_per_step, True, guessing)
        self.engine.pictures._remembered.clear()
        self.sequences, answers = [], []
        for index, steps in arrivals:
            [(sequence, _)] = wait_for(self._llm._admission.admit(REQUESTS[index], 1))
            answers.append(([], sequence.shared.scores))
            sequence.on_token, sequence.on_finish = answers[-1][0].append, answers[-1][0].append
            self.sequences.append(sequence)
            scheduler.waiting.append(sequence)
            for _ in range(steps):
                step(self.engine)
        self.steps = drain(self.engine)
        torch.set_num_threads(before)
        assert all(tokens[-1] is None for tokens, _ in answers), "a request has failed"
        return answers


@pytest.fixture(scope="module", params=["auto", "bfloat16"])
def bench(miniature, default_llm, request):
    """A CPU with BF16 instructions computes in the second type by default."""
    return Bench(default_llm, engine_for(miniature, quantization="nf4", dtype=request.param))


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    arrivals=st.lists(st.tuples(st.integers(0, len(REQUESTS) - 1), st.integers(0, 12)), min_size=2, max_size=6),
    blocks=st.integers(SMALLEST_POOL, 30),
    seats=st.integers(1, 6),
    tokens_per_step=st.integers(1, 100),
    guessing=st.booleans(),
    threads=st.integers(1, 3),
)
def test_whatever_else_happens_a_request_gets_the_answer_that_it_gets_alone(bench, arrivals, **options):
    assert bench.answers(arrivals, **options) == [bench.alone[index] for index, _ in arrivals]


def test_so_do_all_at_once_while_they_are_preempted_cached_and_guessed(bench):
    everyone = [(index, 0) for index in range(len(REQUESTS))]
    assert bench.answers(everyone, SMALLEST_POOL, tokens_per_step=37, guessing=True, threads=2) == bench.alone
    assert bench.engine.scheduler.preemptions
    assert any(sequence.reused for sequence in bench.sequences)


@pytest.mark.parametrize("index", [0, 2, 7, 8], ids=["greedy", "sampled", "keys", "sampled under a schema"])
def test_guesses_save_passes(bench, index):
    assert bench.answers([(index, 0)], guessing=True) == [bench.alone[index]]
    assert bench.steps <= bench.sequences[0].generated - 3


def test_a_record_of_booleans_takes_one_pass_for_each_value(demo_llm, monkeypatch):
    runner, passes = demo_llm._engine.engine.runner, []
    forward = runner.forward
    monkeypatch.setattr(runner, "forward", lambda spans: passes.append(spans[0].is_prompt) or forward(spans))
    reply = demo_llm.chat([{"role": "user", "content": "It is paid."}], json_schema=RECORD, temperature=0)
    assert reply.finish_reason == "stop"
    # One is for the end, and one more if the first separator shows that the model writes no spaces.
    assert passes.count(False) <= len(KEYS) + 2 < len(reply.token_ids) / 5


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_the_real_towers_bits_do_not_depend_on_the_threads(dtype):
    source = models.mistral3_config(models.MINIATURE_TEXT, models.REAL_VISION | {"num_hidden_layers": 1})
    matrices = Matrices(parse_config(source), RandomTensors(source, "cpu", torch.bfloat16))
    pixels, found = torch.randn(3, 308, 364, generator=torch.Generator().manual_seed(0)).numpy(), []
    for threads in (1, 3, 7):
        torch.set_num_threads(threads)
        tower = Tower(Weights(matrices, torch.device("cpu"), dtype, "nf4"))
        tower.build()
        found.append(tower.embed(pixels))
        assert torch.get_num_threads() == threads
    assert all(torch.equal(embeddings, found[0]) for embeddings in found)
