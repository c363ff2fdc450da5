"""What a row is known by from one run to the next, so that what a person typed in it stays with it."""

import hashlib
import json
import re
from collections.abc import Set
from typing import Any, NamedTuple

from mistral_serve.batch.cells import as_text, fold, is_blank
from mistral_serve.batch.prompts import Question
from mistral_serve.batch.readers.table import Row, Table
from mistral_serve.schemas import Part


class RowId(NamedTuple):
    input: str  # its path from OUTPUT's folder
    name: tuple[str, ...]  # the cells that a person knows it by
    cells: str  # a digest of all its cells
    document: str  # a digest of what the model is given of it, or empty if that cannot be read
    nth: int = 0  # among the rows of this name, from 1, if there are several


def identify(input: str, table: Table, row: Row, question: Question | None, wanted: Set[str]) -> RowId:
    name = tuple(noted(row.cells.get(column)) for column in table.columns[: table.naming_columns])
    document = ""
    if question:
        files = [part for message in question.messages for part in message.content if part.type == "file"]
        contents = [(as_text(_content(part, question)), part.page) for part in files]
        document = digest([contents, list(texts_of(table.as_meant(row), wanted).values())])
    return RowId(input, name, digest([*map(as_text, row.cells.values())]), document)


def _content(part: Part, question: Question) -> str | bytes:
    """The same whether a file comes by its path or, as with --encoding, as its bytes."""
    if isinstance(part.source, bytes):
        return hashlib.sha256(part.source).digest()
    return question.digests.get(part.url) or part.source


def texts_of(row: Row, wanted: Set[str]) -> dict[str, str]:
    """The cells that reach the model as text."""
    given = {name: value for name, value in row.cells.items() if fold(name) in wanted and fold(name) != "image"}
    return {name: as_text(value) for name, value in given.items() if not is_blank(value)}


def noted(value: Any) -> str:
    """A cell as the journal has it. A URL may be signed or hold a whole file, so a digest stands for it."""
    return re.sub(r"(?i)\b(https?://|data:\w+/)\S+", lambda url: f"url:{digest(url[0])[:12]}", as_text(value))


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
