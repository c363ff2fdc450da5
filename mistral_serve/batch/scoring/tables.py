"""OUTPUT and the truth, read with the readers of a job's INPUT."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mistral_serve.batch.arguments import Job
from mistral_serve.batch.cells import as_text, fold, is_blank
from mistral_serve.batch.readers import READERS, open_input
from mistral_serve.batch.readers.table import Row
from mistral_serve.batch.values import structured
from mistral_serve.batch.writers.columns import (
    CORRECTED_CELLS,
    MAIN_SHEET,
    OWN_COLUMNS,
    WHOLE_LIST_SHEET,
    Cells,
    sheet_title,
)
from mistral_serve.batch.writers.csv import without_guard
from mistral_serve.errors import InvalidRequest, errors_renamed
from mistral_serve.settings import Settings


@dataclass(frozen=True)
class _Lookup(Job):
    names: frozenset[str] = frozenset()

    @property
    def wanted_columns(self) -> set[str]:
        return set(self.names)


@dataclass
class Rows:
    path: Path
    columns: list[str]
    rows: list[Cells]

    def column(self, name: str) -> str | None:
        """In any letter case, where it is not there as given."""
        return name if name in self.columns else next((each for each in self.columns if fold(each) == fold(name)), None)

    @property
    def is_a_jobs(self) -> bool:
        return set(OWN_COLUMNS) <= set(self.columns)

    @property
    def given_columns(self) -> list[str]:
        if self.is_a_jobs:
            return self.columns[: self.columns.index("generated_text")]
        return self.columns[: 1 + (self.columns[:2] == ["image", "page"])]

    @property
    def naming_column(self) -> str:
        """The first, unless a person has put one of their own before it, such as for ticks."""
        return next(filter(self.names_each, self.given_columns), self.columns[0])

    def is_paged(self, column: str) -> bool:
        return column == "image" and "page" in self.given_columns

    def with_page(self, column: str) -> list[str]:
        return [column, "page"] if self.is_paged(column) else [column]

    def names_each(self, column: str) -> bool:
        columns = self.with_page(column)
        names = [name_of(row, columns) for row in self.rows]
        return all(name[0] for name in names) and len(set(names)) == len(names)


def name_of(row: Cells, columns: list[str]) -> tuple[str, ...]:
    values = (row.get(column) for column in columns)
    return tuple(
        "" if is_blank(each) else as_text(int(each) if isinstance(each, float) and each.is_integer() else each).strip()
        for each in values
    )


def read_rows(
    path: Path, role: str, names: Iterable[str], sheet: str | None = None, encoding: str | None = None
) -> Rows:
    """`names` are those of columns by which its header may be known. `role` is what an error calls the file."""
    if path.suffix.lower() not in READERS:
        raise InvalidRequest(role, f"{path} must be a table: {', '.join(READERS)}")

    def cells(row: Row) -> Cells:
        if row.error:
            raise InvalidRequest(role, row.error)
        if unsolved := next((cell.unsolved for cell in row.in_sheet.values() if cell.unsolved), None):
            raise InvalidRequest(role, f"the formula in {unsolved} has no value; recalculate {path}, and save it")
        if path.suffix.lower() == ".csv":
            return {name: without_guard(value) for name, value in row.cells.items()}
        return row.cells

    with errors_renamed(lambda error: error.at(role) if error.field == "INPUT" else error):
        job = _Lookup(path, path, sheet=sheet, encoding=encoding, names=frozenset(map(fold, names)))
        table = open_input(job, Settings())
        return Rows(path, table.columns, [*map(cells, table.rows())])


def read_truth(path: Path, names: Iterable[str], sheet: str | None, encoding: str | None) -> Rows:
    truth = read_rows(path, "--truth", names, sheet, encoding)
    if not truth.is_a_jobs:
        return truth
    for row in truth.rows:
        answer = answer_in(row)
        for name, value in list(row.items()):
            if name in answer and as_text(answer[name]) == value:
                row[name] = answer[name]  # with its type, so that the job's own 1.234 is not ambiguous
            elif is_blank(value) and not is_blank(row.get("error")) and name not in notes_in(row):
                del row[name]  # a failed row that nobody filled in says nothing
    if path.suffix.lower() == ".xlsx":
        _take_lists_from_their_sheets(truth)
    return truth


def answer_in(row: Cells) -> Cells:
    """The model's values by the names of their columns, whatever a person has typed there."""

    def flat(value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, each in value.items() if isinstance(value, dict) else ():
            yield prefix + key, each
            yield from flat(each, f"{prefix}{key}.")

    found = dict(flat(whole_answer_in(row), ""))
    renamed = ((name, re.sub(r" \(\d+\)$", "", name)) for name in row if name not in found)  # `Total (2)`
    return found | {name: found[key] for name, key in renamed if key in found}


def whole_answer_in(row: Cells) -> Any:
    return structured(notes_in(row).get("generated_text", {}).get("was", row.get("generated_text")))


def notes_in(row: Cells) -> dict[str, dict[str, Any]]:
    notes = structured(row.get(CORRECTED_CELLS))
    return {name: note for name, note in notes.items() if isinstance(note, dict)} if isinstance(notes, dict) else {}


def _take_lists_from_their_sheets(truth: Rows) -> None:
    """That is where a person corrects them, and only a rerun would bring that into the list's own cell."""
    answers = [answer_in(row) | {"generated_text": whole_answer_in(row)} for row in truth.rows]
    for column in truth.columns:
        lists = [answer[column] for answer in answers if isinstance(answer.get(column), list)]
        keys = {key: None for items in lists for item in items if isinstance(item, dict) for key in item}
        if not keys or not (sheet := _sheet_of(column, keys, truth.path)):
            continue
        shared = {*sheet.columns} - {*keys}
        choices = [truth.with_page(name) for name in truth.given_columns if truth.names_each(name)]
        if not (naming := next((each for each in choices if {*each} <= shared), None)):
            continue  # then no edit is taken from that sheet by a rerun either
        items = defaultdict(list)
        for item in sheet.rows:
            items[name_of(item, naming)].append(_as_item(item, keys))
        names = [name_of(row, naming) for row in truth.rows]
        for name, row, answer in zip(names, truth.rows, answers, strict=True):
            is_edited = structured(row.get(column)) != answer.get(column) and column not in notes_in(row)
            if not is_edited and (column in row or items[name]):
                row[column] = items[name]


def _sheet_of(column: str, keys: Iterable[str], path: Path) -> Rows | None:
    title = WHOLE_LIST_SHEET if column == "generated_text" else column
    try:
        return read_rows(path, "--truth", keys, sheet_title(title, [MAIN_SHEET]))
    except InvalidRequest as error:
        if error.field == "--sheet":  # it was deleted
            return None
        raise


def _as_item(cells: Cells, keys: Iterable[str]) -> Cells:
    def value(name: str) -> Any:
        whole = structured(cells[name])
        if not isinstance(whole, dict):
            return whole
        return {key: value(f"{name}.{key}") if f"{name}.{key}" in cells else each for key, each in whole.items()}

    return {key: value(key) for key in keys if key in cells}
