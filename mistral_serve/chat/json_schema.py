"""A caller's JSON Schema, made ready for llguidance or refused."""

import json
from typing import Any


def enforceable(schema: dict[str, Any], field: str, max_depth: int, arguments: bool = False) -> str:
    layout = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    return json.dumps({**({"type": "object"} if arguments else {}), **schema, "x-guidance": layout})
