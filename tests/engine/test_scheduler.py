"""The scheduler against a model of the cache, in which each slot remembers all that its content depends on."""

import hashlib
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mistral_serve.engine.blocks import BlockPool
from mistral_serve.engine.guessing import Guessing, look_up
from mistral_serve.engine.scheduler import PICTURES_AHEAD, Scheduler
from mistral_serve.engine.sequence import PromptWork, Sampling, Sequence, Token
from mistral_serve.schemas.paging import BLOCK_SIZE, slot_of
from mistral_serve.schemas.tokens import Prompt, PromptImage


def sequence_of(token_ids, max_tokens=1, picture=None, caller=None, **more):
    images = (PromptImage(None, [20, 21, 40], picture),) if picture and len(token_ids) > 41 else ()
    return Sequence(Prompt(list(token_ids), images), Sampling(), max_tokens, caller=caller or object(), **more)


def scheduler_of(blocks=100, **options):
    defaults = {"max_batch_size": 8, "tokens_per_step": 64, "prefix_cache": True, "guessing": Guessing()}
    return Scheduler(BlockPool(blocks), **defaults | options)


def next_token(token_ids):
    return sum(token_ids[-4:]) % 3


def dependencies(sequence, token_ids, position):
    return tuple(token_ids[: position + 1]), [image.digest for image in sequence.images_within(0, position + 1)]


def step(scheduler, cache, may_run_ahead=False):
    """In the place of the model: fill the chunks' slots, check all that they attend to, and encode one picture."""
    plan, rows = scheduler.plan(lambda rows, context: may_run_ahead), []
    for chunk in plan.chunks:
        sequence = chunk.sequence
        token_ids = sequence.token_ids[: chunk.start] + chunk.token_ids
        assert all(image in sequence.encoded for image in sequence.images_within(chunk.start, len(token_ids)))
        for position in range(chunk.start, len(token_ids)):
            cache[slot_of(sequence.blocks, position)] = dependencies(sequence, token_ids, position)
        ends = range(len(token_ids) - chunk.outputs + 1, len(token_ids) + 1)
        rows.append([Token(next_token(token_ids[:end])) for end in ends])
        if plan.repeats:  # before any is known to have ended
            following = [*token_ids, rows[-1][0].id]
            cache[slot_of(sequence.blocks, len(token_ids))] = dependencies(sequence, following, len(token_ids))
    for chunk, tokens in zip(plan.chunks, rows, strict=True):
        sequence = chunk.sequence
        for position in range(chunk.start + chunk.length):
            assert cache[slot_of(sequence.blocks, position)] == dependencies(sequence, sequence.token_ids, position)
        if scheduler.update(chunk, tokens):
            scheduler.remove(sequence)
    for sequence in plan.picturing[:1]:
        sequence.encoded[sequence.next_picture] = "embeddings"
    assert sum(len(sequence.encoded) for sequence in scheduler.running) <= PICTURES_AHEAD
    return plan


def run(scheduler, *sequences):
    scheduler.waiting += sequences
    cache, chunks = vars(scheduler).setdefault("cache", {}), []
    while scheduler.running or scheduler.waiting:
        chunks += step(scheduler, cache).chunks
    return sum(chunk.length for chunk in chunks)


REQUESTS = st.fixed_dictionaries(
    {
        "shared": st.integers(0, 50),
        "own": st.lists(st.integers(0, 2), min_size=1, max_size=14),
        "picture": st.sampled_from([None, b"a", b"b"]),
        "max_tokens": st.integers(1, 48),
        "caller": st.sampled_from([None, "one", "one", "another"]),
        "arrival": st.integers(0, 20),
        "cancellation": st.none() | st.integers(0, 40),
    }
)
OPTIONS = st.fixed_dictionaries(
    {
        "max_batch_size": st.integers(1, 6),
        "tokens_per_step": st.integers(1, 80),
        "prefix_cache": st.booleans(),
        "guessing": st.builds(Guessing, st.just(0), st.sampled_from([0, 5, 32]), st.sampled_from([2, 3])),
    }
)


def sequence_for(request):
    token_ids = [7] * request["shared"] + request["own"]
    return sequence_of(token_ids, request["max_tokens"], request["picture"], request["caller"])


@settings(max_examples=150)
@given(
    st.lists(REQUESTS, min_size=1, max_size=10),
    st.integers(7, 20),
    OPTIONS,
    st.booleans(),
)
def test_every_request_ends_on_its_own_context_and_every_block_is_freed(requests, blocks, options, may_run_ahead):
    scheduler, cache = scheduler_of(blocks, **options), {}
    sequences = list(map(sequence_for, requests))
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
        plan = step(scheduler, cache, may_run_ahead)
        chunks = plan.chunks
        assert bool(chunks or plan.picturing) == busy
        assert len(chunks) <= options["max_batch_size"]
        assert sum(c.length for c in chunks if c.start < c.sequence.prompt_length) <= options["tokens_per_step"]

    assert all(sequence.cancelled or sequence.generated == sequence.max_tokens for sequence in sequences)
    assert scheduler.pool.free == blocks
    for sequence in sequences:  # no guess, right or wrong, has changed a token
        for end in range(sequence.prompt_length, len(sequence.token_ids)):
            assert sequence.token_ids[end] == next_token(sequence.token_ids[:end])


def steps_beside(scheduler, watched, callers, newcomer, limit):
    """Steps until the watched sequences end, while each other caller sends a new request when its last ends."""
    cache, numbers = {}, count()
    others = [newcomer(next(numbers)) for _ in range(callers)]
    scheduler.waiting += [*others, *watched]
    for steps in range(1, limit):
        step(scheduler, cache)
        if all(sequence.generated == sequence.max_tokens for sequence in watched):
            return steps
        for caller, other in enumerate(others):
            if other.generated == other.max_tokens:
                others[caller] = newcomer(next(numbers))
                scheduler.waiting.append(others[caller])
    pytest.fail("a request is starved")


@settings(max_examples=100)
@given(
    st.lists(REQUESTS, min_size=1, max_size=3),
    st.lists(REQUESTS, min_size=1, max_size=4),
    st.integers(1, 8),
    st.integers(8, 40),
    OPTIONS,
)
def test_every_request_ends_under_endless_arrivals(requests, kinds, callers, blocks, options):
    def newcomer(number):
        kind = kinds[number % len(kinds)]  # they are shorter, and so win wherever the shortest goes first
        token_ids = [7] * (kind["shared"] * 9 // 10) + [10 + number]
        return sequence_of(token_ids, 1 + number % 2, kind["picture"], kind["caller"])

    watched = [sequence_for(request | {"shared": 50, "max_tokens": 8}) for request in requests]
    assert steps_beside(scheduler_of(blocks, **options), watched, callers, newcomer, limit=3000)


@pytest.mark.parametrize("tokens_per_step", [128, 1024])
def test_a_document_moves_beside_callers_who_keep_sending_questions(tokens_per_step):
    def steps(callers):
        scheduler = scheduler_of(400, max_batch_size=64, tokens_per_step=tokens_per_step)
        return steps_beside(
            scheduler, [sequence_of(range(1000))], callers, lambda n: sequence_of([2000 + n] * 100), 999
        )

    assert steps(8) <= 2 * steps(0) + 16  # and two for each question that came before it


def test_a_question_does_not_wait_behind_a_document():
    scheduler, question = scheduler_of(), sequence_of([1] * 30)
    scheduler.waiting += [sequence_of(range(640)), question]
    assert sum(chunk.length for chunk in step(scheduler, {}).chunks) == 64
    assert question.generated == 1


def test_a_large_prompt_is_not_overtaken_for_ever_while_it_waits_for_blocks():
    def newcomer(number):
        return sequence_of([number] * 20, max_tokens=3 + number % 3)

    assert steps_beside(scheduler_of(12), [sequence_of(range(180))], 3, newcomer, limit=50)


def crowded(scheduler, crowd, steps=5):
    scheduler.waiting += crowd
    cache = {}
    for _ in range(steps):
        step(scheduler, cache)
    assert scheduler.waiting
    return cache


@pytest.mark.parametrize("blocks", [400, 16], ids=["the batch is full", "the cache is full"])
def test_one_caller_with_many_endless_answers_gives_way_to_another(blocks):
    scheduler, question = scheduler_of(blocks, tokens_per_step=512), sequence_of([99] * 40)
    crowd = [sequence_of([number] * 40, max_tokens=100, caller="greedy") for number in range(20)]
    cache = crowded(scheduler, crowd)

    scheduler.waiting.append(question)
    step(scheduler, cache)

    assert question.generated == 1
    assert crowd[0].generated == 6  # its oldest answer has not missed a step


def test_two_callers_come_to_share_the_batch_equally_and_then_leave_each_other_alone():
    scheduler = scheduler_of(400)
    cache = crowded(scheduler, [sequence_of([n], max_tokens=100, caller="first") for n in range(20)])
    scheduler.waiting += [sequence_of([n], max_tokens=100, caller="second") for n in range(20)]
    for _ in range(10):
        step(scheduler, cache)
    assert [sequence.caller for sequence in scheduler.running] == ["first"] * 4 + ["second"] * 4
    assert scheduler.preemptions == 4


def test_teams_share_the_batch_equally_however_many_callers_each_has():
    scheduler = scheduler_of(400)
    cache = crowded(scheduler, [sequence_of([n], max_tokens=100, team="many") for n in range(20)])
    scheduler.waiting += [sequence_of([n], max_tokens=100, caller="one", team="other") for n in range(20)]
    for _ in range(10):
        step(scheduler, cache)
    assert [sequence.team for sequence in scheduler.running] == ["many"] * 4 + ["other"] * 4
    assert scheduler.preemptions == 4


def test_within_a_team_a_caller_with_many_answers_still_gives_way():
    scheduler, question = scheduler_of(400), sequence_of([99], team="own")
    others = [sequence_of([n], max_tokens=100, team="other") for n in range(4)]
    cache = crowded(scheduler, others + [sequence_of([n], 100, caller="greedy", team="own") for n in range(20)])

    scheduler.waiting.append(question)
    step(scheduler, cache)

    assert (question.generated, [sequence.generated for sequence in others]) == (1, [6] * 4)


@pytest.mark.parametrize(("length", "share"), [(200, 32), (10, 10)])
def test_a_teams_prompt_gets_its_half_of_a_step_and_leaves_what_it_does_not_need(length, share):
    scheduler, late = scheduler_of(400), sequence_of([99] * length, team="late")
    scheduler.waiting += [*(sequence_of([n] * 100, team="busy") for n in range(6)), late]

    lengths = {chunk.sequence: chunk.length for chunk in scheduler.plan().chunks}

    assert (lengths[late], sum(lengths.values())) == (share, 64)


def test_a_prompts_blocks_are_named_and_sought_once_for_all_its_choices(monkeypatch):
    scheduler, cache, shared, hashed, sought = scheduler_of(400), {}, PromptWork(), [], []
    sha256, find = hashlib.sha256, scheduler.pool.find
    monkeypatch.setattr(hashlib, "sha256", lambda data: hashed.append(data) or sha256(data))
    monkeypatch.setattr(scheduler.pool, "find", lambda key: sought.append(key) or find(key))
    choices = [sequence_of(range(20 * BLOCK_SIZE + 1), shared=shared) for _ in range(8)]
    scheduler.waiting += choices
    while scheduler.running or scheduler.waiting:
        step(scheduler, cache)

    assert [sequence.reused for sequence in choices] == [0] + [20 * BLOCK_SIZE] * 7
    assert (len(hashed), len(sought)) == (20, 2 + 7 * 2 * 20)  # on arrival, and before they are used


def test_a_waiting_requests_prefix_is_not_sought_again_at_every_step(monkeypatch):
    scheduler, sought = scheduler_of(400, max_batch_size=1), []
    run(scheduler, sequence_of(range(100 * BLOCK_SIZE + 1)))
    cache = crowded(scheduler, [sequence_of([7], max_tokens=99), sequence_of(range(100 * BLOCK_SIZE + 5))])
    find = scheduler.pool.find
    monkeypatch.setattr(scheduler.pool, "find", lambda key: sought.append(key) or find(key))
    for _ in range(10):
        step(scheduler, cache)
    assert len(sought) == 10


def test_a_prefix_that_lost_its_head_while_its_request_waited_is_computed_again():
    scheduler, late = scheduler_of(400, max_batch_size=1), sequence_of(range(70))
    run(scheduler, sequence_of(range(70)))
    scheduler.cache |= crowded(scheduler, [sequence_of([7], max_tokens=9), late])
    scheduler.pool.withdraw(late.found[1:2])
    run(scheduler)
    assert late.reused == BLOCK_SIZE


def test_every_stream_guesses_while_rows_are_cheap():
    def guesses(streams):
        scheduler = scheduler_of(guessing=Guessing(copied_rows=12))
        scheduler.waiting += [sequence_of([0] * 9, max_tokens=99) for _ in range(streams)]
        cache = {}
        return [[len(chunk.guesses) for chunk in step(scheduler, cache).chunks] for _ in range(3)][-1]

    assert [sum(map(bool, guesses(streams))) for streams in (1, 3, 8)] == [1, 3, 4]


@pytest.mark.parametrize("others", [0, 12, 26])
def test_an_answer_that_copies_keeps_its_guesses_beside_answers_that_could_run_ahead(others):
    def passes(may_run_ahead):
        scheduler = scheduler_of(999, max_batch_size=32, tokens_per_step=999, guessing=Guessing(32, 32, 2))
        copier = sequence_of(range(100), 90)
        scheduler.waiting += [copier, *(sequence_of([1000 * (1 + other)], 200) for other in range(others))]
        for passes in count(1):
            for chunk in scheduler.plan(lambda rows, context: may_run_ahead).chunks:
                following = [token_id + 1 if token_id != 99 else 0 for token_id in chunk.token_ids[-chunk.draws :]]
                if scheduler.update(chunk, list(map(Token, following))):
                    return passes

    assert passes(True) <= passes(False) + 5 < 30


def test_callers_with_one_answer_each_are_never_displaced():
    scheduler = scheduler_of(400)
    crowded(scheduler, [sequence_of([n], max_tokens=100) for n in range(20)])
    assert scheduler.preemptions == 0


def test_when_the_cache_runs_out_the_caller_with_the_most_seats_gives_way():
    scheduler, cache = scheduler_of(7), {}
    many, lone = [sequence_of([n], 60, caller="many") for n in range(2)], sequence_of([5], 60)
    scheduler.waiting += many
    step(scheduler, cache)
    scheduler.waiting.append(lone)
    while not scheduler.preemptions:
        step(scheduler, cache)
    assert (scheduler.running, scheduler.preemptions) == ([many[0], lone], 1)


@pytest.mark.parametrize("blocks", [400, 20], ids=["seats", "blocks"])
def test_text_passes_a_line_for_the_vision_tower(blocks):
    scheduler, question = scheduler_of(blocks, tokens_per_step=512), sequence_of([99] * 60)
    scheduler.waiting += [*(sequence_of([n] * 60, picture=bytes([n])) for n in range(20)), question]
    step(scheduler, {})
    assert question.generated == 1


def test_a_large_request_for_the_tower_is_not_overtaken_for_ever_by_small_ones():
    def newcomer(number):
        return sequence_of([number] * 45, picture=b"%d" % number)

    assert steps_beside(scheduler_of(40), [sequence_of(range(400), picture=b"large")], 6, newcomer, limit=60)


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
    assert look_up(sequence_of([1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0, 1, 2, 3, 4, 5]), 2) == [6, 7, 8, 9]
    assert look_up(sequence_of([1, 2, 0xD800, 4, 0, 1, 2]), 2) == [0xD800]
    assert look_up(sequence_of([1, 2, 0xD800, 4, 0, 1, 2]), 3) == []
    assert look_up(sequence_of([1, 2, 3, 2]), 2) == []
    assert look_up(sequence_of([1]), 2) == []
