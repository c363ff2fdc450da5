"""The Python API."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mistral_serve import LLM, ChatRequest, EngineError, InvalidRequest, Settings, SetupError
from mistral_serve.errors import Overloaded
from testbed import pictures
from testbed.engines import EXACT
from tests.http.helpers import wait_until
from tests.support.sharing import variant

HELLO = [{"role": "user", "content": "Hello, how are you?"}]
SHORT = {"max_tokens": 12, "temperature": 0}


@pytest.fixture(scope="module")
def small_llm(miniature):
    with LLM(Settings(model=str(miniature), max_in_flight=2, **EXACT | {"kv_cache_tokens": 64})) as llm:
        yield llm


def test_a_reply_and_its_stream_agree(miniature_llm):
    reply, deltas = miniature_llm.chat(HELLO, **SHORT), list(miniature_llm.stream(HELLO, **SHORT))
    assert reply.prompt_token_ids == [1, 3, 22177, 1044, 2606, 1584, 1636, 1063, 4]
    assert "".join(delta.text for delta in deltas) == reply.text
    assert [delta.token_id for delta in deltas] == reply.token_ids
    assert [delta.finish_reason for delta in deltas] == [None] * 11 + ["length"]


def test_async_iteration_and_a_blocking_call_both_work_inside_an_event_loop(miniature_llm):
    messages = [{"role": "user", "content": [pictures.image_part(pictures.noise(60, 60)), "What is it?"]}]

    async def both():
        streamed = [delta.token_id async for delta in miniature_llm.stream(messages, **SHORT)]
        return streamed, miniature_llm.chat(messages, **SHORT).token_ids

    streamed, whole = asyncio.run(both())
    assert streamed == whole
    assert len(whole) == 12


def test_calls_from_many_threads_get_their_own_answers(miniature_llm):
    def ask(seed):
        return miniature_llm.chat(HELLO, max_tokens=12, temperature=1, seed=seed).token_ids

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(ask, range(8)))
    assert together == [ask(seed) for seed in range(8)]
    assert len(set(map(tuple, together))) == 8


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 3},
        {"top_p": 0.05},
        {"top_k": 2},
        {"repetition_penalty": 0.2},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
        {"seed": 2},
    ],
    ids=str,
)
def test_every_sampling_field_takes_effect_and_null_is_its_default(miniature_llm, option):
    base = {"max_tokens": 40, "seed": 1}
    usual = miniature_llm.chat(HELLO, **base).token_ids
    assert miniature_llm.chat(HELLO, **dict.fromkeys(option) | base).token_ids == usual
    if "presence_penalty" in option or "frequency_penalty" in option:
        base["repetition_penalty"] = 0.6  # among 131,072 random logits, no token comes near to repeating by itself
        usual = miniature_llm.chat(HELLO, **base).token_ids
    assert miniature_llm.chat(HELLO, **base | option).token_ids != usual


def test_a_stop_string_ends_the_request_although_nobody_reads(miniature_llm):
    text = miniature_llm.chat(HELLO, **SHORT).text
    reply = miniature_llm.chat(HELLO, temperature=0, stop=text[10:16])
    assert (reply.text, reply.finish_reason) == (text[:10], "stop")
    assert len(reply.token_ids) < 12


def test_the_reply_ends_at_the_models_stop_token_unless_told_to_ignore_it(demo_llm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    reply = demo_llm.chat(question, temperature=0, max_tokens=30)
    assert "Paris" in reply.text
    assert (reply.finish_reason, reply.token_ids[-1]) == ("stop", 49279)
    longer = len(reply.token_ids) + 2
    assert len(demo_llm.chat(question, temperature=0, max_tokens=longer, ignore_eos=True).token_ids) == longer


def test_cached_tokens_are_reported_and_change_nothing(miniature_llm):
    messages = [{"role": "system", "content": "You count sheep for a living. " * 10}, *HELLO]
    first, second = (miniature_llm.chat(messages, **SHORT) for _ in range(2))
    assert first.token_ids == second.token_ids
    assert (first.cached_tokens, second.cached_tokens) == (0, (len(first.prompt_token_ids) - 1) // 16 * 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature: input should be greater than or equal to 0"),
        ({"top_p": float("nan")}, "top_p: input should be"),
        ({"max_tokens": True}, "max_tokens: input should be a number"),
        ({"max_token": 5}, "max_token: no such option"),
        ({"stop": ["x"] * 65}, "stop: .*64"),
        ({"stop": "x" * 1001}, r"stop\[0\]: .*1000"),
        ({"messages": []}, "messages: "),
        ({"messages": "Hello"}, "messages: input should be a valid list"),
        ({"messages": [{"role": "robot", "content": "x"}]}, r"messages\[0\].role: "),
        ({"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, r"messages\[0\].content\[0\]: .*'audio'"),
    ],
)
def test_a_mistake_names_its_field(miniature_llm, options, message):
    with pytest.raises(InvalidRequest, match=message):
        miniature_llm.chat(**{"messages": HELLO} | options)


def test_max_tokens_may_fill_the_context_but_not_pass_it(small_llm):
    assert small_llm.context_length == 64
    assert len(small_llm.chat(HELLO).token_ids) == len(small_llm.chat(HELLO, max_tokens=55).token_ids) == 55
    for _ in range(3):  # more often than there are places, so a leaked one would hang
        with pytest.raises(InvalidRequest, match=r"max_tokens: .* leaves 55"):
            small_llm.chat(HELLO, max_tokens=56)


def test_past_the_in_flight_limit_callers_wait_and_only_the_server_is_refused(small_llm):
    request = ChatRequest(messages=HELLO, **SHORT)
    unread = [small_llm.submit(request) for _ in range(6)]
    assert len({generation.result().text for generation in unread}) == 1

    with small_llm.reserve(), small_llm.reserve(), pytest.raises(Overloaded):
        small_llm.reserve()
    choices = asyncio.run(small_llm.submit_choices(request, 2, small_llm.reserve()))
    assert [len(generation.result().token_ids) for generation in choices] == [12, 12]
    assert small_llm.free_places == 2


def test_choices_take_a_place_each_and_at_most_half_of_all(miniature_llm):
    llm, endless = variant(miniature_llm, max_in_flight=6), ChatRequest(messages=HELLO, ignore_eos=True)

    generations = asyncio.run(llm.submit_choices(endless, 6))
    assert llm.free_places == 3
    generations += asyncio.run(llm.submit_choices(endless, 2))
    assert llm.free_places == 1
    with llm.reserve() as last, pytest.raises(Overloaded):
        asyncio.run(llm.submit_choices(endless, 2, last))

    for generation in generations:
        generation.cancel()
    wait_until(lambda: llm.free_places == 6)


def test_a_request_of_another_type_is_named(small_llm):
    with pytest.raises(TypeError, match="must be a ChatRequest, not dict"):
        small_llm.submit({"messages": HELLO})
    with pytest.raises(TypeError, match="must be a ChatRequest, not dict"):
        small_llm.map([{"messages": HELLO}])


def test_map_keeps_the_order_and_gives_each_error_in_its_place(small_llm):
    lengths = [9, 1, 10**6, 5, 2]  # more than there are places

    outcomes = small_llm.map(ChatRequest(messages=HELLO, max_tokens=length) for length in lengths)

    assert outcomes.pop(2).path == ("max_tokens",)
    assert [len(reply.token_ids) for reply in outcomes] == [9, 1, 5, 2]
    assert small_llm.map([]) == []


def test_async_callers_wait_for_a_place_and_may_give_up_at_any_point(miniature_llm):
    llm, endless = variant(miniature_llm, max_in_flight=1), ChatRequest(messages=HELLO)

    async def main():
        first = await llm.submit_async(endless)
        impatient = asyncio.create_task(llm.submit_async(endless))
        patient = asyncio.create_task(llm.submit_async(ChatRequest(messages=HELLO, **SHORT)))
        reading = asyncio.create_task(first.result_async())
        await asyncio.sleep(0)
        impatient.cancel()
        reading.cancel()
        reply = await asyncio.wait_for((await asyncio.wait_for(patient, 60)).result_async(), 60)
        return first, reply

    first, reply = asyncio.run(main())
    assert reply.text == miniature_llm.chat(HELLO, **SHORT).text
    assert llm.free_places == 1
    with pytest.raises(EngineError, match="cancelled"):
        first.result()


def test_leaving_a_stream_cancels_it(miniature_llm):
    generation = miniature_llm.stream(HELLO)
    for _ in generation:
        break
    with pytest.raises(EngineError, match="cancelled"):
        generation.result()
    assert miniature_llm.stats().blocks_used == 0


def test_leaving_an_async_stream_cancels_it(miniature_llm):
    generation = miniature_llm.stream(HELLO, max_tokens=2000)

    async def read_one():
        async for _ in generation:
            break

    asyncio.run(read_one())
    with pytest.raises(EngineError, match="cancelled"):
        generation.result()


def test_closing_frees_the_model_and_ends_the_thread(miniature):
    threads = set(threading.enumerate())
    with LLM(Settings(model=str(miniature), **EXACT)) as llm:
        runner, pictures = llm._engine.engine.runner, llm._engine.engine.pictures
        held = [weakref.ref(part) for part in (runner.cache[0], runner.decoder.embeddings, pictures.tower)]
        del runner, pictures
        reply = llm.stream(HELLO, **SHORT)
        reply.result()
    llm.close()
    gc.collect()
    assert [reference() for reference in held] == [None] * 3
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name == "engine"]
    with pytest.raises(EngineError, match="closed"):
        llm.chat(HELLO)


def test_a_model_name_in_place_of_settings_shows_the_right_call():
    with pytest.raises(TypeError, match=r"Settings\(model="):
        LLM("demo")


def test_a_bad_variable_is_a_setup_error(monkeypatch):
    monkeypatch.setenv("MISTRAL_SERVE_MAX_IMAGES", "many")
    with pytest.raises(SetupError, match=r"^max_images: "):
        LLM()


def test_with_no_gpu_the_default_model_is_neither_downloaded_nor_swapped(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SetupError, match=r"no GPU.*--model demo"):
        LLM()
    with pytest.raises(SetupError, match="no CUDA GPU"):
        LLM(Settings(model="demo", device="cuda"))


def test_requests_share_cached_blocks_and_pictures_only_under_one_salt(miniature_llm, monkeypatch):
    tower, encoded = miniature_llm._engine.engine.pictures.tower, []
    monkeypatch.setattr(tower, "encode", lambda pixels, encode=tower.encode: encoded.append(1) or encode(pixels))
    messages = [
        {"role": "user", "content": [pictures.image_part(pictures.noise(61, 59)), "A secret of some length. " * 8]}
    ]

    def work(**salt):
        before, reply = len(encoded), miniature_llm.chat(messages, max_tokens=3, temperature=0, **salt)
        return reply.cached_tokens > 0, len(encoded) - before, reply.text

    cached, encodings, texts = zip(
        work(cache_salt="a"), work(cache_salt="b"), work(), work(cache_salt="a"), strict=True
    )

    assert (cached, encodings, len(set(texts))) == ((False, False, False, True), (1, 1, 1, 0), 1)
