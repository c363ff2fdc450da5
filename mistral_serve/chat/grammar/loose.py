"""The schema of a tool that is not `strict`, less what cannot be enforced. The prompt still shows all of it."""

from contextlib import suppress
from typing import Any

from mistral_serve.chat.grammar.dialects import standardized
from mistral_serve.chat.grammar.json_schema import narrowed
from mistral_serve.chat.grammar.keywords import is_enforceable_alone
from mistral_serve.chat.grammar.walk import (
    HOLD_NAMED_SCHEMAS,
    HOLD_SCHEMAS,
    KEYWORDS,
    Schema,
    list_in,
    named_in,
    referenced_by,
    subschemas,
)
from mistral_serve.errors import InvalidRequest


def enforceable_part(schema: Schema) -> Schema:
    """Its every `$ref` leads to an entry of its own `$defs`."""
    root = _with_flat_definitions(standardized(schema))
    for node in list(subschemas(root, root)):
        _loosen(node)
    with suppress(InvalidRequest):  # its nodes may contradict each other, or be too many
        return narrowed(root, "tools")
    with suppress(InvalidRequest):
        return narrowed(_outline(schema), "tools")
    return {"type": "object"}


def _outline(schema: Schema) -> Schema:
    """The names of the arguments, with any values."""
    names = named_in(schema, "properties")
    required = [name for name in list_in(schema, "required") if isinstance(name, str)]
    return {"type": "object", "properties": {name: {} for name in names}, "required": required}


def _with_flat_definitions(schema: Schema) -> Schema:
    nodes = list(subschemas(schema, schema))
    targets = {id(node): referenced_by(node, schema) for node in nodes if "$ref" in node}
    names: dict[int, str] = {}
    definitions = {}
    for node in nodes:
        for key in node.keys() - KEYWORDS:
            del node[key]
        target = targets.get(id(node))
        if isinstance(target, dict) and not _is_a_circle(node, targets):
            name = names.setdefault(id(target), str(len(names)))
            definitions[name] = target
            node["$ref"] = f"#/$defs/{name}"
    return {**schema, "$defs": definitions}


def _is_a_circle(node: Any, targets: dict[int, Any]) -> bool:
    """Whether a `$ref` leads only to others. No real schema has a chain of 100."""
    for _ in range(100):
        if id(node) not in targets:
            return False
        node = targets[id(node)]
    return True


def _loosen(node: Schema) -> None:
    if "oneOf" in node:
        node.setdefault("anyOf", node.pop("oneOf"))
    for key in HOLD_NAMED_SCHEMAS:
        for name, value in named_in(node, key).items():
            if not isinstance(value, dict | bool):  # such as "string" for {"type": "string"}
                node[key][name] = {}
    if is_enforceable_alone(node):
        return

    kept = {key: node[key] for key in node.keys() & {"$ref", "$defs", *HOLD_SCHEMAS}}
    # The longest last, since a node that holds it may need a process of its own for each trial.
    for key in sorted(node.keys() - kept.keys(), key=lambda key: (key != "type", _size(node, key), key)):
        if is_enforceable_alone(kept | {key: node[key]}):
            kept[key] = node[key]
    if "patternProperties" in node.keys() - kept.keys():
        kept.pop("additionalProperties", None)  # it would now apply to the keys that matched a pattern
    node.clear()
    node.update(kept)


def _size(node: Schema, key: str) -> int:
    return len(str(list(node[key]) if isinstance(node[key], dict) else node[key]))
