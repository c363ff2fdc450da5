"""The way through a JSON Schema that is not yet known to be valid. A keyword of the wrong type is passed over."""

from collections.abc import Iterator
from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable

Schema = dict[str, Any]

HOLD_SCHEMAS = ("additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems")
HOLD_NAMED_SCHEMAS = ("patternProperties", "properties")
HOLD_DEFINITIONS = ("$defs", "definitions")
# Those that llguidance can enforce, at least in part.
KEYWORDS = {
    *HOLD_SCHEMAS, *HOLD_NAMED_SCHEMAS, "const", "enum", "exclusiveMaximum", "exclusiveMinimum", "format", "maxItems",
    "maxLength", "maxProperties", "maximum", "minItems", "minLength", "minProperties", "minimum", "multipleOf",
    "pattern", "propertyNames", "required", "type",
}  # fmt: skip


def referenced_by(node: Schema, root: Schema) -> Any:
    """What the JSON Pointer in a node's `$ref` leads to, or None. Nothing is ever fetched."""
    reference = node.get("$ref")
    if reference == "#":
        return root
    if not isinstance(reference, str) or not reference.startswith("#/"):
        return None
    # Opaque, because a caller's schema is not yet known to be valid, and a dialect would read its other keywords.
    resolver = Registry().resolver_with_root(Resource.opaque(root))
    try:
        return resolver.lookup(reference).contents
    except (Unresolvable, TypeError, ValueError):  # the last two: a step into a number, or by name into a list
        return None


def children(node: Schema, root: Schema) -> list[Schema]:
    """The schemas that a node applies to its value, or to the parts of it."""
    found = [referenced_by(node, root)]  # it may point anywhere, such as #/components/schemas
    for key in HOLD_SCHEMAS:
        found += list_in(node, key) or [node.get(key)]
    for key in HOLD_NAMED_SCHEMAS:
        found += named_in(node, key).values()
    return [child for child in found if isinstance(child, dict)]


def subschemas(start: Schema, root: Schema) -> Iterator[Schema]:
    """`start`, and once each, all that it leads to or defines."""
    seen: set[int] = set()
    stack: list[Any] = [start]
    while stack:
        node = stack.pop()
        if isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            stack += children(node, root)
            for key in HOLD_DEFINITIONS:
                stack += named_in(node, key).values()


def in_field(cause: str, node: Schema, root: Schema) -> str:
    """The cause, with the first field of the answer that `node` applies to, such as `lines[].price`."""
    seen: set[int] = set()
    stack = [("", root)]
    while stack:
        field, parent = stack.pop()
        if parent is node:
            return f"in the field `{field.removeprefix('.')}`, {cause}" if field else cause
        if id(parent) not in seen:
            seen.add(id(parent))
            steps = {id(child): f".{name}" for name, child in named_in(parent, "properties").items()}
            steps |= {id(child): "[]" for child in [parent.get("items"), *list_in(parent, "prefixItems")]}
            stack += [((field + steps.get(id(child), ""))[-200:], child) for child in children(parent, root)[::-1]]
    return cause


def list_in(node: Schema, key: str) -> list[Any]:
    return node[key] if isinstance(node.get(key), list) else []


def named_in(node: Schema, key: str) -> dict[str, Any]:
    return node[key] if isinstance(node.get(key), dict) else {}


def types_in(node: Schema) -> list[str]:
    """Whoever lists `properties` and no type means an object."""
    kinds = list_in(node, "type") or [node.get("type") or (named_in(node, "properties") and "object")]
    return [str(kind) for kind in kinds if kind]


def number_in(node: Schema, key: str) -> float:
    return node[key] if type(node.get(key)) in (int, float) else 0
