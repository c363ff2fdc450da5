"""Pictures as planned work: in slices, a few at a time, in turns, and only while somebody wants them."""

import threading
import weakref

import numpy as np
import pytest
import torch.nn.functional as F

from mistral_serve import EngineError, InvalidRequest
from mistral_serve.engine import pictures
from mistral_serve.engine.scheduler import PICTURES_AHEAD
from mistral_serve.schemas.tokens import Prompt, PromptImage
from testbed.engines import drain, engine_for, generate, step, submit


@pytest.fixture
def engine(miniature):
    return engine_for(miniature)


def noise(side=112):
    return np.random.default_rng(0).standard_normal((3, side, side), dtype=np.float32)


def pictured(*names, load=noise, tokens=16, ending=(5,)):
    starts = range(1, 1 + len(names) * tokens, tokens)
    images = (
        PromptImage(load, list(range(at, at + tokens)), name.encode()) for at, name in zip(starts, names, strict=True)
    )
    return Prompt([1, *[10] * (tokens * len(names)), *ending], tuple(images))


def count_calls(engine):
    """A list that grows by one with each picture that enters the tower."""
    calls, tower = [], engine.pictures.tower
    tower.build()
    tower.modules[0].patch_conv.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


def test_a_stream_gets_a_token_after_each_slice_of_a_picture(engine, monkeypatch):
    monkeypatch.setattr(pictures, "SLICE_SECONDS", 0)
    [expected], [alone] = generate(engine, [[1, 2000]], 20), generate(engine, [pictured("a")], 2)
    tower, projector = engine.pictures.tower.modules
    stream, streamed = submit(engine, [1, 2000], 2000, temperature=1e-4)  # not greedy, so it makes no guesses
    progress = []
    for module in (*tower.transformer.layers, projector):
        module.register_forward_pre_hook(lambda *_: progress.append(stream.generated))

    _, answer = submit(engine, pictured("b"), 2)
    while not answer.done() or stream.generated < 20:
        step(engine)
    assert np.diff(progress).tolist() == [1, 1]
    assert (stream.token_ids[2:22], answer.result(), streamed.done()) == (expected, alone, False)


def test_streams_move_while_a_picture_is_decoded(engine):
    release = threading.Event()
    _, waiting = submit(engine, pictured("a", load=lambda: release.wait(60) and noise()), 2)
    _, streamed = submit(engine, [1, 2000], 5)
    while engine.step():
        pass
    assert (streamed.done(), waiting.done()) == (True, False)
    release.set()
    drain(engine)
    assert len(waiting.result(timeout=0)) == 2


def test_pixels_exist_only_for_the_few_pictures_that_are_about_to_run(miniature):
    engine, alive, most = engine_for(miniature, kv_cache_tokens=4096), [], []

    def load():
        pixels = noise()
        alive.append(weakref.ref(pixels))
        most.append(sum(reference() is not None for reference in alive))
        return pixels

    prompts = [pictured(*(f"{caller}/{page}" for page in range(4)), load=load) for caller in range(12)]
    sequences = [submit(engine, prompt, 2)[0] for prompt in prompts]
    while step(engine):
        assert sum(len(sequence.encoded) for sequence in sequences) <= PICTURES_AHEAD
    assert (len(alive), [sequence.generated for sequence in sequences]) == (48, [2] * 12)
    assert max(most) <= PICTURES_AHEAD


def test_callers_who_leave_cost_only_the_picture_that_was_being_decoded(engine):
    calls, loads, started, release = count_calls(engine), [], threading.Event(), threading.Event()

    def load():
        loads.append(started.set())
        release.wait(60)
        return noise()

    sequences = [submit(engine, pictured(f"{n}a", f"{n}b", load=load), 2)[0] for n in range(16)]
    engine.step()
    assert started.wait(60)
    for sequence in sequences:
        sequence.cancelled = True
    engine.step()
    release.set()
    generate(engine, [pictured("after them")], 2)
    assert (len(loads), len(calls)) == (1, 1)


def test_an_album_does_not_hold_up_a_single_picture(engine):
    albums = [submit(engine, pictured(*(f"{n}/{page}" for page in range(10))), 1)[0] for n in range(4)]
    _, single = submit(engine, pictured("one"), 1)
    while not single.done():
        step(engine)
    assert max(album.computed for album in albums) <= 1 + 2 * 16


@pytest.mark.parametrize(("prefix_cache", "encodings"), [(True, 1), (False, 3)])
def test_a_picture_is_encoded_once_across_chunks_and_questions(miniature, prefix_cache, encodings):
    engine = engine_for(miniature, prefix_cache=prefix_cache, tokens_per_step=5)
    calls = count_calls(engine)
    for question in range(3):
        generate(engine, [pictured("a", ending=[2000 + question])], 2)
    assert len(calls) == encodings


def test_a_picture_of_one_token_works_and_attention_gets_no_mask(engine, monkeypatch):
    attend, masks = F.scaled_dot_product_attention, []

    def note_mask(*arguments, attn_mask="not the tower's call", **options):
        masks.append(attn_mask)
        return attend(*arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", note_mask)
    assert len(generate(engine, [pictured("a", load=lambda: noise(28), tokens=1)], 2)[0]) == 2
    assert masks.count(None) == 2  # one for each of the tower's layers


def refuse():
    raise InvalidRequest("messages[0]", "the image is cut off")


@pytest.mark.parametrize(
    ("faulty", "error"),
    [
        ({"tokens": 3}, EngineError),
        ({"load": lambda: noise()[:2]}, EngineError),
        ({"load": refuse}, InvalidRequest),
    ],
    ids=["too few tokens", "fails in the tower", "fails to decode"],
)
def test_a_bad_picture_fails_its_own_request(engine, faulty, error):
    expected = generate(engine, [pictured("a")], 3)
    _, bad = submit(engine, pictured("bad", **faulty), 3)
    assert generate(engine, [pictured("b")], 3) == expected
    with pytest.raises(error):
        bad.result(timeout=0)
