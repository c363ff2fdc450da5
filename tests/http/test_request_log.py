"""A request's id, and its line in the log."""

import json
import logging
import shlex
from datetime import datetime, timezone

import pytest

from mistral_serve import Settings
from mistral_serve.entrypoints.http.page import MARKDOWN_PATH
from mistral_serve.runtime.logs import JsonLines, configure_log
from tests.chat.support import call, tool
from tests.http.helpers import CHAT, INFER, INVOCATIONS, SHORT, inputs, schema_format, served, user, wait_until

KEY = {"Authorization": "Bearer sesame"}
SECRET = "my s3cr3t"
SCHEMA = {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"type": "string", "pattern": f"({SECRET}"}}}


@pytest.fixture(scope="module")
def locked(miniature_llm):
    with served(miniature_llm, api_key="sesame", max_body_bytes=10_000) as http:
        yield http


@pytest.fixture
def logged(caplog):
    """For a response, the first four words of its one line, and the line's pairs as a log collector reads them."""
    caplog.set_level(logging.INFO, "mistral_serve")

    def records(response):
        request_id = response.headers["x-request-id"]
        return [record for record in caplog.records if getattr(record, "fields", {}).get("request_id") == request_id]

    def read(response):
        wait_until(lambda: records(response))
        [record] = records(response)
        words = shlex.split(record.getMessage())
        return " ".join(words[:4]), dict(word.split("=", 1) for word in words[5:]) | {"level": record.levelname}

    return read


@pytest.mark.parametrize("stream", [False, True])
def test_an_answers_line_has_the_time_the_id_the_counts_and_the_first_token(locked, logged, caplog, stream):
    body = SHORT | {"messages": user(SECRET)}
    usage = locked.post(CHAT, json=body, headers=KEY).json()["usage"]
    before = datetime.now(timezone.utc).replace(microsecond=0)

    start, pairs = logged(locked.post(f"{CHAT}?key=sesame", json=body | {"stream": stream}, headers=KEY))

    assert start == f"127.0.0.1 POST {CHAT} 200"
    assert (int(pairs["prompt_tokens"]), int(pairs["completion_tokens"])) == (usage["prompt_tokens"], 4)
    assert 0 < float(pairs["first_token_seconds"]) <= caplog.records[-1].fields["seconds"]
    assert before <= datetime.strptime(pairs["time"], "%Y-%m-%dT%H:%M:%S.%f%z") <= datetime.now(timezone.utc)
    assert pairs["level"] == "INFO"
    assert "s3cr3t" not in caplog.text
    assert "sesame" not in caplog.text


@pytest.mark.parametrize(
    ("change", "status", "param", "cause"),
    [
        ({"temperature": -1}, 400, "temperature", "input should be greater than or equal to 0"),
        ({"user": "x" * 10_000}, 413, "body", "it is larger than the limit of 10,000 bytes (max_body_bytes)"),
        ({"response_format": schema_format(SCHEMA)}, 400, "response_format", "cannot be enforced ..."),
    ],
)
def test_a_refusals_line_has_its_cause(locked, logged, change, status, param, cause):
    start, pairs = logged(locked.post(CHAT, json=SHORT | change, headers=KEY))

    assert start == f"127.0.0.1 POST {CHAT} {status}"
    assert (pairs["param"], pairs["cause"], pairs["level"]) == (param, cause, "WARNING")


def planted(value):
    """The value, once for each key and each value in it, with the secret in that place."""
    yield SECRET
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], changed, *value[index + 1 :]] for changed in planted(item))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield {SECRET if name == key else name: each for name, each in value.items()}
            yield from (value | {key: changed} for changed in planted(item))


CONVERSATION = [
    {"role": "user", "content": [{"type": "text", "text": "Weather?"}]},
    {"role": "assistant", "tool_calls": [call("a")]},
    {"role": "tool", "tool_call_id": "a", "content": "Rain."},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Weather?"}]},
    {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "Rain."},
]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": CONVERSATION, "tools": [tool("f")], "tool_choice": tool("f"), "max_tokens": 10**9}),
        (CHAT, {"messages": user({"type": "image_url", "image_url": {"url": f"data:{SECRET};base64,AAAA"}})}),
        (CHAT, SHORT | {"response_format": schema_format(SCHEMA)}),
        (CHAT, SHORT | {"logit_bias": {"7": 1}, "stop": ["."], "reasoning_effort": "none", "functions": ["f"]}),
        ("/v1/responses", {"input": ITEMS, "tools": [{"type": "web_search"}], "max_output_tokens": 10**9}),
        ("/v1/responses", {"input": ITEMS, "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}}),
        ("/v1/completions", {"prompt": [[1, 7]], "echo": True, "logprobs": 1, "suffix": "."}),
        (INFER, inputs(prompt="Hello", max_tokens=1, json_schema=f"{{{SECRET}")),
        (INVOCATIONS, {"dataframe_records": [SHORT], "params": {"max_tokens": 1}}),
    ],
)
def test_a_refusal_may_quote_the_caller_but_its_line_never_does(locked, logged, caplog, path, body):
    # One token, where the secret has taken the place of the limit.
    bodies = [{"max_tokens": 1, "max_output_tokens": 1} | each for each in planted(body) if isinstance(each, dict)]

    responses = [locked.post(path, json=each, headers=KEY) for each in bodies]

    refused = [response for response in responses if response.status_code == 400]
    assert len(refused) >= 5
    assert all(logged(response)[1]["cause"] for response in refused)
    assert "s3cr3t" not in caplog.text


@pytest.mark.parametrize(("path", "headers", "status"), [("/health", {}, 200), (CHAT, {}, 401), ("/none", KEY, 404)])
def test_an_id_is_echoed_or_made(locked, logged, path, headers, status):
    given = 'job 7" status=200 \\n %s'

    echoed = locked.get(path, headers=headers | {"X-Request-Id": given})
    made = {locked.get(path, headers=headers).headers["x-request-id"] for _ in range(2)}

    assert (echoed.status_code, echoed.headers["x-request-id"]) == (status, given)
    assert logged(echoed)[1]["request_id"] == given
    assert len(made) == 2


@pytest.mark.parametrize("given", [b"", b"x" * 201, b"\x1b[2J", "żółw".encode()])
def test_an_id_that_is_not_short_plain_text_gives_way_to_a_new_one(locked, given):
    assert len(bytes.fromhex(locked.get("/health", headers={"X-Request-Id": given}).headers["x-request-id"])) == 16


def test_the_pages_formatting_is_logged_only_if_it_fails(locked, logged, caplog):
    assert locked.post(MARKDOWN_PATH, json={"text": "*a*"}, headers=KEY).status_code == 200

    assert logged(locked.post(MARKDOWN_PATH))[0].endswith(" 401")
    assert caplog.text.count(MARKDOWN_PATH) == 1


def test_a_path_cannot_forge_a_line(locked, logged):
    start, pairs = logged(locked.get("/two%0Alines"))

    assert (start, pairs["code"]) == ("127.0.0.1 GET /two%0Alines 401", "invalid_api_key")


@pytest.mark.parametrize(("level", "shown"), [("debug", ["a", "b", "d"]), ("WARNING", ["b", "d"]), ("error", [])])
def test_the_level_holds_for_our_log_and_never_lets_a_librarys_chatter_in(monkeypatch, capsys, caplog, level, shown):
    for name in (None, "mistral_serve"):
        caplog.set_level(logging.WARNING, name)  # so that they are put back afterwards
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        configure_log(Settings(log_level=level))

        logging.getLogger("mistral_serve.any").debug("a")
        logging.getLogger("mistral_serve.any").warning("b")
        logging.getLogger("a_library").info("c")
        logging.getLogger("a_library").warning("d")

    assert capsys.readouterr().err.split() == shown


def test_a_traceback_stays_on_its_json_line(caplog):
    logging.getLogger("mistral_serve").error("two\nlines", exc_info=ZeroDivisionError("by zero"))

    [line] = JsonLines().format(caplog.records[-1]).splitlines()

    expected = {"level": "error", "message": "two\nlines", "traceback": "ZeroDivisionError: by zero"}
    assert json.loads(line).items() >= expected.items()
