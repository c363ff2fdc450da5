"""How a row's cells are found by name, and what a value looks like as text."""

import base64
import datetime
import json
import unicodedata
from collections.abc import Mapping
from typing import Any

from mistral_serve.errors import InvalidRequest


def fold(name: str) -> str:
    """A column's name as it is compared: people type `Prompt ` for `prompt`, headers wrap, and é has two encodings."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def cell(cells: Mapping[str, Any], name: str) -> Any:
    found = [key for key in cells if fold(key) == fold(name)]
    if len(found) > 1:
        raise InvalidRequest(name, f"the row has both {found[0]!r} and {found[1]!r}; rename one")
    return cells[found[0]] if found else None


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or is_nan(value)


def is_nan(value: Any) -> bool:
    """pandas writes NaN for a missing cell, in a column of text too."""
    return bool(value != value)


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool | dict | list):
        return as_json(value)
    return _encodable(_spelled(value))


def as_json(value: Any) -> str:
    try:
        return _encodable(json.dumps(value, ensure_ascii=False, allow_nan=False, default=_spelled))
    except ValueError:  # JSON has no word for these numbers, and most parsers refuse Python's
        with_words = json.dumps(value, default=_spelled)
        return as_json(json.loads(with_words, parse_constant=lambda word: None if word == "NaN" else word))


def printable(text: str) -> str:
    """For a cell or a file's name, whose control characters must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _spelled(value: Any) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _encodable(text: str) -> str:
    # UTF-8 cannot hold half an emoji, or a file name in another encoding. Its escape is also the right one in JSON.
    return text.encode(errors="backslashreplace").decode()
