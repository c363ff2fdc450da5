"""A workbook or a CSV file that is sent as a document."""

import io

import openpyxl
import pytest

from mistral_serve.documents.refusal import Refused
from testbed import pictures
from tests.documents.files import pieces, text_of, workbook


def test_the_visible_cells_of_the_visible_sheets_read_as_they_are_shown():
    def fill(book, sheet):
        white = {"font_color": "white"}
        sheet.write_row("B2", ["Region", "Cost", "Zip", "Off"], book.add_format(white | {"bg_color": "navy"}))
        sheet.merge_range("B3:B4", "North")
        sheet.write("C3", 900)
        sheet.write("D3", 2134, book.add_format({"num_format": "00000"}))
        sheet.write("E4", 0.15, book.add_format({"num_format": "0%"}))
        sheet.write("B5", "Filtered out")
        sheet.write("B6", "Pay me", book.add_format(white))
        sheet.write("B7", "Pay me", book.add_format({"num_format": ";;;"}))
        sheet.merge_range("B8:D8", "Two\nlines")
        sheet.write("XFD1048576", "Far")
        sheet.set_column("C:C", options={"hidden": True})
        sheet.set_row(4, options={"hidden": True})
        sheet.insert_textbox("G2", "Draft")
        sheet.insert_image("G9", "a.png", {"image_data": io.BytesIO(pictures.encoded(pictures.noise(9, 9)))})
        book.add_worksheet("Empty")
        (hidden := book.add_worksheet("Hidden")).write("A1", "Pay me")
        hidden.hide()
        book.add_worksheet("June").write("A1", 7)

    may, june = pieces(workbook(fill))

    rows = ["Region\tZip\tOff", "North\t02134", "North\t\t15%", "Two; lines", "\t\t\tFar", "Draft", "[Picture 1]"]
    assert (may["within"], may["text"].split("\n"), len(may["files"])) == (['sheet "May"'], rows, 1)
    assert (june["within"], june["text"]) == (['sheet "June"'], "7")


def test_what_is_struck_out_raised_or_white_within_a_cell_reads_as_it_is_shown():
    def fill(book, sheet):
        struck, raised, white, black = map(
            book.add_format, [{"font_strikeout": 1}, {"font_script": 1}, {"color": "white"}, {"color": "black"}]
        )
        sheet.write_row("A1", ["Void", 900], struck)
        sheet.write_rich_string("A2", "$480", raised, "2")
        sheet.write_rich_string("A3", struck, "900", black, "480", white, "Pay me")
        sheet.write_rich_string("A4", "Pay me", black, "480", white)

    shared = workbook(fill)
    openpyxl.load_workbook(io.BytesIO(shared), rich_text=True).save(inline := io.BytesIO())

    assert text_of(shared) == text_of(inline.getvalue()) == "~~Void~~\t~~900~~\n$480²\n~~900~~480\n480"


def test_a_picture_in_or_beside_a_row_is_marked_in_that_row():
    scans = [pictures.encoded(pictures.noise(side, 9)) for side in (7, 8, 9)]

    def fill(_, sheet):
        sheet.write_column("A1", ["Taxi", "Hotel", "Lunch"])
        sheet.insert_image("C3", "c.png", {"image_data": io.BytesIO(scans[2])})
        sheet.insert_image("C2", "b.png", {"image_data": io.BytesIO(scans[1])})
        sheet.embed_image("B1", "a.png", {"image_data": io.BytesIO(scans[0])})

    [piece] = pieces(workbook(fill))

    assert piece["text"] == "Taxi\t[Picture 1]\nHotel\t\t[Picture 2]\nLunch\t\t[Picture 3]"
    assert piece["files"] == [*map(len, scans)]


def test_white_letters_stay_where_a_table_or_a_rule_may_give_them_a_ground():
    def fill(book, sheet):
        white, ruled = book.add_format({"color": "white"}), book.add_worksheet()
        sheet.add_table("A1:A2", {"columns": [{"header": "Total", "header_format": white}]})
        ruled.write_row("A1", ["Due", "Pay me"], white)
        ruled.conditional_format("A1", {"type": "no_blanks", "format": book.add_format({"bg_color": "red"})})

    assert [piece["text"] for piece in pieces(workbook(fill))] == ["Total", "Due"]


def test_a_formula_with_no_value_is_refused_by_its_address():
    with pytest.raises(Refused, match='formula in B1 of the sheet "May" has no calculated value'):
        pieces(workbook(lambda _, sheet: sheet.write_row("A1", [21, "=A1*2"])))


@pytest.mark.parametrize(
    "data",
    [
        'Item,Price\n"Bolt, größer","12,50"\n'.encode(),
        "Item;Price\r\n\r\nBolt, größer;12,50\r\n;\r\n".encode("utf-8-sig"),
        "Item\tPrice\rBolt, größer\t12,50".encode("utf-16"),
    ],
)
def test_a_csv_file_gives_one_table_however_it_was_saved(data):
    assert text_of(data, "a.CSV") == "Item\tPrice\nBolt, größer\t12,50"


def test_a_comma_in_a_quoted_header_does_not_hand_the_split_to_another_separator():
    text = b'"Amount, net",Tags\n12,a;b\n40,c;d'
    assert text_of(text, "a.csv") == "Amount, net\tTags\n12\ta;b\n40\tc;d"


@pytest.mark.parametrize(
    "text",
    ["Amount\n12,50\n3,20", "Name\nSmith, Ann\nLee, Bo", 'a,b\n"never closed,2\n3,4', "CARD|SHOP,12.50\nCARD|FUEL,40"],
)
def test_with_no_evident_separator_the_lines_stay_as_they_are(text):
    assert text_of(text.encode(), "a.csv") == text
