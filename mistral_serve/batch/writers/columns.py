"""The columns that a job adds: three of its own, and those of the JSON Schema's fields and their confidence."""

import json
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from mistral_serve.batch.answers import Answer
from mistral_serve.batch.cells import fold
from mistral_serve.batch.writers.fields import Field, Schema, fields_of, item_of, whole
from mistral_serve.errors import FieldPath, InvalidRequest

log = logging.getLogger(__name__)

Cells = dict[str, Any]
OWN_COLUMNS = ("generated_text", "finish_reason", "error")


@dataclass(frozen=True)
class Column:
    type: str | None = None  # as JSON Schema names them, where they are known
    format: str | None = None
    scored_by: str | None = None  # the column that says how sure this one is. A score's column names itself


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


class FieldColumns:
    """A column for each field of an answer, or of an item in one, and with `confidence` one for each score."""

    def __init__(self, fields: list[Field], names: Names, confidence: bool) -> None:
        self._fields = {names.take(field.name): field for field in fields}
        self.columns: dict[str, Column] = {}
        for name, field in self._fields.items():
            score = names.take(f"{name}_confidence") if confidence else None
            self.columns[name] = Column(field.type, field.format, score)
            if score:
                self.columns[score] = Column("number", scored_by=score)

    def cells(self, value: Any, scores: dict[FieldPath, float], within: FieldPath = ()) -> Cells:
        cells = {}
        for name, field in self._fields.items():
            cells[name] = field.value_in(value)
            if score := self.columns[name].scored_by:
                cells[score] = scores.get((*within, *field.path))
        return cells


class ItemList(FieldColumns):
    """A list of objects in the answer, such as an invoice's lines, as a table of its own beside `key_columns`."""

    def __init__(self, field: Field, item_fields: list[Field], key_columns: list[str], confidence: bool) -> None:
        super().__init__(item_fields, names := Names(key_columns), confidence)
        self.name = field.name or "items"
        self.row_column = names.take("row")
        self._field = field

    def rows(self, answer: Answer) -> Iterator[Cells]:
        items, scores = self._field.value_in(_parsed(answer)), dict(answer.confidence or [])
        for index, item in enumerate(items if isinstance(items, list) else []):
            yield self.cells(item, scores, (*self._field.path, index))


class AddedColumns:
    def __init__(self, input_columns: list[str], schema: Schema | None, confidence: bool) -> None:
        """`schema` must be a valid one."""
        self._schema = schema or {}
        self._confidence = confidence
        self._all_fields = fields_of(whole(self._schema), self._schema)
        own = [*OWN_COLUMNS, "confidence"] if confidence else list(OWN_COLUMNS)
        _require_no_clash(input_columns, own, [field.name for field in self._all_fields if len(field.path) == 1])

        self._names = Names([*input_columns, *own])
        self._fields = FieldColumns(self._all_fields, self._names, confidence)
        self._reasoning: str | None = None
        self.columns = dict.fromkeys(OWN_COLUMNS, Column("string"))
        if confidence:
            self.columns["confidence"] = Column("number", scored_by="confidence")
        self.columns |= self._fields.columns

    def add_reasoning(self) -> None:
        """Only the answers show whether the model thinks."""
        self._reasoning = self._names.take("reasoning")
        self.columns[self._reasoning] = Column("string")

    def cells(self, answer: Answer) -> Cells:
        cells: Cells = {name: getattr(answer, name) for name in OWN_COLUMNS}
        scores = dict(answer.confidence or [])
        if self._confidence:
            of_fields = [scores[field.path] for field in self._all_fields if field.path in scores]
            cells["confidence"] = min(of_fields, default=scores.get(()))
        cells |= self._fields.cells(_parsed(answer) if self._all_fields else None, scores)
        if self._reasoning:
            cells[self._reasoning] = answer.reasoning
        return cells

    def item_lists(self, key_columns: list[str]) -> list[ItemList]:
        lists = []
        for field in [whole(self._schema), *self._all_fields]:
            if item_fields := fields_of(item_of(field, self._schema), self._schema):
                lists.append(ItemList(field, item_fields, key_columns, self._confidence))
        return lists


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
