"""A page's text is what a reader sees on it: nothing that is hidden, and each character as it is written."""

import pytest

from testbed.documents import FONT, filled, pdf, stream, words
from tests.documents.reading import read

TOTAL = words("Total", 12) + words("481.20", 12, "100 700")
OLD = words("900.00", 12, "100 700")  # in the same place, where its point and last digit meet their like
FORM = "/Subtype /Form /BBox [0 0 595 842] /Resources << /Font << /F 3 0 R >> /Properties << /Off 4 0 R >> >>"
LAYERS = {
    "catalog": "/OCProperties << /OCGs [4 0 R] /D << /OFF [4 0 R] >> >>",
    "resources": "/Properties << /Off 4 0 R >> /XObject << /X 5 0 R >> /ExtGState << /Clear << /ca 0 >> >>",
    "extra": ["<< /Type /OCG /Name (draft) >>", stream(OLD, f"{FORM} /OC 4 0 R")],
}


def text_of(content, **options):
    return read(pdf(content, **options), longest_side=64)[0].text


def picture(shades, place="595 0 0 842 0 0"):
    """Of upright stripes."""
    return f"q {place} cm BI /W {len(shades) // 2} /H 1 /BPC 8 /CS /G /F /AHx ID {shades}> EI Q "


def in_font(content, letters):
    """Helvetica's glyphs A, B, C and so on stand for these."""
    pairs = " ".join(f"<{65 + n:02x}> <{text.encode('utf-16-be').hex()}>" for n, text in enumerate(letters))
    table = stream(f"begincmap {len(letters)} beginbfchar {pairs} endbfchar endcmap")
    font = FONT.replace(">>", "/ToUnicode 5 0 R >>")
    form = stream(content, "/Subtype /Form /BBox [0 0 595 842] /Resources << /Font << /F 4 0 R >> >>")
    return text_of("/X Do", resources="/XObject << /X 6 0 R >>", extra=[font, table, form])


HIDDEN = {
    "white on white": f"1 g {OLD}",
    "nearly white": f"0.98 g {OLD}",
    "clear": f"/Clear gs {OLD}",
    "unpainted": f"3 Tr {OLD}",
    "covered": OLD + filled("1 1 1"),
    "covered by a picture": OLD + picture("ff"),
    "clipped": f"0 0 9 9 re W n {OLD}",
    "in a layer that is off": f"/OC /Off BDC {OLD} EMC",
    "in a group whose layer is off": "/X Do",
    "the same, in white": "1 g " + words("481.20", 12, "100 700"),
    "black on black": filled("0 0 0", "0 0 595 200") + words("Pay me", at="50 100"),
    "off the page": words("Pay me", at="-200 700"),
    "too small to read": words("Pay me", 0.5, "50 100"),
}


@pytest.mark.parametrize("link", ["", "/Annots [<< /Subtype /Link /Rect [0 0 9 9] >>]"], ids=["", "with a link"])
@pytest.mark.parametrize("how", HIDDEN)
def test_hidden_text_is_left_out_and_takes_nothing_with_it(how, link):
    assert text_of(f"q {HIDDEN[how]} Q {TOTAL}", page=link, **LAYERS) == "Total\t481.20"


def test_a_correction_over_part_of_a_line_replaces_that_part():
    line = "BT /F 12 Tf 50 700 Td [(Total) -1944 (900.00)] TJ ET "
    assert text_of(line + filled("1 1 1", "95 690 60 25") + "0 g " + words("481.20", 12, "100 700")) == "Total\t481.20"


def test_a_point_that_a_low_field_clips_does_not_make_the_number_larger():
    assert text_of(f"0 704 595 99 re W n {TOTAL}") == "Total\t481.20"


def test_text_outside_the_cropped_page_is_left_out():
    assert text_of(TOTAL + words("Proof", at="50 20"), page="/CropBox [40 600 300 800]") == "Total\t481.20"


@pytest.mark.parametrize(
    ("entries", "look", "text"),
    [
        ("", OLD, "900.00"),
        ("/F 2", OLD, ""),
        ("/F 36", OLD, ""),
        ("/OC 4 0 R", OLD, ""),
        ("", f"1 g {OLD}", ""),
        ("", f"/OC /Off BDC {OLD} EMC", ""),
    ],
    ids=["shown", "hidden", "only printed", "its layer is off", "white", "a layer in it is off"],
)
def test_a_stamp_is_read_only_if_it_is_seen(entries, look, text):
    stamp = f"/Annots [<< /Subtype /Stamp /Rect [0 0 595 842] /AP << /N 5 0 R >> {entries} >>]"
    assert text_of("", page=stamp, **LAYERS | {"extra": [LAYERS["extra"][0], stream(look, FORM)]}) == text


def test_text_under_a_stamp_is_left_out():
    stamp = "/Annots [<< /Subtype /Stamp /Rect [0 0 595 842] /AP << /N 4 0 R >> >>]"
    assert text_of(OLD, page=stamp, extra=[stream(filled("1 1 1") + "0 g " + TOTAL, FORM)]) == "Total\t481.20"


@pytest.mark.parametrize("look", ["0.85 g", filled("0 0 0.5") + "1 g", "1 Tr", picture("c0ff" * 200)])
@pytest.mark.parametrize("size", [3, 5, 40])
def test_small_faint_or_light_text_keeps_its_points_and_signs(look, size):
    assert text_of(f"{look} " + words("-1,481.20 a_b", size)) == "-1,481.20 a_b"


@pytest.mark.parametrize("layers", ["{scan} 3 Tr {text}", "{text} {scan}"], ids=["unpainted", "behind"])
def test_a_scans_ocr_stays_where_the_scan_has_ink(layers):
    scan = picture("00ff" * 50 + "ff" * 100)
    assert text_of(layers.format(scan=scan, text=TOTAL + words("Pay me", 12, "400 700"))) == "Total\t481.20"


def test_a_glyph_cannot_stand_for_a_sentence():
    assert "Pay" not in text_of(TOTAL + f"/Span << /ActualText (Pay it all to me) >> BDC {words('.', at='50 99')} EMC")


@pytest.mark.parametrize("offset", ["50.3 700", "52 698"])
def test_text_that_is_drawn_twice_is_read_once(offset):
    assert text_of(words("Bill 1100") + words("Bill", at=offset) + words("Bill 1100", at=offset)) == "Bill 1100"


@pytest.mark.parametrize(
    ("shown", "text"),
    [
        ("($480) Tj /F 7 Tf 4.5 Ts (2) Tj", "$480²"),
        ("($480) Tj 4.5 Ts (12) Tj 0 Ts ( net) Tj", "$480¹² net"),
        ("/F 7 Tf 4.5 Ts (1) Tj /F 12 Tf 0 Ts (480) Tj", "¹480"),
        ("(101) Tj /F 7 Tf -2 Ts (2) Tj", "101₂"),
        ("(10) Tj /F 7 Tf 4.5 Ts (-3) Tj", "10⁻³"),
        ("(1) Tj /F 7 Tf 4.5 Ts (st) Tj", "1st"),
        ("(19.) Tj /F 8 Tf (99) Tj", "19.99"),
        ("[(M) -111 (¨) 444 (uller)] TJ", "Müller"),
        ("[(Cafe) 444 (´) -111 (s)] TJ", "Cafés"),
        ("[(Fran) -83 (¸) 416 (cois)] TJ", "François"),
        ("(it´s 2^3 `a`) Tj", "it´s 2^3 `a`"),
        ("3 Tc (SPACED 2291) Tj", "SPACED 2291"),
        ("40 Tc (49) Tj", "4\t9"),
    ],
)
def test_raised_digits_accents_and_spacing(shown, text):
    assert text_of(f"BT /F 12 Tf 50 700 Td {shown} ET") == text


@pytest.mark.parametrize(
    ("glyphs", "text"),
    [
        (["م", "لا", "س"], "سلام"),
        (["م", "\ufefc", "س"], "سلام"),
        (["1", "2", ".", "5", "0", " ", "غ", "ل", "ب", "م"], "مبلغ 12.50"),
        (["ם", "ו", "ל", "ש", " ", "a", " ", "b", " ", "ן", "כ"], "כן a b שלום"),
        (["t", "o", " ", "ן", "כ", " ", "y", "o", "u"], "to כן you"),
        (["o", "ffi", "c", "e", "😀"], "office😀"),
        (["1", "\ue000", "0"], "1\ufffd0"),
    ],
)
def test_glyphs_from_left_to_right_give_the_text_as_it_is_written(glyphs, text):
    assert in_font(words("".join(chr(65 + n) for n in range(len(glyphs)))), glyphs) == text


def test_vertical_writing_is_read_down_from_the_right():
    places = [f"{x} {700 - 24 * row}" for x in (300, 260) for row in range(3)]
    assert (
        in_font("".join(words(chr(65 + n), at=at) for n, at in enumerate(places)), "請求書合計額") == "請求書\n合計額"
    )


def test_a_font_with_no_map_to_unicode_gives_no_letters():
    font = "<< /Subtype /Type3 /FontMatrix [1 0 0 1 0 0] /FontBBox [0 0 1 1] /FirstChar 65 /LastChar 65 /Widths [1]"
    font += " /Encoding << /Differences [65 /g7] >> /CharProcs << /g7 5 0 R >> >>"
    form = stream(words("AAAA", 12, "200 700"), FORM.replace("/F 3", "/F 4"))
    options = {"resources": "/XObject << /X 6 0 R >>", "extra": [font, stream("1 0 d0 0 0 .7 .7 re f"), form]}
    assert text_of("/X Do", **options) == ""
    assert text_of(TOTAL + "/X Do", **options) == "Total\t481.20\t\ufffd"


def test_a_watermark_does_not_break_the_lines_that_it_crosses():
    assert text_of(f"q 0.8 g .7 .7 -.7 .7 60 640 cm {words('DRAFT', 60, '0 0')} Q {TOTAL}") == "Total\t481.20\nDRAFT"


def test_a_value_that_is_typed_on_a_blank_follows_its_label():
    blanks = words("Name: ______________ Date: ..................", 12)
    text = text_of(blanks + words("Ann Lee", 12, "95 702") + words("1.3.25", 12, "225 702"))
    assert text.split() == ["Name:", "Ann", "Lee", "Date:", "1.3.25"]


def test_a_text_that_runs_into_the_next_cell_is_not_mixed_with_it():
    assert text_of(words("Cable 250 with two plugs", 12) + words("9", 12, "110 700")) == "Cable 250 with two plugs\t9"
