"""A format that the server has never heard of gets its routes, its spec, its key, its errors and its events."""

import json

import pytest
from pydantic import BaseModel

from mistral_serve import ChatRequest
from mistral_serve.generation import Generation
from mistral_serve.protocols.base import WireFormat
from mistral_serve.protocols.formats import FORMATS
from mistral_serve.schemas import validate
from tests.http.helpers import HELLO, SHORT, served, user

KEY = {"X-Api-Key": "sesame"}
ASK = {"say": HELLO[0]["content"]}


class Message(BaseModel):  # a name that the spec has already
    say: str
    live: bool = False


class Toy(WireFormat):
    """A toy."""

    routes = {"/toy/{name}": "toy"}  # noqa: RUF012
    takes, gives, refuses, may_stream, ends_with_done = Message, dict, dict, True, False

    def parse(self, body):
        given = validate(Message, body)
        self.stream = given.live
        return [ChatRequest.parse(SHORT | {"messages": user(given.say)})]

    def rename_error(self, error, index=0):
        return error.at("say")

    def whole(self, replies):
        return {"said": replies[0][0].text}

    def of_delta(self, delta, choice):
        return [{"type": "token", "id": delta.token_id}]

    @staticmethod
    def error(refusal):
        return {"type": "error", "field": refusal.param}


@pytest.fixture(scope="module")
def http(miniature_llm):
    FORMATS.append(Toy)
    try:
        with served(miniature_llm, api_key="sesame") as http:
            yield http
    finally:
        FORMATS.remove(Toy)


def test_it_answers_whole_and_in_named_events(http, miniature_llm):
    reply = miniature_llm.chat(**SHORT)

    whole, stream = (http.post("/toy/a", json=ASK | {"live": live}, headers=KEY) for live in (False, True))

    assert whole.json() == {"said": reply.text}
    assert stream.text == "".join(f'event: token\ndata: {{"type":"token","id":{id}}}\n\n' for id in reply.token_ids)


def test_it_needs_the_key_and_refusals_have_its_shape(http):
    wrong_key = http.post("/toy/a", json=ASK, headers={"X-Api-Key": "wrong"})
    too_long = http.post("/toy/a", json={"say": "word " * 9000}, headers=KEY)

    assert (wrong_key.status_code, wrong_key.json()) == (401, {"type": "error", "field": None})
    assert (too_long.status_code, too_long.json()) == (400, {"type": "error", "field": "say"})


def test_every_kind_of_failure_has_its_shape(http, miniature_llm, monkeypatch):
    with served(miniature_llm, max_body_bytes=100, max_in_flight=1) as small:
        responses = [small.post("/toy/a", content=body) for body in ("{", " " * 101)]
        responses.append(small.post("/toy/a", json=ASK, headers={"Origin": "https://other.example.com"}))
        with small.llm.reserve():
            responses.append(small.post("/toy/a", json=ASK))
    monkeypatch.setattr(Generation, "result", lambda _: 1 / 0)
    whole, stream = (http.post("/toy/a", json=ASK | {"live": live}, headers=KEY) for live in (False, True))

    shapes = {response.status_code: response.json().keys() for response in [*responses, whole]}
    assert shapes == {status: {"type", "field"} for status in (400, 413, 403, 429, 500)}
    assert json.loads(stream.text.rpartition("event: error\ndata: ")[2]) == {"type": "error", "field": None}


def test_the_spec_describes_it(http):
    spec = http.get("/openapi.json").json()
    operation = spec["paths"]["/toy/{name}"]["post"]
    body = operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]

    assert (operation["operationId"], operation["description"]) == ("toy", "A toy.")
    assert operation["security"] == [{"key": []}, {"x-api-key": []}]
    assert spec["components"]["schemas"][body]["properties"].keys() == {"say", "live"}
