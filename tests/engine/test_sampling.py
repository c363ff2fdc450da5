from collections import Counter

import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from mistral_serve import ChatRequest
from mistral_serve.engine.sampling import Draw, Sample
from mistral_serve.engine.sequence import Sampling, Sequence
from mistral_serve.runtime import hardware
from mistral_serve.schemas.tokens import Prompt

LOGITS = torch.randn(1, 40, generator=torch.Generator().manual_seed(0)) * 2
BEST = LOGITS[0].argsort(descending=True).tolist()
PROMPT = [BEST[0], BEST[2], BEST[-1]]
HELLO = [{"role": "user", "content": "Hello"}]


def sequence_of(reply=(), choice=0, **options):
    sampling = Sampling.of(ChatRequest(messages=HELLO, **options)).for_choice(choice)
    sequence = Sequence(Prompt(PROMPT), sampling, max_tokens=99)
    sequence.token_ids += reply
    return sequence


def sample(logits, sequences):
    return Sample(logits, [Draw(sequence, []) for sequence in sequences]).read()


def draw(sequences):
    return [token.id for token in sample(LOGITS.expand(len(sequences), -1), sequences)]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "penalty"),
    [(1, 0, 1, 1), (0.4, 0, 1, 1), (2, 5, 1, 1), (1.5, 0, 0.6, 1), (3, 8, 0.7, 1.4), (1, 999, 1, 0.7)],
)
def test_the_distribution_is_transformers(temperature, top_k, top_p, penalty):
    steps = [RepetitionPenaltyLogitsProcessor(float(penalty)), TemperatureLogitsWarper(float(temperature))]
    steps += [TopKLogitsWarper(top_k or 40), TopPLogitsWarper(top_p)]
    expected = LogitsProcessorList(steps)(torch.tensor([PROMPT]), LOGITS.clone()).softmax(1)[0]

    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": penalty}
    counts = Counter(draw([sequence_of(seed=seed, **options) for seed in range(10_000)]))

    assert all(expected[token_id] > 0 for token_id in counts)
    assert max(abs(counts[token_id] / 10_000 - share) for token_id, share in enumerate(expected.tolist())) < 0.02


@pytest.mark.parametrize("name", ["presence_penalty", "frequency_penalty"])
@pytest.mark.parametrize("penalty", [-2, 0.3, 2])
def test_openais_penalties_count_the_reply_alone(name, penalty):
    sequence = sequence_of([BEST[3]], temperature=0, **{name: penalty})
    for _ in range(25):
        expected = LOGITS[0].clone()
        for token_id, count in Counter(sequence.token_ids[len(PROMPT) :]).items():
            expected[token_id] -= penalty * (count if name == "frequency_penalty" else 1)
        sequence.token_ids += draw([sequence])
        assert sequence.token_ids[-1] == expected.argmax()


def test_a_seed_repeats_whatever_its_neighbours_are():
    kinds = [{}, {"top_k": 3}, {"top_k": 30}, {"top_p": 0.8}, {"repetition_penalty": 2}, {"top_k": 1}]
    sequences = [sequence_of(seed=seed, temperature=2, **kind) for seed in (0, -1, 1, 10**5000) for kind in kinds]
    assert draw(sequences) == [draw([sequence])[0] for sequence in sequences]


@pytest.mark.parametrize(
    "varied", [lambda n: {}, lambda n: {"seed": 0, "choice": n}, lambda n: {"seed": 0, "reply": [1] * n}]
)
def test_requests_choices_and_positions_draw_apart(varied):
    assert len(set(draw([sequence_of(temperature=5, **varied(n)) for n in range(50)]))) > 10


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-40}, {"top_p": 0}, {"top_p": 1e-9}, {"top_k": 1}]
)
def test_settings_near_zero_are_greedy(options):
    assert draw([sequence_of(**{"temperature": 9} | options) for _ in range(20)]) == [BEST[0]] * 20


def test_draws_span_the_vocabulary_in_proportion_and_ignore_rounding():
    sequences = [sequence_of(seed=seed, temperature=1) for seed in range(2000)]
    shares, logits = {3: 0.1, 200: 0.2, 300: 0.3, 999: 0.4}, torch.full((1000,), -torch.inf)
    logits[list(shares)] = torch.tensor(list(shares.values())).log()
    counts = Counter(token.id for token in sample(logits.expand(2000, -1), sequences))
    assert {token_id: count / 2000 for token_id, count in counts.items()} == pytest.approx(shares, abs=0.03)

    flat, jitter = torch.randn(2, 1, 131072, generator=torch.Generator().manual_seed(0))
    assert sample(flat.expand(50, -1), sequences[:50]) == sample((flat + 1e-4 * jitter).expand(50, -1), sequences[:50])


def test_a_tie_falls_the_same_way_beside_any_neighbours():
    """As in bfloat16, where they are common."""
    logits = (torch.randn(1, 5000, generator=torch.Generator().manual_seed(0)) * 2).round()
    kinds = [{"top_k": k, "top_logprobs": k % 21} for k in (2, 9, 40, 3000)] + [{"top_p": 0.3}, {"top_p": 0.9}]
    sequences = [sequence_of(seed=seed, temperature=1, **kind) for seed in range(8) for kind in kinds]
    assert sample(logits.expand(48, -1), sequences) == [sample(logits, [sequence])[0] for sequence in sequences]


def test_a_draw_after_guesses_is_the_draw_after_those_tokens():
    options = {"seed": 1, "temperature": 2, "frequency_penalty": 1, "repetition_penalty": 1.5}
    guessed, sequence = [BEST[1], BEST[1], BEST[3], BEST[0]] * 3, sequence_of(**options)
    together = Sample(LOGITS.expand(12, -1), [Draw(sequence, guessed[:taken]) for taken in range(12)]).read()
    assert [token.id for token in together] == draw([sequence_of(guessed[:n], **options) for n in range(12)])


def test_masks_travel_as_bits():
    flags = torch.rand(3, 1003, generator=torch.Generator().manual_seed(0)) < 0.5
    bits = np.packbits(flags.numpy(), axis=1, bitorder="little")
    assert torch.equal(hardware.flags_of(torch.from_numpy(bits), 1003), flags)
    assert hardware.upload_flags(flags.numpy(), torch.device("meta")).shape == flags.shape


def test_extreme_settings_stay_finite():
    assert draw([sequence_of(temperature=1e-4, repetition_penalty=1e-300)]) == [BEST[0]]
    assert set(draw([sequence_of(seed=n, temperature=1e300, top_k=2) for n in range(30)])) == set(BEST[:2])


def test_logprobs_are_the_models_own():
    sequences = [sequence_of(temperature=0, repetition_penalty=9, logprobs=True, top_logprobs=n) for n in (0, 3)]
    bare, with_top, without = sample(LOGITS.expand(3, -1), [*sequences, sequence_of()])
    expected = LOGITS[0].log_softmax(0).tolist()
    assert (bare.id, bare.logprob, bare.top) == (BEST[1], pytest.approx(expected[BEST[1]]), ())
    assert with_top.top == tuple((token_id, pytest.approx(expected[token_id])) for token_id in BEST[:3])
    assert without.logprob is None
