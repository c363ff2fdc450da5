"""Workbooks as openpyxl reads them, which shares no code with the writer."""

import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl.utils.escape import unescape

from mistral_serve.batch.writers import columns
from mistral_serve.batch.writers import xlsx as xlsx_writer
from testbed import pictures
from tests.batch.files import an_object, read_xlsx, values, write_jsonl, write_prompts


def notes_written(batch, tmp_path, notes):
    """The rows have no prompt, which saves asking the model."""
    write_jsonl(tmp_path / "in.jsonl", [{"=note": note, "prompt": ""} for note in notes])
    batch("in.jsonl", "out.xlsx")
    return read_xlsx(tmp_path / "out.xlsx")


def is_marked(cell):
    return cell.fill.fill_type is not None


def test_text_stays_text(batch, tmp_path):
    texts = ["00123", "=1+1", "{=1+1}", "1e5", "2025-03-01", "TRUE", "#N/A", "http://example.test", " a\nb ", "a\x07"]
    texts += ["<r>a</r>", "<r></is><f>1+1</f></r>", "&lt;"]

    cells = [row["=note"] for row in notes_written(batch, tmp_path, texts)["results"]]

    assert [unescape(cell.value) for cell in cells] == texts
    assert {(cell.data_type, cell.hyperlink) for cell in cells} == {("s", None)}


def test_numbers_are_typed_unless_excel_would_alter_them(batch, tmp_path):
    numbers = [7, -0.25, 10**15 - 1, False, 10**15 + 1, float("inf"), float("nan")]
    rows = notes_written(batch, tmp_path, numbers)["results"]
    assert [row["=note"].value for row in rows] == [*numbers[:4], "1000000000000001", "inf", None]
    assert [row["=note"].data_type for row in rows[:4]] == ["n", "n", "n", "b"]
    assert all(is_marked(row["error"]) for row in rows)


def test_parquets_own_types_come_through(batch, tmp_path):
    exact = decimal.Decimal("0.12345678901234567890")
    row = {"prompt": "", "price": decimal.Decimal("1.10"), "exact": exact, "old": datetime.date(1850, 1, 2)}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "in.parquet")

    batch("in.parquet", "out.xlsx")

    [written] = values(read_xlsx(tmp_path / "out.xlsx")["results"])
    assert (written["price"], written["exact"], written["old"]) == (1.1, str(exact), "1850-01-02")


def test_a_text_too_long_for_a_cell_is_kept_whole(batch, tmp_path):
    fits, too_long = "x" * 32_767, "😀" * 16_384

    sheets = notes_written(batch, tmp_path, [fits, too_long])

    first, second = values(sheets["results"])
    assert first["=note"] == fits
    assert second["=note"].endswith("😀… [all of it is in the sheet 'long text']")
    pieces = values(sheets["long text"])
    assert "".join(piece["text"] for piece in pieces) == too_long
    assert {(piece["sheet"], piece["cell"]) for piece in pieces} == {("results", "A3")}


def test_rows_that_a_sheet_cannot_hold_go_on_in_the_next(batch, tmp_path, monkeypatch):
    monkeypatch.setattr(xlsx_writer, "MAX_ROWS", 3)
    sheets = notes_written(batch, tmp_path, [1, 2, 3])
    notes = {name: [row["=note"] for row in values(rows)] for name, rows in sheets.items()}
    assert notes == {"results": [1, 2], "results (2)": [3]}


def test_a_field_is_a_date_where_the_schema_says_so(batch, tmp_path):
    def text(value, **keywords):
        return {"type": "string", "const": value, **keywords}

    schema = an_object(
        day={"anyOf": [text("2025-03-01", format="date")]},
        at=text("2025-03-01T09:30:00+02:00", format="date-time"),
        code=text("2025-03-01"),
    )
    write_prompts(tmp_path / "in.jsonl", ["Hi"])

    batch("in.jsonl", "out.xlsx", json_schema=schema, max_tokens=200)

    [row] = read_xlsx(tmp_path / "out.xlsx")["results"]
    assert (row["day"].value, row["day"].number_format) == (datetime.datetime(2025, 3, 1), "yyyy-mm-dd")
    assert row["at"].value == datetime.datetime(2025, 3, 1, 9, 30)
    assert "+0200" in row["at"].number_format
    assert row["code"].value == "2025-03-01"


def test_an_amount_that_the_model_wrote_as_a_string_can_be_summed(batch, tmp_path):
    texts = {"total": "-12.50", "count": "3", "code": "007", "local": "3.371,93", "long": "1234567890123456"}
    decimals = {name: {"anyOf": [{"type": "number"}, {"type": "string"}], "const": texts[name]} for name in texts}
    schema = an_object(**decimals, zip={"type": "string", "const": "10115"})
    write_prompts(tmp_path / "in.jsonl", ["Hi"])

    batch("in.jsonl", "out.xlsx", json_schema=schema, max_tokens=300)

    [row] = read_xlsx(tmp_path / "out.xlsx")["results"]
    assert [row[name].value for name in [*texts, "zip"]] == [-12.5, 3, "007", "3.371,93", "1234567890123456", "10115"]
    assert (row["total"].number_format, row["count"].number_format) == ("0.00", "0")


def list_of(item, count):
    return {"type": "array", "items": item, "minItems": count, "maxItems": count}


def test_a_list_of_objects_is_a_sheet_and_doubtful_cells_are_marked(batch, miniature_llm, tmp_path):
    line = an_object(sku={"const": "007"}, price=an_object(net={"type": "integer", "minimum": 10**7, "maximum": 10**8}))
    schema = an_object(kind={"const": "bill"}, lines=list_of(line, 2), tags=list_of({"const": "a"}, 1))
    options = {"json_schema": schema, "max_tokens": 200, "confidence": True}
    image = pictures.noise(30, 30)
    (tmp_path / "a.png").write_text("no picture")
    image.save(tmp_path / "b.png")
    messages = [{"role": "user", "content": [pictures.image_part(image), "Read"]}]
    reply = miniature_llm.chat(messages, temperature=0, **options)

    batch(".", "out.xlsx", prompt="Read", per_page=True, **options)

    sheets = read_xlsx(tmp_path / "out.xlsx")
    assert list(sheets) == ["results", "lines"]
    failed, answered = sheets["results"]
    assert [name for name, cell in failed.items() if is_marked(cell)] == ["error"]
    assert [name for name, cell in answered.items() if is_marked(cell)] == ["confidence", "lines", "lines_confidence"]
    lines = json.loads(reply.text)["lines"]
    for index, (row, line) in enumerate(zip(sheets["lines"], lines, strict=True)):
        found = [row[name].value for name in ("row", "image", "page", "sku", "price.net")]
        assert found == [answered["image"].row, "b.png", 1, "007", line["price"]["net"]]
        score = reply.confidence["lines", index, "price", "net"]
        assert row["price.net_confidence"].value == pytest.approx(score, rel=1e-3)
        assert (is_marked(row["sku"]), is_marked(row["price.net"])) == (False, True)


@pytest.mark.parametrize(
    ("names", "titles"),
    [
        (None, ["items"]),
        (
            ["Results", "history", "'a/b'", "x" * 40, "x" * 41],
            ["Results (2)", "history (2)", "_a_b_", "x" * 31, "x" * 24 + " (2)"],
        ),
    ],
)
def test_any_list_gets_a_sheet_with_a_name_that_excel_allows(batch, tmp_path, names, titles):
    items = list_of(an_object(n={"const": 1}), 1)
    write_prompts(tmp_path / "in.jsonl", ["Hi"])

    batch(
        "in.jsonl", "out.xlsx", json_schema=an_object(**dict.fromkeys(names, items)) if names else items, max_tokens=300
    )

    sheets = read_xlsx(tmp_path / "out.xlsx")
    assert list(sheets) == ["results", *titles]
    assert values(sheets[titles[-1]]) == [{"row": 2, "prompt": "Hi", "n": 1}]


def test_a_doubtful_null_is_marked_too(batch, tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "DOUBTFUL", 1.1)
    write_prompts(tmp_path / "in.jsonl", ["Hi"])

    batch("in.jsonl", "out.xlsx", json_schema=an_object(vat={"const": None}), max_tokens=60, confidence=True)

    [row] = read_xlsx(tmp_path / "out.xlsx")["results"]
    assert (row["vat"].value, is_marked(row["vat"]), is_marked(row["error"])) == (None, True, False)
