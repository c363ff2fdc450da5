"""What a spreadsheet program does to cells that nobody touched, which must not pass for corrections."""

import contextlib
import datetime
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from mistral_serve.batch.cells import as_text
from mistral_serve.batch.row_identity import noted
from mistral_serve.batch.values import TRUTH_VALUES, as_given, is_serial_of, printed, spelling
from mistral_serve.batch.writers.columns import Column
from mistral_serve.documents.notation import (
    COMMA,
    DAY_FIRST,
    MONTH_FIRST,
    POINT,
    UNKNOWN,
    Notation,
    Value,
    months_named,
)

_WIDTH = 11  # Excel saves a number in a CSV as it shows it, and shows this many characters
_SHORTENED = re.compile(r"\S*… \[all of it is in the sheet '.*'\]$")
_RESPELT = {"code": re.compile(r"0\d+"), "date": re.compile(r"\d{4}-\d\d-\d\d")}


@dataclass(frozen=True)
class Saving:
    """How one file was saved. A workbook keeps each cell's type, but in a CSV all is spelt anew."""

    is_csv: bool
    notation: Notation = UNKNOWN
    spared: set[tuple[str, str]] = field(default_factory=set)  # a column, and a kind of text that it still has

    @classmethod
    def of_csv(cls, cells: Iterable[tuple[str, str, Any]]) -> "Saving":
        """From each cell's column, what was written, and what it has now."""
        spared, votes = set(), Counter[str]()
        for column, written, now in cells:
            if written == now:
                spared |= {(column, kind) for kind, form in _RESPELT.items() if form.fullmatch(written)}
            if (found := printed(now)) and "" not in found.readings:
                before = as_given(written)
                for style, values in found.readings.items():
                    # 25/03/27 settles it. Without such a cell, the style is that by which most cells are unchanged.
                    votes[style] += 1000 if len(found.readings) == 1 else bool(before and values & before.values())
        pairs = [(POINT, COMMA), (COMMA, POINT), (DAY_FIRST, MONTH_FIRST), (MONTH_FIRST, DAY_FIRST)]
        return cls(True, frozenset(style for style, other in pairs if votes[style] > votes[other]), spared)

    def keeps(self, column: str, written: str, now: Any) -> bool:
        """Whether a cell still has what was written."""
        text = noted(now)
        if text == written or _trimmed(text) == _trimmed(written) or (written, text) == ("nan", ""):
            return True
        if _RESPELT["date"].fullmatch(written) and (day := printed(written)) and is_serial_of(day, now):
            return True
        if self.is_csv:
            return _lost_letters(written, text) or self._respelt(column, written, text)
        if isinstance(now, str):
            return bool(_SHORTENED.search(text)) and _trimmed(written).startswith(_trimmed(_SHORTENED.sub("", text)))
        return _same_in_a_workbook(written, now)

    def as_meant(self, now: Any, column: Column) -> Any:
        """What was typed into a CSV, as a number or in ISO's form where the field is such and the text is clear."""
        if self.is_csv and column.type == "boolean":
            return next((truth for truth, words in TRUTH_VALUES.items() if spelling(now) in words), now)
        found = printed(now) if self.is_csv else None
        if not found or len(values := found.values(self.notation)) > 1:
            return now
        [value] = values
        if isinstance(value, Decimal) and column.type in ("number", "integer"):
            return int(value) if value == int(value) else float(value)
        return as_text(value) if isinstance(value, datetime.date) and column.format == "date" else now

    def _respelt(self, column: str, written: str, text: str) -> bool:
        if any(form.fullmatch(written) and (column, kind) in self.spared for kind, form in _RESPELT.items()):
            return False  # a program would have done the same to the others
        if written in ("true", "false"):
            return spelling(text) in TRUTH_VALUES[written == "true"]
        if (
            written[-1:].isdigit()
            and re.search(r"[^\W\d]", text)
            and _day_and_month(written, "-./") & _day_and_month(text, "-./")
        ):
            return True
        before, now = as_given(re.sub(r"^\+?0*(?=\d)", "", written)), printed(text)
        if not before or not now:
            return False
        shortened = len(written.lstrip("-")) > _WIDTH and (len(text) >= _WIDTH - 3 or "E" in text)
        return any(
            one == other or (shortened and _rounds_to(one, other, "E" in text))
            for one in before.values()
            for other in now.values(self.notation)
        )


def loosely(value: Any) -> str:
    """The same for a cell before and after any saving, and seldom for two cells that differ."""
    text = _trimmed(noted(value))[:200].casefold()
    if text == "nan" or (text in TRUTH_VALUES[True] + TRUTH_VALUES[False] and not text.isdigit()):
        return str(text in TRUTH_VALUES[True]) * (text != "nan")
    if pairs := _day_and_month(text, "-/"):
        return str(min(pairs))
    found = printed(re.sub(r"^0+(?=\d)(?=\d+$)", "", text))
    if not found:
        return text
    first = min(found.values())
    if isinstance(first, datetime.date):
        return f"{first.year % 100} {sorted([first.month, first.day])}"
    return f"{float(first):.{6 if abs(first) >= 10**_WIDTH else _WIDTH if first == int(first) else 8}g}"


def _trimmed(text: str) -> str:
    text = unicodedata.normalize("NFC", text)
    return re.sub(r"[\x00-\x08\x0b\x0c\x0e-\x1f]", "", re.sub(r"\r\n?", "\n", text)).strip()


def _same_in_a_workbook(written: str, now: Any) -> bool:
    if isinstance(now, datetime.datetime | datetime.time):  # which lose their time zone, and parts of a second
        return as_text(now).partition(".")[0] == re.sub(r"(?<=:\d\d)[.+Z-].*", "", written.replace(" ", "T"))
    if isinstance(now, float) and (span := re.fullmatch(r"(?:(\d+) days?, )?(\d+):(\d\d):([\d.]+)", written)):
        days = int(span[1] or 0) + (int(span[2]) + (int(span[3]) + float(span[4]) / 60) / 60) / 24
        return math.isclose(days, now, abs_tol=1e-5)
    before, after = as_given(written), printed(now)
    if not before or not after:
        return False
    if isinstance(now, float):  # of which 15 digits are kept
        return any(isinstance(one, Decimal) and math.isclose(one, now, rel_tol=1e-14) for one in before.values())
    return bool(after.values() & {_rounded(one) for one in before.values()})


def _rounded(value: Value) -> Value:
    """2.9999999999999996 comes back as 3."""
    return Decimal(f"{value:.15g}") if isinstance(value, Decimal) else value


def _rounds_to(long: Value, short: Value, has_exponent: bool) -> bool:
    if not isinstance(long, Decimal) or not isinstance(short, Decimal):
        return False
    if has_exponent or long == int(long):  # 1.23457E+15, or a code that has lost its digits from the 16th on
        return math.isclose(long, short, rel_tol=1e-5 if has_exponent else 1e-14) and (
            has_exponent or abs(long) >= 10**15
        )
    return abs(long - short) <= Decimal(10) ** (max(long.adjusted(), 0) + 2 - _WIDTH)


def _day_and_month(text: str, marks: str) -> set[tuple[int, ...]]:
    """In either order. 1-2 comes back as 02-Jan, and where dates have points, 12.5 as 12. Mai."""
    if numbers := re.fullmatch(rf"(\d\d?)[{marks}](\d\d?)", text):
        return {tuple(sorted(map(int, numbers.groups())))}
    named = re.fullmatch(r"(?P<n>\d\d)[-. ]+(?P<name>\D+)", text) or re.fullmatch(r"(?P<name>\D+)[- ](?P<n>\d\d)", text)
    return {tuple(sorted([int(named["n"]), month])) for month in months_named(named["name"])} if named else set()


def _lost_letters(written: str, text: str) -> bool:
    """By way of an encoding that lacks them, or of UTF-8 that was opened as a Western encoding."""
    if written.isascii():
        return False
    with contextlib.suppress(UnicodeError):
        if text.encode("cp1252").decode() == written:
            return True
    return len(text) == len(written) and all(
        one == other or (other in "?�" and not one.isascii()) for one, other in zip(written, text, strict=True)
    )
