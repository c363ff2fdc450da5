"""Full queues, hang-ups, slow peers and faults: each costs only the requests concerned."""

import asyncio
import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from mistral_serve import LLM
from mistral_serve.entrypoints.http.app import create_app
from tests.http.helpers import (
    CHAT,
    ENDLESS,
    INFER,
    INVOCATIONS,
    PATIENCE,
    SHORT,
    events,
    image_host,
    image_url,
    inputs,
    is_idle,
    metric,
    refusal,
    send_raw,
    served,
    user,
    wait_until,
)


@pytest.mark.parametrize(
    ("path", "body", "answers"),
    [
        (CHAT, ENDLESS, 1),
        (CHAT, ENDLESS | {"stream": True, "n": 2}, 2),
        (INFER, inputs(max_tokens=8000), 1),
        (INVOCATIONS, {"inputs": [ENDLESS | {"max_tokens": 8000}] * 5}, 2),
    ],
    ids=["whole", "stream", "inferless", "table"],
)
def test_a_client_that_hangs_up_frees_all_it_held(miniature_llm, caplog, path, body, answers):
    with served(miniature_llm, max_in_flight=3) as http:
        with send_raw(http, path, body):
            wait_until(lambda: metric(http, "num_requests_running") == answers)
            wait_until(lambda: metric(http, "kv_cache_usage_perc") > 0)

        wait_until(lambda: is_idle(miniature_llm) and metric(http, "http_requests_total", status="499"))
        wait_until(lambda: http.llm.free_places == 3)
        assert metric(http, "request_success_total") == metric(http, "request_success_total", finished_reason="abort")
        assert metric(http, "request_success_total") == answers
        assert metric(http, "http_requests_total", status="499") == 1
        assert http.post(CHAT, json=SHORT | {"n": 3}).status_code == 200
    assert [record for record in caplog.records if record.levelname != "INFO"] == []


def test_past_the_limit_in_flight_comes_429_and_fetching_counts(miniature_llm):
    with (
        served(miniature_llm, max_in_flight=2, image_fetch_seconds=PATIENCE) as http,
        image_host() as host,
        contextlib.ExitStack() as stack,
    ):
        stack.enter_context(send_raw(http, CHAT, SHORT | {"messages": user(image_url(f"{host.url}/held"))}))
        wait_until(lambda: host.paths)
        assert http.post(CHAT, json=SHORT).status_code == 200

        stack.enter_context(send_raw(http, CHAT, ENDLESS))
        wait_until(lambda: miniature_llm.stats().running)
        response = http.post(INFER, json={})
        with send_raw(http, CHAT, b"", length=100) as unsent:
            assert unsent.recv(12) == b"HTTP/1.1 429"

        assert "2 requests in flight" in refusal(response, 429)["message"]
        assert response.headers["retry-after"] == "1"
        assert (http.get("/health").status_code, metric(http, "admission_rejections_total")) == (200, 2)
        stack.close()
        wait_until(lambda: http.llm.free_places == 2)
        assert http.post(CHAT, json=SHORT | {"n": 2}).status_code == 200


def test_choices_for_which_too_few_places_are_free_get_429(miniature_llm):
    with served(miniature_llm, max_in_flight=3) as http, http.llm.reserve(), http.llm.reserve():
        assert http.post(CHAT, json=SHORT | {"n": 2}).status_code == 429
        assert metric(http, "admission_rejections_total") == 1
        wait_until(lambda: http.llm.free_places == 1)
        assert http.post(CHAT, json=SHORT).status_code == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, ENDLESS | {"n": 256}), (INVOCATIONS, {"inputs": [ENDLESS | {"max_tokens": 8000}] * 256})],
    ids=["choices", "rows"],
)
def test_one_request_that_fills_the_batch_shuts_nobody_out(miniature_llm, path, body):
    with served(miniature_llm) as http, send_raw(http, path, body):
        wait_until(lambda: miniature_llm.stats().running == miniature_llm.settings.max_batch_size)
        assert http.post(CHAT, json=SHORT).status_code == 200
        assert metric(http, "request_success_total") == 1  # none of the endless answers had to end first
    wait_until(lambda: is_idle(miniature_llm))


def test_slow_image_hosts_delay_nobody(miniature_llm):
    with served(miniature_llm, image_fetch_seconds=PATIENCE) as http, image_host() as host:
        body = SHORT | {"messages": user(image_url(f"{host.url}/held")), "max_tokens": 1}
        with ThreadPoolExecutor(45) as pool:  # more than any of the usual thread pools
            held = [pool.submit(http.post, CHAT, json=body) for _ in range(45)]
            wait_until(lambda: len(host.paths) == 45)

            assert http.post(CHAT, json=SHORT).status_code == 200
            assert not any(future.done() for future in held)
            host.release.set()
        assert {future.result().status_code for future in held} == {200}


def test_a_slow_reader_holds_no_place_and_loses_nothing(miniature_llm):
    # At the ASGI level, where a reader can stall without megabytes to fill the sockets' buffers first.
    app, places = create_app(miniature_llm), miniature_llm.settings.max_in_flight

    async def post(body, may_read):
        incoming, received = asyncio.Queue(), []
        incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(message):
            await may_read.wait()
            received.append(message)

        scope = {"type": "http", "method": "POST", "path": CHAT, "headers": [], "query_string": b""}
        await app(scope, incoming.get, send)
        return received[0]["status"], b"".join(message["body"] for message in received[1:])

    async def main():
        slow, fast = asyncio.Event(), asyncio.Event()
        fast.set()
        stalled = asyncio.create_task(post(SHORT | {"stream": True, "stream_options": {"include_usage": True}}, slow))
        await post(SHORT | {"max_tokens": 60}, fast)
        assert miniature_llm.free_places == places
        assert not stalled.done()
        slow.set()
        return await stalled

    status, stream = asyncio.run(main())
    assert status == 200
    assert b'"completion_tokens":4' in stream
    assert stream.endswith(b"data: [DONE]\n\n")


def test_memory_running_out_fails_only_the_request_concerned(client, http, miniature_llm, monkeypatch):
    runner = miniature_llm._engine.engine.runner
    forward = runner.forward
    doomed = {"messages": user(" doom" * 60)}
    doom = miniature_llm._codec.vocabulary.encode(" doom")[-1]

    def run_out(spans):
        if any(span.token_ids.count(doom) > 30 for span in spans):
            raise torch.OutOfMemoryError
        return forward(spans)

    monkeypatch.setattr(runner, "forward", run_out)
    with client.chat.completions.create(model="any", stream=True, **ENDLESS) as bystander:
        assert "memory ran out" in refusal(http.post(CHAT, json=SHORT | doomed), 503)["message"]
        with pytest.raises(openai.APIError, match="memory ran out"):
            list(client.chat.completions.create(model="any", stream=True, **SHORT | doomed))

        assert (miniature_llm.stats().running, http.get("/health").status_code) == (1, 200)
        assert next(bystander).choices
    wait_until(lambda: is_idle(miniature_llm))


def test_a_fault_of_ours_gives_500_and_keeps_its_details_for_the_log(miniature_llm, monkeypatch, caplog):
    with served(miniature_llm, max_in_flight=1) as http:
        with monkeypatch.context() as patch:
            patch.setattr(http.llm._codec, "encode", lambda *_: 1 / 0)
            assert "division" not in refusal(http.post(CHAT, json=SHORT), 500)["message"]

        assert "ZeroDivisionError" in caplog.text
        assert http.post(CHAT, json=SHORT).status_code == 200


def test_when_the_engine_dies_health_fails_and_nobody_hangs(miniature_llm):
    with LLM(miniature_llm.settings) as llm, served(llm) as http, ThreadPoolExecutor() as pool:
        assert http.get("/health").json() == {"status": "ok"}
        whole, stream = (pool.submit(http.post, CHAT, json=ENDLESS | {"stream": flag}) for flag in (False, True))
        wait_until(lambda: llm.stats().running == 2)

        llm._engine._scheduler.plan = lambda **_: 1 / 0

        assert "engine has stopped" in events(stream.result())[-1]["error"]["message"]
        for response in (whole.result(), http.get("/health"), http.post(CHAT, json=SHORT)):
            assert "engine has stopped" in refusal(response, 503)["message"]
        assert metric(http, "request_success_total", finished_reason="error") == 2


def test_a_request_that_outlasts_the_drain_is_cut_off_with_the_cause(miniature_llm):
    with served(miniature_llm, drain_seconds=0) as http:
        connections = [send_raw(http, CHAT, ENDLESS | {"stream": flag}) for flag in (False, True)]
        wait_until(lambda: miniature_llm.stats().running == 2)

    for connection in connections:
        with connection:
            answer = connection.makefile("rb").read()
        assert b"drain_seconds" in answer
        assert b"[DONE]" not in answer
    wait_until(lambda: is_idle(miniature_llm))
