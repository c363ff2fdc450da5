"""A workbook's visible sheets, each as a table of its visible cells."""

import io
from collections.abc import Iterator
from typing import Any

from openpyxl.utils import range_boundaries

from mistral_serve.documents.contents import drawings, sections
from mistral_serve.documents.contents.sections import Colour, Section
from mistral_serve.documents.kinds import shown_name
from mistral_serve.documents.refusal import Refused
from mistral_serve.documents.workbook import RECALCULATE, Cell, Sheet, Workbook


def read_sheets(data: bytes) -> Iterator[Section]:
    book = Workbook(io.BytesIO(data))
    illegible = _illegible_styles(book)
    for name in [name for name, visible in book.visible.items() if visible]:
        section, sheet = Section(f'sheet "{shown_name(name)}"'), book.sheet(name)
        _drop_illegible(sheet, illegible)
        texts = [_table(sheet, name), *_drawn(book, name, section)]
        section.text = "\n".join(filter(None, texts))
        if section.text:
            yield section


def _table(sheet: Sheet, name: str) -> str:
    for area in sheet.merged:  # each row that it covers gets the value once
        left, top, right, _ = range_boundaries(area)
        first = sheet.rows.get(top, {}).get(left, Cell())
        for row, column in list(sheet.within(area)):
            del row[column]
        shown = next((column for column in range(left, right) if column not in sheet.hidden_columns), right)
        for row, column in sheet.within(area, [shown]):
            row[column] = first
    rows = [row for line, row in sheet.rows.items() if line not in sheet.hidden_rows]
    columns = sorted(
        {column for row in rows for column, cell in row.items() if not cell.is_blank} - sheet.hidden_columns
    )

    def text(cell: Cell) -> str:
        if cell.unsolved:
            raise Refused(
                f'the formula in {cell.unsolved} of the sheet "{name}" has no calculated value; {RECALCULATE}'
            )
        return sections.on_one_line(sections.seen(cell.text))

    return sections.table([text(row[column]) if column in row else "" for column in columns] for row in rows)


def _drop_illegible(sheet: Sheet, illegible: set[int]) -> None:
    if not illegible or sheet.has_tables:  # a table's style gives grounds of its own
        return
    painted = {(id(row), column) for area in sheet.conditional for row, column in sheet.within(area)}
    for row in sheet.rows.values():
        for column in [c for c, cell in row.items() if cell.style in illegible and (id(row), c) not in painted]:
            del row[column]


def _illegible_styles(book: Workbook) -> set[int]:
    """Those whose letters have the colour of their ground."""
    lists = {
        tag: list(element) for tag, element in book.elements(book.styles_path) if tag in ("fonts", "fills", "cellXfs")
    }
    inks = {str(index): _colour(font.find("{*}color")) for index, font in enumerate(lists.get("fonts", []))}
    grounds = {str(index): _ground(fill.find("{*}patternFill")) for index, fill in enumerate(lists.get("fills", []))}
    return {
        index
        for index, style in enumerate(lists.get("cellXfs", []))
        if sections.blends(inks.get(style.get("fontId", "0")), grounds.get(style.get("fillId", "0")))
    }


def _ground(pattern: Any) -> Colour | None:
    kind = "gradient" if pattern is None else pattern.get("patternType", "none")
    return sections.WHITE if kind == "none" else _colour(pattern.find("{*}fgColor")) if kind == "solid" else None


def _colour(element: Any) -> Colour | None:
    if element is None or float(element.get("tint", 0)):
        return None
    is_white = element.get("theme") == "0" or element.get("indexed") in ("1", "9")
    return sections.WHITE if is_white else sections.hex_colour(element.get("rgb"))


def _drawn(book: Workbook, name: str, section: Section) -> Iterator[str]:
    """The text boxes and pictures that lie over the cells. A chart only repeats cells."""
    for drawing in book.related(book.sheet_paths[name]).values():
        if not drawing.Type.endswith("/drawing"):
            continue
        parts = book.related(drawing.Target)
        for tag, element in book.elements(drawing.Target):
            if not tag.endswith(("}sp", "}pic")) or element.find("{*}*/{*}cNvPr[@hidden='1']") is not None:
                continue
            yield drawings.words_in(element)
            for blip in element.iterfind("{*}blipFill/{*}blip"):
                part = parts.get(next((value for key, value in blip.items() if key.endswith("}embed")), ""))
                if part and part.TargetMode != "External":
                    yield section.place(drawings.picture_as_shown(book.read(part.Target), element))
