"""A workbook's visible sheets, each as a table of its visible cells."""

import io
from collections.abc import Iterator

from openpyxl.utils import range_boundaries

from mistral_serve.documents.contents import sections, sheet_pictures
from mistral_serve.documents.contents.sections import Section
from mistral_serve.documents.kinds import shown_name
from mistral_serve.documents.refusal import Refused
from mistral_serve.documents.workbook import RECALCULATE, Cell, Sheet, Workbook


def read_sheets(data: bytes) -> Iterator[Section]:
    book = Workbook(io.BytesIO(data))
    pictures = sheet_pictures.in_cells(book)
    for name in [name for name, visible in book.visible.items() if visible]:
        if (section := _section(book, name, pictures)).text:
            yield section


def _section(book: Workbook, name: str, pictures: dict[str, str]) -> Section:
    section, sheet = Section(f'sheet "{shown_name(name)}"'), book.sheet(name)
    _forget_unknown_grounds(sheet)
    _unmerge(sheet)

    def text(cell: Cell) -> str:
        if cell.unsolved:
            raise Refused(
                f'the formula in {cell.unsolved} of the sheet "{name}" has no calculated value; {RECALCULATE}'
            )
        if cell.metadata in pictures:
            return section.place(book.read(pictures[cell.metadata]))
        return sections.on_one_line(sections.seen(cell.marked_text))

    texts = {
        line: {column: text(cell) for column, cell in row.items() if column not in sheet.hidden_columns}
        for line, row in sheet.rows.items()
        if line not in sheet.hidden_rows
    }
    columns = sorted({column for row in texts.values() for column, shown in row.items() if shown})
    rows = {line: [row.get(column, "") for column in columns] for line, row in texts.items()}
    below = []
    for line, drawn in sorted(sheet_pictures.over_cells(book, name), key=lambda each: each[0]):
        if isinstance(drawn, str):
            below.append(drawn)
        else:  # a receipt belongs to the row that it lies beside
            rows.get(line, below).append(section.place(drawn))
    section.text = "\n".join(filter(None, [sections.table(rows.values()), *below]))
    return section


def _unmerge(sheet: Sheet) -> None:
    """Each row that a merged cell covers gets its value once."""
    for area in sheet.merged:
        left, top, right, _ = range_boundaries(area)
        first = sheet.rows.get(top, {}).get(left, Cell())
        for row, column in list(sheet.within(area)):
            del row[column]
        shown = next((column for column in range(left, right) if column not in sheet.hidden_columns), right)
        for row, column in sheet.within(area, [shown]):
            row[column] = first


def _forget_unknown_grounds(sheet: Sheet) -> None:
    """A table's style or a rule may give a cell another, on which white letters show."""
    for area in ["A:XFD"] if sheet.has_tables else sheet.conditional:
        for row, column in sheet.within(area):
            if row[column].look.ground:
                row[column] = row[column].on_any_ground()
