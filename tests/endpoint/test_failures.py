"""An endpoint that is busy, starting, broken or nosy. No model is needed for these."""

import itertools
import socket
import ssl
import threading
import time
from email.utils import formatdate
from pathlib import Path

import pytest
import trustme

from mistral_serve import InvalidRequest, Settings
from mistral_serve.endpoint import Address, connection
from tests.batch.files import column, journaled_rows, write_prompts
from tests.endpoint.standins import HANG_UP, KEY, answering, completion, question

PROMPTS = ["one", "two", "three"]


@pytest.fixture
def job(cli, tmp_path):
    write_prompts(tmp_path / "in.jsonl", PROMPTS)
    return lambda server, *flags, **options: cli(
        "batch", "in.jsonl", "out.jsonl", "--endpoint", server.url, *flags, **options
    )


def at_two(answer):
    """A server that is sound but for the second row."""
    return answering(lambda request: (question(request) == "two" and answer(request)) or completion(request))


def tries_of_two(server):
    return [request.at for request in server.requests if question(request) == "two"]


@pytest.mark.parametrize("failure", [HANG_UP, *((status, {}) for status in (429, 504))])
@pytest.mark.parametrize("start", [0, 5], ids=["a cold start", "a restart"])
def test_an_outage_is_waited_out(job, failure, start):
    count = itertools.count()

    def answer(request):
        return failure if start <= next(count) < start + 3 * connection.TRIES else completion(request)

    with answering(answer) as server:
        assert job(server)[0] == 0
    assert column(Path("out.jsonl")) == ["ONE", "TWO", "THREE"]
    assert next(count) > start + 3 * connection.TRIES


@pytest.mark.parametrize("status", [503, 502])
def test_retry_after_is_heeded(job, status):
    refusals = [(status, {}, {"Retry-After": "0.3"})]
    with at_two(lambda _: refusals and refusals.pop()) as server:
        assert job(server)[0] == 0
    first, second = tries_of_two(server)
    assert second - first >= 0.3


@pytest.mark.parametrize("spell", [str, lambda seconds: formatdate(time.time() + seconds, usegmt=True)])
def test_a_pause_past_the_users_patience_stops_the_job_at_once(job, spell):
    with at_two(lambda _: (429, {}, {"Retry-After": spell(7250)})) as server:
        status, _, err = job(server)
    assert (status, len(tries_of_two(server)), "asks for a pause of 7,2" in err) == (1, 1, True)


@pytest.mark.parametrize("failure", [HANG_UP, (500, {}), (504, {}), (503, {"error": {"code": "engine_error"}})])
def test_a_request_that_is_always_lost_fails_only_its_row(job, failure):
    with at_two(lambda _: failure) as server:
        assert job(server)[0] == 1
    assert column(Path("out.jsonl")) == ["ONE", None, "THREE"]
    assert len(tries_of_two(server)) == connection.TRIES


@pytest.mark.parametrize("failure", [HANG_UP, (500, {}), (503, {}), (404, {}), (401, {}), (200, b"<html>")])
def test_an_endpoint_that_stays_down_stops_the_job_and_it_carries_on_later(job, failure):
    with at_two(lambda _: setattr(server, "answer", lambda _: failure) or failure) as server:
        status, _, err = job(server, "--wait", 0.1, "--concurrency", 1)
        assert (status, "error: " in err, Path("out.jsonl").exists()) == (1, True, False)
        assert journaled_rows(Path("out.jsonl")) == [1]
        server.answer = completion
        assert "2 answered, 1 kept" in job(server)[2]


def test_where_nothing_listens_the_command_soon_says_so(cli, monkeypatch):
    monkeypatch.setattr(connection, "FIRST_CONTACT_SECONDS", 0.05)
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        status, _, err = cli("ask", "Hi", "--endpoint", f"http://127.0.0.1:{held.getsockname()[1]}/v1")
    assert (status, "could not be reached" in err, err.endswith("check the URL\n")) == (1, True, True)


def test_rows_go_out_together(job):
    together = threading.Barrier(len(PROMPTS), timeout=20)

    def answer(request):
        if question(request) in PROMPTS:
            together.wait()
        return completion(request)

    with answering(answer) as server:
        status, _, err = job(server)
    assert (status, "| 3/3 [" in err) == (0, True)


def test_large_requests_take_turns_to_go_up_but_not_to_be_answered(job, tmp_path):
    write_prompts(tmp_path / "in.jsonl", ["a" * 2 * connection.LARGE_BYTES] * (rows := connection.UPLOADS + 2))
    together = threading.Barrier(rows, timeout=20)

    def answer(request):
        if request.size > connection.LARGE_BYTES:
            together.wait()
        return completion(request)

    with answering(answer) as server:
        assert job(server)[0] == 0


def test_a_stream_that_breaks_off_is_an_error_and_is_not_shown_twice(cli):
    stream = 200, b'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n', {"Content-Type": "text/event-stream"}
    with at_two(lambda _: stream) as server:
        assert cli("ask", "two", "--endpoint", server.url) == (
            1,
            "Half\n",
            "error: the endpoint broke the answer off\n",
        )


def test_a_chat_outlives_an_outage(cli):
    with at_two(lambda _: (503, {})) as server:
        status, out, err = cli("chat", "--endpoint", server.url, "--wait", 0, stdin="two\nthree\n")
    assert (status, out, "HTTP 503" in err) == (0, "THREE\n", True)


@pytest.mark.parametrize(
    ("status", "kind"), [(400, "text/plain"), *((status, "application/json") for status in (200, 401, 403, 429, 500))]
)
def test_an_error_that_repeats_the_key_is_shown_and_stored_without_it(job, tmp_path, caplog, status, kind):
    def answer(request):
        said = f"bad header {request.headers['Authorization']}"
        as_json = {"error": {"message": said, "param": said, "code": said}}
        return status, as_json if kind == "application/json" else said.encode(), {"Content-Type": kind}

    caplog.set_level("DEBUG")
    with at_two(answer) as server:
        done, out, err = job(server, "--wait", 0.02)

    assert (done, server.requests[-1].headers["Authorization"]) == (1, f"Bearer {KEY}")
    assert KEY not in out + err + caplog.text + "".join(path.read_text() for path in tmp_path.iterdir())


@pytest.mark.parametrize("status", [302, 307])
def test_a_redirect_is_not_followed(job, status):
    with answering(completion) as other, at_two(lambda _: (status, {}, {"Location": f"{other.url}?k=1"})) as server:
        err = job(server)[2]
    assert (other.requests, f"it redirects to {other.url}, " in err) == ([], True)


def test_plain_http_never_goes_through_a_proxy(job, monkeypatch):
    with answering(completion) as proxy, answering(completion) as server:
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.url.removesuffix("/v1"))
        assert (job(server)[0], proxy.requests) == (0, [])


def test_https_needs_a_certificate_that_is_trusted(job, monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    with answering(completion, tls=tls) as server:
        assert ("no https that can be trusted" in job(server)[2], server.requests) == (True, [])
        authority.cert_pem.write_to_path(tmp_path / "authority.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        assert job(server)[0] == 0


def address(url, key=KEY, allow_http=False):
    """Parsing connects to nothing."""
    return Address.parse(url, Settings(api_key=key), None, 0, allow_http)


@pytest.mark.parametrize(
    "typed", ["http://localhost:80", " HTTP://LocalHost/v1/ ", "http://localhost/v1/chat/completions#top"]
)
def test_a_url_may_be_typed_in_several_ways(typed):
    assert address(typed).url == "http://localhost/v1"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"https://gpu.invalid/v1?key={KEY}", "proxies log URLs"),
        ("https://me:secret@gpu.invalid/v1", "proxies log URLs"),
        (f"https://gpu.invalid/{KEY}/v1", "proxies log URLs"),
        ("http://gpu.invalid/v1", "over plain http"),
        ("http://127.0.0.1.gpu.invalid/v1", "over plain http"),
        ("gpu.invalid:8000/v1", "it must be a URL"),
        ("", "it must be a URL"),
    ],
)
def test_a_url_that_would_give_a_secret_away_is_refused_unrepeated(url, cause):
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        address(url)
    assert KEY not in str(refusal.value)
    assert "secret" not in str(refusal.value)


def test_plain_http_to_another_machine_is_for_no_key_or_for_those_who_ask():
    assert address("http://gpu.invalid/v1", key=None).key == ""
    assert address("http://gpu.invalid/v1", key=f"{KEY}\n", allow_http=True).key == KEY


@pytest.mark.parametrize(
    ("flags", "key", "error"),
    [
        (["--ray"], KEY, "--ray: "),
        (["--quantization", "none"], KEY, "--quantization: the endpoint has its own"),
        (["--concurrency", 0], KEY, "--concurrency: "),
        (["--wait", "nan"], KEY, "--wait: "),
        ([], "two\nlines", "MISTRAL_SERVE_API_KEY has a line break"),
    ],
)
def test_a_mistake_is_found_before_anything_is_sent(job, flags, key, error):
    with answering(completion) as server:
        assert job(server, *flags, key=key)[2].startswith(f"error: {error}")
    assert server.requests == []
