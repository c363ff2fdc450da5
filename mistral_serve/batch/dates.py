"""Dates that a model copies as they are printed, put into the form that the schema asks for.

Whatever it is told, a model that has been copying may go on with "16/02/2027". A grammar that wants a year there makes
1602-02-20 of it. So a job first lets a date be any short string, and converts it here.
"""

import datetime
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from itertools import groupby
from operator import getitem

from jsonschema import Draft202012Validator, SchemaError, ValidationError

from mistral_serve.batch.values import printed
from mistral_serve.chat.grammar.dialects import standardized
from mistral_serve.chat.grammar.json_schema import enforceable
from mistral_serve.chat.grammar.walk import KEYWORDS, Schema, subschemas
from mistral_serve.documents.notation import Notation, notation_of
from mistral_serve.endpoint.misfits import misfits_of
from mistral_serve.errors import InvalidRequest

LONGEST = 40  # characters, with a weekday and a month's name
YEARS_AHEAD = 20  # a year of two digits that would lie further off is in the last century

Doubts = dict[str, set[str]]  # by a date as it is printed, what it may mean


def with_free_dates(schema: Schema) -> Schema | None:
    """None if it has no date to set free, or if the result could not be enforced or checked."""
    free = standardized(schema)
    nodes = (node for node in subschemas(free, free) if node.keys() & KEYWORDS == {"type", "format"})
    if not (dates := [node for node in nodes if node["format"] == "date"]):
        return None
    for node in dates:
        del node["format"]
        node.update(description=f"{node.get('description', '')} YYYY-MM-DD".lstrip(), maxLength=LONGEST)
    try:
        Draft202012Validator.check_schema(free)  # Python cannot read every `pattern`
        enforceable(free, "json_schema")  # the branches of a `oneOf` may overlap now
    except (SchemaError, InvalidRequest):
        return None
    return free


def with_iso_dates(text: str, schema: Schema) -> str | Doubts:
    """An answer that fits `schema`, from one with free dates. If that would take a guess, its ambiguous dates."""
    schema = {key: value for key, value in schema.items() if key != "$schema"}  # drafts 4 and 6 check no dates
    try:
        if not (misfits := misfits_of(text, schema)):
            return text
        dates = {tuple(each.absolute_path): each.instance for each in _of_dates(misfits)}
        notation = notation_of(filter(None, map(printed, dates.values())))
        meanings = {date: _meanings(date, notation) for date in dates.values()}
        text = _replaced(text, {path: min(meanings[date]) for path, date in dates.items() if len(meanings[date]) == 1})
        return {date: days for date, days in meanings.items() if len(days) > 1} if misfits_of(text, schema) else text
    except (ArithmeticError, RecursionError):  # from a huge number's `multipleOf`, or a `$ref` that leads to itself
        return {}


def unsettled(text: str, doubts: Doubts) -> str | None:
    """The cause, if an answer that was held to ISO dates has none of an ambiguous date's meanings."""
    for date, days in doubts.items():
        if not any(f'"{day}"' in text for day in days):
            advice = "make its field a plain string"
            return f"a date is ambiguous, and the model garbled it; {advice}: {date} is {' or '.join(sorted(days))}"
    return None


def _of_dates(misfits: Iterable[ValidationError]) -> list[ValidationError]:
    """None of them if anything else is wrong. Of a union, those of the first branch where nothing else is."""
    found = []
    for misfit in misfits:
        branches = groupby(misfit.context, lambda each: list(each.relative_schema_path)[:1])
        if (misfit.validator, misfit.validator_value) == ("format", "date"):
            found.append(misfit)
        elif within := next(filter(None, (_of_dates(branch) for _, branch in branches)), None):
            found += within
        else:
            return []
    return found


def _replaced(text: str, strings: dict[tuple[str | int, ...], str]) -> str:
    """JSON with other strings at some paths. Writing it anew would round its numbers."""
    parts = re.split(r'("(?:[^"\\]|\\.)*")', text)
    values = {place for place in range(1, len(parts), 2) if not parts[place + 1].lstrip().startswith(":")}
    places = json.loads("".join(str(place) if place in values else part for place, part in enumerate(parts)))
    for path, string in strings.items():
        if isinstance(place := reduce(getitem, path, places), int):  # as it is not if the date is a key
            parts[place] = json.dumps(string)
    return "".join(parts)


def _meanings(text: str, notation: Notation) -> set[str]:
    found = printed(text)
    days = {day for day in (found.values(notation) if found else ()) if type(day) is datetime.date}
    if re.fullmatch(r"\d\d-\d\d-\d\d", text):  # a year may lead that
        with suppress(ValueError):
            days |= {datetime.date.fromisoformat(century + text) for century in ("19", "20")}
    if len({day.year for day in days}) > 1:
        latest = datetime.date.today().year + YEARS_AHEAD
        days = {day for day in days if latest - 100 < day.year <= latest}
    return {day.isoformat() for day in days}
