"""The columns that a job adds: three of its own, and the JSON Schema's fields, and their confidence and sources."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from mistral_serve.batch.answers import Answer
from mistral_serve.batch.cells import fold
from mistral_serve.batch.writers.fields import Field, Schema, fields_of, item_of, whole
from mistral_serve.errors import FieldPath, InvalidRequest

log = logging.getLogger(__name__)

Cells = dict[str, Any]
OWN_COLUMNS = ("generated_text", "finish_reason", "error")
CORRECTED_CELLS = "corrected_cells"  # the column that says what a person changed, once there is any
MAIN_SHEET, LONG_TEXT_SHEET = "results", "long text"
WHOLE_LIST_SHEET = "items"  # for an answer that is a list

DOUBTFUL = 0.9  # a cell whose confidence is below this is marked
NOT_FOUND, CORRECTED = "not found in the document's text", "corrected"  # in place of a source


class Checks(NamedTuple):
    """What is added beside each field."""

    confidence: bool = False
    sources: bool = False


@dataclass(frozen=True)
class Column:
    type: str | None = None  # as JSON Schema names them, where they are known
    format: str | None = None
    scored_by: str | None = None  # the column that says how sure this one is. A score's column names itself
    sourced_by: str | None = None  # likewise, the one that says where its value stands

    def is_doubtful(self, row: Cells) -> bool:
        score = row.get(self.scored_by) if self.scored_by else None
        unsure = isinstance(score, int | float) and score < DOUBTFUL
        return unsure or (self.sourced_by is not None and row.get(self.sourced_by) == NOT_FOUND)


class Names:
    """Letter case doesn't set names apart, for us or for the spreadsheets and databases that OUTPUT goes to."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {fold(name): name for name in taken}

    def take(self, wanted: str) -> str:
        name, number = wanted, 1
        while fold(name) in self._taken:
            number += 1
            name = f"{wanted} ({number})"
        if name != wanted:
            log.info("There is a column %r already, so %r is named %r.", self._taken[fold(wanted)], wanted, name)
        self._taken[fold(name)] = name
        return name


def sheet_title(wanted: str, taken: Iterable[str]) -> str:
    """The nearest name that Excel allows and that is free."""
    stem = re.sub(r"[\[\]:*?/\\'\x00-\x1f\U00010000-\U0010ffff]", "_", wanted)
    taken = {"history", *(title.lower() for title in taken)}
    title, number = stem[:31], 1
    while title.lower() in taken:
        number += 1
        title = f"{stem[:24]} ({number})"
    return title


class FieldColumns:
    """A column for each field of an answer, or of an item in one, and those of its checks."""

    def __init__(self, fields: list[Field], names: Names, checks: Checks) -> None:
        self.fields = {names.take(field.name): field for field in fields}
        self.columns: dict[str, Column] = {}
        for name, field in self.fields.items():
            score = names.take(f"{name}_confidence") if checks.confidence else None
            source = names.take(f"{name}_source") if checks.sources else None
            self.columns[name] = Column(field.type, field.format, score, source)
            if score:
                self.columns[score] = Column("number", scored_by=score)
            if source:
                self.columns[source] = Column("string", sourced_by=source)

    def cells(self, value: Any, checked: "_Checked", within: FieldPath = ()) -> Cells:
        cells = {}
        for name, field in self.fields.items():
            cells[name], column = field.value_in(value), self.columns[name]
            if column.scored_by:
                cells[column.scored_by] = checked.scores.get((*within, *field.path))
            if column.sourced_by:
                cells[column.sourced_by] = checked.sources.get((*within, *field.path))
        return cells


class ItemList(FieldColumns):
    """A list of objects in the answer, such as an invoice's lines, as a table of its own beside `key_columns`."""

    def __init__(self, field: Field, item_fields: list[Field], key_columns: list[str], checks: Checks) -> None:
        super().__init__(item_fields, names := Names(key_columns), checks)
        self.row_column = names.take("row")
        self.field = field

    def rows(self, answer: Answer, instead: Any = None) -> Iterator[Cells]:
        """`instead` is a list that a person gave, of which no score or source is known."""
        items = self.field.value_in(_parsed(answer)) if instead is None else instead
        checked = _checked(answer if instead is None else Answer())
        for index, item in enumerate(items if isinstance(items, list) else []):
            yield self.cells(item, checked, (*self.field.path, index))


class AddedColumns:
    def __init__(self, input_columns: list[str], schema: Schema | None, checks: Checks) -> None:
        """`schema` must be a valid one."""
        self._schema = schema or {}
        self._checks = checks
        all_fields = fields_of(whole(self._schema), self._schema)
        own = [*OWN_COLUMNS, "confidence"] if checks.confidence else list(OWN_COLUMNS)
        _require_no_clash(input_columns, own, [field.name for field in all_fields if len(field.path) == 1])

        self._names = Names([*input_columns, *own])
        self._fields = FieldColumns(all_fields, self._names, checks)
        self.fields = self._fields.fields
        self._reasoning: str | None = None
        self.columns = dict.fromkeys(OWN_COLUMNS, Column("string"))
        if checks.confidence:
            self.columns["confidence"] = Column("number", scored_by="confidence")
        self.columns |= self._fields.columns

    def add_reasoning(self, answers: Iterable[Answer]) -> None:
        """Only the answers show whether the model thinks."""
        if not self._reasoning and any(answer.reasoning for answer in answers):
            self._reasoning = self._names.take("reasoning")
            self.columns[self._reasoning] = Column("string")

    def cells(self, answer: Answer, corrected: Iterable[str] = ()) -> Cells:
        """A row's confidence leaves out the `corrected` columns, and what holds them or is within them."""
        cells: Cells = {name: getattr(answer, name) for name in OWN_COLUMNS}
        checked = _checked(answer)
        if self._checks.confidence:
            settled = [self.fields[name].path for name in corrected if name in self.fields]
            paths = [field.path for field in self.fields.values() if field.path in checked.scores]
            left = [path for path in paths if not any(path[: len(one)] == one[: len(path)] for one in settled)]
            cells["confidence"] = min(
                map(checked.scores.__getitem__, left), default=None if paths else checked.scores.get(())
            )
        cells |= self._fields.cells(_parsed(answer) if self.fields else None, checked)
        if self._reasoning:
            cells[self._reasoning] = answer.reasoning
        return cells

    def item_lists(self, key_columns: list[str]) -> dict[str, ItemList]:
        """By the titles of their sheets."""
        lists: dict[str, ItemList] = {}
        for field in [whole(self._schema), *self.fields.values()]:
            if item_fields := fields_of(item_of(field, self._schema), self._schema):
                title = sheet_title(field.name or WHOLE_LIST_SHEET, [MAIN_SHEET, *lists])
                lists[title] = ItemList(field, item_fields, key_columns, self._checks)
        return lists


class _Checked(NamedTuple):
    scores: dict[FieldPath, float]
    sources: dict[FieldPath, str]


def _checked(answer: Answer) -> _Checked:
    return _Checked(dict(answer.confidence or []), dict(answer.sources or []))


def _parsed(answer: Answer) -> Any:
    return json.loads(answer.generated_text) if answer.generated_text and not answer.error else None


def _require_no_clash(input_columns: list[str], own: list[str], fields: list[str]) -> None:
    """Where a name would mean two things to whoever reads OUTPUT, a number behind one of them would not help."""
    for name in input_columns:
        if fold(name) in own:
            raise InvalidRequest("INPUT", f"its column {name!r} clashes with one that OUTPUT adds; rename it")
    for name in fields:
        if name in input_columns or name in own:
            other = "a column that OUTPUT adds" if name in own else f"INPUT's column {name!r}"
            raise InvalidRequest("--json-schema", f"the field {name!r} clashes with {other}; rename it")
