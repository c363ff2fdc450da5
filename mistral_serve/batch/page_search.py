"""Where the values of an answer stand in its document's text, and which of them stand nowhere."""

import datetime
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from mistral_serve.batch.cells import fold
from mistral_serve.batch.values import as_given
from mistral_serve.batch.writers.columns import NOT_FOUND
from mistral_serve.batch.writers.fields import Field, Schema, child_of, item_of, whole
from mistral_serve.documents.notation import Printed, Value, dates_in, notation_of, numbers_in, plain
from mistral_serve.errors import FieldPath

MAX_LINE = 200  # characters of a line that are shown, since a paragraph may be one line
MAX_QUOTE = 300  # a longer value is the model's own prose
MAX_LINES = 10  # that are shown for a list or an object

_LETTER = "0-9A-Za-zÀ-ɏ"  # not \w, since Chinese has no spaces around a code


class _Line(NamedTuple):
    page: str
    text: str
    offset: int  # in its page


_Hits = dict[_Line, int]  # with the value's place in each line


def find_sources(answer: Any, schema: Schema, pages: Mapping[str, str]) -> dict[FieldPath, str]:
    """`pages` has each text by what it is called, such as "page 2"."""
    return dict(_sources(answer, whole(schema), (), schema, _Text(pages), Counter()))


class _Text:
    def __init__(self, pages: Mapping[str, str]) -> None:
        self._pages = {page: unicodedata.normalize("NFC", text) for page, text in pages.items()}
        self._lines = {
            page: [_Line(page, line[0], line.start()) for line in re.finditer(r"[^\r\n]+", text)]
            for page, text in self._pages.items()
        }
        self.without_text = [page for page, text in pages.items() if not text.strip()]
        self.has_text = len(self.without_text) < len(pages)
        found = [(line, each) for lines in self._lines.values() for line in lines for each in _printed_in(line.text)]
        notation = notation_of(each for _, each in found)
        self._values: dict[Value, list[tuple[_Line, Printed]]] = defaultdict(list)
        for line, each in found:
            for value in each.values(notation):
                self._values[value].append((line, each))

    def find(self, value: Any) -> _Hits:
        if value is None or isinstance(value, bool | list | dict):
            return {}
        if not (meant := as_given(value)):
            return self._find_text(str(value))
        days_or_amounts = {each.date() if isinstance(each, datetime.datetime) else each for each in meant.values()}
        hits = [hit for each in days_or_amounts for hit in self._values.get(each, [])]
        if isinstance(value, str) and value.isdigit():  # it may be a code, and then 1042 is not F27/1042
            hits = [(line, each) for line, each in hits if not line.text[each.start : each.end].isdigit()]
        if not hits and isinstance(value, str):  # it may be a copy, and 1.234 is then found whatever it means
            return self._find_text(value)
        return {line: each.start for line, each in hits}

    def _find_text(self, value: str) -> _Hits:
        """As `values.spelling` compares, and never a part of a longer word, code or number."""
        letters = "".join(plain(unicodedata.normalize("NFC", value)).split())
        if not letters or len(letters) > MAX_QUOTE:
            return {}
        pattern = r"\s*".join(map(re.escape, letters))
        if re.match(f"[{_LETTER}]", letters):
            pattern = rf"(?<![{_LETTER}])(?<![{_LETTER}][-/])(?<!\d[.,']){pattern}"
        if re.match(r"\d{3}([.,]|$)", letters):
            pattern = rf"(?<!\d ){pattern}"
        if re.match(f"[{_LETTER}]", letters[-1]):
            pattern = rf"{pattern}(?![{_LETTER}]|[-/][{_LETTER}]|[.,']\d)"
        hits: _Hits = {}
        for page, text in self._pages.items():
            for match in re.finditer(pattern, plain(text), re.IGNORECASE):
                line = next(line for line in reversed(self._lines[page]) if line.offset <= match.start())
                hits.setdefault(line, match.start() - line.offset)
        return hits


def _printed_in(line: str) -> Iterator[Printed]:
    """Of a date's digits, only its year is a number too."""
    yield from (dates := dates_in(line))
    for each in numbers_in(line):
        within = [day for day in dates if day.start <= each.start < day.end]
        if not within or any(Decimal(day.year) in each.values() for day in _days(within)):
            yield each


def _days(dates: list[Printed]) -> list[datetime.date]:
    return [day for each in dates for day in each.values() if isinstance(day, datetime.date)]


def _sources(
    value: Any, field: Field, path: FieldPath, schema: Schema, text: _Text, beside: Counter[_Line]
) -> Iterator[tuple[FieldPath, str]]:
    """`beside` counts, for each line, the values of the same item of a list that stand in it."""
    if not isinstance(value, list | dict):
        if source := _source(value, field, path, text, beside):
            yield path, source
        return
    if isinstance(value, list):
        within = [(index, each, item_of(field, schema)) for index, each in enumerate(value)]
    else:
        within = [(key, each, child_of(field, key, schema)) for key, each in value.items()]
        if path and isinstance(path[-1], int):
            beside = Counter(line for each in value.values() for line in text.find(each))
    found = [each for step, part, kind in within for each in _sources(part, kind, (*path, step), schema, text, beside)]
    yield from found
    if lines := list(dict.fromkeys(line for _, source in found for line in source.split("\n"))):
        yield path, NOT_FOUND if NOT_FOUND in lines else "\n".join(lines[:MAX_LINES])


def _source(value: Any, field: Field, path: FieldPath, text: _Text, beside: Counter[_Line]) -> str | None:
    if value is None or isinstance(value, bool):
        return None
    if not text.has_text:
        return "the page has no text" if len(text.without_text) == 1 else "the document has no text"
    if hits := text.find(value):
        label = re.findall(r"[^\W_]{3,}", fold(next((step for step in reversed(path) if isinstance(step, str)), "")))

        def likelihood(line: _Line) -> tuple[int, int]:
            return beside[line], len(set(label) & set(re.findall(r"\w+", fold(line.text))))

        line = max(hits, key=likelihood)
        start = max(hits[line] - MAX_LINE // 2, 0) if len(line.text) > MAX_LINE else 0
        shown = "…" * bool(start) + line.text[start : start + MAX_LINE] + "…" * (len(line.text) > start + MAX_LINE)
        return f"{line.page}: " + re.sub(r"\t+", " ", shown.strip())
    if field.is_a_choice or not (as_given(value) or _is_identifier(str(value))):
        return None  # a category or a summary need not stand anywhere
    return f"not found, but {text.without_text[0]} has no text" if text.without_text else NOT_FOUND


def _is_identifier(value: str) -> bool:
    """Such as INV-1042, an IBAN or a mail address, and unlike "12 Main Street"."""
    words = value.split()
    if len(words) == 1:
        return bool(re.search(r"\d|\w@\w", value)) and not re.search(r"[\u2e80-\uffff]{4}", value)  # a Chinese sentence
    return bool(re.search(r"\d", value)) and not any(
        re.search(r"[^\W\d]{4}", word) and not word.isupper() for word in words
    )
