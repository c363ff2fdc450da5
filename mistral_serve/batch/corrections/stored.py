"""What the journal holds about OUTPUT's cells. It is a stored format, so a field may be added and none renamed."""

import datetime
from typing import Any

from pydantic import BaseModel

from mistral_serve.batch.row_identity import RowId

OWN_ROW = 0


class Reference(BaseModel):
    """A formula's range in one of the job's sheets, told so that it holds wherever rows and columns move."""

    sheet: str
    first: str  # columns, by name
    last: str
    top: int  # a row's number, or OWN_ROW for that of the formula
    bottom: int


class Typed(BaseModel):
    """A cell as a person left it."""

    value: Any = None
    is_time: bool = False  # the value is a date, a time or both, in ISO's form
    number_format: str | None = None
    formula: list[str | Reference] | None = None  # then `value` is what it last gave
    comment: str | None = None
    link: str | None = None  # to a file or a web page
    changed: bool = True  # or the value is the job's
    document: str = ""  # the row's, when this was typed

    @property
    def is_annotated(self) -> bool:
        return bool(self.comment or self.link)

    @property
    def content(self) -> Any:
        if not self.is_time:
            return self.value
        kind = datetime.datetime if "T" in self.value else datetime.time if ":" in self.value else datetime.date
        return kind.fromisoformat(self.value)


class TypedList(BaseModel):
    """All of a row's items. They have no names to be found by, so one edit makes the whole list the person's."""

    items: list[dict[str, Typed]]
    document: str = ""


class TypedRow(BaseModel):
    id: RowId
    cells: dict[str, Typed] = {}
    lists: dict[str, TypedList] = {}  # by the titles of their sheets
    retired: bool = False  # INPUT has lost it, so another document of its name is not meant

    @property
    def columns(self) -> list[str]:
        return [*self.cells, *self.lists]

    @property
    def typed(self) -> list[Typed | TypedList]:
        return [*self.cells.values(), *self.lists.values()]

    def is_outdated(self, typed: Typed | TypedList) -> bool:
        return bool(typed.document and self.id.document) and typed.document != self.id.document


class Header(BaseModel):
    text: str
    own: bool = False  # the person added the column
    comment: str | None = None


class Corrections(BaseModel):
    """All that was typed. The journal's last such line holds."""

    corrections: list[TypedRow]
    headers: dict[str, dict[str, Header]] = {}  # of the job's sheets, in the person's order
    sheets: dict[str, dict[str, Typed]] = {}  # the person's own, with their cells by address


class Record(BaseModel):
    """A row as it was written, which is what an edit differs from. Each cell is `noted`."""

    wrote: TypedRow
    answer: dict[str, str]  # generated_text and the fields; under a correction, what the model gave
    around: dict[str, str]  # INPUT's cells, the scores and the rest
    items: dict[str, list[dict[str, str]]] = {}  # likewise, by sheet
