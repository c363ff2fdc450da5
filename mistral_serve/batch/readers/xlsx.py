"""A workbook as people keep it: several sheets, a title above the header, empty rows and columns."""

import logging
import os
import re
import zipfile
from collections.abc import Iterator, Set
from itertools import islice, takewhile
from urllib.parse import unquote

from mistral_serve.batch.arguments import Job
from mistral_serve.batch.cells import fold
from mistral_serve.batch.readers.headers import HEADER_WITHIN, Record, column_names, find_header, require_one_table
from mistral_serve.batch.readers.members import check_unpacked
from mistral_serve.batch.readers.table import Row, Table
from mistral_serve.documents.archives import Archive
from mistral_serve.documents.limits import Refused
from mistral_serve.documents.workbook import RECALCULATE, Cell, Sheet, Workbook
from mistral_serve.errors import InvalidRequest
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)


class XlsxTable(Table):
    """The model is given each cell as it is shown. In OUTPUT it keeps its type."""

    options = ("sheet",)
    is_for_excel = True

    def __init__(self, job: Job, settings: Settings) -> None:
        super().__init__(job, settings)
        self._wanted = wanted = job.wanted_columns
        try:
            with self._reading(), self.path.open("rb") as file:
                if zipfile.is_zipfile(self.path):  # or `Workbook` will say what it is
                    check_unpacked(Archive(self.path).size, self.path, settings)
                book = Workbook(file)
                name, header = _choose_sheet(book, wanted, job.sheet)
                sheet = book.sheet(name)
            # A title or a margin may leave columns beside the table that hold nothing of it.
            self._places = sorted({place for line, row in sheet.rows.items() if line >= header.line for place in row})
            above = list(takewhile(lambda record: record.line < header.line, _records(sheet)))
            require_one_table(above, header, islice(_records(sheet), len(above) + 1, None), wanted)
            sheet.unmerge(header.line, self._places)
        except Refused as refusal:
            raise InvalidRequest("INPUT", f"cannot read {self.path} as a workbook: {refusal}") from None
        log.info("Reading the sheet %r, from its header in row %s.", name, header.line)

        names = dict(enumerate(header.cells, start=1))
        self.headers = column_names([names.get(place, "") for place in self._places], wanted)
        self.columns = list(self.headers)
        self._rows = [row for line, row in sheet.rows.items() if line > header.line]
        if unsolved := [cell.unsolved for row in self._rows for cell in row.values() if cell.unsolved]:
            cells = unsolved[0] + (f" and {len(unsolved) - 1:,} more" if unsolved[1:] else "")
            log.warning("Formulas with no calculated value are empty in OUTPUT (%s); %s.", cells, RECALCULATE)

    def rows(self) -> Iterator[Row]:
        for row in self._rows:
            cells = {name: row.get(place, Cell()) for name, place in zip(self.columns, self._places, strict=True)}
            yield Row({name: cell.value for name, cell in cells.items()}, in_sheet=cells)

    def as_meant(self, row: Row) -> Row:
        texts = {}
        for name, cell in row.in_sheet.items():
            if fold(name) == "image" and cell.link:
                texts[name] = self._linked_file(cell)
            elif fold(name) in self._wanted:
                if cell.unsolved:
                    raise InvalidRequest(name, f"the formula in {cell.unsolved} has no calculated value; {RECALCULATE}")
                # The job's own table hides nothing from it, and a mark would spoil a path or JSON.
                texts[name] = cell.text if fold(name) in ("image", "messages") else cell.on_any_ground().marked_text
        return Row(texts)

    def _linked_file(self, cell: Cell) -> str:
        """The link's target, unless the cell's own text leads to a file and is no mere label."""
        text, target = cell.text.strip(), cell.link if "://" in cell.link else unquote(cell.link)
        of_text, of_target = (self.folder / name.replace("\\", "/") for name in (text, target))
        if not os.path.isfile(of_text):
            return text if re.match(r"https?://", text, re.IGNORECASE) and not target.startswith(text) else target
        if os.path.isfile(of_target) and not of_text.samefile(of_target):
            raise InvalidRequest("image", f"the cell says {text}, but its link leads to {target}; mend one of them")
        return text


def _choose_sheet(book: Workbook, wanted: Set[str], asked: str | None) -> tuple[str, Record]:
    """The sheet whose header has the most of the wanted columns, and that header. A tie is the user's to settle."""
    if asked is None:
        names = [name for name, visible in book.visible.items() if visible]
    else:
        names = [name for name in book.visible if fold(name) == fold(asked)]
        if not names:
            raise InvalidRequest("--sheet", f"there is no sheet {asked!r}, only {', '.join(map(repr, book.visible))}")

    headers = {}
    for name in names:
        if sample := list(_records(book.sheet(name, first_rows=HEADER_WITHIN))):
            _, headers[name] = find_header({"": sample}, wanted)
    if not headers:
        raise InvalidRequest("INPUT", "the workbook is empty" if asked is None else f"the sheet {asked!r} is empty")
    most = max(len(header.names(wanted)) for header in headers.values())
    best = [name for name, header in headers.items() if len(header.names(wanted)) == most]
    if len(best) > 1:
        listed, columns = ", ".join(map(repr, best)), ", ".join(sorted(wanted))
        raise InvalidRequest(
            "INPUT",
            f"{'each' if most else 'none'} of the sheets {listed} has a column that the job reads ({columns}); "
            "choose one with --sheet",
        )
    return best[0], headers[best[0]]


def _records(sheet: Sheet) -> Iterator[Record]:
    for line, row in sheet.rows.items():
        texts = [""] * max(row)
        for place, cell in row.items():
            texts[place - 1] = cell.text
        yield Record(line, texts)
