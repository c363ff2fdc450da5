"""The cells of a workbook, as a person sees them. Only those that exist take memory.

openpyxl parses them, but not by `load_workbook`. That gives a formula or its value and never both, makes an object for
each place in a merged range, and refuses a whole file for a flaw in a font or a chart.
"""

import contextlib
import datetime
import re
import zipfile
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import Element, iterparse

from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.xml.constants import SHEET_MAIN_NS

from mistral_serve.documents.cell_looks import Look, Runs, looks_of, runs_of
from mistral_serve.documents.number_formats import date_parts, shown
from mistral_serve.documents.refusal import Refused

RECALCULATE = "open the workbook in a spreadsheet program, recalculate it and save it"

_MAIN = f"{{{SHEET_MAIN_NS}}}"
_STRICT = "{http://purl.oclc.org/ooxml/spreadsheetml/main}"
_COLUMNS = 16_384
_TRUE = ("1", "true")
_FORMATS = {
    **BUILTIN_FORMATS,
    **dict.fromkeys([*range(27, 32), 36, *range(50, 59)], "yyyy-mm-dd"),  # East Asia's dates and times
    **dict.fromkeys(range(32, 36), "h:mm:ss"),
    44: '"$"#,##0.00;"$"(#,##0.00);"$"-',  # openpyxl's lacks its semicolons
}
_LINK_FORMULA = re.compile(r'\s*HYPERLINK\(\s*"([^"]+)"\s*[,)]', re.IGNORECASE)


class Cell(NamedTuple):
    value: Any = None
    number_format: str = "General"
    error: str = ""  # such as #N/A
    unsolved: str = ""  # the address of the formula that gives its value, if the file does not hold that value
    link: str = ""
    look: Look = Look()
    runs: Runs = ()  # of a text in several fonts
    metadata: str = ""  # a number, which leads to the picture that it may hold

    @property
    def text(self) -> str:
        return self.error or shown(self.value, self.number_format)

    @property
    def marked_text(self) -> str:
        """With what is struck out or raised marked so, and without what has the colour of its ground."""
        text = self.text
        return self.look.marked(self.runs if self.runs and text == self.value else ((text, None),))

    def on_any_ground(self) -> "Cell":
        return self._replace(look=Look(self.look.font))

    @property
    def is_blank(self) -> bool:
        return not (self.error or self.unsolved) and (self.value is None or not str(self.value).strip())


class Sheet:
    def __init__(self) -> None:
        self.rows: dict[int, dict[int, Cell]] = {}  # by the numbers of row and column, from 1, in order
        self.merged: list[str] = []  # ranges such as A2:A5, whose value is in their first cell alone
        self.hidden_rows: set[int] = set()
        self.hidden_columns: set[int] = set()
        self.conditional: list[str] = []  # ranges that a rule may colour
        self.has_tables = False
        self._lines: list[int] = []

    def within(self, area: str, columns: list[int] | None = None) -> Iterator[tuple[dict[int, Cell], int]]:
        """The places of a range in the rows that exist: those in `columns`, or else those that have a cell."""
        left, top, right, bottom = range_boundaries(area)
        left, top, right, bottom = left or 1, top or 1, right or _COLUMNS, bottom or 2**31  # as in A:A
        if len(self._lines) != len(self.rows):
            self._lines = sorted(self.rows)
        for line in self._lines[bisect_left(self._lines, top) : bisect_right(self._lines, bottom)]:
            row = self.rows[line]
            yield from [(row, column) for column in columns or row if left <= column <= right]

    def unmerge(self, below: int, columns: list[int]) -> None:
        """Give a merged cell's value to each place that it covers, in a table whose header is in the row `below`."""
        with _refusing():
            for area in self.merged:
                left, top, _, _ = range_boundaries(area)
                if top > below:
                    first = self.rows.get(top, {}).get(left, Cell())
                    for row, column in self.within(area, columns):
                        row[column] = first


class Workbook:
    def __init__(self, file: IO[bytes]) -> None:
        if file.read(4) == b"\xd0\xcf\x11\xe0":
            raise Refused("it is protected by a password, or is an old .xls file; save it as .xlsx, with no password")
        self.sheet_paths: dict[str, str] = {}
        self.visible: dict[str, bool] = {}  # by the name of each sheet that has cells
        self._epoch, self._awaits_calculation = WINDOWS_EPOCH, False
        with _refusing():
            self._archive = zipfile.ZipFile(file)
            # XlsxWriter begins the name of one part with a slash.
            self._archive.NameToInfo = {entry.filename.lstrip("/"): entry for entry in self._archive.infolist()}
            book = next(part.Target for part in self.related("").values() if part.Type.endswith("/officeDocument"))
            parts = self.related(book)
            for tag, element in self.elements(book):
                if tag == "sheet" and (part := parts.get(relation(element))) and part.Type.endswith("/worksheet"):
                    name = unescape(element.attrib["name"])
                    self.sheet_paths[name], self.visible[name] = (
                        part.Target,
                        element.get("state", "visible") == "visible",
                    )
                elif tag == "workbookPr" and element.get("date1904") in _TRUE:
                    self._epoch = MAC_EPOCH
                elif tag == "calcPr":
                    self._awaits_calculation = element.get("fullCalcOnLoad") in _TRUE
            self.parts = {part.Type.rpartition("/")[2]: part.Target for part in parts.values()}  # paths, by kind
            self._runs: dict[int, Runs] = {}  # by the place of each shared string that has any
            self._strings = list(self._read_strings(self.parts.get("sharedStrings")))
            self._formats, self._looks = self._read_styles(self.parts.get("styles"))

    def sheet(self, name: str, first_rows: int | None = None) -> Sheet:
        """Without its blank rows. Links and merged ranges come last in the file, so `first_rows` leaves them out."""
        sheet, parser = Sheet(), WorkSheetParser(None, self._strings, data_only=True)
        arrays: dict[str, Cell] = {}  # the ranges that one unsolved formula fills
        with _refusing():
            targets = self.related(self.sheet_paths[name])
            for tag, element in self.elements(self.sheet_paths[name]):
                if tag == "row":
                    is_hidden = _is_hidden(element, "ht")
                    line, row = self._row(element, parser, arrays)
                    if is_hidden:
                        sheet.hidden_rows.add(line)
                    if not all(cell.is_blank for cell in row.values()):
                        sheet.rows.setdefault(line, {}).update(row)
                    if len(sheet.rows) == first_rows:
                        break
                elif tag == "col" and _is_hidden(element, "width"):
                    last = min(int(element.attrib["max"]), _COLUMNS)
                    sheet.hidden_columns.update(range(int(element.attrib["min"]), last + 1))
                elif tag == "conditionalFormatting":
                    sheet.conditional += element.get("sqref", "").split()
                elif tag == "tablePart":
                    sheet.has_tables = True
                elif tag == "mergeCell":
                    sheet.merged.append(element.attrib["ref"])
                elif tag == "hyperlink" and (target := targets.get(relation(element))):
                    for row, column in sheet.within(element.attrib["ref"]):
                        row[column] = row[column]._replace(link=target.Target)
            for area, cell in arrays.items():
                left, _, right, _ = range_boundaries(area)
                for row, column in sheet.within(area, [*range(left, right + 1)]):
                    row[column] = cell
        sheet.rows = dict(sorted(sheet.rows.items()))
        return sheet

    def _row(self, element: Element, parser: Any, arrays: dict[str, Cell]) -> tuple[int, dict[int, Cell]]:
        line, parsed = parser.parse_row(element)
        row = {}
        for source, found in zip(element, parsed, strict=True):
            cell, formula = self._cell(found, source), source.find(f"{_MAIN}f")
            if formula is not None:
                # A program that cannot calculate stores nothing, or a zero and the wish to be calculated on opening.
                missing = found["value"] is None and source.get("t") != "str"
                if missing or (self._awaits_calculation and not found["value"]):
                    cell = Cell(unsolved=f"{get_column_letter(found['column'])}{line}")
                    if formula.get("t") == "array" and ":" in formula.get("ref", ""):
                        arrays[formula.attrib["ref"]] = cell
                if link := _LINK_FORMULA.match(formula.text or ""):
                    cell = cell._replace(link=link[1])
            if cell.value is not None or not cell.is_blank:
                row[found["column"]] = cell
        element.clear()
        parser.row_dimensions.clear()
        return line, row

    def _cell(self, found: dict[str, Any], source: Element) -> Cell:
        value, number_format = found["value"], self._formats.get(found["style_id"], "General")
        look = self._looks.get(found["style_id"] or 0) or Look()
        if found["data_type"] == "e":
            return Cell(error=value or "", look=look, metadata=source.get("vm", ""))
        if isinstance(value, str):
            value = unescape(value) or None
        elif value is not None and found["data_type"] == "n":
            # A sheet has only doubles, and order 1042 must not become 1042.0.
            value = int(value) if float(value).is_integer() and abs(value) < 2**53 else float(value)
            if parts := date_parts(number_format):
                try:
                    value = from_excel(value, self._epoch, timedelta="elapsed" in parts)
                except (OverflowError, ValueError):  # no day has this number
                    number_format = "General"
        if isinstance(value, datetime.datetime) and value.time() == datetime.time():
            value = value.date()
        return Cell(value, number_format, look=look, runs=self._runs_in(source))

    def _runs_in(self, cell: Element) -> Runs:
        if self._runs and cell.get("t") == "s":
            return self._runs.get(int(cell.findtext(f"{_MAIN}v") or -1), ())
        return () if (inline := cell.find(f"{_MAIN}is")) is None else runs_of(inline)

    def _read_strings(self, path: str | None) -> Iterator[str]:
        for place, string in enumerate(element for tag, element in self.elements(path) if tag == "si"):
            if runs := runs_of(string):
                self._runs[place] = runs
            yield "".join(text.text or "" for text in [*string.findall("{*}t"), *string.findall("{*}r/{*}t")])
            string.clear()

    def _read_styles(self, path: str | None) -> tuple[dict[int, str], dict[int, Look]]:
        """The number format and the look of each."""
        lists: dict[str, list[Element]] = {"numFmts": [], "cellXfs": [], "fonts": [], "fills": []}
        lists |= {tag: list(element) for tag, element in self.elements(path) if tag in lists}
        codes = _FORMATS | {int(each.attrib["numFmtId"]): each.get("formatCode", "") for each in lists["numFmts"]}
        formats = [codes.get(int(style.get("numFmtId", 0)), "General") for style in lists["cellXfs"]]
        return dict(enumerate(formats)), looks_of(lists["cellXfs"], lists["fonts"], lists["fills"])

    def related(self, path: str) -> dict[str, Any]:
        listing = get_rels_path(path)
        return {part.Id: part for part in get_dependents(self._archive, listing)} if self._has(listing) else {}

    def read(self, path: str) -> bytes:
        return self._archive.read(path)

    def _has(self, path: str | None) -> bool:
        return path in self._archive.NameToInfo

    def elements(self, path: str | None) -> Iterator[tuple[str, Element]]:
        """Each as it ends, with its plain name. A part that is not there has none."""
        if not path or not self._has(path):
            return
        with self._archive.open(path) as part:
            for _, element in iterparse(part):
                element.tag = element.tag.replace(_STRICT, _MAIN)
                yield element.tag.removeprefix(_MAIN), element


def _is_hidden(row_or_column: Element, size: str) -> bool:
    return row_or_column.get("hidden") in _TRUE or row_or_column.get(size) == "0"


def relation(element: Element) -> str:
    return next((value for name, value in element.items() if name.endswith("}id")), "")


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zipfile, the XML parser and openpyxl raise a dozen kinds on damaged bytes
        raise Refused(f"it is damaged, or is no .xlsx file ({error!r:.100})") from None
