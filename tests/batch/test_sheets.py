"""A workbook as INPUT: the model is given what a person sees in it."""

import tracemalloc
import zipfile

import openpyxl
import pytest
import xlsxwriter

from mistral_serve import Settings
from mistral_serve.batch import Job
from mistral_serve.batch.readers import open_input
from testbed import pictures
from tests.batch.files import column, read_xlsx, write_xlsx


@pytest.fixture
def book(tmp_path):
    return xlsxwriter.Workbook(tmp_path / "in.xlsx")


def given(tmp_path, prompt):
    table = open_input(Job(tmp_path / "in.xlsx", tmp_path / "out.csv", prompt), Settings())
    return [list(table.as_meant(row).cells.values()) for row in table.rows()]


def test_the_model_sees_a_cell_as_it_is_shown_and_output_keeps_its_type(batch, answer, book, tmp_path):
    cells = {"zip": (2134, "00000"), "off": (0.15, "0%"), "sum": (1250, "[$€-407]#,##0.00")}
    with book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, [*cells, "rate"])
        for place, (value, code) in enumerate(cells.values()):
            sheet.write(1, place, value, book.add_format({"num_format": code}))
        sheet.write_formula(1, 3, "=NA()", None, "#N/A")

    for output in ("out.xlsx", "out.jsonl"):
        batch("in.xlsx", output, prompt="{zip} {off} {sum} {rate}")

    [row] = read_xlsx(tmp_path / "out.xlsx")["results"]
    assert column(tmp_path / "out.jsonl") == [answer("02134 15% €1,250.00 #N/A")]
    assert {name: (row[name].value, row[name].number_format) for name in cells} == cells
    assert row["rate"].value == "#N/A"
    assert [column(tmp_path / "out.jsonl", name) for name in ("zip", "rate")] == [[2134], [None]]


def test_a_cell_that_is_struck_out_or_has_a_raised_mark_is_given_so(book, tmp_path):
    with book:
        sheet, struck = book.add_worksheet(), book.add_format({"font_strikeout": True})
        sheet.write_row("A1", ["image", "old", "new"], struck)
        sheet.write_row("A2", ["a.png", 900], struck)
        sheet.write_rich_string("C2", "$480", book.add_format({"font_script": 1}), "2")

    assert given(tmp_path, "{old} {new}") == [["a.png", "~~900~~", "$480²"]]


def test_a_formula_with_no_value_fails_the_rows_that_need_it(batch, tmp_path, caplog):
    write_xlsx(tmp_path / "in.xlsx", Sheet=[["net", "gross"], [100, "=A2*1.2"], ["=A2", "=B2"]])

    batch("in.xlsx", prompt="{net}")

    first, second = column(tmp_path / "out.jsonl", "error")
    assert first is None
    assert second.startswith("net: the formula in A3 has no calculated value")
    assert "empty in OUTPUT (B2 and 2 more)" in caplog.text


@pytest.mark.parametrize("calculated", [False, True])
def test_a_zero_is_no_value_where_the_file_asks_to_be_calculated(batch, book, tmp_path, calculated):
    with book:
        book.calc_on_load = not calculated
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["prompt", 0, "=3*14"])
        sheet.write_formula("A4", "=3*14", None, 42)
        sheet.write_array_formula("A5:A6", "{=A2:A3+1}")

    batch("in.xlsx")

    assert column(tmp_path / "out.jsonl", "prompt") == ([0, 0, 42, 0, 0] if calculated else [0, None, 42, None, None])
    assert [bool(error) for error in column(tmp_path / "out.jsonl", "error")].count(True) == (0 if calculated else 3)


def test_a_merged_cell_counts_wherever_it_is_seen(book, tmp_path):
    with book:
        sheet = book.add_worksheet()
        sheet.merge_range("A1:C1", "Sales")
        sheet.write_row("A2", ["region", "product", "note"])
        sheet.merge_range("A3:A5", "North")
        sheet.write_column("B3", ["Tea", "Rice"])
        sheet.merge_range("B5:C5", "none")
        sheet.write("B6", "Salt")

    rows = [["North", "Tea", ""], ["North", "Rice", ""], ["North", "none", "none"], ["", "Salt", ""]]
    assert given(tmp_path, "{region} {product} {note}") == rows


def test_a_linked_picture_is_read(batch, answer, book, tmp_path):
    image = pictures.noise(30, 30)
    image.save(tmp_path / "scan 17.png")
    pictures.noise(30, 30, 1).save(tmp_path / "other.png")
    with book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["image", '=HYPERLINK("scan 17.png", "Open")'])
        sheet.write_url("A3", "external:scan 17.png", string="Open scan")
        sheet.write_url("A4", r"external:C:\gone\scan 17.png", string="scan 17.png")
        sheet.write_url("A5", "external:scan 17.png", string="other.png")

    batch("in.xlsx", prompt="Read this.")

    assert column(tmp_path / "out.jsonl") == [answer(pictures.image_part(image), "Read this.")] * 3 + [None]
    assert "says other.png, but its link leads to scan 17.png" in column(tmp_path / "out.jsonl", "error")[3]


def test_memory_follows_the_cells_that_exist(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A2"], book.active["XFD1048576"] = "prompt", "Hi", "stray"
    book.active.merged_cells.add("B2:XFC1048575")
    book.save(tmp_path / "in.xlsx")
    given(tmp_path, None)  # which imports the reader

    tracemalloc.start()
    try:
        assert given(tmp_path, None) == [["Hi"], [""]]
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


def test_a_strict_workbook_from_a_mac_is_read(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "usual.xlsx", {"date_1904": True}) as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["prompt", "a\r_x000D_"])
        sheet.write(2, 0, 366, book.add_format({"num_format": 14}))
    usual, strict = b"schemas.openxmlformats.org/spreadsheetml/2006/main", b"purl.oclc.org/ooxml/spreadsheetml/main"
    with zipfile.ZipFile(tmp_path / "usual.xlsx") as source, zipfile.ZipFile(tmp_path / "in.xlsx", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(usual, strict))

    assert given(tmp_path, None) == [["a\r_x000D_"], ["1905-01-01"]]
