"""OUTPUT as a person saved it: each sheet's cells, with their formulas, comments and links."""

import csv
import datetime
import io
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mistral_serve.batch.cells import as_text, fold
from mistral_serve.batch.corrections.stored import Header
from mistral_serve.batch.readers.csv import SEPARATORS
from mistral_serve.batch.writers.columns import MAIN_SHEET, OWN_COLUMNS
from mistral_serve.batch.writers.csv import without_guard
from mistral_serve.errors import InvalidRequest


class Cell(NamedTuple):
    value: Any = None
    number_format: str | None = None
    formula: str | None = None
    comment: str | None = None
    link: str | None = None

    @property
    def is_annotated(self) -> bool:
        return bool(self.comment or self.link)

    @property
    def is_empty(self) -> bool:
        return not (as_text(self.value).strip() or self.formula or self.is_annotated)


Grid = dict[int, dict[int, Cell]]  # by the numbers of row and column, from 1, in order and without what is empty
Row = dict[str, Cell]


@dataclass
class Sheet:
    """A grid that the job wrote, by the names of its columns."""

    title: str
    columns: dict[int, str]
    headers: dict[str, Header]
    rows: dict[int, Row]
    header_line: int


def unplaced(where: str, cause: str) -> InvalidRequest:
    return InvalidRequest("OUTPUT", f"{where} {cause}. OUTPUT is left as it is")


def read_grids(path: Path, data: bytes) -> dict[str, Grid]:
    if path.suffix.lower() == ".csv":
        return {MAIN_SHEET: _filled(_csv_cells(path, data))}
    import openpyxl  # not for a CSV job

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about what it would not write back, and it writes nothing
            typed, solved = (openpyxl.load_workbook(io.BytesIO(data), data_only=only) for only in (False, True))
    except Exception as error:  # zipfile, the XML parser and openpyxl raise a dozen kinds on damaged bytes
        raise unplaced(
            str(path), f"was edited or replaced, and is no workbook that can be read ({error!r:.100})"
        ) from None
    return {sheet.title: _filled(_sheet_cells(sheet, solved[sheet.title])) for sheet in typed.worksheets}


def under_headers(title: str, grid: Grid, known: Mapping[str, str]) -> Sheet:
    """`known` has the header of each column that the job writes or wrote. Any other is the person's own."""
    line, top = next(iter(grid.items()), (1, {}))
    places = sorted({place for row in grid.values() for place in row})
    texts = {place: as_text(top.get(place, Cell()).value) for place in places}
    columns: dict[int, str] = {}
    for spelt in (str, fold):  # `Total` is the job's `total` only where that is missing
        for place, text in texts.items():
            free = (
                name for name, header in known.items() if spelt(header) == spelt(text) and name not in columns.values()
            )
            if place not in columns and (name := next(free, None)) is not None:
                columns[place] = name
    for place, name in texts.items():
        while place not in columns:
            if name and name not in known and name not in columns.values():
                columns[place] = name
            name += "'"
    columns = dict(sorted(columns.items()))
    headers = {
        name: Header(text=texts[place], own=name not in known, comment=top.get(place, Cell()).comment)
        for place, name in columns.items()
    }
    rows = {
        number: {name: row.get(place, Cell()) for place, name in columns.items()}
        for number, row in grid.items()
        if number > line
    }
    return Sheet(title, columns, headers, rows, line)


def _filled(cells: Iterable[tuple[int, int, Cell]]) -> Grid:
    grid: Grid = {}
    for line, place, cell in cells:
        if not cell.is_empty:
            grid.setdefault(line, {})[place] = cell
    return grid


def _csv_cells(path: Path, data: bytes) -> Iterator[tuple[int, int, Cell]]:
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        raise unplaced(str(path), 'is no longer UTF-8; open it, and save it as that (in Excel, "CSV UTF-8")') from None
    csv.field_size_limit(2**31 - 1)

    def own_columns(mark: str) -> tuple[int, int]:
        header = next(filter(any, csv.reader(io.StringIO(text, newline=""), delimiter=mark)), [])
        return len(set(map(fold, header)) & set(OWN_COLUMNS)), len(header)

    line = 0
    try:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=max(SEPARATORS, key=own_columns), strict=True)
        for line, cells in enumerate(reader, start=1):
            yield from ((line, place, Cell(without_guard(cell))) for place, cell in enumerate(cells, start=1))
    except csv.Error as error:
        raise unplaced(f"row {line + 1} of {path}", f"is not valid CSV ({error}); mend its quotes") from None


def _sheet_cells(typed: Any, solved: Any) -> Iterator[tuple[int, int, Cell]]:
    from openpyxl.utils.datetime import to_excel
    from openpyxl.utils.escape import unescape

    # Not `iter_rows`, which makes a cell for every place up to the last one that has a colour.
    for (line, place), cell in sorted(vars(typed)["_cells"].items()):
        value, formula = solved.cell(line, place).value, None
        if cell.data_type == "f":
            if ":" in getattr(cell.value, "ref", ""):
                raise unplaced(
                    f"{typed.title}!{cell.coordinate}", "has a formula that fills several cells; give each its own"
                )
            formula = cell.value if isinstance(cell.value, str) else f"{{{cell.value.text}}}"
            if formula in ("=TRUE()", "=FALSE()"):  # which is how LibreOffice saves the job's own
                value, formula = formula == "=TRUE()", None
        if isinstance(value, str):
            value = unescape(value)
        elif isinstance(value, datetime.timedelta):
            value = to_excel(value)
        elif isinstance(value, datetime.datetime) and value.time() == datetime.time():
            value = value.date()
        yield line, place, Cell(value, cell.number_format, formula, cell.comment and cell.comment.text, _link(cell))


def _link(cell: Any) -> str | None:
    """Not one within the workbook, whose rows move."""
    link = cell.hyperlink
    return "#".join(filter(None, [link.target, link.location])) if link and link.target else None
