"""What people give in place of the schema that they mean. The standard would ignore it, and allow any answer."""

from typing import Any

from mistral_serve.chat.grammar.walk import KEYWORDS, Schema, in_field, list_in, named_in, subschemas, types_in
from mistral_serve.schemas.slips import letters, names_by_slip, slips

_UNENFORCED = {
    "contains", "dependencies", "dependentRequired", "dependentSchemas", "else", "if", "maxContains", "minContains",
    "not", "then", "unevaluatedItems", "unevaluatedProperties", "uniqueItems",
}  # fmt: skip
_NOTES = {
    "contentEncoding", "contentMediaType", "contentSchema", "default", "deprecated", "description", "discriminator",
    "example", "examples", "definitions", "readOnly", "title", "writeOnly",
}  # fmt: skip
_RULES = {*KEYWORDS, *_UNENFORCED, "$ref", "nullable"}
_BY_SLIP = names_by_slip(*sorted(_RULES))
_TYPES = {"array", "bool", "boolean", "float", "int", "integer", "number", "object", "str", "string"}
_SHAPES = {"$ref", "allOf", "anyOf", "const", "enum", "oneOf", "properties", "type"}
_EXAMPLE = '{"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}'
_WAY_OUT = f"in place of a sample record, put fields in `properties`, as in {_EXAMPLE}"


def find_mistake(root: Schema) -> str | None:
    if named_in(root, "schema") and root.keys() <= {"description", "name", "schema", "strict"}:
        return "it is OpenAI's wrapper, which would allow any answer; give what its `schema` holds"
    nodes = {id(node): node for node in subschemas(root, root)}
    for node in nodes.values():
        if mistake := _mistake_in(node, root, nodes):
            return in_field(mistake, node, root)
    return _misspelt_in_required([*nodes.values()], root)


def _mistake_in(node: Schema, root: Schema, nodes: dict[int, Schema]) -> str | None:
    """Any other unknown keyword passes, as someone's extension."""
    unknown = [key for key in node if key not in _RULES and key not in _NOTES and not key.startswith(("x-", "$"))]
    for key in unknown:
        if (meant := _BY_SLIP.get(letters(key))) and meant not in node:
            return f"`{key:.60}` is no keyword of JSON Schema, and would be ignored; did you mean `{meant}`?"
    if unknown and node.keys().isdisjoint(_SHAPES if node is root else _RULES | _NOTES | {"$defs"}):
        return f"`{unknown[0]:.60}` is no keyword of JSON Schema, so any answer would fit; {_WAY_OUT}"
    # An extension such as `bsonType` names a type too, and a `$ref` may lead to any key.
    fields = [key for key in unknown if not key.lower().endswith("type") and id(node[key]) not in nodes]
    fields += [key for key in ("title", "description") if named_in(node, key) or node.keys().isdisjoint(_RULES)]
    for key in fields if "properties" not in node else ():
        if _is_a_type(node.get(key)):
            return f"`{key:.60}` looks like a field, and would be ignored; {_WAY_OUT}"
    for name, value in [*named_in(node, "properties").items(), ("items", node.get("items"))]:
        if isinstance(value, str) or type(value) in (int, float):
            return f'`{name:.60}` has a value in place of a schema; give such as {{"type": "string"}}'
    return None


def _is_a_type(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_a_type, value))
    return not _TYPES.isdisjoint(types_in(value) if isinstance(value, dict) else [value])


def _misspelt_in_required(nodes: list[Schema], root: Schema) -> str | None:
    declared = {name for node in nodes for name in named_in(node, "properties")}  # anywhere, as objects may be merged
    undeclared = [(node, name) for node in nodes for name in list_in(node, "required") if str(name) not in declared]
    for node, name in undeclared[:20]:  # listing slips is slow, and a schema with more is no slip of the fingers
        near = set(slips(str(name)[:40])) - {letters(str(key)) for key in node["required"] if key != name}
        if meant := next((key for key in named_in(node, "properties") if letters(key) in near), None):
            return in_field(f"`required` has `{name!s:.60}`, which is no property; did you mean `{meant}`?", node, root)
    return None
