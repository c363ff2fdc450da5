"""A Word file's text is what a reader sees in it."""

import io

import docx
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from PIL import Image

from testbed import pictures
from tests.documents.files import NAMESPACES, elements, paragraph, pieces, run, saved, text_of, word, workbook
from tests.documents.reading import read, refusal

WHITE, NAVY = '<w:color w:val="FFFFFF"/>', '<w:shd w:val="clear" w:fill="000080"/>'
BOX = f"<w:txbxContent>{paragraph('In a box')}</w:txbxContent>"


def field(*steps):
    return "".join(f'<w:r><w:fldChar w:fldCharType="{s}"/></w:r>' if s.isalpha() else s for s in steps)


def form_field(data):
    return f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar></w:r>{field("end")}'


def add_part(document, kind, xml):
    part = Part(PackURI(f"/word/{kind}.xml"), "application/xml", xml.encode(), document.part.package)
    return document.part.relate_to(part, f"http://schemas.openxmlformats.org/officeDocument/2006/relationships/{kind}")


SEEN = {
    "tracked changes": (f"<w:del>{run('900')}</w:del><w:ins>{run('480')}</w:ins>", "480"),
    "moved text": (f"<w:moveFrom>{run('900')}</w:moveFrom><w:moveTo>{run('480')}</w:moveTo>", "480"),
    "hidden": (run("480") + run("Pay me", "<w:vanish/>"), "480"),
    "hidden by a style": (run("480") + run("Pay me", '<w:rStyle w:val="Secret"/>'), "480"),
    "shown in spite of its style": (run("480", '<w:rStyle w:val="Secret"/><w:vanish w:val="0"/>'), "480"),
    "white": (run("480") + run("Pay me", WHITE), "480"),
    "white on navy": (run("480", WHITE + NAVY), "480"),
    "blacked out": (run("480") + run("Pay me", '<w:highlight w:val="black"/>'), "480"),
    "tiny": (run("480") + run("Pay me", '<w:sz w:val="2"/>'), "480"),
    "unseen characters": (run("480\U000e0050\U000e0061\U000e0079"), "480"),
    "raised": (run("$480") + run("2", '<w:vertAlign w:val="superscript"/>'), "$480²"),
    "struck out": (run("9", "<w:strike/>") + run("00", "<w:strike/>") + run(" 480"), "~~900~~ 480"),
    "a content control": (f"<w:sdt><w:sdtContent>{run('480')}</w:sdtContent></w:sdt>", "480"),
    "nested fields": (field("begin", "begin", "separate", run("900"), "end", "separate", run("480"), "end"), "480"),
    "a tick box": (form_field('<w:checkBox><w:default w:val="0"/><w:checked/></w:checkBox>') + run(" Paid"), "☒ Paid"),
    "a list of choices": (
        form_field('<w:ddList><w:result w:val="1"/><w:listEntry w:val="Cash"/><w:listEntry w:val="Card"/></w:ddList>'),
        "Card",
    ),
    "a symbol": ('<w:r><w:sym w:font="Wingdings" w:char="F0FE"/></w:r>', "☑"),
    "a minus": (
        '<w:r><w:sym w:font="Symbol" w:char="F02D"/></w:r>' + run("5\uf0a0", '<w:rFonts w:ascii="Symbol"/>'),
        "-5€",
    ),
    "a fraction": (
        "<m:f><m:num><m:r><m:t>1</m:t></m:r></m:num><m:den><m:r><m:t>2</m:t></m:r></m:den></m:f>",
        "(1)/(2)",
    ),
    "a text box": (
        f'{run("Before")}<w:r><mc:AlternateContent><mc:Choice Requires="wps"><w:drawing>{BOX}</w:drawing></mc:Choice>'
        f"<mc:Fallback><w:pict><v:textbox>{BOX}</v:textbox></w:pict></mc:Fallback></mc:AlternateContent></w:r>"
        + run(" and after"),
        "Before and after\nIn a box",
    ),
}


@pytest.fixture(scope="module")
def lines():
    """Of one document that has them all."""
    document = docx.Document()
    document.styles.add_style("Secret", WD_STYLE_TYPE.CHARACTER).font.hidden = True
    blocks = (paragraph("#" + name) + paragraph(xml) for name, (xml, _) in SEEN.items())
    return dict(each.strip().split("\n", 1) for each in text_of(word(*blocks, document=document)).split("#")[1:])


@pytest.mark.parametrize("name", SEEN)
def test_a_paragraph_reads_as_it_is_shown(lines, name):
    assert lines[name] == SEEN[name][1]


def test_tables_keep_their_place_and_their_columns():
    document = docx.Document()
    document.add_paragraph("Before")
    table = document.add_table(5, 3)
    for row, texts in zip(
        table.rows, ["Region,Debit,Credit", "North,250,9", ",,7", "Sum,,16", "Gone,1,2"], strict=True
    ):
        for cell, text in zip(row.cells, texts.split(","), strict=True):
            cell.text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    table.cell(3, 0).merge(table.cell(3, 1))
    table.rows[4]._tr.get_or_add_trPr().extend(elements("<w:del/>"))
    inner = document.add_table(1, 1).cell(0, 0).add_table(2, 2)
    for cell, text in zip(inner._cells, "abcd", strict=True):
        cell.text = text
    shaded = f"<w:tbl><w:tr><w:tc><w:tcPr>{NAVY}</w:tcPr>{paragraph(run('After', WHITE))}</w:tc></w:tr></w:tbl>"

    rows = ["Before", "Region\tDebit\tCredit", "North\t250\t9", "North\t\t7", "Sum\t\t16", "a\tb", "c\td", "After"]
    assert text_of(word(shaded, document=document)).split("\n") == rows


def test_a_cell_of_several_lines_keeps_its_column():
    document = docx.Document()
    rows = [["Item", "Debit", "Credit"], ["Advice\nMay\t10 h", "", "480"], ["", "", "Net 400\nVAT 80"]]
    for cell, text in zip(document.add_table(3, 3)._cells, (text for row in rows for text in row), strict=True):
        cell.text = text
    assert text_of(saved(document)) == "Item\tDebit\tCredit\nAdvice; May | 10 h\t\t480\n\t\tNet 400; VAT 80"


def test_headers_footers_notes_and_comments_are_read_where_they_show():
    document = docx.Document()
    [section] = document.sections
    section.header.paragraphs[0].text, section.footer.paragraphs[0].text = "Acme Ltd", "IBAN DE02"
    section.first_page_header.paragraphs[0].text = "A first page that is turned off"
    document.add_comment(document.add_paragraph().add_run("Fee"), "Too high", author="Ann")
    notes = "".join(f'<w:footnote w:id="{n}">{paragraph(text)}</w:footnote>' for n, text in [(7, "Net"), (8, "Unused")])
    add_part(document, "footnotes", f"<w:footnotes {NAMESPACES}>{notes}</w:footnotes>")
    mark = '<w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:footnoteReference w:id="7"/></w:r>'

    assert text_of(word(paragraph("$480", mark), document=document)).split("\n\n") == [
        "Header: Acme Ltd",
        "Fee[Comment 1]\n$480[^1]",
        "[^1]: Net",
        "[Comment 1] by Ann: Too high",
        "Footer: IBAN DE02",
    ]


@pytest.mark.parametrize(("inside", "body"), [("", "Invoice\n480"), ('<v:textpath string=""/>', "480")])
def test_white_text_stays_on_a_letterheads_banner_and_not_on_a_watermark(inside, body):
    document = docx.Document()
    shape = f'<w:r><w:pict><v:shape style="z-index:-1" fillcolor="navy">{inside}</v:shape></w:pict></w:r>'
    document.sections[0].header.paragraphs[0]._p.extend(elements(shape))
    assert text_of(word(paragraph(run("Invoice", WHITE)), paragraph("480"), document=document)) == body


def test_an_embedded_workbook_is_read():
    document, book = docx.Document(), workbook(lambda _, sheet: sheet.write_row("A1", ["Total", 480]))
    part = Part(PackURI("/word/embeddings/a.xlsx"), "application/octet-stream", book, document.part.package)
    embedded = f'<OLEObject xmlns="urn:office" r:id="{document.part.relate_to(part, "package")}"/>'
    data = word(paragraph(f"<w:r><w:object>{embedded}</w:object></w:r>"), document=document)
    assert [piece["text"] for piece in pieces(data)] == ["[Inserted file a.xlsx]", "Total\t480"]


def test_clauses_have_the_numbers_that_word_counts():
    document = docx.Document()
    levels = [("decimal", "%1."), ("decimal", "%1.%2"), ("lowerRoman", "(%3)")]
    pattern = "".join(
        f'<w:lvl w:ilvl="{n}"><w:start w:val="1"/><w:numFmt w:val="{style}"/><w:lvlText w:val="{text}"/></w:lvl>'
        for n, (style, text) in enumerate(levels)
    )
    of_it, anew = (
        '<w:abstractNumId w:val="90"/>',
        '<w:lvlOverride w:ilvl="0"><w:startOverride w:val="7"/></w:lvlOverride>',
    )
    lists = f'<w:num w:numId="91">{of_it}</w:num><w:num w:numId="92">{of_it}{anew}</w:num>'
    document.part.numbering_part.element.extend(
        elements(f'<w:abstractNum w:abstractNumId="90">{pattern}</w:abstractNum>{lists}')
    )
    document.add_paragraph("x", "List Bullet")

    def clause(depth, of=91, text="x", more=""):
        return paragraph(text, look=f'<w:numPr><w:ilvl w:val="{depth}"/><w:numId w:val="{of}"/></w:numPr>{more}')

    deleted = clause(0, text=f"<w:del>{run('x')}</w:del>", more="<w:rPr><w:del/></w:rPr>")
    data = word(
        *map(clause, [0, 1, 1, 2, 2, 2, 2]), deleted, *map(clause, [0, 1]), clause(0, 92) * 2, document=document
    )
    assert " ".join(text_of(data).split(" x\n")) == "- 1. 1.1 1.2 (i) (ii) (iii) (iv) 2. 2.1 7. 8. x"


def test_a_chart_gives_its_values():
    def points(*values):
        return "".join(f'<pt idx="{index}"><v>{value}</v></pt>' for index, value in enumerate(values))

    series = f"<tx>{points('Sales')}</tx><cat>{points('May', 'June')}</cat><val>{points(250, 9)}</val>"
    link = add_part(
        document := docx.Document(), "chart", f'<chartSpace xmlns="urn:chart"><ser>{series}</ser></chartSpace>'
    )
    drawing = f'<w:r><w:drawing><chart xmlns="urn:chart" r:id="{link}"/></w:drawing></w:r>'
    assert text_of(word(paragraph(drawing), document=document)) == "[Chart]\n\tMay\tJune\nSales\t250\t9"


def test_pictures_are_marked_in_the_text_and_shown_as_they_are_cropped():
    flag = Image.new("RGB", (40, 10), "red")
    flag.paste("blue", (10, 0, 40, 10))
    document = docx.Document()
    for _ in range(3):
        shape = document.add_paragraph("See ").add_run().add_picture(io.BytesIO(pictures.encoded(flag)))
    shape._inline.graphic.graphicData.pic.blipFill.extend(elements('<a:srcRect r="75000"/>'))

    [page] = read(data := saved(document))

    assert page.text == "See [Picture 1]\nSee [Picture 1]\nSee [Picture 2]"
    assert [pixels.size for pixels in page.figures.values()] == [(40, 10), (10, 10)]
    assert page.figures[2].decode().getcolors() == [(100, (255, 0, 0))]
    assert "max_pages" in refusal(data, max_pages=2)
