"""When two cells hold the same value, however each is spelt. Sources, corrections and scores all go by this."""

import contextlib
import datetime
import json
import math
import re
from decimal import Decimal
from typing import Any

from pydantic import TypeAdapter, ValidationError

from mistral_serve.batch.cells import as_text, fold, is_blank
from mistral_serve.documents.notation import (
    UNKNOWN,
    Notation,
    Printed,
    Value,
    is_currency_sign,
    numbers_in,
    plain,
    whole_date,
)

JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d{1,3})?", re.ASCII)
TRUTH_VALUES = {
    True: ("true", "yes", "y", "1", "wahr", "vrai", "verdadero", "vero", "waar", "verdadeiro", "prawda"),
    False: ("false", "no", "n", "0", "falsch", "faux", "falso", "onwaar", "fałsz"),
}
_YES_OR_NO = (  # with what people type, though no spreadsheet writes it
    (*TRUTH_VALUES[True], "ja", "oui", "sí", "sì", "si", "sim", "tak"),
    (*TRUTH_VALUES[False], "nein", "non", "nee", "nej", "não", "nie"),
)
_NOTHING = ("null", "none", "nan", "n/a", "na", "#n/a", "-")
_TIME = re.compile(r"(?i)[ ,T]+([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d)(?:\.\d+)?)?(?: ?([ap])m)?(?:Z|[+-]\d\d:?\d\d)?$")
_MOMENT = TypeAdapter(datetime.datetime)


class Ambiguous(Exception):
    """A known value, such as 1.234, is right in one style and wrong in the other."""


def printed(value: Any) -> Printed | None:
    """The number or the date that a whole cell holds, if it holds one. With a time, a date is a datetime."""
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal | datetime.date):
        return None
    if isinstance(value, datetime.date):
        return printed(value.isoformat())
    if not isinstance(value, str):
        if not isinstance(value, int) and not math.isfinite(value):
            return None
        # A spreadsheet keeps 15 digits.
        return Printed(0, 0, {"": {Decimal(f"{value:.15g}" if isinstance(value, float) else value)}})
    text = plain(value).strip()
    if len(text) > 60 or not re.search(r"\d", text):
        return None
    return _moment(text) or _amount(text)


def as_given(value: Any) -> Printed | None:
    """Of a job's own cell, in which a bare number is JSON's: 1.234 is not 1234."""
    return printed(Decimal(value) if isinstance(value, str) and JSON_NUMBER.fullmatch(value) else value)


def spelling(value: Any) -> str:
    """Letter case and spaces set no texts apart, so an IBAN is the same in groups of four."""
    return fold(plain(as_text(value))).replace(" ", "")


def structured(value: Any) -> Any:
    """A list or an object, where a cell has one as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def same(given: Any, known: Any, notation: Notation = UNKNOWN) -> bool:
    """Whether a job's value is the known one, which is written in `notation`. It may raise `Ambiguous`."""
    given, known = structured(given), structured(known)
    if is_blank(given) or is_blank(known):
        return is_blank(given) and (is_blank(known) or spelling(known) in _NOTHING)
    if isinstance(given, list):
        items = known if isinstance(known, list) else [known]
        if isinstance(known, str) and len(given) > 1:  # as a person types a list
            items = re.split(r"[;|\n]" if re.search(r"[;|\n]", known) else ",", known)
        return _same_items(given, items, notation)
    if isinstance(known, dict) and isinstance(given, dict):  # it may cover only some of the keys
        by_name = {fold(key): value for key, value in given.items()}
        return all(same(by_name.get(fold(key)), value, notation) for key, value in known.items())
    if isinstance(given, bool) or isinstance(known, bool):
        return any(spelling(given) in words and spelling(known) in words for words in _YES_OR_NO)
    if isinstance(given, str) and isinstance(known, str) and spelling(given) == spelling(known):
        return True
    if isinstance(known, str) and not isinstance(given, str):
        known = re.sub(r"^0+(?=\d+$)", "", known)  # in a field of numbers, 007 is no code
    if (moments := [*filter(None, map(_with_offset, (given, known)))])[1:]:
        return moments[0] == moments[1]
    ours, theirs = as_given(given), printed(known)
    if not ours or not theirs:
        return spelling(given) == spelling(known)
    if is_serial_of(ours, known):
        return True
    verdicts = {bool(ours.values() & theirs.readings[style]) for style in theirs.styles(notation)}
    if len(verdicts) > 1:
        raise Ambiguous(known)
    return verdicts.pop()


def is_serial_of(date: Printed, cell: Any) -> bool:
    """A spreadsheet's date that has lost its format shows the count of its day."""
    is_count = re.fullmatch(r"\d{5}", text := as_text(cell))
    return bool(is_count) and datetime.date(1899, 12, 30) + datetime.timedelta(int(text)) in date.values()


def _same_items(given: list[Any], known: list[Any], notation: Notation) -> bool:
    """In any order."""
    left = list(given)
    for item in known:
        place = next((place for place, other in enumerate(left) if same(other, item, notation)), None)
        if place is None:
            return False
        del left[place]
    return not left


def _with_offset(value: Any) -> datetime.datetime | None:
    if re.match(r"\d{4}-\d\d-\d\d[T ]", text := as_text(value)):
        with contextlib.suppress(ValidationError):
            moment = _MOMENT.validate_python(text)
            return moment if moment.tzinfo else None
    return None


def _moment(text: str) -> Printed | None:
    time = _TIME.search(text)
    found = whole_date(text[: time.start()] if time else text)
    if not found or not time:
        return found
    hours = int(time[1]) % 12 + 12 * (time[4] in "pP") if time[4] else int(time[1])
    if not (since := datetime.timedelta(hours=hours, minutes=int(time[2]), seconds=int(time[3] or 0))):
        return found

    def at_that_time(day: Value) -> Value:
        assert isinstance(day, datetime.date)
        return datetime.datetime.combine(day, datetime.time.min) + since

    return found._replace(readings={style: set(map(at_that_time, days)) for style, days in found.readings.items()})


def _amount(text: str) -> Printed | None:
    if re.fullmatch(r"-?\d([.,]\d+)?[eE][+-]\d{1,3}", text):
        return printed(Decimal(text.replace(",", ".")))
    found = next(numbers_in(text), None)
    if not found or re.match(r"0\d", text[found.start :]):  # 007 is a code
        return None
    before, after = text[: found.start], re.sub(r"^[.,]-+|^\.(?= |$)", "", text[found.end :])
    signs = [part for side in (before, after) if (part := side.strip(" +-()%"))]
    # R1042 and PEN-12 are codes too.
    if signs[1:] or not all(map(is_currency_sign, signs)) or re.search(r"(?<![A-Z]{2})[A-Za-z]$|\w-$", before):
        return None
    negative = "-" in before + after or ("(" in before and ")" in after)
    readings: dict[str, set[Value]] = {
        style: {-abs(each) if negative else abs(each) for each in amounts if isinstance(each, Decimal)}
        for style, amounts in found.readings.items()
    }
    return found._replace(readings=readings)
