"""A date that the model copies as it is printed reaches the caller as the schema asks, and is never guessed."""

import datetime
import json
import re

import openai
import pytest
from babel.dates import format_date
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, TypeAdapter

from mistral_serve.batch import Job, run_on
from mistral_serve.chat.dates.forms import with_printed_dates
from mistral_serve.chat.dates.places import Place
from mistral_serve.chat.dates.reader import DateReader
from mistral_serve.errors import InvalidRequest
from testbed.server import serving
from tests.batch.files import an_object, read_jsonl, write_jsonl
from tests.chat.support import accepts, assistant, calls_in, read, reader_of, request, tool, user

DATE, TEXT = {"type": "string", "format": "date"}, {"type": "string"}
DATES = {"type": "array", "items": DATE}
INVOICE = an_object(invoice=TEXT | {"maxLength": 10}, date=DATE)
DAY, TIME = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d:\d\d(\.\d+)?([Zz]|[+-]\d\d:\d\d)"
RFC_3339 = {"date": DAY, "time": TIME, "date-time": f"{DAY}T{TIME}"}
TYPES = {"date": datetime.date, "time": datetime.time, "date-time": datetime.datetime}


def copying(date):
    return f"Invoice: R2618\nDate: {date}\n\nCopy this as JSON."


def test_a_model_that_copies_dates_gets_them_right_in_a_job(demo_llm, tmp_path):
    printed = {"2027-02-16": "16/02/2027", "2027-11-05": "5 Nov 2027", "2024-03-17": "Sunday, March 17, 2024"}
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": copying(date)} for date in printed.values()])
    options = {"json_schema": INVOICE, "temperature": 0, "confidence": True}
    job = Job(tmp_path / "in.jsonl", tmp_path / "out.jsonl", options=options)

    assert [run_on(job, demo_llm).asked for _ in range(2)] == [3, 0]

    assert [(row["date"], row["date_confidence"] > 0) for row in read_jsonl(job.output)] == [(d, True) for d in printed]


def test_a_client_gets_them_streamed_and_whole_in_each_choice_and_by_the_prompts_order(demo_llm):
    schema = {"type": "json_schema", "json_schema": {"name": "invoice", "schema": INVOICE}}
    messages = [{"role": "user", "content": "Today is 25/03/2027.\n" + copying("04/03/2027")}]
    asked = {"model": demo_llm.model_name, "messages": messages, "response_format": schema, "temperature": 0}
    with serving(demo_llm) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        whole = client.chat.completions.create(**asked, n=2, logprobs=True)
        chunks = list(client.chat.completions.create(**asked, stream=True))

    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert json.loads(streamed)["date"] == "2027-03-04"
    assert [choice.message.content for choice in whole.choices] == [streamed] * 2
    assert "04/03/2027" in "".join(each.token for each in whole.choices[0].logprobs.content)


@pytest.mark.parametrize("begun", ['{"invoice": "R2618", "date": "', '{"invoice": "R2618", "date": "16'])
def test_a_begun_reply_goes_on_to_fit_the_schema(demo_llm, begun):
    messages = [user(copying("16/02/2027")), assistant(begun) | {"prefix": True}]
    date = json.loads(begun + demo_llm.chat(messages, json_schema=INVOICE, temperature=0).text)["date"]
    assert date == "2027-02-16" if begun.endswith('"') else datetime.date.fromisoformat(date)


def test_a_reply_cannot_be_begun_with_a_printed_date(default_llm):
    with pytest.raises(InvalidRequest, match="cannot be continued"):
        default_llm.chat([user("Hi"), assistant('["5 Nov 2027",') | {"prefix": True}], json_schema=DATES)


def test_an_ambiguous_date_that_the_model_garbles_is_an_error_unless_it_is_cut_off(default_llm, codecs):
    encode = codecs["miniature"].vocabulary.encode
    bias = {encode(text)[0]: weight for text, weight in {"/": 100, "3": 50, "4": 49, "1": 30, '"': 20}.items()}
    options = {"json_schema": DATE, "logit_bias": bias, "frequency_penalty": 2, "temperature": 0}

    with pytest.raises(InvalidRequest, match=r"json_schema: a date is ambiguous.*: 3/4/43 is 2043-03-04 or 2043-04-03"):
        default_llm.chat([user("Hi")], **options)
    reply = default_llm.chat([user("Hi")], **options, max_tokens=7)
    assert (reply.text, reply.finish_reason, len(reply.token_ids)) == ('"3/4/43', "length", 7)


@pytest.fixture
def given_for(codecs, grammars):
    """What the caller gets if the model writes a value, or None if the grammar does not let it."""
    codec = codecs["demo"]

    def answer(schema, written, prompt="Hello"):
        chat, text = request(user(prompt), json_schema=schema), json.dumps(written, ensure_ascii=False)
        if not accepts(codec, grammars, chat, text):
            return None
        return json.loads("".join(piece.text for piece in read(reader_of(codec, chat), codec.vocabulary.encode(text))))

    return answer


@pytest.mark.parametrize(
    ("written", "prompt", "given"),
    [
        (["2027-03-04", "4. MÄRZ 2027", "March 4th, 2027", "04.03.2027", "04MAR27"], "", ["2027-03-04"] * 5),
        (["14 July 1789", "1.5.49", "1.5.50"], "", ["1789-07-14", "2049-05-01", "1950-05-01"]),
        (["04/03/2027 (2027-04-03)", "27-03-04 (2027-03-04)"], "", ["2027-04-03", "2027-03-04"]),
        (["Friday, November 5, 2027", "Fr. 5.11.27", "ven. 05/11/27 (2027-11-05)"], "", ["2027-11-05"] * 3),
        (["27-03-04 (1927-03-04)", "Sat 27-03-04 (2027-03-04)"], "", ["2027-03-04"] * 2),
        (["04/03/2027 (2027-09-09)", "25/03/2027"], "", ["2027-03-04", "2027-03-25"]),
        (["03/25/2027", "04/03/2027 (2027-03-04)"], "", ["2027-03-25", "2027-04-03"]),
        (["04/03/2027 (2027-04-03)", "04/03/20"], "04/03/20, 04/03/2027, 25/03/2027", ["2027-03-04", "2020-03-04"]),
        (["3/4/2027 (2027-03-04)"], "Ordered 25/01/2027, sent March 4th, 2027", ["2027-03-04"]),
        (["04/03/2027 (2027-04-03)"], "04/03/2027, 25/03/2027 or 03/25/2027", ["2027-04-03"]),
        (["04/03/2027 (2027-04-03)"], "04/03/2027, sort code 20-11-45", ["2027-04-03"]),
        (["04/03/27 (1927-04-03)"], "", None),
        *(([text], "", None) for text in ["04/03/2027", "31/04/2027", "29 Feb 2027", "221,27", ""]),
    ],
)
def test_a_date_gets_its_one_meaning_or_that_of_the_other_dates_or_the_models(given_for, written, prompt, given):
    assert given_for(DATES, written, prompt or "Hello") == given


@pytest.mark.parametrize("locale", ["en_US", "en_GB", "de", "fr", "es", "pt", "nl", "it", "pl", "hu", "ja", "ko"])
def test_dates_are_taken_as_each_country_prints_them(given_for, locale):
    day = datetime.date(2027, 8, 23)
    written = [format_date(day, style, locale).removesuffix(".") for style in ("medium", "long")]
    assert given_for(DATES, written) == [str(day)] * 2


@pytest.mark.parametrize(
    ("kind", "written", "given"),
    [
        ("time", ["2:30 PM", "14:30", "02:30:00 p.m.", "14:30:00Z"], ["14:30:00Z"] * 4),
        ("time", ["12:05 am", "12pm", "9:05:07.25-05:00"], ["00:05:00Z", "12:00:00Z", "09:05:07.25-05:00"]),
        (
            "date-time",
            ["16/02/2027 14:30", "Feb 16, 2027 at 2:30 PM", "2027-02-16 14:30"],
            ["2027-02-16T14:30:00Z"] * 3,
        ),
        (
            "date-time",
            ["2027-02-16T14:30:00+01:00", "Tue, 16 Feb 2027 14:30:00 +0100"],
            ["2027-02-16T14:30:00+01:00"] * 2,
        ),
        ("date-time", ["16.02.27 um 14:30", "16/02/2027 - 14:30"], ["2027-02-16T14:30:00Z"] * 2),
        (
            "date-time",
            ["04/03/27 (2027-01-01) 9:05", "25/03/27 0:00"],
            ["2027-03-04T09:05:00Z", "2027-03-25T00:00:00Z"],
        ),
        *(("time", [text], None) for text in ["13:00 PM", "24:00", "14", "14:30 CET", "14:30-15:00"]),
        *(("date-time", [text], None) for text in ["2027-02-16", "16.02.27", "04/03/2027 9:05", "30/02/2027 9:05"]),
    ],
)
def test_a_time_is_converted_too_alone_or_after_a_date(given_for, kind, written, given):
    assert given_for({"type": "array", "items": TEXT | {"format": kind}}, written) == given


def test_a_model_that_copies_a_date_with_its_time_gets_both_right(demo_llm):
    schema = an_object(invoice=TEXT | {"maxLength": 10}, date=TEXT | {"format": "date-time"})
    reply = demo_llm.chat([user(copying("16/02/2027 2:30 PM"))], json_schema=schema, temperature=0)
    assert json.loads(reply.text)["date"] == "2027-02-16T14:30:00Z"


def strings_taken_as(kind):
    [printed] = with_printed_dates(TEXT | {"format": kind})["$defs"].values()
    return st.tuples(st.just(kind), st.from_regex(printed["pattern"].replace(r"\d", "[0-9]"), fullmatch=True))


@settings(max_examples=60)
@given(st.one_of(map(strings_taken_as, ["date", "time", "date-time"])))
def test_whatever_the_grammar_takes_fits_its_format_or_is_known_to_be_ambiguous(case):
    kind, written = case
    reader = DateReader(Place(kind), {})
    text = reader.push(f'"{written}"')
    if reader.doubts:
        assert re.search(r"\)|\D(19|20)\b|\D(19|20)[Tt]", written)
    else:
        assert re.fullmatch(f'"{RFC_3339[kind]}"', text)
        TypeAdapter(TYPES[kind]).validate_json(text)


class Stay(BaseModel):
    until: datetime.date | None


class Booking(BaseModel):
    note: str
    stays: dict[str, list[Stay]]
    span: tuple[str, datetime.date]


def test_only_dates_are_converted_wherever_they_lie(given_for):
    def booking(date):
        stays = {'Zoë "[': [{"until": None}, {"until": date}], "5 Nov 2027": []}
        return {"note": "5 Nov 2027", "stays": stays, "span": ["5 Nov 2027", date]}

    assert given_for(Booking.model_json_schema(), booking("5 Nov 2027")) == booking("2027-11-05")


@pytest.mark.parametrize(
    ("schema", "given"),
    [
        (DATE | {"nullable": True, "maxLength": 10}, "2027-11-05"),
        ({"oneOf": [DATE, {"type": "null"}]}, "2027-11-05"),
        ({"allOf": [{"$ref": "#/$defs/day"}, {"description": "Due"}], "$defs": {"day": DATE}}, "2027-11-05"),
        ({"anyOf": [DATE, TEXT]}, "5 Nov 2027"),
        (TEXT | {"format": "date-time", "maxLength": 20}, None),
        ({"anyOf": [DATE, {"const": "5 Nov 2027"}]}, "5 Nov 2027"),
        (DATE | {"pattern": "^5"}, None),
        ({"allOf": [DATE, {"pattern": "^5"}]}, None),
        ({"$ref": "#day", "$defs": {"day": DATE | {"$anchor": "day"}}}, None),
    ],
)
def test_a_date_is_converted_only_where_the_result_is_sure_to_fit(given_for, schema, given):
    assert given_for(schema, "5 Nov 2027") == given


def test_only_what_may_be_a_printed_date_is_held_back(codecs):
    reader = reader_of(codecs["demo"], request(json_schema=an_object(a=DATE, b=TEXT, c=DATE)))
    text = '{"a": "2027-03-04", "b": "5 N", "c": "5 Nov 2027"}'
    pieces = read(reader, [codecs["demo"].vocabulary.encode(character)[0] for character in text])
    expected = [*'{"a": "', "2027-0", *'3-04", "b": "5 N", "c": "', '2027-11-05"', "}"]
    assert [piece.text for piece in pieces if piece.text] == expected


@pytest.mark.parametrize("strict", [True, False])
def test_each_calls_arguments_are_converted_by_its_own_tool(codecs, grammars, strict):
    codec = codecs["miniature"]
    schemas = {"book": {"properties": {"day": DATE, "room": TEXT}}, "note": {"properties": {"day": TEXT}}}
    chat = request(tools=[tool(name, schema, strict=strict) for name, schema in schemas.items()])
    calls = json.dumps([{"name": name, "arguments": {"day": "16/02/2027"}} for name in schemas])
    token_ids = [codec.vocabulary.tokens.index(b"[TOOL_CALLS]"), *codec.vocabulary.encode(calls)]

    assert accepts(codec, grammars, chat, *token_ids)
    days = [json.loads(call["arguments"])["day"] for call in calls_in(read(reader_of(codec, chat), token_ids))]
    assert days == ["2027-02-16", "16/02/2027"]


def arguments_given(codec, grammars, chat, arguments):
    call = json.dumps([{"name": chat.tools[0].name, "arguments": arguments}])
    token_ids = [codec.vocabulary.tokens.index(b"[TOOL_CALLS]"), *codec.vocabulary.encode(call)]
    assert accepts(codec, grammars, chat, *token_ids)
    [given] = calls_in(read(reader_of(codec, chat), token_ids))
    return json.loads(given["arguments"])


def test_only_a_strict_tool_fails_on_a_date_that_nothing_settles(codecs, grammars):
    def given(strict):
        chat = request(tools=[tool("book", an_object(day=DATE), strict=strict)])
        return arguments_given(codecs["miniature"], grammars, chat, {"day": "04/03/27 (2027-09-09)"})

    assert given(strict=False) == {"day": "04/03/27"}
    with pytest.raises(InvalidRequest, match="tools: a date is ambiguous"):
        given(strict=True)


@pytest.mark.parametrize(("tools", "dates"), [(1, 60), (15, 2)])
def test_many_dates_in_tools_are_converted_and_keep_their_keys_in_any_order(codecs, grammars, tools, dates):
    days = {f"day{n}": {"anyOf": [DATE, {"type": "null"}], "title": f"Day {n}"} for n in range(dates)}
    chat = request(tools=[tool(f"book{n}", {"properties": days}) for n in range(tools)])
    given = arguments_given(codecs["miniature"], grammars, chat, {"day1": "16/02/2027", "day0": "5 Nov 2027"})
    assert given == {"day1": "2027-02-16", "day0": "2027-11-05"}


def test_a_date_in_another_message_does_not_settle_the_order(codecs):
    chat = request(user("Today is 12/25/2026."), assistant("Yes."), user("Due 04/03/2027"), json_schema=DATE)
    pieces = read(reader_of(codecs["demo"], chat), codecs["demo"].vocabulary.encode('"04/03/2027 (2027-03-04)"'))
    assert "".join(piece.text for piece in pieces) == '"2027-03-04"'


@pytest.mark.parametrize(
    ("schema", "written"),
    [
        ({"anyOf": [an_object(day=DATE), {"type": "object", "additionalProperties": True}]}, {"day": "04/03/2027"}),
        ({"anyOf": [an_object(day=DATE), {"type": "object"}]}, {"day": "5 Nov 2027"}),
        ({"anyOf": [an_object(day=DATE), {}]}, {"day": "5 Nov 2027"}),
        ({"anyOf": [DATES, {"type": "array"}]}, ["5 Nov 2027", "soon"]),
        ({"type": "object", "patternProperties": {"^date_": DATE}}, {"note": "5 Nov 2027"}),
    ],
)
def test_a_string_that_need_not_be_a_date_stays_as_it_is(given_for, schema, written):
    assert given_for(schema, written) == written
