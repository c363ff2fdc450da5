"""Clients that send slowly, or nothing: they keep nobody else out, and do not stay for ever."""

import contextlib
import json
import select

import pytest

from mistral_serve.entrypoints.http.body import Uploads
from mistral_serve.entrypoints.http.keys_file import add_key
from tests.http.helpers import CHAT, ENDLESS, PATIENCE, SHORT, connect, send_raw, served, wait_until

BODY = json.dumps(SHORT).encode()


@pytest.fixture
def uploaded(monkeypatch):
    """The bytes that the server holds of unfinished bodies."""
    rooms, read = set(), Uploads.read
    monkeypatch.setattr(Uploads, "read", lambda room, request: rooms.add(room) or read(room, request))
    return lambda: sum(room.size for room in list(rooms))


def drip_until_closed(connection):
    """Send a byte now and then, and return all that the server says before it closes the connection."""
    answer = b""
    with contextlib.suppress(ConnectionError):
        for _ in range(PATIENCE * 20):
            if not select.select([connection], [], [], 0.05)[0]:
                connection.sendall(b"x")
            elif piece := connection.recv(4096):
                answer += piece
            else:
                break
        else:
            pytest.fail("it was never closed")
    return answer


def test_slow_uploads_hold_no_place_and_may_still_finish(miniature_llm, uploaded):
    with served(miniature_llm, max_in_flight=2) as http, contextlib.ExitStack() as stack:
        slow = [stack.enter_context(send_raw(http, CHAT, BODY[:9], len(BODY))) for _ in range(256)]
        wait_until(lambda: uploaded() == 256 * 9)

        assert http.post(CHAT, json=SHORT | {"n": 2}).status_code == 200

        slow[0].sendall(BODY[9:])
        assert slow[0].recv(12) == b"HTTP/1.1 200"
        stack.close()
        wait_until(lambda: uploaded() == 0)


def test_a_body_that_never_pauses_for_long_still_has_a_deadline(miniature_llm):
    with served(miniature_llm, body_seconds=0.5) as http, send_raw(http, CHAT, b"{", 10**6) as connection:
        answer = drip_until_closed(connection)

    assert answer.startswith(b"HTTP/1.1 408")
    assert b"body_seconds" in answer


def test_a_body_that_stalls_is_refused(miniature_llm):
    with served(miniature_llm, body_stall_seconds=0.2) as http, send_raw(http, CHAT, b"{", 99) as connection:
        answer = connection.makefile("rb").read()

    assert answer.startswith(b"HTTP/1.1 408")
    assert b"body_stall_seconds" in answer


def test_when_uploads_fill_their_room_the_oldest_gives_way_and_a_newcomer_is_served(miniature_llm, uploaded):
    body = BODY.ljust(1000)
    with served(miniature_llm, max_body_bytes=1000, max_upload_bytes=3 * 999) as http, contextlib.ExitStack() as stack:
        stalled = []
        for count in (1, 2, 3):
            stalled.append(stack.enter_context(send_raw(http, CHAT, body[:999], 1000)))
            wait_until(lambda count=count: uploaded() == count * 999)

        assert http.post(CHAT, json=SHORT).status_code == 200

        assert uploaded() == 2 * 999
        assert stalled[0].recv(12) == b"HTTP/1.1 429"
        stalled[1].sendall(body[999:])
        assert stalled[1].recv(12) == b"HTTP/1.1 200"


def test_one_teams_uploads_do_not_push_out_anothers(miniature_llm, uploaded, tmp_path):
    body, file = BODY.ljust(1000), tmp_path / "keys.json"
    modest, greedy = add_key(file, "modest"), add_key(file, "greedy")
    limits = {"max_body_bytes": 1000, "max_upload_bytes": 3 * 999}
    with served(miniature_llm, keys_file=str(file), **limits) as http, contextlib.ExitStack() as stack:
        stalled = []
        for count, key in enumerate((modest, greedy, greedy, greedy), 1):
            stalled.append(stack.enter_context(send_raw(http, CHAT, body[:999], 1000, key)))
            wait_until(lambda count=count: uploaded() == min(count, 3) * 999)

        assert stalled[1].recv(12) == b"HTTP/1.1 429"
        stalled[0].sendall(body[999:])
        assert stalled[0].recv(12) == b"HTTP/1.1 200"


def test_there_is_always_room_for_one_body_of_the_largest_size(miniature_llm):
    with served(miniature_llm, max_upload_bytes=1) as http:
        assert http.post(CHAT, json=SHORT).status_code == 200


def test_a_connection_that_sends_nothing_is_closed(miniature_llm):
    with served(miniature_llm, header_seconds=0.2) as http, connect(http) as connection:
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    ("start", "answer"),
    [
        (b"POST /v1/ch", b""),
        (b"GET /health HTTP/1.1\r\nHost: test\r\nX-Slow: ", b""),
        (b"GET /health HTTP/1.1\r\nHost: test\r\n\r\nGET /", b"HTTP/1.1 200"),
        (b"POST /invocations HTTP/1.1\r\nHost: test\r\nContent-Length: 999999999\r\n\r\n", b"HTTP/1.1 413"),
    ],
    ids=["half a line", "endless headers", "a second request", "a refused body"],
)
def test_dripping_does_not_keep_a_connection_open(miniature_llm, start, answer):
    with served(miniature_llm, header_seconds=0.5) as http, connect(http) as connection:
        connection.sendall(start)
        assert drip_until_closed(connection)[:12] == answer


def test_the_deadline_for_headers_ends_neither_an_upload_nor_an_answer(miniature_llm, uploaded):
    with served(miniature_llm, header_seconds=0.5) as http:
        with send_raw(http, CHAT, BODY[:9], len(BODY)) as upload, send_raw(http, CHAT, ENDLESS):
            wait_until(lambda: uploaded() == 9 and miniature_llm.stats().running)
            with connect(http) as younger:
                assert younger.recv(1) == b""

            upload.sendall(BODY[9:])
            assert upload.recv(12) == b"HTTP/1.1 200"
            assert http.llm.free_places == http.llm.settings.max_in_flight - 1
        wait_until(lambda: not miniature_llm.stats().running)
