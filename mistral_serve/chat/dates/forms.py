"""The printed forms that a grammar takes for a date. Each is a day of the calendar that the reader can convert.

A date that may have two meanings cannot end until the model has given it again in ISO's form, as in
"04/03/2027 (2027-03-04)". So the model has its say within the one reply, with no token drawn twice.
"""

from collections.abc import Callable, Iterable
from copy import deepcopy
from functools import cache

from mistral_serve.chat.dates.clock import AFTER_DATE, CLOCK
from mistral_serve.chat.dates.meanings import LAST_YEAR
from mistral_serve.chat.dates.places import STRING_RULES, find_dates
from mistral_serve.chat.grammar.keywords import CALENDAR, LEAP_YEAR
from mistral_serve.chat.grammar.walk import Schema, list_in, named_in
from mistral_serve.documents.notation import month_names, months_named, weekday_names

Spelling = Callable[[Iterable[int]], str]  # from some days or months, a pattern for any of them

_DEFINITION = "mistral-serve-{}"  # of each format
_NO_STRINGS = ["null", "boolean", "number", "array", "object"]
_LONG_MONTHS, _SHORT_MONTHS = (1, 3, 5, 7, 8, 10, 12), (4, 6, 9, 11)
# Each kind of year: any, and a leap year.
_FULL = r"[1-9]\d{3}", LEAP_YEAR
_SHORT = r"\d\d", "([02468][048]|[13579][26])"
_RECENT = r"(19|20)\d\d", f"(19(0[48]|[2468][048]|[13579][26])|20{_SHORT[1]})"
_NTH = "(st|nd|rd|th|er|º|°)?"


def with_printed_dates(schema: Schema) -> Schema:
    """`schema` has been narrowed."""
    widened = deepcopy(schema)
    definitions = named_in(widened, "$defs")
    if definitions.keys() & map(_DEFINITION.format, CALENDAR) or not (dates := find_dates(widened)):
        return schema
    for node in dates.nodes:
        name = _DEFINITION.format(node["format"])  # a pattern is slow to compile, so a schema has each once
        definitions[name] = {"type": "string", "pattern": f"^({_pattern(node['format'])})$"}
        others = [kind for kind in list_in(node, "type") or [node.get("type")] if kind != "string"]
        others = _NO_STRINGS if others == [None] else others
        for key in ("type", *STRING_RULES):
            node.pop(key, None)
        date = {"$ref": f"#/$defs/{name}"}
        node |= {"anyOf": [date, {"type": others}]} if others else date
    widened["$defs"] = definitions
    return widened


@cache
def _pattern(kind: str) -> str:
    if kind == "time":
        return CLOCK
    iso = _calendar("{y}-{m}-{d}", _FULL, days=_padded, months=_padded)
    weekday = rf"((?i:{'|'.join(sorted(weekday_names()))})\.?,? )?"
    # A model that would end its string after the date cannot, and would take any digit instead. So no year may grow.
    years, clock = (_RECENT, AFTER_DATE + CLOCK) if kind == "date-time" else (_FULL, "")
    return f"{weekday}({iso}|{_certain(years)}|{_unfinished()}|{_restated()}){clock}"


def _certain(years: tuple[str, str]) -> str:
    either = f"({years[0]}|{_SHORT[0]})", f"({years[1]}|{_SHORT[1]})"
    english = _named(month_names("en en_GB"))
    forms = [
        _calendar(r"{y}(/|\. ?|[年년] ?){m}(/|\. ?|[月월] ?){d}[日일]?", years),
        _calendar(r"{d}\.{m}\.{y}|{d}\. {m}\. {y}", either),
        _calendar(r"({d}/{m}|{m}/{d})/{y}|{m}\.{d}\.{y}", either, first_day=13),
        _calendar("({d}-{m}|{m}-{d})-{y}", _RECENT, first_day=13),
        _calendar(_day_first("{m}") + "{y}", either, months=_named(month_names())),
        _calendar(r"{d}{m}{y}|{m}\.?[ -]{d}" + _NTH + "(,? |-){y}", either, months=english),
        _calendar(r"{y}\.?[ -]{m}\.?[ -]{d}", years, months=_named(month_names("en hu"))),
    ]
    return "|".join(forms)


def _restated() -> str:
    """The dates that may have two meanings. The string cannot end after them, so their years are of our time."""
    low, days = _numbers(range(1, 13)), _numbers(range(1, 32))
    # Once it has been made to repeat the year, a small model knows what is wanted of it.
    in_full = [rf"{year} \({year}" for year in range(1900, 2100)]
    years = _any(in_full + [rf"{year % 100:02} \({year}" for year in range(LAST_YEAR - 99, LAST_YEAR + 1)])
    shared_names = _any(sorted(name for name in month_names() if len(months_named(name)) > 1))
    others = [
        _calendar("({d}-{m}|{m}-{d})-{y}|{y}-{m}-{d}", _SHORT),
        _day_first(f"(?i:{shared_names})").replace("{d}", days) + r"(19|20)?\d\d",
    ]
    month, iso = _padded(range(1, 13)), _calendar("{y}-{m}-{d}", _RECENT, days=_padded, months=_padded)
    return rf"({low}/{low}/|{low}-{low}-){years}-{month}-{month}\)|{_any(others)} \({iso}\)"


def _unfinished() -> str:
    """The years 19 and 20 can grow. These dates may end as they are, and then only other dates can settle them."""
    low = _numbers(range(1, 13))
    return f"{low}/{low}/(19|20)|" + _calendar("({d}-{m}|{m}-{d})-{y}", ("(19|20)", "20"))


def _day_first(name: str) -> str:
    return r"{d}(\. ?|" + _NTH + "([ /-]| del? | of | d'))" + name + r"\.?([ /-]|, | del? )"


def _any(choices: Iterable[str]) -> str:
    return f"({'|'.join(choices)})"


def _numbers(numbers: Iterable[int]) -> str:
    return _any(f"0?{number}" if number < 10 else str(number) for number in numbers)


def _padded(numbers: Iterable[int]) -> str:
    return _any(f"{number:02}" for number in numbers)


def _named(names: set[str]) -> Spelling:
    def spelling(months: Iterable[int]) -> str:
        meanings = [{month} for month in months]
        return f"(?i:{'|'.join(sorted(name for name in names if months_named(name) in meanings))})"

    return spelling


def _calendar(
    form: str, years: tuple[str, str], first_day: int = 1, days: Spelling = _numbers, months: Spelling = _numbers
) -> str:
    """The days that exist, in a form that has {d}, {m} and {y}."""
    year, leap_year = years
    kinds = [(_LONG_MONTHS, 31, year), (_SHORT_MONTHS, 30, year), ((2,), 28, year), ((2,), 29, leap_year)]
    return _any(form.format(d=days(range(first_day, last + 1)), m=months(which), y=y) for which, last, y in kinds)
