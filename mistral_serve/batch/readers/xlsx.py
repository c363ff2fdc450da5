"""A workbook as people keep it: several sheets, a title above the header, empty rows and columns."""

import logging
from collections.abc import Iterator, Set
from itertools import islice
from typing import Any

import python_calamine as calamine

from mistral_serve.batch.arguments import Job
from mistral_serve.batch.cells import as_text, fold, is_blank
from mistral_serve.batch.readers.headers import HEADER_WITHIN, Record, column_names, find_header
from mistral_serve.batch.readers.table import Row, Table
from mistral_serve.errors import InvalidRequest
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)


class XlsxTable(Table):
    """Each cell keeps the type that it has in the sheet."""

    options = ("sheet",)
    is_for_excel = True

    def __init__(self, job: Job, settings: Settings) -> None:
        super().__init__(job, settings)
        path, wanted = self.path, job.wanted_columns
        try:
            with self._reading(), path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
                name, self._header = _choose_sheet(book, wanted, job.sheet)
                self._sheet = book.get_sheet_by_name(name)
        except calamine.PasswordError:
            raise InvalidRequest("INPUT", f"{path} is protected by a password; save a copy without one") from None
        except calamine.CalamineError as error:
            raise InvalidRequest("INPUT", f"cannot read {path} as a workbook: {error}") from None
        log.info("Reading the sheet %r, from its header in row %s.", name, self._header.line)

        # A title or a margin may leave columns beside the table that hold nothing of it.
        rows = (cells for line, cells in _records(self._sheet) if line >= self._header.line)
        self._places = sorted({place for cells in rows for place, value in enumerate(cells) if value is not None})
        self.headers = column_names([self._header.cells[place] for place in self._places], wanted)
        self.columns = list(self.headers)

    def rows(self) -> Iterator[Row]:
        for line, cells in _records(self._sheet):
            if line > self._header.line:
                yield Row({name: cells[place] for name, place in zip(self.columns, self._places, strict=True)})

    def as_meant(self, row: Row) -> Row:
        # A sheet shows 15 digits of a number, so 1.1 * 3 is 3.3 there and not 3.3000000000000003.
        rounded = {name: float(f"{value:.15g}") for name, value in row.cells.items() if isinstance(value, float)}
        return Row(row.cells | rounded)


def _choose_sheet(book: calamine.CalamineWorkbook, wanted: Set[str], asked: str | None) -> tuple[str, Record]:
    """The sheet whose header has the most of the wanted columns, and that header. A tie is the user's to settle."""
    sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
    if asked is None:
        names = [sheet.name for sheet in sheets if sheet.visible == calamine.SheetVisibleEnum.Visible]
    else:
        names = [sheet.name for sheet in sheets if fold(sheet.name) == fold(asked)]
        if not names:
            listed = ", ".join(repr(sheet.name) for sheet in sheets)
            raise InvalidRequest("--sheet", f"there is no sheet {asked!r}, only {listed}")

    headers = {}
    for name in names:
        first_rows = islice(_records(book.get_sheet_by_name(name)), HEADER_WITHIN)
        if sample := [Record(line, [as_text(value) for value in cells]) for line, cells in first_rows]:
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


def _records(sheet: calamine.CalamineSheet) -> Iterator[tuple[int, list[Any]]]:
    """The rows that are not empty, each with its number."""
    for line, cells in enumerate(sheet.iter_rows() if sheet.height else [], start=1):
        if not all(map(is_blank, cells)):
            yield line, [_as_shown(value) for value in cells]


def _as_shown(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)  # a sheet has only doubles, and order 1042 must not reach the model as 1042.0
    return None if value == "" else value
