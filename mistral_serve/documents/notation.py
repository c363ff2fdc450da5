"""Numbers and dates as they are printed in one country or another. Babel knows the locales.

A text such as 1.234 or 04/03/27 has a reading in each of two styles, and only its neighbours can tell which is meant.
"""

import contextlib
import datetime
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import cache, lru_cache
from typing import NamedTuple

from babel import Locale
from babel.numbers import NumberFormatError, get_decimal_symbol, get_group_symbol, parse_decimal

Value = Decimal | datetime.date
Notation = frozenset[str]  # the styles that a text is known to use
POINT, COMMA, DAY_FIRST, MONTH_FIRST = "point", "comma", "day first", "month first"
UNKNOWN: Notation = frozenset()

_GROUPINGS = {"en": POINT, "en_IN": POINT, "de": COMMA}  # other locales only put another mark between the groups
_LANGUAGES = (
    "en en_GB de de_AT fr es ca pt it nl da nb sv fi et lv lt pl cs sk sl hr sr_Latn sr hu ro bg el ru uk tr ar fa he "
    "hi bn id ms"
)
_MAX_DIGITS = 24  # Decimal rounds what is much longer

# Each character becomes one other, so that places in the line stay as they are.
_PLAIN = str.maketrans("‐‑‒–−－’٬\xa0\u2009\u202f٫．，／", "------''   ..,/")
_NUMBER = re.compile(r"\d{1,3}(?: \d{3})+(?:[.,]\d+)?(?![.,]?\d)|\d+(?:[.,']\d+)*|(?<![\w.,])\.\d+")
_MINUS = re.compile(r"(?<![\w-])-(?:[A-Z]{0,2}[^\w\s-]|[A-Z]{3})?$|(?<=[^\w\s-])-$|\b[A-Z]{3} -$")
_MAYBE_MINUS = re.compile(r"(?:^|\D)- ?(?:[A-Z]{0,2}[^\w\s-] ?|[A-Z]{3} ?)?$")
_MAYBE_MINUS_AFTER = re.compile(r"(?: ?[^\w\s,.-]| [A-Z]{3})?(?:\)|-(?!\w)| ?CR\b)")

_DAY, _YEAR = r"(?P<d>\d\d?)(?:st|nd|rd|th|er|[º°.])?", r"'?(?P<y>\d{4}|\d\d)"
_NAME, _GAP = r"(?P<name>[^\s\d.,/'’:()-]{3,})\.?", r"(?:[ ,/-]{0,2}| del? | of | d')"
_DATES = [
    # In a lookahead, since what looks like a date and is none may overlap one that is.
    re.compile(rf"(?<!\d)(?<!\d[.,/])(?=({form})(?![.,/]?\d))", re.IGNORECASE)
    for form in (
        r"(?P<y>\d{4})(?:[-/]|[.年년] ?)(?P<m>\d\d?)(?:[-/]|[.月월] ?)(?P<d>\d\d?)[日일]?",
        r"(?P<d>\d\d?)(?P<mark>[-/]|\. ?| / )(?P<m>\d\d?)(?P=mark)(?P<y>\d{4}|\d\d)",
        rf"{_DAY}{_GAP}{_NAME}{_GAP}{_YEAR}",
        rf"\b{_NAME}[ -]?{_DAY}[ ,-]{{1,2}}{_YEAR}",
        rf"(?P<y>\d{{4}})\.?[ -]{_NAME}[ -]{_DAY}",
    )
]


class Printed(NamedTuple):
    start: int
    end: int
    readings: dict[str, set[Value]]  # by style, or under "" where the style makes no difference

    def values(self, notation: Notation = UNKNOWN) -> set[Value]:
        return set().union(*(self.readings[style] for style in self.styles(notation)))

    def styles(self, notation: Notation = UNKNOWN) -> set[str]:
        """More than one, if it is ambiguous."""
        return self.readings.keys() & notation or set(self.readings)


def notation_of(printed: Iterable[Printed]) -> Notation:
    """Beside 3.371,93 a comma is the decimal mark, and beside 25/03/27 the day comes first."""
    return frozenset(style for each in printed if len(each.readings) == 1 for style in each.readings if style)


def notation_in(locale: Locale) -> Notation:
    pattern = locale.date_formats["short"].pattern
    mark = COMMA if get_decimal_symbol(locale) == "," else POINT
    return frozenset([mark, DAY_FIRST if pattern.index("d") < pattern.index("M") else MONTH_FIRST])


def plain(text: str) -> str:
    """With ASCII's digits, signs and spaces. A raised digit is none, so $480² is 480."""
    if text.isascii():
        return text
    return re.sub(r"\d", lambda digit: str(unicodedata.decimal(digit[0])), text).translate(_PLAIN)


def dates_in(line: str) -> list[Printed]:
    matches = (match for form in _DATES for match in form.finditer(plain(line)))
    return [Printed(*match.span(1), readings) for match in matches if (readings := _days(match.groupdict()))]


def whole_date(text: str) -> Printed | None:
    """Around it there may be only a weekday, or a word for "year"."""
    for each in dates_in(text):
        before, after = text[: each.start], text[each.end :]
        if re.fullmatch(r"([^\W\d]+\.?,? )?", before) and re.fullmatch(r"( [^\W\d])?\.?", after):
            return each
    return None


def numbers_in(line: str) -> Iterator[Printed]:
    """Each is taken whole, so 3.371,93 holds neither 3.371 nor 93."""
    line = plain(line)
    for match in _NUMBER.finditer(line):
        spans = [match.span()] if _amounts(match[0]) else []
        # A list with no spaces, as in CSV; or a quantity before a price, since spaces between groups go with a comma.
        if not spans or re.search(r" .*\.", match[0]):
            pieces = re.finditer(r"[^ ]+" if spans else r"[^ ,]+", match[0])
            spans += [(match.start() + piece.start(), match.start() + piece.end()) for piece in pieces]
        for start, end in spans:
            factors = _factors(line[max(start - 8, 0) : start], line[end : end + 8])
            readings: dict[str, set[Value]] = {
                style: {amount * factor for factor in factors} for style, amount in _amounts(line[start:end]).items()
            }
            if readings:
                yield Printed(start, end, readings)


def months_named(name: str) -> set[int]:
    """`Listopad` is October in Croatian, and November in Polish."""
    return _months().get(_unaccented(name), set())


def month_names(languages: str = _LANGUAGES) -> set[str]:
    """In lower case, with and without their accents. They are those that a date can be read by."""
    names = {name.lower() for name, _ in _numbered_months(languages)}
    names |= set(filter(str.isascii, map(_unaccented, names)))
    return {name for name in names if re.fullmatch(_NAME, name)}


def weekday_names() -> set[str]:
    """In lower case. They are those that `whole_date` passes over, and that name no month."""
    days = [Locale.parse(language).days["format"] for language in _LANGUAGES.split()]
    names = (name for each in days for width in ("wide", "abbreviated") for name in each[width].values())
    return {name for name in (name.lower().rstrip(".") for name in names) if name.isalpha() and not months_named(name)}


def is_currency_sign(text: str) -> bool:
    return bool(text) and (unicodedata.category(text[-1]) == "Sc" or text.rstrip(".") in _currencies())


def _factors(before: str, after: str) -> list[Decimal]:
    signs = [1]
    if _MINUS.search(before):
        signs = [-1]
    elif _MAYBE_MINUS.search(before) or _MAYBE_MINUS_AFTER.match(after):  # a dash or a bracket may mean neither
        signs = [1, -1]
    scales = [1, 100] if re.match(" ?%", after) else [1]
    return [Decimal(sign) / scale for sign in signs for scale in scales]


@lru_cache(4096)
def _amounts(text: str) -> dict[str, Decimal]:
    if text.isdigit():
        return {"": Decimal(text)}
    found = {}
    for locale, style in _GROUPINGS.items():
        group, mark = get_group_symbol(locale), get_decimal_symbol(locale)
        whole, _, fraction = re.sub("[ ']", group, text).partition(mark)
        if len(whole) <= _MAX_DIGITS and re.fullmatch(r"\d*", fraction):
            with contextlib.suppress(NumberFormatError):
                found[style] = Decimal(f"{parse_decimal(whole or '0', locale, strict=True)}.{fraction}")
    return {"": found[POINT]} if len(found) == 2 and found[POINT] == found[COMMA] else found


def _days(parts: dict[str, str]) -> dict[str, set[Value]]:
    years = [int(parts["y"])] if len(parts["y"]) == 4 else [1900 + int(parts["y"]), 2000 + int(parts["y"])]

    def days(months: Iterable[int], day: int) -> set[Value]:
        found: set[Value] = set()
        for year, month in ((year, month) for year in years for month in months):
            with contextlib.suppress(ValueError):
                found.add(datetime.date(year, month, day))
        return found

    first = int(parts["d"])
    if "name" in parts:
        readings = {"": days(months_named(parts["name"]), first)}
    elif "mark" not in parts or first == int(parts["m"]):
        readings = {"": days([int(parts["m"])], first)}
    else:
        readings = {DAY_FIRST: days([int(parts["m"])], first), MONTH_FIRST: days([first], int(parts["m"]))}
        if "." in parts["mark"]:  # no locale that writes points puts the month first
            readings = {"": readings[DAY_FIRST] or readings[MONTH_FIRST]}
    return {style: found for style, found in readings.items() if found}


@cache
def _months() -> dict[str, set[int]]:
    months = defaultdict(set)
    for name, number in _numbered_months(_LANGUAGES):
        months[_unaccented(name)].add(number)
    return dict(months)


def _numbered_months(languages: str) -> Iterator[tuple[str, int]]:
    for language in languages.split():
        for context in ("format", "stand-alone"):
            for width in ("wide", "abbreviated"):
                for number, name in Locale.parse(language).months[context][width].items():
                    yield re.sub(r"^(de |d’)|\.$", "", name), number
        if language == "de":
            yield "Mrz", 3  # as Excel has it


@cache
def _currencies() -> set[str]:
    locales = [Locale.parse(language) for language in _LANGUAGES.split()]
    signs = {sign.rstrip(".") for locale in locales for sign in locale.currency_symbols.values()}
    return signs | set(locales[0].currencies)


def _unaccented(name: str) -> str:
    return "".join(each for each in unicodedata.normalize("NFKD", name.casefold()) if not unicodedata.combining(each))
