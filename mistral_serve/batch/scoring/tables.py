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
from mistral_serve.batch.writers.columns import CORRECTED_CELLS, MAIN_SHEET, OWN_COLUMNS, Cells, sheet_title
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

    text = notes_in(row).get("generated_text", {}).get("was", row.get("generated_text"))
    found = dict(flat(structured(text), ""))
    renamed = ((name, re.sub(r" \(\d+\)$", "", name)) for name in row if name not in found)  # `Total (2)`
    return found | {name: found[key] for name, key in renamed if key in found}


def notes_in(row: Cells) -> dict[str, dict[str, Any]]:
    notes = structured(row.get(CORRECTED_CELLS))
    return {name: note for name, note in notes.items() if isinstance(note, dict)} if isinstance(notes, dict) else {}


def _take_lists_from_their_sheets(truth: Rows) -> None:
    """That is where a person corrects them, and only a rerun would bring that into the list's own cell."""
    answers = [*map(answer_in, truth.rows)]
    for column in truth.columns:
        lists = [answer[column] for answer in answers if isinstance(answer.get(column), list)]
        keys = {key: None for items in lists for item in items if isinstance(item, dict) for key in item}
        if not keys or not (sheet := _sheet_of(column, keys, truth.path)):
            continue
        given = truth.columns[: truth.columns.index("generated_text")]
        naming = [name for name in given if name in sheet.columns and name not in keys]
        items = defaultdict(list)
        for item in sheet.rows:
            items[tuple(as_text(item[each]) for each in naming)].append(_as_item(item, keys))
        names = [tuple(as_text(row.get(each)) for each in naming) for row in truth.rows]
        if len(set(names)) < len(names):  # then no edit is taken from that sheet by a rerun either
            continue
        for name, row, answer in zip(names, truth.rows, answers, strict=True):
            is_edited = structured(row.get(column)) != answer.get(column) and column not in notes_in(row)
            if not is_edited and (column in row or items[name]):
                row[column] = items[name]


def _sheet_of(column: str, keys: Iterable[str], path: Path) -> Rows | None:
    try:
        return read_rows(path, "--truth", keys, sheet_title(column, [MAIN_SHEET]))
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
