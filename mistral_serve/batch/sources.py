"""`--sources`: read each answered row's documents, and look for its values in them. No model takes part."""

import json
import logging
from collections.abc import Iterator, Set
from itertools import islice
from typing import NamedTuple

from pydantic import BaseModel

from mistral_serve.batch.answerer import Task
from mistral_serve.batch.answers import Answer, Work
from mistral_serve.batch.cells import as_text
from mistral_serve.batch.journal import READING, Journal
from mistral_serve.batch.ledger import Ledger
from mistral_serve.batch.links import are_the_same, load
from mistral_serve.batch.page_search import find_sources
from mistral_serve.batch.prompts import Question
from mistral_serve.batch.readers.table import Table
from mistral_serve.batch.row_identity import digest, texts_of
from mistral_serve.documents.document import PICTURE_MARK
from mistral_serve.documents.fetch import file_parts
from mistral_serve.documents.reading import read_documents
from mistral_serve.errors import FieldPath, InvalidRequest
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.runtime.many import in_order

log = logging.getLogger(__name__)

SEARCH = 2  # goes up when the same answer and text give other sources
AT_ONCE = 8
_SIDE = 1540  # any size will do, since no picture is made


class _Searched(BaseModel):
    """A line of the journal. With it a rerun reads no document again, and a link may have expired."""

    searched: str
    sources: list[tuple[FieldPath, str]]


class _Search(NamedTuple):
    key: str
    task: Task
    answer: Answer
    texts: dict[str, str]  # of the row's own cells


def add_sources(table: Table, wanted: Set[str], work: Work, ledger: Ledger, journal: Journal) -> None:
    ledger.remember((line.searched, line.sources) for line in journal.read(_Searched, "searched"))

    def to_search() -> Iterator[_Search]:
        for number, row in enumerate(islice(table.rows(), ledger.count_rows()), start=1):
            if not (answer := ledger.answer(number)).error:
                key, question = ledger.asked(number)
                key = digest([SEARCH, READING, key, answer.generated_text, answer.links])
                if (found := ledger.recall(key)) is not None:
                    ledger.amend(number, answer.model_copy(update={"sources": found}))
                else:
                    texts = _own_texts(texts_of(table.as_meant(row), wanted), question)
                    yield _Search(key, work.task(number, question), answer, texts)

    searches, begun = to_search(), False
    while chunk := list(islice(searches, AT_ONCE)):
        if not begun:
            begun = True
            log.info("Looking for the values in their documents.")
        read = wait_for(in_order(lambda search: _pages(search, work), chunk, AT_ONCE))
        for (key, task, answer, texts), pages in zip(chunk, read, strict=True):
            if isinstance(pages, InvalidRequest):
                log.warning("Row %s has no sources: %s", task.row, pages.cause)
                continue
            value = json.loads(answer.generated_text or "null")
            found = list(find_sources(value, work.shared.json_schema or {}, pages | texts).items())
            journal.append(_Searched(searched=key, sources=found).model_dump())
            ledger.amend(task.row, answer.model_copy(update={"sources": found}))


def _own_texts(cells: dict[str, str], question: Question) -> dict[str, str]:
    """Not `--prompt` or `--system`, from whose examples a model may have copied a value."""
    if question.column != "messages":
        return {as_text(name): text for name, text in cells.items()}
    said = (part.text for each in question.messages if each.role in ("user", "tool") for part in each.content)
    return {"messages": text} if (text := "\n".join(filter(None, said))) else {}


async def _pages(search: _Search, work: Work) -> dict[str, str] | InvalidRequest:
    """The text of each page, by what a source calls it."""
    try:
        request, links = await load(search.task, work.settings)
        if not are_the_same(search.answer.links, links):
            return InvalidRequest("image", "its link may give another file now than the one that was answered")
        documents = await read_documents(request, work.settings, _SIDE)
    except InvalidRequest as error:
        return error
    pages: dict[str, str] = {}
    for place, field in enumerate(file_parts(request), start=1):
        file = f"file {place}, " if len(documents) > 1 else ""
        for number, page in documents[field].pages.items():
            # A mail's or a Word file's "pages" are numbered by us, so a person knows them only by their headings.
            name = file + (page.heading[:1].lower() + page.heading[1:].removesuffix(":") or f"page {number}")
            pages[f"{name} ({number})" if name in pages else name] = PICTURE_MARK.sub("", page.text)
    return pages
