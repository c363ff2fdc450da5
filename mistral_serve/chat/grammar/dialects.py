"""What OpenAPI and zod write in their own way, put as the standard does. The grammar and the outline both read this."""

from copy import deepcopy

from mistral_serve.chat.grammar.walk import Schema, list_in, subschemas, types_in


def standardized(schema: Schema) -> Schema:
    """A copy. The schema need not be valid yet."""
    root = deepcopy(schema)
    for node in list(subschemas(root, root)):
        if branches := list_in(node, "anyOf"):  # zod's branch for a value that is left out. A `$ref` may count places.
            node["anyOf"] = [False if branch == {"not": {}} else branch for branch in branches]
        if node.pop("nullable", None) is True:
            _allow_null(node)
    return root


def _allow_null(node: Schema) -> None:
    """The other keywords say nothing of null, and stay where a `$ref` finds them."""
    for key, values, null in (("type", types_in(node), "null"), ("enum", list_in(node, "enum"), None)):
        if values and null not in values:
            node[key] = [*values, null]
    if others := {key: node.pop(key) for key in ("$ref", "allOf", "anyOf", "const", "oneOf") if key in node}:
        branches = list_in(others, "anyOf") if len(others) == 1 else []
        node["anyOf"] = [*(branches or [others]), {"type": "null"}]
