"""Tables, forms and prose that a PDF library draws at random come back in reading order, with their cells apart."""

import io
import random
import re

import pytest
from reportlab.lib.utils import simpleSplit
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.pdfmetrics import registerFont
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Table

from tests.documents.reading import read

FONTS = ["Helvetica", "Helvetica-Bold", "Times-Roman", "Times-Italic", "Courier"]
TERMS = "the buyer shall pay for all goods within thirty days of their delivery and no party is liable"
seeds = pytest.mark.parametrize("seed", range(12))


class Sheet:
    """A page in a random font, which may be turned in its content, by the viewer, or both."""

    def __init__(self, seed, turned=True):
        self.random = random.Random(seed)
        self.font, self.size = self.random.choice(FONTS), self.random.uniform(6, 12)
        self.canvas = Canvas(io.BytesIO(), pagesize=(900, 900))
        self.canvas.setPageRotation(self.random.choice([0, 90, 180, 270]))
        self.canvas.setFont(self.font, self.size)
        if turned:
            self.canvas.translate(450, 450)
            self.canvas.rotate(self.random.choice([0, 0, 1, 90, 180, 270]))
            self.canvas.translate(-450, -450)

    def label(self):
        return self.random.choice(["Cable 250", "Bolt M8", "Net", "Tax 19%", "Paid to date", "A", "Größe 7"])

    def value(self):
        digit, amount = str(self.random.randrange(10)), f"{self.random.uniform(-999, 9999):,.2f}"
        return self.random.choice([digit, digit, amount, f"€{amount}", "-", "1 200", "Ann Lee"])

    def prose(self, width, lines):
        text = " ".join(self.random.choices(TERMS.split(), k=20 * lines))
        return simpleSplit(text, self.font, self.size, width)[:lines]

    def write(self, places):
        for x, y, text in places:
            self.canvas.drawString(x, y, text)

    def lines(self):
        return read(self.canvas.getpdfdata(), longest_side=64)[0].text.split("\n")


@seeds
def test_a_tables_cells_stay_apart_and_in_their_columns(seed):
    sheet = Sheet(seed)
    count = sheet.random.randint(1, 5)
    rows = [["Item", *(f"Column {n}" for n in range(count))]]
    for _ in range(sheet.random.randint(1, 9)):
        rows.append([sheet.label(), *(sheet.value() * (sheet.random.random() > 0.2) for _ in range(count))])
    style = [("FONT", (0, 0), (-1, -1), sheet.font, sheet.size), ("GRID", (0, 0), (-1, -1), 0.5, "gray")]
    style += [("ALIGN", (n, 0), (n, -1), sheet.random.choice(["LEFT", "CENTER", "RIGHT"])) for n in range(count + 1)]
    table = Table(
        rows, style=[*style, ("BACKGROUND", (0, 0), (-1, 0), "navy"), ("TEXTCOLOR", (0, 0), (-1, 0), "white")]
    )
    table.wrapOn(sheet.canvas, 800, 800)
    table.drawOn(sheet.canvas, 50, 300)

    assert sheet.lines() == ["\t".join(row).rstrip() for row in rows]


@seeds
def test_the_order_in_which_cells_are_drawn_does_not_matter(seed):
    sheet = Sheet(seed)
    rows = [[sheet.prose(250, 1)[0].capitalize(), sheet.value(), sheet.value()] for _ in range(8)]
    places = [
        (x, 700 - 1.3 * sheet.size * n, text)
        for n, row in enumerate(rows)
        for x, text in zip([50, 330, 430], row, strict=True)
    ]
    sheet.write(sorted(places) if seed % 2 else sheet.random.sample(places, len(places)))

    assert sheet.lines() == ["\t".join(row) for row in rows]


@seeds
def test_a_forms_values_follow_their_labels(seed):
    sheet = Sheet(seed, turned=False)
    height, pairs = sheet.size * sheet.random.uniform(1.7, 3.2), {}
    for y in range(700, 500, -42):
        for x in [50, 400][: sheet.random.randint(1, 2)]:
            label = f"{sheet.label()} ({len(pairs)}):"
            pairs[label] = value = sheet.value().replace("€", "$") * (sheet.random.random() > 0.2)
            sheet.canvas.drawString(x, y + sheet.random.uniform(0, 0.6) * height, label)
            sheet.canvas.acroForm.textfield(value, x=x + 160, y=y, height=height, fontSize=round(sheet.size))
    if seed % 2:  # as a merge leaves it
        del sheet.canvas._doc._catalog.AcroForm

    found = re.findall(r"([^\t\n]+:)(?:\t+([^\t\n:]+)(?=\t|$))?", "\n".join(sheet.lines()), re.MULTILINE)
    assert dict(found) == pairs


@seeds
def test_prose_is_read_down_its_columns_and_the_table_under_it_across(seed):
    sheet = Sheet(seed)
    count, leading = sheet.random.randint(2, 3), 1.2 * sheet.size
    columns = [sheet.prose(220, sheet.random.randint(6, 12)) for _ in range(count)]
    drops = [0, *(sheet.random.choice([0, sheet.random.uniform(0, leading)]) for _ in columns[1:])]
    places = [
        (50 + 235 * number, 700 - drops[number] - leading * n, line)
        for number, column in enumerate(columns)
        for n, line in enumerate(column)
    ]
    sheet.write([(50, 760, "Terms"), (400, 760, "Page 1")])
    sheet.write(places if seed % 4 else sorted(places, key=lambda place: -place[1]))  # or a line at a time
    sheet.write([(50, 480, "Net"), (400, 480, "400.00"), (50, 460, "Tax"), (400, 460, "81.20")])

    assert sheet.lines() == ["Terms\tPage 1", *(line for _, _, line in places), "Net\t400.00", "Tax\t81.20"]


@pytest.mark.parametrize("font", ["STSong-Light", "HeiseiMin-W3", "HYSMyeongJo-Medium"])
@pytest.mark.parametrize("seed", range(3))
def test_text_in_a_font_that_is_not_installed_is_read_unless_it_is_hidden(font, seed):
    sheet = Sheet(seed)
    registerFont(UnicodeCIDFont(font))
    sheet.canvas.setFont(font, sheet.size)
    sheet.write([(50, 700, "金 481.20 元"), (300, 700, "日本"), (50, 600, "大小")])
    sheet.canvas.setFillColor("white")
    sheet.canvas.rect(40, 590, 99, 30, stroke=0, fill=1)
    sheet.write([(50, 500, "上下")])

    assert sheet.lines() == ["金 481.20 元\t日本"]


def test_an_address_is_not_mixed_with_the_dates_beside_it():
    sheet = Sheet(0)
    address, dates = ["Acme Ltd", "Accounts", "12 Main Street", "Leeds"], ["No. 55", "Of 1 March", "Due 31 March"]
    sheet.write((50, 700 - 1.2 * sheet.size * n, line) for n, line in enumerate(address))
    sheet.write((400, 700 - 1.7 * sheet.size * n, line) for n, line in enumerate(dates))

    assert sheet.lines() == address + dates
