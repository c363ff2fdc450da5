"""The thread around the engine: nobody hangs, however it ends."""

import threading
import time
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch

from mistral_serve import EngineError, Settings, SetupError
from mistral_serve.engine.start import warm_up
from mistral_serve.engine.thread import EngineThread
from mistral_serve.schemas.tokens import Prompt, PromptImage
from testbed.engines import engine_for, generate, request


def started(engine):
    return closing(EngineThread(engine, partial(warm_up, Settings())))


def test_it_wakes_for_a_request_and_for_a_pictures_pixels(miniature):
    def load():
        time.sleep(0.2)  # so that the thread has gone to sleep
        return np.ones((3, 28, 28), np.float32)

    prompt = Prompt([1, 10, 5], (PromptImage(load, [1], b"a"),))
    expected = generate(engine_for(miniature), [prompt], 4)
    with started(engine_for(miniature)) as thread:
        sequence, reply = request(prompt, 4)
        thread.add(sequence)
        assert [reply.result(timeout=120)] == expected


def test_when_the_thread_dies_every_waiter_is_told(miniature):
    def die(token):
        raise SystemExit

    sequences, replies = zip(*(request([1, n], 50, on_token=die) for n in range(5)), strict=True)
    with started(engine_for(miniature, max_batch_size=2)) as thread:
        thread.add(*sequences)
        for reply in replies:
            with pytest.raises(EngineError, match="has stopped"):
                reply.result(timeout=60)
        assert not thread.stats().alive
        with pytest.raises(EngineError, match="has stopped"):
            thread.add(request([1], 1)[0])


def test_a_request_that_arrives_during_the_last_step_is_told_too(miniature):
    late, reply = request([1], 1)

    def add_and_die(token):
        thread.add(late)
        raise SystemExit

    with started(engine_for(miniature)) as thread:
        thread.add(request([1], 1, on_token=add_and_die)[0])
        with pytest.raises(EngineError, match="has stopped"):
            reply.result(timeout=60)


def test_closing_fails_what_is_unfinished_and_ends_the_thread(miniature):
    before, (sequence, reply) = set(threading.enumerate()), request([1], 2000)
    with started(engine_for(miniature)) as thread:
        thread.add(sequence)
    with pytest.raises(EngineError, match="closed"):
        reply.result(timeout=0)
    assert not [new for new in set(threading.enumerate()) - before if new.name == "engine"]
    assert thread.stats().blocks_used == 0


def no_kernel_image(*arguments):
    raise RuntimeError("no kernel image is available for execution on the device")


@pytest.mark.parametrize(
    ("owner", "name", "fault", "message"),
    [
        ("decoder", "head", no_kernel_image, "cannot compute on cpu.*no kernel image"),
        ("kernels", "decode_attention", no_kernel_image, "cannot compute"),
        ("decoder", "norm", torch.full([64], torch.nan), "NaN"),
    ],
)
def test_an_engine_that_cannot_compute_does_not_start(miniature, owner, name, fault, message):
    engine = engine_for(miniature)
    decoder = engine.runner.decoder
    vars(decoder if owner == "decoder" else decoder.kernels)[name] = fault
    with pytest.raises(SetupError, match=message):
        started(engine)
