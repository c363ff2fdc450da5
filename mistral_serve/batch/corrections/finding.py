"""From an OUTPUT that a person has saved to all that they typed into it, or to the reason why that cannot be kept."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from mistral_serve.batch.cells import as_text, printable
from mistral_serve.batch.corrections.edits import Edits
from mistral_serve.batch.corrections.grids import Cell, Grid, Row, Sheet, under_headers, unplaced
from mistral_serve.batch.corrections.origins import Origins, Versions
from mistral_serve.batch.corrections.resaving import Saving
from mistral_serve.batch.corrections.stored import Corrections, Record, Typed, TypedRow
from mistral_serve.batch.corrections.unrecorded import Unrecorded
from mistral_serve.batch.row_identity import RowId, noted
from mistral_serve.batch.writers.columns import CORRECTED_CELLS, LONG_TEXT_SHEET, MAIN_SHEET, OWN_COLUMNS, Names
from mistral_serve.batch.writers.result import Result


class Found(NamedTuple):
    """One of OUTPUT's rows."""

    label: str  # what a message calls it
    typed: TypedRow
    undone: set[str]  # the columns whose corrections it showed, and no longer has


class Finder:
    def __init__(
        self,
        grids: Mapping[str, Grid],
        is_csv: bool,
        result: Result,
        records: list[Record],
        unrecorded: Callable[[], Unrecorded],
    ) -> None:
        self._grids, self._is_csv, self._result, self._records = grids, is_csv, result, records
        self._unrecorded = cache(unrecorded)
        self._title = _main_title(grids)
        self._sheets = self._sheets_of_job()
        self._main = self._sheets[self._title]
        table = result.table
        self._given = [name for name in table.columns if name in self._main.headers]
        self._naming = [name for name in table.columns[: table.naming_columns] if name in self._given]
        for title, sheet in self._sheets.items():
            if table.columns[0] not in sheet.headers:
                raise unplaced(
                    "It was edited or replaced, and" + ("" if is_csv else f" in the sheet {title!r}"),
                    f"the first row has no column {table.columns[0]!r} to know the rows by; put that header back",
                )
        self._versions = dict(self._origins())

    def rows(self) -> list[Found]:
        """With nothing typed, for an OUTPUT that is as the job wrote it."""
        return [
            Found(self._label(line), TypedRow(id=versions[-1].wrote.id), set())
            for line, versions in self._versions.items()
        ]

    def edits(self) -> tuple[list[Found], Corrections]:
        """The rows, and what belongs to none of them."""
        cells = (
            (name, text, self._main.rows[line][name].value)
            for line, versions in self._versions.items()
            for name, text in (versions[-1].answer | versions[-1].around).items()
            if name in self._main.headers and name not in versions[-1].wrote.cells
        )
        saving = Saving.of_csv(cells) if self._is_csv else Saving(is_csv=False)
        edits = Edits(saving, self._sheets, self._result.added.columns, self._given)
        typed = {
            line: TypedRow(
                id=versions[-1].wrote.id,
                cells=edits.in_row(self._title, line, versions),
                lists=dict(versions[-1].wrote.lists),
            )
            for line, versions in self._versions.items()
        }
        for title in self._sheets.keys() - {self._title}:
            self._add_items(title, typed, edits)
        found = []
        for line, row in typed.items():
            record = self._versions[line][-1]
            if record.around.get(CORRECTED_CELLS) and self._main.rows[line].get(CORRECTED_CELLS, Cell("gone")).is_empty:
                row = _as_checked(row)
            found.append(Found(self._label(line), row, set(record.wrote.columns) - set(row.columns)))
        headers = {sheet.title: sheet.headers for sheet in self._sheets.values()}
        return found, Corrections(corrections=[], headers=headers, sheets=dict(self._own_sheets(edits)))

    def _sheets_of_job(self) -> dict[str, Sheet]:
        result = self._result
        written = {name: name for record in self._records for name in [*record.answer, *record.around]}
        known = written | {
            name: result.table.headers.get(name, name) for name in [*result.job_columns, CORRECTED_CELLS]
        }
        sheets = {self._title: under_headers(MAIN_SHEET, self._grids[self._title], known)}
        if not self._is_csv and f"{MAIN_SHEET} (2)" in self._grids and len(sheets[self._title].rows) > 10**6:
            raise unplaced("It was edited, but", "corrections are not read from rows that fill several sheets; use CSV")
        lists = {title: set(items.columns) for title, items in result.lists.items()}
        for record in self._records:
            for title, items in record.items.items():
                lists.setdefault(title, set()).update(*items[:1])
        for title, names in lists.items():
            if title in self._grids and title != self._title:
                columns = [*names, self._row_column(names), *result.naming_columns]
                sheets[title] = under_headers(title, self._grids[title], {name: name for name in columns})
        return sheets

    def _row_column(self, item_columns: set[str]) -> str:
        return Names([*item_columns, *self._result.naming_columns]).take("row")

    def _origins(self) -> Iterator[tuple[int, Versions]]:
        recorded = Origins(self._records, self._naming, self._given)
        in_input = cache(lambda: self._unrecorded().origins(self._naming, self._given))
        for line, row in self._main.rows.items():
            versions = recorded.take(row)
            if not versions and recorded.knows(row):
                raise unplaced(
                    self._label(line), "is there once too often; put what you typed into one, and delete the other"
                )
            text = noted(row.get("generated_text", Cell()).value).strip()
            if not versions or (
                text != versions[-1].answer["generated_text"].strip() and self._unrecorded().is_an_answer(row)
            ):
                identity = next((record.wrote.id for record in in_input().take(row)), None)
                known = versions[-1].wrote.id if versions else None
                versions = self._unrecorded().versions(row, line, identity, known or self._only_a_name(row))
            if not versions:
                raise unplaced(self._label(line), "is none of the job's rows; move it to a sheet or a file of your own")
            yield line, versions

    def _only_a_name(self, row: Row) -> RowId:
        return RowId("", tuple(noted(row[name].value) for name in self._naming), "", "")

    def _add_items(self, title: str, typed: dict[int, TypedRow], edits: Edits) -> None:
        sheet = self._sheets[title]
        naming = [name for name in self._naming if name in sheet.headers]

        def name_of(row: Row) -> tuple[str, ...]:
            return tuple(as_text(row[name].value) for name in naming)

        owners, lines = defaultdict(list), defaultdict(list)
        for line, row in self._main.rows.items():
            owners[name_of(row)].append(line)
        for line, row in sheet.rows.items():
            lines[name_of(row)].append(line)
        pointer = self._row_column(
            {name for record in self._records for item in record.items.get(title, [])[:1] for name in item}
        )
        skipped = {*naming, pointer}
        for name in lines.keys() - owners.keys():  # their row is deleted, or they were typed in without one
            record = next(
                (each for each in reversed(self._records) if each.wrote.id.name == tuple(map(noted, name))), None
            )
            if not record or edits.in_items(title, lines[name], record, {}, skipped) != record.wrote.lists.get(title):
                where = f"Row {lines[name][0]} of the sheet {title!r}"
                raise unplaced(where, f"belongs to no row of {self._title!r}; fill in its {naming[0]!r}, or delete it")
        for name, rows in owners.items():
            if rows[1:]:
                self._require_same_items(title, lines[name], rows, skipped, edits)
                continue
            [line] = rows
            typed[line].lists.pop(title, None)
            if items := edits.in_items(title, lines[name], self._versions[line][-1], self._main.rows[line], skipped):
                typed[line].lists[title] = items

    def _require_same_items(
        self, title: str, lines: list[int], owners: list[int], skipped: set[str], edits: Edits
    ) -> None:
        """Their column `row` does not tell whose they are, since the rows may have been sorted."""
        records = [self._versions[line][-1] for line in owners]
        together = records[0].model_copy(
            update={"items": {title: [item for each in records for item in each.items.get(title, [])]}}
        )
        if edits.in_items(title, lines, together, {}, skipped):
            raise unplaced(
                self._label(owners[0]),
                f"shares its name with row {owners[1]}, so the edits in the sheet {title!r} may belong to either; "
                f"undo them, and edit the list in {self._title!r}",
            )

    def _own_sheets(self, edits: Edits) -> Iterator[tuple[str, dict[str, Typed]]]:
        for title, grid in self._grids.items():
            if title == LONG_TEXT_SHEET and self._is_the_jobs_long_text(grid):
                continue
            if title not in self._sheets:
                from openpyxl.utils import get_column_letter  # not for a CSV job

                cells = (
                    (f"{get_column_letter(place)}{line}", line, cell)
                    for line, row in grid.items()
                    for place, cell in row.items()
                )
                yield title, {at: edits.typed(cell, title, line, f"{title}!{at}") for at, line, cell in cells}

    def _is_the_jobs_long_text(self, grid: Grid) -> bool:
        """Once edited, it is kept like a sheet of the person's own."""
        texts: dict[tuple[str, str], str] = defaultdict(str)
        for row in list(grid.values())[1:]:
            sheet, cell, piece = (as_text(row.get(place, Cell()).value) for place in (1, 2, 3))
            texts[sheet, cell] += piece
        written = {
            text.strip()
            for record in self._records or [each for versions in self._versions.values() for each in versions]
            for cells in [record.answer, record.around, *(item for items in record.items.values() for item in items)]
            for text in cells.values()
        }
        return all(noted(text).strip() in written for text in texts.values()) and all(
            max(row) <= 3 for row in grid.values()
        )

    def _label(self, line: int) -> str:
        name = ", ".join(filter(None, (as_text(self._main.rows[line][column].value) for column in self._naming)))
        return f"Row {line}" + (f" ({printable(name):.100})" if name else "")


def _main_title(grids: Mapping[str, Grid]) -> str:
    """A person may have renamed it."""

    def likeness(title: str) -> tuple[bool, int]:
        header = next(iter(grids[title].values()), {})
        return title == MAIN_SHEET, len({as_text(cell.value) for cell in header.values()} & set(OWN_COLUMNS))

    return max(grids, key=likeness)


def _as_checked(row: TypedRow) -> TypedRow:
    """By emptying the job's note, a person says that the corrections hold for the document as it now is."""
    row = row.model_copy(deep=True)
    for typed in row.typed:
        typed.document = row.id.document
    return row
