"""Which day a printed date is."""

import datetime
import re
from collections.abc import Iterable
from contextlib import suppress

from mistral_serve.documents.notation import UNKNOWN, Notation, notation_of, plain, whole_date
from mistral_serve.errors import InvalidRequest, Where

LAST_YEAR = 2049  # that two digits stand for. It does not move with the clock, or a request's answer would

Doubts = dict[str, set[str]]  # by a date as it is printed, the days that it may be
Orders = dict[str, Notation]  # by a date in figures, how the text that holds it writes them

_YEAR_MAY_LEAD = re.compile(r"^\D*(\d\d)-(\d\d?)-(\d\d?)$")
_IN_FIGURES = re.compile(r"(?<![\w/.-])\d\d?(?:/\d\d?/(?:\d\d){1,2}|-\d\d?-\d{4})(?![\d/-])")


def order_of(dates: Iterable[str]) -> Notation:
    """Whether they put the day first or the month. They may show both, or neither."""
    return notation_of(filter(None, map(whole_date, dates)))


def orders_in(texts: Iterable[str]) -> Orders:
    """A date follows the others in its own message or document. Those elsewhere may be of another country."""
    orders: Orders = {}
    for text in texts:
        order = order_of(dates := set(_IN_FIGURES.findall(text)))
        orders |= {date: orders.get(date, UNKNOWN) | order for date in dates}
    return orders


def figures_in(text: str) -> str:
    """Of a date, the part whose order may be in doubt. It is empty if there is none."""
    return found[0] if (found := _IN_FIGURES.search(text)) else ""


def meanings(text: str, order: Notation) -> set[str]:
    """In ISO's form."""
    found = whole_date(text := plain(text).strip())
    days = {day for day in (found.values(order) if found else ()) if isinstance(day, datetime.date)}
    if parts := _YEAR_MAY_LEAD.search(text):
        for century in (1900, 2000):
            with suppress(ValueError):
                days.add(datetime.date(century + int(parts[1]), int(parts[2]), int(parts[3])))
    if len({day.year for day in days}) > 1:
        days = {day for day in days if LAST_YEAR - 100 < day.year <= LAST_YEAR}
    return {day.isoformat() for day in days}


def unsettled(field: Where, doubts: Doubts) -> InvalidRequest:
    date, days = next(iter(doubts.items()))
    cause = "a date is ambiguous, and nothing settles it; make its field a plain string"
    return InvalidRequest(field, f"{cause}: {date} is {' or '.join(sorted(days))}")
