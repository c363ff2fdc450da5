"""Pictures, schemas and long requests: one caller's work is bounded, waits its turn, and ends when the caller leaves.

Nothing is timed. The work is held at a gate and counted.
"""

import contextlib
import gc
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image, ImageFile

from mistral_serve import ChatRequest, InvalidRequest
from mistral_serve.chat import Codec
from mistral_serve.engine.constraints import Grammars
from mistral_serve.runtime.workers import Workers
from mistral_serve.schemas import Message
from testbed import pictures
from tests.http.helpers import (
    CHAT,
    HELLO,
    INFER,
    INVOCATIONS,
    PATIENCE,
    SHORT,
    inputs,
    refusal,
    schema_format,
    send_raw,
    served,
    user,
    wait_until,
)
from tests.support.sharing import variant

PAGE = (1100, 1000)  # past a megapixel, as a scan is


class Gate:
    """Holds some calls of a function until it is opened, and counts them."""

    def __init__(self, monkeypatch, owner, name, applies):
        self.calls, self.gave_way, self._opened = [], False, threading.Event()
        function = getattr(owner, name)

        def held(*arguments, **options):
            if applies(*arguments):
                self.calls.append(name)
                if not self._opened.wait(PATIENCE):  # noted, since the server would swallow an exception
                    self.gave_way = True
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, held)

    def open(self):
        self._opened.set()


@pytest.fixture
def gate(monkeypatch):
    gates = []

    def make(owner, name, applies=lambda *_: True):
        gates.append(Gate(monkeypatch, owner, name, applies))
        return gates[-1]

    yield make
    for each in gates:
        each.open()
    assert not any(each.gave_way for each in gates), "the test went on only because a gate gave way"


@pytest.fixture
def queued(monkeypatch):
    """The name of each job that is given to any workers."""
    names, submit = [], Workers.submit

    def noting(workers, size, function, *arguments):
        future = submit(workers, size, function, *arguments)
        names.append(function.__name__)
        return future

    monkeypatch.setattr(Workers, "submit", noting)
    return names


def scans(caller, count=4):
    return user(*(pictures.image_part(Image.new("L", PAGE, caller * count + page)) for page in range(count)))


def statuses(connections):
    with contextlib.ExitStack() as stack:
        return {int(stack.enter_context(connection).recv(12)[9:]) for connection in connections}


def test_waiting_requests_hold_no_pixels_and_each_file_is_proved_once(miniature_llm, monkeypatch):
    llm, waiting, decoded, load = variant(miniature_llm), [], [], ImageFile.ImageFile.load

    def noting(image):
        if image.tile:
            decoded.append(weakref.ref(image))
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", noting)
    llm._engine.add = waiting.append  # as if the engine were busy with others
    for caller in range(4):
        llm.stream(scans(caller, 2) * 2)
    gc.collect()

    assert [image() for image in decoded] == [None] * 8
    first, again = (waiting[0].prompt.images[0].load_pixels() for _ in range(2))
    assert len(decoded) == 10
    assert (first == again).all()
    kept = weakref.ref(first)
    del first
    assert kept() is None


def test_scans_wait_without_threads_delay_nobody_and_are_dropped_on_a_hang_up(miniature_llm, gate, queued):
    decoding = gate(ImageFile.ImageFile, "load", lambda image: image.tile and image.size == PAGE)
    small = SHORT | {"messages": user(pictures.image_part(pictures.noise(30, 30)))}
    with served(miniature_llm, max_in_flight=40) as http:
        threads = threading.active_count()
        callers = [send_raw(http, CHAT, SHORT | {"messages": scans(caller, 2)}) for caller in range(32)]
        wait_until(lambda: queued.count("_try_decoding") == 32 and len(decoding.calls) == 2)

        assert threading.active_count() < threads + 16
        assert [http.post(CHAT, json=body).status_code for body in (SHORT, small)] == [200, 200]

        for connection in callers:
            connection.close()
        wait_until(lambda: http.llm.free_places == 40)
        decoding.open()
        # It queues behind whatever is left of theirs, and is refused, so that the engine decodes nothing.
        cut_off = {"type": "image_url", "image_url": pictures.data_url(Image.new("L", PAGE))[:422]}
        assert "cut off" in refusal(http.post(CHAT, json=SHORT | {"messages": user(cut_off)}))["message"]
    assert len(decoding.calls) == 2 + 1


def test_requests_take_turns_with_their_pictures(miniature_llm, gate, queued):
    decoding = gate(ImageFile.ImageFile, "load", lambda image: image.tile)
    llm = variant(miniature_llm)
    llm._engine.add = lambda sequence: None
    with ThreadPoolExecutor(1) as pool:
        many = pool.submit(llm.stream, scans(0, 4))
        wait_until(lambda: decoding.calls)
        assert queued.count("_try_decoding") == 1  # so the next caller's first picture comes before its second
        decoding.open()
        many.result()
    assert queued.count("_try_decoding") == 4


def asking_for(name, fields=200):
    properties = {f"{name}_{index}": {"type": "string", "description": "A field of a form."} for index in range(fields)}
    return SHORT | {"max_tokens": 1, "response_format": schema_format({"type": "object", "properties": properties})}


def test_callers_with_the_same_new_schema_share_one_compile_even_if_the_first_leaves(miniature_llm, gate, queued):
    trials, compiles = gate(subprocess, "run"), gate(Grammars, "compile")
    compiles.open()
    with served(miniature_llm, max_in_flight=32) as http:
        with send_raw(http, CHAT, asking_for("shared")):
            wait_until(lambda: trials.calls)
            callers = [send_raw(http, CHAT, asking_for("shared")) for _ in range(31)]
            wait_until(lambda: queued.count("_encode") == 32)
        wait_until(lambda: http.llm.free_places == 1)
        trials.open()

        assert statuses(callers) == {200}
        assert http.post(CHAT, json=asking_for("shared")).status_code == 200
    assert (len(trials.calls), len(compiles.calls)) == (1, 1)


def test_large_schemas_compile_a_few_at_once_delay_no_small_one_and_are_dropped_on_a_hang_up(
    miniature_llm, gate, queued
):
    trials = gate(subprocess, "run")
    with served(miniature_llm, max_compiles=1, max_in_flight=8) as http:
        callers = [send_raw(http, CHAT, asking_for(f"own{caller}")) for caller in range(6)]
        wait_until(lambda: queued.count("_compile") == 6 and trials.calls)

        assert http.post(CHAT, json=asking_for("small", fields=2)).status_code == 200

        for connection in callers:
            connection.close()
        wait_until(lambda: http.llm.free_places == 8)
        trials.open()
        assert http.post(CHAT, json=asking_for("last")).status_code == 200
    assert len(trials.calls) == 1 + 1


def test_a_schema_that_was_refused_is_not_tried_again(miniature_llm, queued):
    llm = variant(miniature_llm)
    for _ in range(2):
        with pytest.raises(InvalidRequest, match="uniqueItems"):
            llm.chat(HELLO, json_schema={"uniqueItems": True})
    assert queued.count("_compile") == 1


@pytest.mark.parametrize(
    "long",
    [{"messages": user("word " * 8000)}, {"tools": [{"name": "f", "parameters": {"enum": [0] * 1000}}]}],
    ids=["text", "tools"],
)
def test_long_requests_that_wait_to_be_encoded_delay_no_short_one(miniature_llm, gate, long):
    encoding = gate(Codec, "encode", lambda codec, request, *_: request.max_tokens == 1)
    with served(miniature_llm, max_in_flight=9) as http, contextlib.ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(send_raw(http, CHAT, SHORT | long | {"max_tokens": 1}))
        wait_until(lambda: http.llm.free_places == 1 and len(encoding.calls) == 2)

        assert http.post(CHAT, json=SHORT).status_code == 200


WORD = {"role": "user", "content": "word"}
WITH_PARTS = {
    "messages": lambda count: {"messages": [WORD] * count},
    "empty messages": lambda count: {"messages": [{"role": "user"}] * count},
    "parts": lambda count: {"messages": [WORD | {"content": ["word"] * count}]},
    "calls": lambda count: {"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}] * count}]},
    "tools": lambda count: {"messages": [WORD], "tools": [{"name": f"f{n}"} for n in range(count - 1)]},
}


@pytest.mark.parametrize("kind", WITH_PARTS)
def test_the_limit_on_parts(miniature_llm, kind):
    llm = variant(miniature_llm, max_parts=5)

    assert llm.chat(**WITH_PARTS[kind](5), max_tokens=1, tool_choice="none").token_ids
    with pytest.raises(InvalidRequest, match="max_parts"):
        llm.submit(ChatRequest(**WITH_PARTS[kind](6), max_tokens=1))


def test_200_000_messages_are_refused_before_any_is_validated(http, miniature_llm, monkeypatch):
    monkeypatch.setattr(Message, "_normalize", lambda data: 1 / 0)
    messages = [WORD] * 200_000
    as_text = "[" + ",".join(['{"role": "user"}'] * 20_000) + "]"
    table = {"inputs": [{"messages": messages[:20_000]}]}

    for path, body in ((CHAT, {"messages": messages}), (INVOCATIONS, table), (INFER, inputs(messages=as_text))):
        error = refusal(http.post(path, json=body))
        assert (error["param"].endswith("messages"), "max_parts" in error["message"]) == (True, True)
    with pytest.raises(InvalidRequest, match="max_parts"):
        miniature_llm.chat(messages)
