"""Each limit, just below and just above."""

import json

import pytest

from mistral_serve import Settings
from tests.http.helpers import (
    CHAT,
    HELLO,
    INFER,
    INVOCATIONS,
    SHORT,
    image_host,
    image_url,
    inputs,
    refusal,
    send_raw,
    served,
    user,
)

BODIES = {CHAT: SHORT, INFER: inputs(max_tokens=1), INVOCATIONS: {"inputs": [SHORT]}}


@pytest.mark.parametrize("chunked", [False, True])
def test_body_bytes(miniature_llm, chunked):
    with served(miniature_llm, max_body_bytes=5000) as http:

        def post(path, size):
            body = json.dumps(BODIES[path]).encode().ljust(size)
            return http.post(path, content=iter([body[:3000], body[3000:]]) if chunked else body)

        for path in BODIES:
            assert post(path, 5000).status_code == 200
            assert "5,000 bytes (max_body_bytes)" in refusal(post(path, 5001), 413)["message"]


def test_a_body_of_the_default_limit_is_read_and_a_longer_one_is_refused_unsent(http):
    limit = Settings().max_body_bytes
    assert http.post(CHAT, content=json.dumps(SHORT).encode().ljust(limit)).status_code == 200
    with send_raw(http, CHAT, b"", length=limit + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_body_values(http):
    start = '{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "extra": [0'  # has 7

    def post(count):
        return http.post(CHAT, content=start + ",0" * (count - 7) + "]}")

    assert post(Settings().max_body_values).status_code == 200
    assert "max_body_values" in refusal(post(Settings().max_body_values + 1))["message"]


def test_json_depth_in_the_body_and_in_a_string_field(http):
    def nested(fields, depth):
        return json.dumps(fields)[:-1] + ', "extra": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    def in_string(depth):
        return inputs(messages=f"[{nested(HELLO[0], depth - 1)}]", max_tokens=1)

    assert http.post(CHAT, content=nested(SHORT, 200)).status_code == 200
    assert http.post(INFER, json=in_string(200)).status_code == 200
    for depth in (201, 100_000):
        assert "200 deep" in refusal(http.post(CHAT, content=nested(SHORT, depth)))["message"]
        assert refusal(http.post(INFER, json=in_string(depth)))["param"] == "messages"


def test_choices(miniature_llm):
    with served(miniature_llm, max_in_flight=3) as http:
        assert len(http.post(CHAT, json=SHORT | {"n": 3}).json()["choices"]) == 3
        assert refusal(http.post(CHAT, json=SHORT | {"n": 4}))["param"] == "n"


def test_the_context(http):
    [model] = http.get("/v1/models").json()["data"]
    room = model["max_model_len"] - http.post(CHAT, json=SHORT).json()["usage"]["prompt_tokens"]
    stop = http.post(CHAT, json=SHORT).json()["choices"][0]["message"]["content"]  # so as not to wait for it all

    assert http.post(CHAT, json=SHORT | {"max_tokens": room, "stop": stop}).status_code == 200
    assert refusal(http.post(CHAT, json=SHORT | {"max_tokens": room + 1}))["code"] == "context_length_exceeded"
    assert refusal(http.post(CHAT, json={"messages": user("a" * 30_000_000)}))["code"] == "context_length_exceeded"


def test_a_prompt_is_tokenized_only_up_to_the_limit_on_characters(miniature_llm):
    limit = 2 * miniature_llm.context_length
    with served(miniature_llm, max_chars_per_token=2) as http:
        at, past = (http.post(CHAT, json=SHORT | {"messages": user("1" * size)}) for size in (limit, limit + 1))

    assert f"the prompt has {limit + 1:,} characters" in refusal(past)["message"]
    assert "characters" not in refusal(at)["message"]


def test_the_length_of_a_stop_string_and_the_number_of_alternatives(http):
    at_the_limits = SHORT | {"stop": "x" * 1000, "logprobs": True, "top_logprobs": 20}

    assert http.post(CHAT, json=at_the_limits).status_code == 200
    assert refusal(http.post(CHAT, json=at_the_limits | {"stop": "x" * 1001}))["param"] == "stop[0]"
    assert refusal(http.post(CHAT, json=at_the_limits | {"top_logprobs": 21}))["param"] == "top_logprobs"


def test_the_limits_on_fetching_images(miniature_llm):
    with image_host() as host:
        size = len(host.picture)
        with served(miniature_llm, max_images=2, max_redirects=1, max_image_bytes=size) as http:

            def post(*paths):
                return http.post(CHAT, json=SHORT | {"messages": user(*(image_url(host.url + p) for p in paths))})

            assert "max_images" in refusal(post("/a", "/b", "/c"))["message"]
            assert host.paths == []
            assert post("/a", "/hops/1").status_code == 200
            assert "max_redirects" in refusal(post("/hops/2"))["message"]
            host.picture += b"\0"
            assert "max_image_bytes" in refusal(post("/a"))["message"]
        with served(miniature_llm, image_fetch_seconds=0.2) as http:
            assert "image_fetch_seconds" in refusal(post("/held"))["message"]
        with served(miniature_llm, allow_private_image_hosts=False) as http:
            assert "allow_private_image_hosts" in refusal(post("/private"))["message"].replace("-", "_")
            assert "/private" not in host.paths
