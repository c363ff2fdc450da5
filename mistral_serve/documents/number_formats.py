"""A spreadsheet's value as its number format shows it: 2134 as 02134, 0.15 as 15%, and -5 as ($5.00).

Two things do not follow the sheet, since they depend on the computer that opens it: the decimal mark is always a point,
and a date is always in ISO order. The format codes are those of ECMA-376. Python has no maintained library for them.
"""

import datetime
import math
import operator
import re
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

Section = list[str]  # the tokens of a format for one kind of value: positive, negative, zero or text

_TOKEN = re.compile(r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|e[+-]|.', re.IGNORECASE | re.DOTALL)
_CONDITION = re.compile(r"\[(<>|[<>]=?|=)\s*(-?\d*\.?\d+)\]")
_COMPARE = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_ELAPSED = re.compile(r"\[(h+|m+|s+)\]", re.IGNORECASE)
_COLOUR = re.compile(r"\[[a-z]+ ?\d*\]", re.IGNORECASE)
_DIGITS = ("0", "#", "?")
_ROUNDING = Context(prec=1000, rounding=ROUND_HALF_UP)  # a double has up to 309 digits before the point


def shown(value: Any, number_format: str) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, _sections(number_format)).strip()
    if isinstance(value, str):
        *others, section = _sections(number_format)
        if len(others) == 3 and not section:  # ;;; hides a cell
            return ""
        return "".join(value if token == "@" else _literal(token) for token in section) if "@" in section else value
    return _moment(value, date_parts(number_format))


@lru_cache(1024)
def date_parts(number_format: str) -> frozenset[str]:
    """Which of y, m, d, h and s it shows, and `elapsed` for a duration. It is empty unless it is for dates or times."""
    section = _sections(number_format)[0]
    if any(map(_ELAPSED.fullmatch, section)):
        return frozenset(["elapsed"])
    if re.search(r"[#?]|0", re.sub(r"s[.,]0+", "", _shape(section))):  # as in 0.00 USD
        return frozenset()
    return frozenset(_shape(section)) & frozenset("ymdhs")


@lru_cache(1024)
def _sections(number_format: str) -> list[Section]:
    sections: list[Section] = [[]]
    for token in _TOKEN.findall(number_format or "General"):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _shape(section: Section) -> str:
    """A character for each token, so that a pattern can find places in it."""
    return "".join(token.lower()[0] if len(token) == 1 else "^" if token[0] in "eE" else " " for token in section)


def _literal(token: str) -> str:
    if len(token) == 1:
        return token
    if token.startswith("[$"):  # a currency, and a locale: [$€-407]
        return token[2:-1].partition("-")[0]
    return {'"': token[1:-1], "\\": token[1]}.get(token[0], "")  # the others are padding, colours and conditions


def _moment(value: Any, parts: frozenset[str]) -> str:
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    text: str = value.isoformat()
    if isinstance(value, datetime.time) or not parts:
        return text
    day, _, time = text.partition("T")
    if parts & {"h", "s"}:
        return text if parts & {"y", "d"} else time or "00:00:00"
    return day if "d" in parts else day[: 7 if "m" in parts else 4]


def _number(value: float, sections: list[Section]) -> str:
    sections = [section for section in sections[:3] if "@" not in section]
    if not sections or not math.isfinite(value):
        return _general(value)
    section, signed = _section_for(value, sections)
    text = _unsigned(abs(value), section)
    if not signed and any(map(_COLOUR.fullmatch, section)):
        signed = not re.search(r"[-−(▲△▼]|[CD]R", text, re.IGNORECASE)  # only red ink would tell it from a gain
    return "-" + text if value < 0 and signed and re.search("[1-9]", text) else text


def _section_for(value: float, sections: list[Section]) -> tuple[Section, bool]:
    """And whether a minus goes before it, which it does unless the section is for negative numbers alone."""
    usual = [(">" if len(sections) > 2 else ">=", "0"), ("<", "0")]
    conditions = [next((found.groups() for found in map(_CONDITION.fullmatch, each) if found), ()) for each in sections]
    if not any(conditions) and len(sections) == 2:
        conditions = [*usual]
    for index, section in enumerate(sections):
        if not conditions[index] and index == len(sections) - 1:
            return section, True
        sign, bound = conditions[index] or usual[index]
        if _COMPARE[sign](value, float(bound)):
            stated = conditions[index] or not any(conditions)
            return section, not (stated and sign in ("<", "<=", "=") and float(bound) <= 0)
    return ["General"], True


def _general(value: float) -> str:
    # A sheet shows 15 digits of a number, so 1.1 * 3 is 3.3 there and not 3.3000000000000003.
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _unsigned(value: float, section: Section) -> str:
    shape = _shape(section)
    texts = [_general(value) if token.lower() == "general" else _literal(token) for token in section]
    places = [place for place, mark in enumerate(shape) if mark in _DIGITS]
    if not places:
        return "".join(texts)
    number = Decimal(_general(value)).scaleb(2 * shape.count("%"))
    if fraction := re.search(r"(?P<whole>[0#?,]+[^0#?/]+)?[0#?]+ */ *(?P<under>[1-9]\d*|[0#?]+)", shape):
        texts[fraction.start() : fraction.end()] = [_fraction(number, bool(fraction["whole"]), fraction["under"])]
        return "".join(texts)

    end = (shape + "^").index("^")
    point = (shape[:end] + ".").index(".")
    whole, decimals = [p for p in places if p < point], [p for p in places if point < p < end]
    grouped = False
    for commas in re.finditer(r"(?<=[0#?]),+", shape):
        texts[commas.start() : commas.end()] = [""] * len(commas[0])
        if commas.end() in places:
            grouped = True
        else:  # each stands for a thousand
            number = number.scaleb(-3 * len(commas[0]))

    step = Decimal(1).scaleb(-len(decimals))
    if end < len(shape):
        width = max(len(whole), 1)
        power = number.adjusted() // width * width if number else 0
        if _ROUNDING.quantize(number.scaleb(-power), step) >= 10**width:
            power += width
        number = number.scaleb(-power)
        texts[end] = section[end][0] + ("-" if power < 0 else section[end][1].strip("-"))
        _fill(texts, [place for place in places if place > end], str(abs(power)), grouped=False)
    before, _, after = f"{_ROUNDING.quantize(number, step):f}".partition(".")
    _fill(texts, whole, before.lstrip("0"), grouped)
    if not whole and decimals:
        texts[point] = before.lstrip("0") + "."
    for index, place in enumerate(decimals):
        texts[place] = after.rstrip("0")[index : index + 1] or texts[place].strip("#?")
    return "".join(texts)


def _fill(texts: list[str], places: list[int], digits: str, grouped: bool) -> None:
    """From the right, a digit for each place. The first place takes all that are left."""
    if not places:
        return
    digits = digits.zfill(len("".join(texts[place] for place in places).lstrip("#?")))
    pieces = [digit + "," * (grouped and index > 0 and index % 3 == 0) for index, digit in enumerate(reversed(digits))]
    for index, place in enumerate(reversed(places)):
        texts[place] = "".join(reversed(pieces[index : None if place == places[0] else index + 1]))


def _fraction(number: Decimal, mixed: bool, under: str) -> str:
    if under[0] in _DIGITS:
        above, below = Fraction(number).limit_denominator(10 ** len(under) - 1).as_integer_ratio()
    else:
        above, below = int(_ROUNDING.to_integral_value(number * int(under))), int(under)
    if not mixed:
        return f"{above}/{below}"
    whole, above = divmod(above, below)
    return f"{whole or ''} {above}/{below}".strip() if above else str(whole)
