"""OUTPUT as a workbook: a sheet of the rows, and one for each list of objects. Doubtful cells are marked."""

import datetime
import decimal
import math
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import xlsxwriter
from pydantic import TypeAdapter, ValidationError
from xlsxwriter.exceptions import FileCreateError
from xlsxwriter.utility import xl_rowcol_to_cell

from mistral_serve.batch.cells import as_text, is_nan
from mistral_serve.batch.readers.table import Row
from mistral_serve.batch.writers.columns import Cells, Column
from mistral_serve.batch.writers.result import Result
from mistral_serve.errors import InvalidRequest

DOUBTFUL = 0.9  # a cell whose confidence is below this is marked
DOUBTFUL_FILL, FAILED_FILL = "#FFEB9C", "#FFC7CE"  # Excel's own "neutral" and "bad"

# Excel's limits.
MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384
MAX_TEXT = 32_767  # UTF-16 units, of which a character may take two
DIGITS = 15
FIRST_DAY = (1900, 3)  # before it, spreadsheets disagree by a day

_AMOUNT = re.compile(r"-?(0|[1-9]\d*)(?P<fraction>\.\d+)?", re.ASCII)
_PARSERS: dict[str | None, TypeAdapter[Any]] = {
    "date": TypeAdapter(datetime.date),
    "date-time": TypeAdapter(datetime.datetime),
}


def write_xlsx(path: Path, result: Result) -> None:
    keys = result.table.columns[: result.table.naming_columns]
    columns = dict.fromkeys(result.table.columns, Column()) | result.added.columns
    with path.open("wb") as file, tempfile.TemporaryDirectory() as scratch:
        book = _Book(xlsxwriter.Workbook(file, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}))
        main = book.add_sheet("results", columns, result.headers.values())
        lists = {
            items: book.add_sheet(items.name, dict.fromkeys([items.row_column, *keys], Column()) | items.columns)
            for items in result.added.item_lists(keys)
        }
        for number, (answer, given) in enumerate(zip(result.answers(), result.table.rows(), strict=False), start=2):
            row = _as_in_sheet(given)
            main.append(row | result.added.cells(answer), failed=bool(answer.error))
            for items, sheet in lists.items():
                for cells in items.rows(answer):
                    sheet.append(row | {items.row_column: number} | cells)
        book.close()


class _Formatted(NamedTuple):
    number: float
    number_format: str
    text: str  # as it is shown


def _as_in_sheet(row: Row) -> Cells:
    """What comes from a workbook looks as it did there."""
    cells = dict(row.cells)
    for name, cell in row.in_sheet.items():
        if cell.error:
            cells[name] = cell.error
        elif type(cell.value) in (int, float) and cell.number_format != "General":
            cells[name] = _Formatted(cell.value, cell.number_format, cell.text)
    return cells


class _Book:
    def __init__(self, workbook: xlsxwriter.Workbook) -> None:
        self._workbook = workbook
        self._sheets: list[_Sheet] = []
        self._styles: dict[tuple[tuple[str, Any], ...], Any] = {}
        self._long_text: _Sheet | None = None

    def add_sheet(self, name: str, columns: dict[str, Column], headers: Iterable[str] | None = None) -> "_Sheet":
        if len(columns) > MAX_COLUMNS:
            raise InvalidRequest("OUTPUT", f"a sheet holds {MAX_COLUMNS:,} columns, and there are {len(columns):,}")
        self._sheets.append(sheet := _Sheet(self, name, columns, list(headers or columns)))
        return sheet

    def add_worksheet(self, wanted: str) -> Any:
        """Under the nearest name that Excel allows and that is free."""
        stem = re.sub(r"[\[\]:*?/\\'\x00-\x1f\U00010000-\U0010ffff]", "_", wanted)
        taken = {"history", *(sheet.name.lower() for sheet in self._workbook.worksheets())}
        name, number = stem[:31], 1
        while name.lower() in taken:
            number += 1
            name = f"{stem[:24]} ({number})"
        return self._workbook.add_worksheet(name)

    def style(self, **properties: Any) -> Any:
        key = tuple((name, value) for name, value in properties.items() if value)
        if key not in self._styles:
            self._styles[key] = self._workbook.add_format(dict(key))
        return self._styles[key]

    def shortened(self, text: str, sheet: str, cell: str) -> str:
        """The start of a text that no cell can hold. All of it goes to a sheet for such texts, in pieces."""
        self._long_text = self._long_text or self.add_sheet(
            "long text", dict.fromkeys(["sheet", "cell", "text"], Column())
        )
        piece = MAX_TEXT // 2 - 100
        for start in range(0, len(text), piece):
            self._long_text.append({"sheet": sheet, "cell": cell, "text": text[start : start + piece]})
        return f"{text[:piece]}… [all of it is in the sheet '{self._long_text.name}']"

    def close(self) -> None:
        for sheet in self._sheets:
            sheet.finish()
        try:
            self._workbook.close()
        except FileCreateError as error:
            raise error.args[0] from None  # the OSError, such as a full disk


class _Sheet:
    """Rows are written as they come. When a worksheet is full, they go on in another."""

    def __init__(self, book: _Book, name: str, columns: dict[str, Column], headers: list[str]) -> None:
        self._book = book
        self._columns = columns
        self._headers = headers
        self._widths = [0] * len(columns)
        self.name = name
        self._begin()
        self.name = self._worksheet.name

    def append(self, cells: Cells, failed: bool = False) -> None:
        if self._row == MAX_ROWS - 1:
            self.finish()
            self._begin()
        self._row += 1
        for place, (name, column) in enumerate(self._columns.items()):
            score = cells.get(column.scored_by) if column.scored_by else None
            fill = DOUBTFUL_FILL if score is not None and score < DOUBTFUL else None
            if isinstance(given := cells.get(name), _Formatted):
                self._widths[place] = max(self._widths[place], len(given.text))
            value, number_format = _typed(given, column.format)
            if name == column.scored_by:
                number_format = "0.000"
            if failed and name == "error":
                fill = FAILED_FILL
            self._write(place, value, self._book.style(num_format=number_format, bg_color=fill))

    def finish(self) -> None:
        self._worksheet.autofilter(0, 0, self._row, len(self._columns) - 1)
        for place, width in enumerate(self._widths):
            self._worksheet.set_column(place, place, min(width + 3, 40))  # a number or date with no room shows as ###

    def _begin(self) -> None:
        self._worksheet = self._book.add_worksheet(self.name)
        self._worksheet.freeze_panes(1, 0)
        self._row = 0
        for place, header in enumerate(self._headers):
            self._write(place, as_text(header), self._book.style(bold=True))

    def _write(self, place: int, value: Any, style: Any) -> None:
        sheet, row = self._worksheet, self._row
        if value is None:
            if style is not self._book.style():  # a value that the model missed is as doubtful as a wrong one
                sheet.write_blank(row, place, None, style)
            return
        self._widths[place] = max(self._widths[place], len(str(value)))
        if not isinstance(value, str):
            sheet.write(row, place, value, style)
            return
        if len(value.encode("utf-16-le")) > 2 * MAX_TEXT:
            value = self._book.shortened(value, sheet.name, xl_rowcol_to_cell(row, place))
        if value.startswith("<r>") and value.endswith("</r>"):  # XlsxWriter would put this into the file as XML
            sheet.write_rich_string(row, place, value[0], value[1], value[2:], style)
        else:
            sheet.write_string(row, place, value, style)  # `write` would make formulas and links


def _typed(value: Any, schema_format: str | None) -> tuple[Any, str | None]:
    """What a cell holds, and its number format. What Excel would alter is written as text."""
    if isinstance(value, _Formatted):
        number, usual = _typed(value.number, None)
        return number, usual if isinstance(number, str) else value.number_format
    if isinstance(value, str) and schema_format in _PARSERS:
        try:
            value = _PARSERS[schema_format].validate_python(value) if re.match(r"\d{4}-", value) else value
        except ValidationError:  # another branch of a union may allow any text
            return as_text(value), "@"
    amount = isinstance(value, str) and schema_format == "decimal" and _AMOUNT.fullmatch(value)
    if amount and sum(map(str.isdigit, value)) <= DIGITS:  # as text, SUM would skip it
        return float(value), "0" + re.sub(r"\d", "0", amount["fraction"] or "")

    if value is None or is_nan(value):
        return None, None
    if isinstance(value, bool):
        return value, None
    if isinstance(value, int) and abs(value) < 10**DIGITS:
        return value, "0"  # or 12 digits would be shown as 1.2E+11
    if isinstance(value, float) and math.isfinite(value):
        return value, None
    if isinstance(value, decimal.Decimal) and len(value.normalize().as_tuple().digits) <= DIGITS:
        return float(value), None
    if isinstance(value, datetime.datetime) and (value.year, value.month) >= FIRST_DAY:
        # Excel has no time zones. The cell holds the time as it was given, and shows the offset behind it.
        return value.replace(tzinfo=None), "yyyy-mm-dd hh:mm:ss" + value.strftime('" %z"' if value.tzinfo else "")
    if isinstance(value, datetime.date) and (value.year, value.month) >= FIRST_DAY:
        return value, "yyyy-mm-dd"
    if isinstance(value, datetime.time) and not value.tzinfo:
        return value, "hh:mm:ss"
    if isinstance(value, datetime.timedelta) and value.days >= 0:
        return value, "[h]:mm:ss"
    return as_text(value), "@"  # the format keeps it text when someone edits the cell
