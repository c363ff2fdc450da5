"""The default limits at their real sizes, just below and just above, on a server whose memory and time are capped."""

import base64
import json
import re
import resource
import sys

import psutil
import pytest
from PIL import Image

from mistral_serve import Settings
from testbed import pictures
from tests.http.helpers import CHAT
from tests.mlflow.support import running

pytestmark = [
    pytest.mark.slow,  # each limit has a quick test too, at a small size
    pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux can cap another process"),
]

LIMITS, CONTEXT = Settings(), 131072
DOT = pictures.encoded(Image.new("RGB", (1, 1)))


@pytest.fixture(scope="module")
def capped(miniature, tmp_path_factory):
    command = [sys.executable, "-m", "mistral_serve", "serve", "--model", str(miniature), "--device", "cpu"]
    with running([*command, "--kv-cache-tokens", str(CONTEXT)], tmp_path_factory.mktemp("capped")) as client:
        assert client.post(CHAT, content=asking(image(DOT))).status_code == 200  # so that its threads exist
        [server] = [child for child in psutil.Process().children() if "serve" in child.cmdline()]
        memory, seconds = server.memory_info().data + (2 << 30), int(sum(server.cpu_times()[:2])) + 300
        server.rlimit(resource.RLIMIT_DATA, (memory, memory))
        server.rlimit(resource.RLIMIT_CPU, (seconds, seconds))
        yield client


def asking(*content, **options):
    return json.dumps({"messages": [{"role": "user", "content": content or "Hi"}], "max_tokens": 1, **options})


def image(data):
    return {"type": "image", "url": "data:image/png;base64," + base64.b64encode(data).decode()}


def with_values(count):
    return asking(padding=[0] * (count - sum(map(asking(padding=[0]).count, ",[{")) + 1))


def with_schema(characters):
    schema = {"title": "x" * (characters - len(json.dumps({"title": ""})))}
    return asking(response_format={"type": "json_schema", "json_schema": {"name": "any", "schema": schema}})


@pytest.mark.parametrize(
    ("body", "limit", "named"),
    [
        (lambda n: asking().ljust(n), LIMITS.max_body_bytes, "max_body_bytes"),
        (with_values, LIMITS.max_body_values, "max_body_values"),
        (lambda n: asking(padding="@").replace('"@"', "[" * (n - 1) + "]" * (n - 1)), LIMITS.max_json_depth, "nested"),
        (lambda n: asking(*[image(DOT)] * n), LIMITS.max_images, "max_images"),
        (lambda n: asking(image(DOT.ljust(n, b"\0"))), LIMITS.max_image_bytes, "max_image_bytes"),
        (
            lambda n: asking(image(pictures.encoded(Image.new("1", (n, 4000))))),
            LIMITS.max_image_pixels // 4000,
            "pixels",
        ),
        (lambda n: asking(*[""] * n), LIMITS.max_parts, "max_parts"),
        (lambda n: asking(stop=["x"] * n), 64, "stop"),
        (lambda n: asking(stop="x" * n), 1000, "stop"),
        (lambda n: asking(logprobs=True, top_logprobs=n), 20, "top_logprobs"),
        (with_schema, 500_000, "500,000"),
    ],
)
def test_a_limit_is_served_and_one_more_is_refused(capped, body, limit, named):
    refused = capped.post(CHAT, content=body(limit + 1))
    assert refused.status_code in (400, 413)
    assert named in refused.json()["error"]["message"]
    served = capped.post(CHAT, content=body(limit))
    assert served.status_code == 200, served.text


def test_a_prompt_is_tokenized_only_up_to_the_limit_on_characters(capped):
    text = "word " * CONTEXT * LIMITS.max_chars_per_token
    for extra, unit in ((0, "tokens"), (1, "characters")):
        refused = capped.post(CHAT, content=asking(text[: CONTEXT * LIMITS.max_chars_per_token + extra]))
        assert re.search(rf"the prompt has [\d,]+ {unit}", refused.json()["error"]["message"])
