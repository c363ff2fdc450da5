"""What a writer is given: the input's rows, each with the cells that the job adds and those that a person typed."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from mistral_serve.batch.answers import Answer
from mistral_serve.batch.corrections.stored import Header, Typed, TypedList, TypedRow
from mistral_serve.batch.readers.table import Row, Table
from mistral_serve.batch.values import structured
from mistral_serve.batch.writers.columns import (
    CORRECTED,
    CORRECTED_CELLS,
    MAIN_SHEET,
    AddedColumns,
    Cells,
    Column,
    ItemList,
)
from mistral_serve.errors import InvalidRequest

CHANGED_SINCE = "the document has changed since"


class Kept(NamedTuple):
    """What a person typed."""

    rows: dict[int, TypedRow]  # by their numbers
    headers: dict[str, dict[str, Header]]
    sheets: dict[str, dict[str, Typed]]


class Shown(NamedTuple):
    answer: Answer
    given: Row
    of_job: Cells
    cells: Cells
    kept: TypedRow | None
    notes: dict[str, dict[str, Any]]  # about each cell that is corrected or outdated


@dataclass(frozen=True)
class Result:
    table: Table
    added: AddedColumns
    answers: Callable[[], Iterator[Answer]]  # row by row; with --limit, they end before the table does
    kept: Kept | None = None

    @property
    def naming_columns(self) -> list[str]:
        return self.table.columns[: self.table.naming_columns]

    @cached_property
    def lists(self) -> dict[str, ItemList]:
        return self.added.item_lists(self.naming_columns)

    @cached_property
    def job_columns(self) -> dict[str, Column]:
        columns = dict.fromkeys(self.table.columns, Column()) | self.added.columns
        if self.kept and any(self._notes(row, columns, {}) for row in self.kept.rows.values()):
            if CORRECTED_CELLS in columns:
                raise InvalidRequest(
                    "INPUT", f"a column or field {CORRECTED_CELLS!r} clashes with one that OUTPUT adds; rename it"
                )
            columns[CORRECTED_CELLS] = Column("string")
        return columns

    def headers(self, sheet: str = MAIN_SHEET) -> dict[str, Header]:
        """What stands above each column, by its key in a row. A person's own columns stay beside their neighbours."""
        rows = self.kept.rows.values() if self.kept else []
        if sheet == MAIN_SHEET:
            names, typed = list(self.job_columns), {name: None for row in rows for name in row.cells}
        else:
            names = [self.lists[sheet].row_column, *self.naming_columns, *self.lists[sheet].columns]
            items = (item for row in rows if sheet in row.lists for item in row.lists[sheet].items)
            typed = {name: None for item in items for name, cell in item.items() if cell.changed or cell.is_annotated}
        headers = {name: Header(text=self.table.headers.get(name, name)) for name in [*names, *typed]}
        place = 0
        for name, header in (self.kept.headers.get(sheet, {}) if self.kept else {}).items():
            if name in names:
                headers[name].comment, place = header.comment, names.index(name) + 1
            elif header.own or header.comment or name in typed:
                headers[name] = header
                names.insert(place, name)
                place += 1
        return {name: headers[name] for name in [*names, *typed]}

    def answered(self) -> Iterator[tuple[Answer, Cells]]:
        return zip(self.answers(), (row.cells for row in self.table.rows()), strict=False)

    def rows(self) -> Iterator[Cells]:
        return (row.cells for row in self.shown())

    def shown(self) -> Iterator[Shown]:
        kept = self.kept.rows if self.kept else {}
        for number, (answer, given) in enumerate(zip(self.answers(), self.table.rows(), strict=False), start=1):
            yield self.show(answer, given, kept.get(number))

    def show(self, answer: Answer, given: Row, kept: TypedRow | None = None) -> Shown:
        of_job = given.cells | self.added.cells(answer)
        if kept is None:
            return Shown(answer, given, of_job, of_job, None, {})
        notes = self._notes(kept, self.job_columns, of_job)
        cells = given.cells | self.added.cells(answer, corrected=notes) | {CORRECTED_CELLS: notes or None}
        for title, items in kept.lists.items():
            if title in self.lists and (name := self._column_of(title)) in self.added.fields:
                cells[name] = [_as_object(item, self.lists[title]) for item in items.items]
        for name in notes.keys() & self.added.fields.keys():
            cells |= _unchecked(self.added.columns[name])
        cells |= {name: typed.content for name, typed in kept.cells.items() if typed.changed}
        return Shown(answer, given, of_job, cells, kept, notes)

    def items_of_job(self, sheet: str, row: Shown) -> Iterator[Cells]:
        """They follow the list's own cell, where a person has corrected that."""
        name, instead = self._column_of(sheet), None
        if row.kept and name in self.added.fields and name in row.kept.cells and row.kept.cells[name].changed:
            instead = structured(row.kept.cells[name].value) or []
        return self.lists[sheet].rows(row.answer, instead)

    def items(self, sheet: str, row: Shown) -> Iterator[tuple[Cells, dict[str, Typed]]]:
        if not row.kept or sheet not in row.kept.lists:
            yield from ((cells, {}) for cells in self.items_of_job(sheet, row))
            return
        items = self.lists[sheet]
        for item in row.kept.lists[sheet].items:
            cells = {name: typed.content for name, typed in item.items()}
            for name in items.fields:
                if name in item and item[name].changed:
                    checks = _unchecked(items.columns[name])
                    cells |= {
                        check: value
                        for check, value in checks.items()
                        if not (check in item and item[check].changed and item[check].value)
                    }
            yield cells, item

    def _column_of(self, sheet: str) -> str:
        path = self.lists[sheet].field.path
        return next((name for name, field in self.added.fields.items() if field.path == path), sheet)

    def _notes(self, kept: TypedRow, columns: dict[str, Column], of_job: Cells) -> dict[str, dict[str, Any]]:
        typed: dict[str, Typed | TypedList] = {name: cell for name, cell in kept.cells.items() if cell.changed}
        lists = {self._column_of(title): items for title, items in kept.lists.items() if title in self.lists}
        notes: dict[str, dict[str, Any]] = {}
        for name, each in (typed | lists).items():
            if name in columns or name in lists:
                notes[name] = {"was": of_job.get(name)}
                if (score := columns.get(name, Column()).scored_by) and score != name:
                    notes[name]["confidence"] = of_job.get(score)
            if kept.is_outdated(each):
                notes.setdefault(name, {})["note"] = CHANGED_SINCE
        return notes


def _unchecked(column: Column) -> Cells:
    """The score and the source were about the model's value."""
    checks = [(column.scored_by, None), (column.sourced_by, CORRECTED)]
    return {name: value for name, value in checks if name}


def _as_object(item: dict[str, Typed], items: ItemList) -> Any:
    found: dict[str, Any] = {}
    for name, field in items.fields.items():  # an object comes before the fields within it
        if name in item and (item[name].changed or len(field.path) == 1):
            holder = found
            for key in field.path[:-1]:
                if not isinstance(holder.get(key), dict):
                    holder[key] = {}
                holder = holder[key]
            holder[field.path[-1]] = item[name].value if field.type == "string" else structured(item[name].value)
    return found
