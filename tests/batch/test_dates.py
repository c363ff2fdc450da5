"""A date that the model copies as it is printed reaches OUTPUT as the schema asks, and is never guessed."""

import datetime
import json

import pytest
from pydantic import BaseModel

from mistral_serve import Settings
from mistral_serve.batch import Job, run, run_on
from mistral_serve.batch.dates import with_iso_dates
from tests.batch.clerk import Dictated
from tests.batch.files import an_object, column, read_jsonl, write_jsonl

DATE = {"type": "string", "format": "date"}
HELD = "held to the schema"


def test_a_model_that_copies_dates_gets_them_right(demo_llm, tmp_path):
    printed = {"2027-02-16": "16/02/2027", "2027-11-05": "5 Nov 2027", "2024-03-17": "17.03.2024"}
    write_jsonl(tmp_path / "in.jsonl", [{"text": f"Invoice: R2618\nDate: {date}"} for date in printed.values()])
    schema = an_object(invoice={"type": "string", "maxLength": 10}, date=DATE)
    options = {"json_schema": schema, "temperature": 0, "confidence": True}
    job = Job(tmp_path / "in.jsonl", tmp_path / "out.jsonl", "{text}\n\nCopy this as JSON.", options=options)

    assert [run_on(job, demo_llm).asked for _ in range(2)] == [3, 0]

    assert [(row["date"], row["date_confidence"] > 0) for row in read_jsonl(job.output)] == [(d, True) for d in printed]


@pytest.fixture
def outcome(tmp_path):
    """What OUTPUT has if the model answers `copied` wherever the schema that it is given lets it."""

    def run_with(schema, copied):
        write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Read"}])
        job = Job(tmp_path / "in.jsonl", tmp_path / "out.jsonl", options={"json_schema": schema})
        model = Dictated(lambda request: json.dumps(HELD if request.json_schema == schema else copied))
        assert run(job, Settings(), model).asked == 1
        return json.loads(*column(job.output))

    return run_with


THIS_YEAR = datetime.date.today().year


@pytest.mark.parametrize(
    ("copied", "given"),
    [
        (["2027-03-04", "4. März 2027", "Thursday, March 4th, 2027", "04.03.2027"], ["2027-03-04"] * 4),
        (["04/03/2027", "25/03/2027"], ["2027-03-04", "2027-03-25"]),
        (["04/03/2027", "03/25/2027"], ["2027-04-03", "2027-03-25"]),
        (["14 July 1789"], ["1789-07-14"]),
        *(([f"1.5.{year % 100:02}"], [f"{year}-05-01"]) for year in (THIS_YEAR + 5, THIS_YEAR - 70)),
        (["04/04/2027"], ["2027-04-04"]),
        (["2027-02-30"], HELD),
        (["221,27"], HELD),
        ([""], HELD),
    ],
)
def test_a_date_is_converted_if_it_has_one_meaning_and_is_asked_for_again_if_not(outcome, copied, given):
    assert outcome({"type": "array", "items": DATE}, copied) == given


@pytest.mark.parametrize(
    ("copied", "held", "error"),
    [
        (["04/03/2027"], ["2027-04-03"], None),
        (["27-03-04"], ["2027-03-04"], None),
        (["04/03/2027"], ["4000-04-03"], "04/03/2027 is 2027-03-04 or 2027-04-03"),
        (["04/03/2027", "25/03/2027", "03/25/2027"], ["2027-03-25"] * 3, "04/03/2027 is"),
    ],
)
def test_an_ambiguous_date_gets_a_meaning_that_the_model_chose_or_fails_its_row(tmp_path, copied, held, error):
    schema = {"type": "array", "items": DATE}
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Read"}])
    job = Job(tmp_path / "in.jsonl", tmp_path / "out.jsonl", options={"json_schema": schema})
    run(job, Settings(), Dictated(lambda request: held if request.json_schema == schema else copied))
    [row] = read_jsonl(job.output)
    assert error in row["error"] if error else (row["error"], json.loads(row["generated_text"])) == (None, held)


class Stay(BaseModel):
    until: datetime.date | None


class Booking(BaseModel):
    note: str
    stays: dict[str, list[Stay]]


def test_only_dates_are_converted_wherever_they_lie(outcome):
    def booking(until):
        return {"note": "5 Nov 2027", "stays": {"Zoë": [{"until": None}, {"until": until}]}}

    assert outcome(Booking.model_json_schema(), booking("5 Nov 2027")) == booking("2027-11-05")


def test_the_whole_answer_may_be_a_date(outcome):
    assert outcome(DATE | {"nullable": True}, "5 Nov 2027") == "2027-11-05"


@pytest.mark.parametrize(
    "schema",
    [
        an_object(day=DATE | {"pattern": "^19"}),
        an_object(day=DATE, name={"type": "string", "pattern": r"^\p{L}+$"}),
    ],
    ids=["a rule of its own", "a pattern that Python cannot check"],
)
def test_a_schema_that_cannot_be_loosened_is_enforced_as_it_is(outcome, schema):
    assert outcome(schema, {"day": "5 Nov 1927", "name": "Zoë"}) == HELD


def test_a_schema_from_before_json_schema_had_dates_gets_them_too(outcome):
    schema = an_object(day=DATE) | {"$schema": "http://json-schema.org/draft-04/schema#"}
    assert outcome(schema, {"day": "5 Nov 2027"}) == {"day": "2027-11-05"}


def test_text_that_is_a_date_only_in_another_branch_stays_as_it_is(outcome):
    sale, note = (
        an_object(kind={"const": kind}, about=about, day=DATE) for kind, about in enumerate([DATE, {"type": "string"}])
    )
    copied = {"kind": 1, "about": "5 Nov 2027", "day": "5 Nov 2027"}
    assert outcome({"anyOf": [sale, {"not": {}}, note]}, copied) == copied | {"day": "2027-11-05"}


@pytest.mark.parametrize("other", ["19.90", "12345678901234567.89", "1e999", r'"\ud83d\": "'])
def test_all_else_stays_as_the_model_wrote_it(other):
    text = f'{{"other" :{other},"day":"5 Nov 2027"}}'
    assert with_iso_dates(text, an_object(other={}, day=DATE)) == text.replace("5 Nov 2027", "2027-11-05")


def test_an_answer_that_cannot_be_checked_is_asked_for_again(outcome):
    schema = an_object(day=DATE, total={"type": "number", "multipleOf": 0.01})
    assert outcome(schema, {"day": "5 Nov 2027", "total": 10**30}) == HELD
