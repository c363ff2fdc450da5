"""OUTPUT as a workbook: a sheet of the rows, and one for each list of objects. Cells to check are marked."""

import datetime
import decimal
import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xlsxwriter
from pydantic import TypeAdapter, ValidationError
from xlsxwriter.exceptions import FileCreateError
from xlsxwriter.utility import xl_cell_to_rowcol, xl_rowcol_to_cell

from mistral_serve.batch.cells import as_text, is_nan
from mistral_serve.batch.corrections.stored import Header, Typed
from mistral_serve.batch.values import printed
from mistral_serve.batch.writers.columns import LONG_TEXT_SHEET, MAIN_SHEET, Cells, Column, sheet_title
from mistral_serve.batch.writers.result import Result, Shown
from mistral_serve.errors import InvalidRequest

DOUBTFUL_FILL, FAILED_FILL = "#FFEB9C", "#FFC7CE"  # Excel's own "neutral" and "bad"
CORRECTED_FILL, OUTDATED_FILL = "#C6EFCE", "#FFCC99"  # "good" and "input"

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
    with path.open("wb") as file, tempfile.TemporaryDirectory() as scratch:
        book = _Book(xlsxwriter.Workbook(file, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}))
        main = book.add_sheet(MAIN_SHEET, result.headers(), result.job_columns)
        lists = {
            title: book.add_sheet(title, result.headers(title), items.columns) for title, items in result.lists.items()
        }
        for number, row in enumerate(result.shown(), start=2):
            cells = _as_in_sheet(row)
            fills = {"error": FAILED_FILL} if row.answer.error else {}
            fills |= {name: OUTDATED_FILL if "note" in note else CORRECTED_FILL for name, note in row.notes.items()}
            main.append(cells, fills, row.kept.cells if row.kept else {})
            for title, sheet in lists.items():
                items = result.lists[title]
                pointer = {name: cells.get(name) for name in result.naming_columns} | {items.row_column: number}
                for item, typed in result.items(title, row):
                    corrected = [name for name in items.fields if name in typed and typed[name].changed]
                    sheet.append(item | pointer, dict.fromkeys(corrected, CORRECTED_FILL), typed)
        for title, typed in (result.kept.sheets if result.kept else {}).items():
            book.add_own_sheet(title, typed)
        book.close()


class _Formatted(NamedTuple):
    number: float | str
    number_format: str
    text: str  # as it is shown


def _as_in_sheet(row: Shown) -> Cells:
    """What comes from a workbook looks as it did there."""
    cells = dict(row.cells)
    for name, cell in row.given.in_sheet.items():
        if name in row.notes:
            continue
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
        self._columns: dict[str, list[str]] = {}  # of each sheet, for the formulas that refer to them

    def add_sheet(self, name: str, headers: dict[str, Header], columns: Mapping[str, Column]) -> "_Sheet":
        if len(headers) > MAX_COLUMNS:
            raise InvalidRequest("OUTPUT", f"a sheet holds {MAX_COLUMNS:,} columns, and there are {len(headers):,}")
        self._columns[name] = list(headers)
        self._sheets.append(sheet := _Sheet(self, name, headers, columns))
        return sheet

    def add_own_sheet(self, title: str, cells: dict[str, Typed]) -> None:
        sheet = self.add_worksheet(title)
        sheet.set_column(0, max((xl_cell_to_rowcol(address)[1] for address in cells), default=0), 16)
        for address, typed in cells.items():
            row, place = xl_cell_to_rowcol(address)
            value, usual = _typed(typed.content, None)
            self.write(sheet, row, place, value, self.style(num_format=typed.number_format or usual), typed)

    def add_worksheet(self, wanted: str) -> Any:
        return self._workbook.add_worksheet(sheet_title(wanted, (sheet.name for sheet in self._workbook.worksheets())))

    def write(self, sheet: Any, row: int, place: int, value: Any, style: Any, typed: Typed | None = None) -> None:
        if typed and typed.comment:
            sheet.write_comment(row, place, typed.comment)
        if typed and typed.link:
            sheet.write_url(row, place, _as_link(typed.link), style, "")  # the value follows, with its own type
        if typed and typed.formula:  # the person's own. Nothing else runs
            from mistral_serve.batch.corrections.formulas import tied  # which needs openpyxl

            last = "" if value is None or typed.is_time else value
            sheet.write_formula(row, place, tied(typed.formula, sheet.name, row + 1, self._columns), style, last)
        elif value is None:
            if style is not self.style():  # a value that the model missed is as doubtful as a wrong one
                sheet.write_blank(row, place, None, style)
        elif not isinstance(value, str):
            sheet.write(row, place, value, style)
        else:
            if len(value.encode("utf-16-le")) > 2 * MAX_TEXT:
                value = self._shortened(value, sheet.name, xl_rowcol_to_cell(row, place))
            if value.startswith("<r>") and value.endswith("</r>"):  # XlsxWriter would put this into the file as XML
                sheet.write_rich_string(row, place, value[0], value[1], value[2:], style)
            else:
                sheet.write_string(row, place, value, style)  # `write` would make formulas and links

    def style(self, **properties: Any) -> Any:
        key = tuple((name, value) for name, value in properties.items() if value)
        if key not in self._styles:
            self._styles[key] = self._workbook.add_format(dict(key))
        return self._styles[key]

    def _shortened(self, text: str, sheet: str, cell: str) -> str:
        """The start of a text that no cell can hold. All of it goes to a sheet for such texts, in pieces."""
        headers = {name: Header(text=name) for name in ("sheet", "cell", "text")}
        self._long_text = self._long_text or self.add_sheet(LONG_TEXT_SHEET, headers, {})
        piece = MAX_TEXT // 2 - 100
        for start in range(0, len(text), piece):
            self._long_text.append({"sheet": sheet, "cell": cell, "text": text[start : start + piece]}, {}, {})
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

    def __init__(self, book: _Book, name: str, headers: dict[str, Header], columns: Mapping[str, Column]) -> None:
        self._book = book
        self._columns = {name: columns.get(name, Column()) for name in headers}
        self._headers = headers
        self._widths = [0] * len(headers)
        self.name = name
        self._begin()
        self.name = self._worksheet.name

    def append(self, cells: Cells, fills: Mapping[str, str], typed: Mapping[str, Typed]) -> None:
        if self._row == MAX_ROWS - 1:
            self.finish()
            self._begin()
        self._row += 1
        for place, (name, column) in enumerate(self._columns.items()):
            fill = fills.get(name) or (DOUBTFUL_FILL if column.is_doubtful(cells) else None)
            if isinstance(given := cells.get(name), _Formatted):
                self._widths[place] = max(self._widths[place], len(given.text))
            own_format = typed[name].number_format if name in typed else None
            if isinstance(given, str) and column.type == "string" and column.format == "decimal" and not own_format:
                given = _amount(given)
            value, number_format = _typed(given, None if own_format else column.format)
            if name == column.scored_by:
                number_format = "0.000"
            self._write(
                place, value, self._book.style(num_format=own_format or number_format, bg_color=fill), typed.get(name)
            )

    def finish(self) -> None:
        self._worksheet.autofilter(0, 0, self._row, len(self._columns) - 1)
        for place, width in enumerate(self._widths):
            self._worksheet.set_column(place, place, min(width + 3, 40))  # a number or date with no room shows as ###

    def _begin(self) -> None:
        self._worksheet = self._book.add_worksheet(self.name)
        self._worksheet.freeze_panes(1, 0)
        self._row = 0
        for place, header in enumerate(self._headers.values()):
            self._write(place, as_text(header.text), self._book.style(bold=True), Typed(comment=header.comment))

    def _write(self, place: int, value: Any, style: Any, typed: Typed | None) -> None:
        if value is not None:
            self._widths[place] = max(self._widths[place], len(str(value)))
        self._book.write(self._worksheet, self._row, place, value, style, typed)


def _as_link(target: str) -> str:
    """XlsxWriter makes a relative path of file:///home/a.pdf, unless the scheme is spelt otherwise."""
    if re.match(r"file:///(\w:|\\)", target):  # those of Windows, it knows
        return target
    target = re.sub("^(file://|(?=/))", "File://", target)
    return target if re.match(r"mailto:|[\w+.-]+://", target) else f"external:{target}"


def _amount(text: str) -> Any:
    """An amount that the model copied as it is printed. 1.234 stays text, since it may mean either."""
    found = printed(text)
    amounts = [each for each in found.values() if isinstance(each, decimal.Decimal)] if found else []
    return f"{amounts[0]:f}" if len(amounts) == 1 else _Formatted(text, "@", text)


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
