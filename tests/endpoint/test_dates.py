"""Someone else's server is asked for dates as free strings, and in ISO's form if converting would take a guess."""

import json
from pathlib import Path

import pytest

from tests.batch.files import read_jsonl, write_prompts
from tests.endpoint.standins import answering, completion

DATES = {"type": "array", "items": {"type": "string", "format": "date"}}


def copying(copied, held):
    def answer(request):
        is_held = "format" in str(request.body.get("response_format"))
        return completion(request, json.dumps(held if is_held else copied))

    return answering(answer)


@pytest.mark.parametrize("dialect", [{}, {"$schema": "http://json-schema.org/draft-04/schema#"}])
@pytest.mark.parametrize(
    ("prompt", "copied", "held", "given"),
    [
        ("Read", ["4. März 2027", "Thursday, March 4th, 2027"], None, ["2027-03-04"] * 2),
        ("Read", ["04/03/2027", "25/03/2027"], None, ["2027-03-04", "2027-03-25"]),
        ("Of 04/03/2027, due 03/25/2027", ["04/03/2027"], None, ["2027-04-03"]),
        ("Read", ["221,27"], ["2027-03-04"], ["2027-03-04"]),
        ("Read", ["04/03/2027"], ["2027-04-03"], ["2027-04-03"]),
        ("Read", ["04/03/2027"], ["4000-04-03"], "04/03/2027 is 2027-03-04 or 2027-04-03"),
    ],
)
def test_a_row_gets_its_dates_or_names_the_ambiguous_one(cli, dialect, prompt, copied, held, given):
    Path("schema.json").write_text(json.dumps(DATES | dialect))
    write_prompts(Path("in.jsonl"), [prompt])
    with copying(copied, held) as server:
        cli("batch", "in.jsonl", "out.jsonl", "--json-schema", "schema.json", "--endpoint", server.url)

    [row] = read_jsonl(Path("out.jsonl"))
    assert given in row["error"] if isinstance(given, str) else json.loads(row["generated_text"]) == given
    assert sum("response_format" in request.body for request in server.requests) == (2 if held else 1)


def test_ask_shows_only_the_answer_that_holds(cli):
    Path("schema.json").write_text(json.dumps(DATES))
    with copying(["04/03/2027"], ["2027-04-03"]) as server:
        status, out, _ = cli("ask", "Read", "--json-schema", "schema.json", "--endpoint", server.url)
    assert (status, json.loads(out)) == (0, ["2027-04-03"])
