"""The fields of a JSON Schema, through the references and unions that Pydantic and zod write."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mistral_serve.chat.grammar.walk import Schema, list_in, referenced_by

MAX_NESTED = 500  # a few definitions that each use the next twice would give millions


@dataclass(frozen=True)
class Field:
    path: tuple[str, ...]  # the keys that lead to it; none for the value itself
    forms: list[Schema]  # every schema that has a say in its value

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def types(self) -> set[str]:
        listed = (list_in(form, "type") or [form["type"]] for form in self.forms if form.get("type"))
        return set().union(*listed) - {"null"}

    @property
    def type(self) -> str | None:
        """Its one type apart from null, if it has just one."""
        return self.types.pop() if len(self.types) == 1 else None

    @property
    def format(self) -> str | None:
        usual = "decimal" if self.types == {"number", "string"} else None  # which is how Pydantic describes one
        return next((form["format"] for form in self.forms if "format" in form), usual)

    @property
    def is_a_choice(self) -> bool:
        """Whether the schema lists its values."""
        return any(form.get("const") is not None or "enum" in form for form in self.forms)

    def value_in(self, value: Any) -> Any:
        for key in self.path:
            value = value.get(key) if isinstance(value, dict) else None
        return value


def whole(root: Schema) -> Field:
    return Field((), _forms([root], root))


def item_of(field: Field, root: Schema) -> Field:
    """An item of a list, as a value of its own."""
    return Field((), _forms([form.get("items") for form in field.forms], root))


def child_of(field: Field, key: str, root: Schema) -> Field:
    return Field((*field.path, key), _forms([form.get("properties", {}).get(key) for form in field.forms], root))


def fields_of(value: Field, root: Schema) -> list[Field]:
    """Its own fields first, and then those of the objects within it, level by level."""
    fields = list(_children(value, root))
    limit = len(fields) + MAX_NESTED
    waiting = deque((field, _objects(value)) for field in fields)
    while waiting and len(fields) < limit:
        field, around = waiting.popleft()
        if _objects(field) - around:  # or it is of the same kind as an object around it, and there is no end
            children = list(_children(field, root))
            fields += children
            waiting += [(child, around | _objects(field)) for child in children]
    return fields[:limit]


def _children(field: Field, root: Schema) -> Iterator[Field]:
    keys = dict.fromkeys(key for form in field.forms for key in form.get("properties", {}))
    return (child_of(field, key, root) for key in keys)


def _objects(field: Field) -> set[int]:
    return {id(form) for form in field.forms if "properties" in form}


def _forms(schemas: list[Any], root: Schema) -> list[Schema]:
    """The schemas with all that they refer to or combine, each once, in the order in which they are written."""
    found: dict[int, Schema] = {}
    stack = schemas[::-1]
    while stack:
        node = stack.pop()
        if isinstance(node, dict) and id(node) not in found:
            found[id(node)] = node
            branches = [branch for keyword in ("allOf", "anyOf", "oneOf") for branch in node.get(keyword, [])]
            stack += reversed([referenced_by(node, root), *branches])
    return list(found.values())
