"""A schema's `pattern`, from the dialects of JavaScript and Python to that of llguidance, which is Rust's."""

import re

UNWRITABLE = r"[\x00-\x07\x0b\x0e-\x1f\x7f]"  # in JSON without \u

# An escape, or a class of characters. An unclosed class matches too, to keep this linear.
_PIECE = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]?")
_ESCAPES = {r"\<": "<", r"\>": ">", r"\Z": "$"}

# llguidance has no look-ahead. For the starts that libraries write, a second pattern says as much.
_LOOK_AHEADS = {
    r"^(?!^[-+.]*$)": r"^[+-]?\d{1,20}(\.\d{1,20})?$",  # Pydantic's Decimal
    r"^(?!\.)(?!.*\.\.)": r"^[^.]+(\.[^.]+)*$",  # the email of zod 4.0
}


def translate(pattern: str) -> list[str]:
    """Patterns that a string must all match. What matches them matches the original."""
    patterns = [pattern]
    for start, instead in _LOOK_AHEADS.items():
        if pattern.startswith(start):
            patterns = ["^" + pattern.removeprefix(start), instead]
    return [in_rust(each) for each in patterns]


def in_rust(pattern: str) -> str:
    return _PIECE.sub(_translate_piece, pattern)


def is_for_decimals(pattern: str) -> bool:
    """Whether it has a decimal point, and beside that only digits, signs and the marks that combine them."""
    pieces = r"\\[d.+]|\[(\\[d.+-]|[\d.+eE-])+\]|\(\?[:!=]|\{[\d,]+\}|-\?|[\d^$()|?*+]"
    return bool(re.search(r"\\\.|\[\.\]", pattern)) and len(pattern) < 1000 and not re.sub(pieces, "", pattern)


def asks_for_unwritable(pattern: str) -> bool:
    """Inside a class such a character is one choice of several, so only those outside count."""
    outside_classes = _PIECE.sub(lambda match: "" if match[0].startswith("[") else match[0], pattern)
    as_escape = r"(?<!\\)\\(x|u00)(0[0-7bef]|1.|7f)"
    return bool(re.search(f"{UNWRITABLE}|{as_escape}", outside_classes, re.IGNORECASE))


def _translate_piece(match: re.Match[str]) -> str:
    piece = match[0]
    if not piece.startswith("["):
        return _ESCAPES.get(piece, piece)
    inside = re.sub(r"\\.|[\[&~]", _as_plain_character, piece[1:])
    # A class that has all control characters, such as [^"], lets \" and \\ through llguidance. So it loses one.
    return rf"[[{inside}&&[^\x00]]"


def _as_plain_character(match: re.Match[str]) -> str:
    """In Rust's classes, `[` opens another, and `&&` and `~~` combine two."""
    return _ESCAPES.get(match[0], match[0]) if match[0].startswith("\\") else "\\" + match[0]
