"""Values are found by what they mean, and one that the text does not hold is marked."""

import datetime
import io
import json
import random
import re

import docx
import pytest
from babel.dates import format_date
from babel.numbers import format_currency

from mistral_serve import InvalidRequest, Settings
from mistral_serve.batch import Job, run, sources
from mistral_serve.batch.page_search import find_sources
from mistral_serve.batch.writers.columns import NOT_FOUND
from testbed import documents, pictures
from tests.batch.clerk import BILL, GREEN, YELLOW, Dictated, editing, fill_of, rows_of
from tests.batch.files import an_object, column, read_xlsx, write_jsonl
from tests.documents.files import mail, message, paragraph, saved, word, workbook
from tests.documents.host import hosting


def source_of(value, text, schema=None):
    return find_sources({"x": value}, an_object(x=schema or {}), {"page 1": text}).get(("x",))


@pytest.mark.parametrize(
    ("value", "lines"),
    [
        (3371.93, ["3.371,93 EUR", "3 371,93", "3\u202f371,93 €", "$3,371.93.", "CHF 3’371.93", "3371,93", "٣٬٣٧١٫٩٣"]),
        (3371.93, ["EUR3371.930", "Total - 3371.93", "Tea,2,3371.93", "(3,371.93)", "2 x 3371.93²"]),
        ("3371.93", ["Summe: 3.371,93"]),
        ("€ 3.371,93", ["3.371,93 €"]),
        (1234567.5, ["₹12,34,567.50"]),
        (1234, ["1.234 EUR", "1,234", "1.234,-", "Order PO-1234"]),
        (-12.5, ["-12.50", "−12,50 €", "-$12.50", "€-12,50", "EUR -12,50", "12,50-", "(12.50)", "12.50 CR"]),
        (0.19, ["MwSt. 19 %"]),
        (150, ["Widget 2 150.00"]),
        ("2027-03-04", ["4. März 2027", "04/03/27", "3/4/2027", "04.03.2027", "March 4th, 2027", "4 mars 2027"]),
        ("2027-03-04", ["4 de marzo de 2027", "04-MAR-27", "2027年3月4日", "4 марта 2027 г.", "2027. március 4."]),
        ("2027-03-04", ["Mar. 4, 2027", "le 4 MARS 2027.", "2027-03-04T10:00", "1.3.2027 - 4.3.2027", "4. 3. 2027"]),
        ("2027-03-04T09:30:00Z", ["04.03.2027 09:30"]),
        ("INV-1042", ["No.inv‑1042, paid", "番号INV-1042です"]),
        ("DE89370400440532013000", ["IBAN DE89 3704 0044 0532 0130 00"]),
        ("007", ["Agent 007"]),
        ("Müller GmbH", ["MU\u0308LLER  GMBH"]),
    ],
)
def test_a_value_is_found_however_it_is_printed(value, lines):
    found = [source_of(value, f"Invoice\n{line}\nThanks") for line in lines]
    assert found == [f"page 1: {line}".replace("U\u0308", "Ü") for line in lines]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("3.371,93 EUR", [3.37193, 3.371, 337193, 371.93, 93, 3371, 3371.9, -3371.93, "3.37193", "371,93"]),
        ("3 371,93", [371.93, 3, 337193, "371,93", "371"]),
        ("1.234 EUR and 12,50 EUR", [1.234]),
        ("1,234 and 12.50", [1.234]),
        ("-120.00", [120]),
        ("10-20", [-20]),
        ("$480²", [4802]),
        ("04/03/27, due 25/03/27", ["2027-04-03", "2004-03-27", 25, 3]),
        ("04.03.2027", ["2027-04-03", 4.03]),
        ("14. März 2027", ["2027-03-04", "2027-05-14"]),
        ("INV-1042 F27/5969 007", ["INV-104", "NV-1042", "5969", "F27", "07", "ann@host.test"]),
    ],
)
def test_a_number_date_or_identifier_that_is_not_there_is_said_to_be_missing(text, values):
    assert {value: source_of(value, text) for value in values} == dict.fromkeys(values, NOT_FOUND)


def test_amounts_and_dates_of_many_countries_are_found_and_their_neighbours_are_not():
    draw = random.Random(0)
    locales = "en_US en_IN de_DE de_CH fr_FR es_ES it_IT nl_NL pt_BR pl_PL cs_CZ sv_SE fi_FI tr_TR ru_RU ja_JP"
    for locale in locales.split():
        for style in ("short", "medium", "long"):
            cents, day = draw.randrange(10**9), datetime.date(2027, draw.randint(1, 12), draw.randint(1, 27))
            text = f"{format_currency(cents / 100, 'EUR', locale=locale)}\n{format_date(day, style, locale)}"
            values = [cents / 100, str(day), (cents + 1) / 100, str(day.replace(day=28))]
            assert [source_of(value, text) != NOT_FOUND for value in values] == [True, True, False, False], text


def test_what_need_not_stand_in_the_text_is_not_marked():
    assert [source_of(value, "Hello") for value in ("A summary of 2 lines", "12 Main Street", True, None)] == [None] * 4
    assert source_of(3, "Hello", {"enum": [1, 2, 3]}) is None
    assert find_sources({"x": 5}, {}, {"page 1": "Hello", "page 2": " "})["x",] == "not found, but page 2 has no text"


def test_of_several_lines_the_one_with_the_fields_name_or_the_items_other_values_is_given():
    answer = {"total": 2, "lines": [{"name": "Jam", "price": 2}, {"name": "Tea", "price": 2}]}
    found = find_sources(answer, BILL, {"page 1": "Tea\t2.00\nJam\t2.00", "page 2": "Subtotal 2\nTOTAL 2"})
    lines = [found[path] for path in [("total",), ("lines", 0, "price"), ("lines", 1, "price")]]
    assert lines == ["page 2: TOTAL 2", "page 1: Jam 2.00", "page 1: Tea 2.00"]


def test_sources_are_added_to_a_finished_job_and_mark_what_confidence_misses(tmp_path, monkeypatch):
    (inbox := tmp_path / "inbox").mkdir()
    (inbox / "a.pdf").write_bytes(documents.text_pdf("Nr. R-17 vom 4. März 2027", "Tee 1,50 Summe 3.371,93 EUR"))
    pictures.noise(30, 30).save(inbox / "b.png")
    lines = [{"name": "Tee", "price": 1.5}, {"name": "Tee", "price": 15}]
    answer = {"number": "R-17", "date": "2027-03-04", "total": 3.37193, "paid": True, "lines": lines}

    def job(**arguments):
        options = {"json_schema": BILL, "confidence": True}
        summary = run(
            Job(inbox, tmp_path / "out.xlsx", "Read", options=options, **arguments),
            Settings(),
            Dictated(lambda _: answer, 0.99),
        )
        return summary, read_xlsx(tmp_path / "out.xlsx")

    job()
    summary, sheets = job(sources=True)

    pdf, scan = sheets["results"]
    assert (summary.asked, summary.not_found) == (0, 1)
    assert list(pdf)[5:8] == ["number", "number_confidence", "number_source"]
    assert pdf["date_source"].value == pdf["number_source"].value == "page 1: Nr. R-17 vom 4. März 2027"
    assert [name for name, cell in pdf.items() if fill_of(cell)] == ["total", "total_source", "lines", "lines_source"]
    assert (scan["total_source"].value, any(map(fill_of, scan.values()))) == ("the page has no text", False)
    assert [fill_of(row["price"]) for row in sheets["lines"]] == [None, YELLOW, None, None]
    assert sheets["lines"][0]["price_source"].value == "page 2: Tee 1,50 Summe 3.371,93 EUR"

    with editing(tmp_path / "out.xlsx") as table:
        table.set("a.pdf", "total", 3371.93)
    with monkeypatch.context() as patch:
        patch.setattr(sources, "read_documents", lambda *_: pytest.fail("a document was read again"))
        pdf = job(sources=True)[1]["results"][0]
    assert (fill_of(pdf["total"]), fill_of(pdf["total_source"]), pdf["total_source"].value) == (
        GREEN,
        None,
        "corrected",
    )
    (tmp_path / "out.xlsx").unlink()
    first, second, _ = job(sources=True, per_page=True)[1]["results"]
    assert [row["date_source"].value[:6] for row in (first, second)] == ["page 1", NOT_FOUND[:6]]


def test_a_source_names_the_attachment_or_sheet_and_a_pictures_mark_is_no_text(tmp_path):
    pictures.noise(30, 30).save(picture := io.BytesIO(), "PNG")
    (scan := docx.Document()).add_picture(picture)
    (twice := message("Both.", x_txt=b"Copies: 1")).add_attachment("None", filename="x.txt")
    files = {
        "a.eml": mail("See the bill.", bill_pdf=documents.text_pdf("Dear Ann", "Copies: 1")),
        "b.eml": twice.as_bytes(),
        "c.docx": word(paragraph("Copies: 1")),
        "d.docx": saved(scan),
        "e.docx": word(paragraph("Copies: 2"), document=scan),
        "f.xlsx": workbook(lambda _, sheet: sheet.write_row(0, 0, ["Copies:", 1])),
    }
    (inbox := tmp_path / "inbox").mkdir()
    for name, data in files.items():
        (inbox / name).write_bytes(data)
    job = Job(inbox, tmp_path / "out.csv", "Read", options={"json_schema": an_object(copies={})}, sources=True)

    run(job, Settings(), Dictated(lambda _: {"copies": 1}))

    assert [row["copies_source"] for row in rows_of(job.output)] == [
        'attachment "bill.pdf", page 2: Copies: 1',
        'attachment "x.txt": Copies: 1',
        "text of the file: Copies: 1",
        "the page has no text",
        NOT_FOUND,
        'sheet "May": Copies: 1',
    ]


def test_a_tables_own_text_is_a_source_and_the_prompts_example_is_not(tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"id": 12.5, "mail": "Hi,\nwe owe you 7,50 €."}])
    options = {"json_schema": an_object(owed={}, copied={})}
    job = Job(tmp_path / "in.jsonl", tmp_path / "out.csv", "Such as 12.5: {mail}", options=options, sources=True)
    run(job, Settings(), Dictated(lambda _: json.dumps({"owed": 7.5, "copied": 12.5})))
    [row] = rows_of(job.output)
    assert (row["owed_source"], row["copied_source"]) == ("mail: we owe you 7,50 €.", NOT_FOUND)


@pytest.mark.parametrize(
    ("headers", "has_digest", "later", "source"),
    [
        ({}, True, b"Copies: 1", "text of the file: Copies: 1"),
        ({}, True, b"Copies: 2", None),
        ({"ETag": "a"}, True, b"Copies: 2", None),
        ({"ETag": "a"}, False, b"Copies: 1", "text of the file: Copies: 1"),
        ({}, False, b"Copies: 2", None),
    ],
)
def test_a_link_is_searched_only_if_it_gives_what_was_answered(batch, tmp_path, headers, has_digest, later, source):
    options = {"json_schema": an_object(copies={"type": "integer", "minimum": 1, "maximum": 1}), "max_tokens": 30}
    with hosting() as host:
        write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Read", "image": host.serve("/a.txt", b"Copies: 1", **headers)}])
        batch("in.jsonl", **options)
        if not has_digest:
            journal = tmp_path / "out.jsonl.journal"
            journal.write_text(re.sub(r'(, ?)?"sha256": ?"\w+"', "", journal.read_text()))
        host.serve("/a.txt", later, **headers)

        assert batch("in.jsonl", sources=True, **options).reused == 1

    assert column(tmp_path / "out.jsonl", "copies_source") == [source]


def test_sources_need_a_schema(tmp_path):
    with pytest.raises(InvalidRequest, match=r"--sources: .* needs --json-schema"):
        run(Job(tmp_path, tmp_path / "out.csv", "Read", sources=True), Settings(), Dictated(None))
