"""A JSON Schema as the model is shown it: `{total: number | null, items?: string[]}`.

Shown the schema itself, a small model takes its keywords for values, and gets fewer fields right than with no schema.
Whatever this notation has no place for follows its value in brackets, so that no rule or description is lost.
"""

import json
from functools import partial
from typing import Any

from mistral_serve.chat.grammar.dialects import standardized
from mistral_serve.chat.grammar.walk import HOLD_DEFINITIONS, Schema, list_in, named_in, referenced_by, types_in

_json = partial(json.dumps, ensure_ascii=False)
_FORMS = {"date": "YYYY-MM-DD", "time": "hh:mm:ssZ", "date-time": "YYYY-MM-DDThh:mm:ssZ"}


def instruction(schema: Schema, *, in_words: bool = False) -> str:
    """The schema need not be valid yet. `in_words` names its fields in a sentence, with no braces around them."""
    schema = standardized(schema)
    outline = _Outline(schema)
    root = {key: value for key, value in schema.items() if key not in (*HOLD_DEFINITIONS, "$schema", "components")}
    if " " not in str(root.get("title", "")):  # the name of a class
        root.pop("title", None)
    if in_words and root.get("type") == "object" and named_in(root, "properties"):
        del root["type"]
        fields = ", ".join(f"the {key} as {value}" for key, value in outline.take_fields(root, ", if any,"))
        lines = [f"Answer in JSON. Give {fields}.{_notes(root)}"]
    else:
        lines = ["Answer with JSON of this type:", outline.value(root)]
    for name, node in outline.definitions:  # it grows meanwhile
        lines.append(f"where {name} is {'the whole answer' if node is schema else outline.value(node, name)}")
    return "\n".join(lines)


class _Outline:
    """A method that *takes* removes the keywords that it shows."""

    def __init__(self, root: Schema) -> None:
        self.definitions: list[tuple[str, Any]] = []
        self._root = root
        self._pointers: dict[str, str] = {}  # by name

    def value(self, node: Any, name: str = "", *, tight: bool = False) -> str:
        """`tight` puts it in brackets unless it is one term."""
        if not isinstance(node, dict):
            return "any" if node is True else _json(node)
        rest = dict(node)
        if str(rest.get("title")).lower().replace(" ", "_") == name.lower().replace(" ", "_"):  # as Pydantic's are
            rest.pop("title", None)
        if str(rest.get("format")) in _FORMS:
            rest["format"] = _FORMS[rest["format"]]
        choices = self._take_choices(rest, name) or [["any"]]
        shown = " & ".join(f"({' | '.join(one)})" if one[1:] and choices[1:] else " | ".join(one) for one in choices)
        return f"({shown}{_notes(rest)})" if tight and (rest or sum(map(len, choices)) > 1) else shown + _notes(rest)

    def take_fields(self, rest: Schema, if_optional: str = "?") -> list[tuple[str, str]]:
        required = set(map(str, list_in(rest, "required")))
        if required <= rest["properties"].keys():
            rest.pop("required", None)
        if rest.get("additionalProperties") is False:
            del rest["additionalProperties"]
        return [
            ((key if key.isidentifier() else _json(key)) + if_optional * (key not in required), self.value(node, key))
            for key, node in rest.pop("properties").items()
        ]

    def _take_choices(self, rest: Schema, name: str) -> list[list[str]]:
        """A value must fit one term of each list."""
        kinds = types_in(rest)
        rest.pop("type", None)
        if "const" in rest or list_in(rest, "enum"):
            choices = [_terms([rest.pop("const")] if "const" in rest else rest.pop("enum"))]
        else:
            choices = [[self._take_kind(kind, rest) for kind in kinds]] if kinds else []
        if referenced_by(rest, self._root) is not None:
            choices.append([self._name(rest.pop("$ref"))])
        for keyword in ("allOf", "anyOf", "oneOf"):
            if branches := [branch for branch in list_in(rest, keyword) if branch is not False]:
                del rest[keyword]
                terms = [self.value(branch, name, tight=keyword == "allOf") for branch in branches]
                choices += [[term] for term in terms] if keyword == "allOf" else [terms]
        return choices

    def _take_kind(self, kind: str, rest: Schema) -> str:
        if kind == "array" and named_in(rest, "items"):
            return self.value(rest.pop("items"), tight=True) + "[]"
        if kind == "object" and named_in(rest, "properties"):
            return "{" + ", ".join(f"{key}: {value}" for key, value in self.take_fields(rest)) + "}"
        return kind

    def _name(self, pointer: str) -> str:
        name = pointer.rpartition("/")[2].replace("#", "Answer")
        name = name if self._pointers.get(name, pointer) == pointer else pointer
        if name not in self._pointers:
            self._pointers[name] = pointer
            self.definitions.append((name, referenced_by({"$ref": pointer}, self._root)))
        return name


def _terms(values: list[Any]) -> list[str]:
    """Where `"cash" | "card"` follows a key, a small model copies the first, whatever the document says."""
    strings = [_json(value) for value in values if isinstance(value, str)]
    others = [_json(value) for value in values if not isinstance(value, str)]
    return [f"string (one of: {', '.join(strings)})", *others] if strings[1:] else [*strings, *others]


def _notes(rest: Schema) -> str:
    notes = ", ".join(f"{key}: {_json(value)}" for key, value in rest.items())
    return notes and f" ({notes})"
