"""Times of day as they are printed. Held to two digits, "2:30 PM" would become 23:30."""

import re

_SIXTY = r"[0-5]\d"
_ZONE = rf"([Zz]| ?[+-]([01]\d|2[0-3]):?{_SIXTY})"
# An offset comes only after seconds, or the span 14:30-15:00 would have one.
_OF_24 = rf"([01]?\d|2[0-3]):{_SIXTY}(Z|:{_SIXTY}(\.\d{{1,9}})?{_ZONE}?)?"
_OF_12 = rf"(0?[1-9]|1[0-2])(:{_SIXTY}(:{_SIXTY})?)? ?[AaPp]\.?[Mm]\.?"
CLOCK = f"({_OF_24}|{_OF_12})"
AFTER_DATE = "([Tt]|,? (([-@]|at|um|om|à|às|alle|a las|kl[.]?) )?)"

_ENDING = re.compile(f"(?P<date>.*?){AFTER_DATE}(?P<clock>{CLOCK})", re.ASCII)
_PARTS = re.compile(r"(?i)(\d+)(:\d\d)?(:[\d.]+)?(?: ?([ap])\.?m\.?)? ?(?:([+-]\d\d):?(\d\d)|z)?")


def date_and_clock(text: str) -> tuple[str, str]:
    found = _ENDING.fullmatch(text)
    return (found["date"], found["clock"]) if found else (text, "")


def iso_time(text: str) -> str | None:
    """The format needs a zone, so one that is not given is Z, as a model that is held to the format has it too."""
    if not (re.fullmatch(CLOCK, text, re.ASCII) and (parts := _PARTS.fullmatch(text))):
        return None
    hours, minutes, seconds, half, *offset = parts.groups()
    hour = int(hours) % 12 + 12 * (half in "pP") if half else int(hours)
    zone = ":".join(offset) if offset[0] else "Z"
    return f"{hour:02}{minutes or ':00'}{seconds or ':00'}{zone}"
