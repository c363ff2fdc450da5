"""2,000 mixed requests. Run with `-s` to see the figures."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mistral_serve import LLM, Settings
from mistral_serve.entrypoints.http.memory import QUIET_SECONDS
from testbed import pictures
from tests.http.helpers import (
    CHAT,
    INFER,
    INVOCATIONS,
    events,
    image_url,
    inputs,
    is_idle,
    metric,
    schema_format,
    send_raw,
    served,
    user,
    wait_until,
)

ROUNDS, PER_ROUND, WARM_UP_ROUNDS = 8, 250, 2
MiB = 1 << 20


def send_one(http, number):
    """Returns the status that the server should have counted, and how many answers it should have finished."""
    draw = random.Random(number)
    messages = user(f"Request {number}. " + "More words. " * draw.randrange(40))
    body = {"messages": messages, "max_tokens": draw.randint(1, 24), "temperature": draw.choice([0, 1])}
    picture = pictures.image_part(pictures.noise(draw.randint(1, 120), draw.randint(1, 120), seed=number))
    schema = schema_format({"enum": [number, "other"]})
    good = [
        (CHAT, body, 1),
        (CHAT, body | {"stream": True, "logprobs": True}, 1),
        (CHAT, body | {"stream": True, "n": 2}, 2),
        (CHAT, body | {"messages": user(picture)}, 1),
        (CHAT, body | {"response_format": schema}, 1),
        (INFER, inputs(prompt=f"Request {number}", max_tokens=8), 1),
        (INVOCATIONS, {"dataframe_records": [body] * 3}, 3),
    ]
    bad = [
        {"temperature": -1},
        {"max_tokens": 10**6},
        {"messages": user("word " * 3000)},
        {"messages": user(image_url("data:image/png;base64,AAAA"))},
    ]
    kind = draw.choices(["good", "bad", "abandoned"], [6, 2, 2])[0]
    if kind == "bad":
        assert http.post(CHAT, json=body | draw.choice(bad)).status_code == 400
        return 400, 0
    if kind == "good":
        path, body, answers = draw.choice(good)
        response = http.post(path, json=body)
        assert response.status_code == 200, response.text
        assert not body.get("stream") or events(response)[-1] == "[DONE]"
        return 200, answers
    moment = draw.choice(["uploading", "waiting", "streaming"])
    endless = {"messages": draw.choice([messages, user(picture)]), "stream": moment == "streaming"}
    with send_raw(http, CHAT, endless, length=10**6 if moment == "uploading" else None) as connection:
        if moment == "streaming":
            assert connection.makefile("rb").read(700).startswith(b"HTTP/1.1 200")
    return 499, 0


@pytest.mark.slow
def test_every_request_is_accounted_for_every_block_comes_back_and_memory_is_flat(miniature):
    # The default dtype. With `float32`, oneDNN keeps a kernel for each of its last 1,024 shapes, and is still filling
    # that cache long after the warm-up. The KV cache is small, so that its blocks are reused many times.
    settings = Settings(model=str(miniature), device="cpu", quantization="none", kv_cache_tokens=1024)
    statuses, answers, resident = Counter(), 0, []

    with LLM(settings) as llm, served(llm) as http, ThreadPoolExecutor(16) as pool:
        for start in range(0, ROUNDS * PER_ROUND, PER_ROUND):
            for status, finished in pool.map(lambda number: send_one(http, number), range(start, start + PER_ROUND)):
                statuses[status] += 1
                answers += finished
            wait_until(lambda: is_idle(llm) and metric(http, "http_requests_total", status="499") == statuses[499])
            time.sleep(3 * QUIET_SECONDS)
            resident.append(psutil.Process().memory_info().rss // MiB)

        print(f"\n{dict(statuses)}, {answers} answers, resident MiB {resident}")
        assert statuses.total() == 2000
        assert metric(http, "http_requests_total", status="400") == statuses[400]
        endings = {
            reason: metric(http, "request_success_total", finished_reason=reason)
            for reason in ("stop", "length", "error")
        }
        assert (endings["stop"] + endings["length"], endings["error"]) == (answers, 0)
        # No place was lost either.
        everything = {"messages": user("Hi"), "max_tokens": 1, "n": settings.max_in_flight}
        assert http.post(CHAT, json=everything).status_code == 200
    assert resident[-1] < resident[WARM_UP_ROUNDS - 1] * 1.03
