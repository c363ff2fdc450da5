"""What people give in place of the schema that they mean. The standard would ignore it, and allow any answer."""

from difflib import get_close_matches

from mistral_serve.chat.grammar.walk import HOLD_DEFINITIONS, KEYWORDS, Schema, in_field, named_in, subschemas

_UNENFORCED = {
    "contains", "dependencies", "dependentRequired", "dependentSchemas", "else", "if", "maxContains", "minContains",
    "not", "then", "unevaluatedItems", "unevaluatedProperties", "uniqueItems",
}  # fmt: skip
_NOTES = {
    "contentEncoding", "contentMediaType", "contentSchema", "default", "deprecated", "description", "discriminator",
    "example", "examples", "nullable", "readOnly", "title", "writeOnly", *HOLD_DEFINITIONS,
}  # fmt: skip
_RULES = {*KEYWORDS, *_UNENFORCED, "$ref"}
_BY_LOWER_CASE = {keyword.lower(): keyword for keyword in _RULES}
_SHAPES = {"$ref", "allOf", "anyOf", "const", "enum", "oneOf", "properties", "type"}
_EXAMPLE = '{"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}'


def find_mistake(root: Schema) -> str | None:
    if named_in(root, "schema") and root.keys() <= {"description", "name", "schema", "strict"}:
        return "it is OpenAI's wrapper, which would allow any answer; give what its `schema` holds"
    for node in subschemas(root, root):
        if mistake := _mistake_in(node, root):
            return in_field(mistake, node, root)
    return None


def _mistake_in(node: Schema, root: Schema) -> str | None:
    """Any other unknown keyword passes, as someone's extension."""
    unknown = [key for key in node if key not in _RULES and key not in _NOTES and not key.startswith(("x-", "$"))]
    if unknown and node.keys().isdisjoint(_SHAPES if node is root else _RULES | _NOTES):
        meant = _meant(unknown[0])
        guess = f"did you mean `{meant}`?" if meant else f"in place of a sample record, give such as {_EXAMPLE}"
        return f"`{unknown[0]:.60}` is no keyword of JSON Schema, so any answer would fit; {guess}"
    for key in unknown[:20]:  # matching is slow, and a schema with more is no slip of the fingers
        if (meant := _meant(key)) and meant not in node:
            return f"`{key:.60}` is no keyword of JSON Schema, and would be ignored; did you mean `{meant}`?"
        if node.get("type") == "object" and "properties" not in node and "type" in named_in(node, key):
            return f"`{key:.60}` is no keyword of JSON Schema, and would be ignored; put fields in `properties`"
    for name, value in [*named_in(node, "properties").items(), ("items", node.get("items"))]:
        if isinstance(value, str) or type(value) in (int, float):
            return f'`{name:.60}` has a value in place of a schema; give such as {{"type": "string"}}'
    return None


def _meant(key: str) -> str | None:
    typed = key[:40].lower().replace("_", "")
    swapped = [name for name in _BY_LOWER_CASE if name[0] == typed[:1] and sorted(name) == sorted(typed)]
    return next(map(_BY_LOWER_CASE.get, swapped or get_close_matches(typed, _BY_LOWER_CASE, 1, cutoff=0.82)), None)
