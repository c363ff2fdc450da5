"""A JSON Schema as the model is shown it: `{total: number, paid_by?: "cash" | "card"}`.

Shown the schema itself, a small model takes its keywords for values, and gets fewer fields right than with no schema.
Whatever this notation has no place for follows its value in brackets, so that no rule or description is lost.
"""

import json
from functools import partial
from typing import Any

from mistral_serve.chat.grammar.walk import HOLD_DEFINITIONS, Schema, list_in, named_in

_json = partial(json.dumps, ensure_ascii=False)


def instruction(schema: Schema, *, in_words: bool = False) -> str:
    """The schema need not be valid yet. `in_words` names its fields in a sentence, with no braces around them."""
    definitions = {
        f"#/{section}/{name}": (name, node)
        for section in HOLD_DEFINITIONS
        for name, node in named_in(schema, section).items()
    }
    names = {pointer: name for pointer, (name, _) in definitions.items()}
    root = {key: value for key, value in schema.items() if key not in (*HOLD_DEFINITIONS, "$schema", "title")}
    if in_words and root.get("type") == "object" and named_in(root, "properties"):
        del root["type"]
        fields = ", ".join(f"the {key} as {value}" for key, value in _take_fields(root, names))
        first = f"Answer in JSON. Give {fields}.{_notes(root)}"
    else:
        first = f"Answer with JSON of this type:\n{_value(root, '', names)}"
    return "\n".join([first, *(f"where {name} is {_value(node, name, names)}" for name, node in definitions.values())])


def _value(node: Any, name: str, names: dict[str, str]) -> str:
    if not isinstance(node, dict):
        return "any" if node is True else _json(node)
    rest = dict(node)
    if str(rest.get("title", "")).lower().replace(" ", "_") == name.lower().replace(
        " ", "_"
    ):  # Pydantic gives each field such a title
        rest.pop("title", None)
    return _take_shape(rest, name, names) + _notes(rest)


def _notes(rest: Schema) -> str:
    notes = ", ".join(f"{key}: {_json(value)}" for key, value in rest.items())
    return notes and f" ({notes})"


def _take_shape(rest: Schema, name: str, names: dict[str, str]) -> str:
    """The keywords that it shows are removed."""
    if str(rest.get("$ref")) in names:
        return names[rest.pop("$ref")]
    for keyword in ("anyOf", "oneOf"):
        if list_in(rest, keyword):
            return " | ".join(_value(branch, name, names) for branch in rest.pop(keyword))
    kinds = list_in(rest, "type") or [rest.get("type") or ("object" if named_in(rest, "properties") else "any")]
    rest.pop("type", None)
    if "const" in rest:
        return _json(rest.pop("const"))
    if list_in(rest, "enum"):
        return " | ".join(map(_json, rest.pop("enum")))
    return " | ".join(_take_kind(str(kind), rest, names) for kind in kinds)


def _take_kind(kind: str, rest: Schema, names: dict[str, str]) -> str:
    if kind == "array" and named_in(rest, "items"):
        item = _value(rest.pop("items"), "", names)
        return f"{item}[]" if item.isidentifier() or item.endswith("}") else f"({item})[]"
    if kind == "object" and named_in(rest, "properties"):
        return "{" + ", ".join(f"{key}: {value}" for key, value in _take_fields(rest, names)) + "}"
    return kind


def _take_fields(rest: Schema, names: dict[str, str]) -> list[tuple[str, str]]:
    required = set(map(str, list_in(rest, "required")))
    if required <= rest["properties"].keys():
        rest.pop("required", None)
    if rest.get("additionalProperties") is False:
        del rest["additionalProperties"]
    return [
        ((key if key.isidentifier() else _json(key)) + ("" if key in required else "?"), _value(node, key, names))
        for key, node in rest.pop("properties").items()
    ]
