"""The scheduler against a model of the cache, in which each slot remembers all that its content depends on."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mistral_serve.engine.blocks import BLOCK_SIZE, BlockPool
from mistral_serve.engine.scheduler import Scheduler, look_up
from mistral_serve.engine.sequence import Sampling, Sequence
from mistral_serve.tokens import Prompt, PromptImage


def sequence_of(token_ids, max_tokens=1, picture=None):
    images = (PromptImage(np.zeros(0), [20, 21, 40], picture),) if picture and len(token_ids) > 41 else ()
    return Sequence(Prompt(list(token_ids), images), Sampling(), max_tokens)


def scheduler_of(blocks=100, **options):
    defaults = {"max_batch_size": 8, "tokens_per_step": 64, "prefix_cache": True, "prompt_lookup": False}
    return Scheduler(BlockPool(blocks), **defaults | options)


def dependencies(sequence, token_ids, position):
    return tuple(token_ids[: position + 1]), [image.digest for image in sequence.images_within(0, position + 1)]


def step(scheduler, cache):
    chunks = scheduler.plan()
    for chunk in chunks:
        sequence = chunk.sequence
        token_ids = sequence.token_ids[: chunk.start] + chunk.token_ids
        for position in range(chunk.start, chunk.end):
            slot = sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE
            cache[slot] = dependencies(sequence, token_ids, position)
    for chunk in chunks:
        sequence = chunk.sequence
        for position in range(chunk.start + chunk.length):
            slot = sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE
            assert cache[slot] == dependencies(sequence, sequence.token_ids, position)
        scheduler.advance(sequence, chunk.length)
        if not sequence.pending:
            sequence.token_ids.append(sum(sequence.token_ids[-4:]) % 3)
            for draft in chunk.drafts:
                if draft != sequence.token_ids[-1]:
                    break
                scheduler.advance(sequence, 1)
                sequence.token_ids.append(sum(sequence.token_ids[-4:]) % 3)
            if sequence.generated >= sequence.max_tokens:
                scheduler.remove(sequence)
    return chunks


def run(scheduler, *sequences):
    scheduler.waiting += sequences
    cache, chunks = vars(scheduler).setdefault("cache", {}), []
    while scheduler.running or scheduler.waiting:
        chunks += step(scheduler, cache)
    return sum(chunk.length for chunk in chunks)


REQUESTS = st.fixed_dictionaries(
    {
        "shared": st.integers(0, 50),
        "own": st.lists(st.integers(0, 2), min_size=1, max_size=14),
        "picture": st.sampled_from([None, b"a", b"b"]),
        "max_tokens": st.integers(1, 48),
        "arrival": st.integers(0, 20),
        "cancellation": st.none() | st.integers(0, 40),
    }
)


@settings(max_examples=150)
@given(
    st.lists(REQUESTS, min_size=1, max_size=10),
    st.integers(7, 20),
    st.fixed_dictionaries(
        {
            "max_batch_size": st.integers(1, 6),
            "tokens_per_step": st.integers(1, 80),
            "prefix_cache": st.booleans(),
            "prompt_lookup": st.booleans(),
        }
    ),
)
def test_every_request_ends_on_its_own_context_and_every_block_is_freed(requests, blocks, options):
    scheduler, cache = scheduler_of(blocks, **options), {}
    sequences = [sequence_of([7] * r["shared"] + r["own"], r["max_tokens"], r["picture"]) for r in requests]
    for now in range(5000):
        for request, sequence in zip(requests, sequences, strict=True):
            if request["arrival"] == now:
                scheduler.waiting.append(sequence)
            if request["cancellation"] == now and sequence in [*scheduler.running, *scheduler.waiting]:
                sequence.cancelled = True
                scheduler.remove(sequence)
        busy = bool(scheduler.running or scheduler.waiting)
        if not busy and now > 20:
            break
        chunks = step(scheduler, cache)
        assert bool(chunks) == busy
        assert len(chunks) <= options["max_batch_size"]
        assert sum(c.length for c in chunks if c.start < c.sequence.prompt_length) <= options["tokens_per_step"]

    assert all(sequence.cancelled or sequence.generated == sequence.max_tokens for sequence in sequences)
    assert scheduler.pool.free == blocks


def test_a_prefix_is_computed_once_even_when_its_requests_arrive_together():
    sequences = [sequence_of([*range(160), ending]) for ending in range(4)]
    assert run(scheduler_of(), *sequences) == 160 + 4
    assert [sequence.reused for sequence in sequences] == [0, 160, 160, 160]


def test_the_last_token_of_a_repeated_prompt_is_computed_again():
    scheduler = scheduler_of()
    assert [run(scheduler, sequence_of(range(32))) for _ in range(2)] == [32, BLOCK_SIZE]


def test_another_picture_shares_only_the_blocks_before_it():
    scheduler = scheduler_of()
    sequences = [sequence_of(range(70), picture=picture) for picture in (b"a", b"b", b"a")]
    run(scheduler, *sequences)
    assert [sequence.reused for sequence in sequences] == [0, 16, 64]


def test_an_earlier_turn_is_reused_with_its_answer():
    scheduler, first = scheduler_of(), sequence_of(range(20), max_tokens=30)
    run(scheduler, first)
    second = sequence_of([*first.token_ids, 5, 6])
    run(scheduler, second)
    assert second.reused == 48


def test_a_stream_gets_a_token_at_every_step_of_a_long_prompt():
    scheduler, cache, stream = scheduler_of(), {}, sequence_of([1, 2], max_tokens=99)
    scheduler.waiting += [sequence_of(range(640)), stream]
    for steps in range(1, 10):
        step(scheduler, cache)
        assert stream.generated == steps


def test_lookup_guesses_more_after_a_longer_match():
    assert look_up(sequence_of([1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0, 1, 2, 3, 4, 5])) == [6, 7, 8, 9]
    assert look_up(sequence_of([1, 2, 0xD800, 4, 0, 1, 2])) == [0xD800]
    assert look_up(sequence_of([1, 2, 3, 2])) == []
    assert look_up(sequence_of([1])) == []
