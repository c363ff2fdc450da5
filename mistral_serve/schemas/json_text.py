"""JSON that a caller sent, as a body or inside a string field."""

import json
import re
from typing import Any

from mistral_serve.errors import InvalidRequest, Where

MAX_DEPTH = 200  # where Pydantic's own parser stops


class NotJson(InvalidRequest):
    """The text cannot be parsed at all, as opposed to being past a limit."""


def parse_json(text: str | bytes | bytearray, field: Where, max_depth: int = MAX_DEPTH) -> Any:
    try:
        text = mend_surrogates(text) if isinstance(text, str) else text.decode("utf-8-sig")
        value = json.loads(text)
    except RecursionError:
        raise _too_deep(field, max_depth) from None
    except ValueError as error:
        raise NotJson(field, f"not valid JSON ({_why_not_json(text, error)})") from None
    check_depth(value, field, max_depth)
    if re.search(r"\\u[dD][89a-fA-F]", text):  # half a pair may sit in any key or string
        value = json.loads(mend_surrogates(json.dumps(value, ensure_ascii=False)))
    return value


def write_json(value: Any, field: Where, max_depth: int) -> str:
    """A caller in Python may have passed anything, such as a set, or a dictionary that holds itself."""
    check_depth(value, field, max_depth)
    try:
        return json.dumps(value, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(field, f"not JSON: {error}") from None


def check_depth(value: Any, field: Where, max_depth: int) -> None:
    level = [value]
    for _ in range(max_depth + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise _too_deep(field, max_depth)


def mend_surrogates(text: str) -> str:
    """A client that cuts text by UTF-16 units sends half an emoji, which no tokenizer takes."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def ends_in_string(start: bytes) -> bool:
    """Whether the start of a JSON text breaks off inside a string."""
    return b'"' in re.sub(rb'"(?:[^"\\]|\\.)*"', b"", start)


def _why_not_json(text: str | bytes | bytearray, error: ValueError) -> str:
    if not text.strip():
        return "it is empty"
    if isinstance(text, str) and re.search(r"^ {0,3}(```|~~~)", text[:1000], re.MULTILINE):
        return "it is in a Markdown code fence; keep only what is between the fence's lines"
    return str(error)


def _too_deep(field: Where, max_depth: int) -> InvalidRequest:
    return InvalidRequest(field, f"JSON is nested more than {max_depth} deep")
