"""A caller's JSON Schema, made ready for llguidance or refused with the names of the field and the keyword."""

import time

from mistral_serve.chat.grammar.dialects import standardized
from mistral_serve.chat.grammar.keywords import compile_fault, is_enforceable_alone, is_to_blame, narrow, unseen_fault
from mistral_serve.chat.grammar.mistakes import find_mistake
from mistral_serve.chat.grammar.patterns import is_for_decimals
from mistral_serve.chat.grammar.walk import Schema, in_field, list_in, named_in, subschemas, types_in
from mistral_serve.errors import InvalidRequest, Where
from mistral_serve.schemas.json_text import parse_json, write_json

_BLAME_SECONDS = 5  # for trying one node after another. Past that, a refusal names no field.


def check_schema(schema: Schema, field: Where, max_depth: int) -> None:
    """Refuse a schema now that a request with it would be refused for. This needs no model."""
    enforceable(parse_json(write_json(schema, field, max_depth), field), field)


def enforceable(schema: Schema, field: Where) -> Schema:
    if mistake := find_mistake(schema):
        raise InvalidRequest(field, mistake)
    return narrowed(standardized(schema), field)


def narrowed(root: Schema, field: Where) -> Schema:
    """`root` is used up."""
    root.pop("$schema", None)  # llguidance would look the dialect up
    if cause := _narrow_all(root):
        raise InvalidRequest(field, f"cannot be enforced: {cause}")
    # Only now, so that the branches of a `oneOf` were proved apart as the caller wrote them. And not where schemas are
    # combined, since a property that one leaves out may be another's.
    nodes = list(subschemas(root, root))
    if not any(map(_combines, nodes)):
        for node in nodes:
            _close(node)
    return root


def _combines(node: Schema) -> bool:
    """Whether an object must fit several schemas at once here."""
    own = 1 if "properties" in node or "required" in node else 0
    others = len({"$ref", "anyOf", "oneOf"} & node.keys()) + len(list_in(node, "allOf"))
    return own + others > 1


def _narrow_all(root: Schema) -> str | None:
    """Returns the cause if the schema cannot be enforced."""
    for node in list(subschemas(root, root)):
        _leave_out_decimal_string(node)
    for node in list(subschemas(root, root)):
        if cause := unseen_fault(node):
            return in_field(cause, node, root)
        narrow(node, root)
    if not (cause := compile_fault(root)):
        return None
    deadline = time.monotonic() + _BLAME_SECONDS
    nodes = (node for node in reversed(list(subschemas(root, root))) if time.monotonic() < deadline)
    return in_field(cause, next((node for node in nodes if is_to_blame(node, root, cause)), root), root)


def _leave_out_decimal_string(node: Schema) -> None:
    """Libraries write a decimal as a number, or a string whose pattern may be past enforcing. No value is lost."""
    branches = list_in(node, "anyOf")
    if any(isinstance(branch, dict) and "number" in types_in(branch) for branch in branches):
        for index, branch in enumerate(branches):
            is_decimal = isinstance(branch, dict) and is_for_decimals(str(branch.get("pattern")))
            if is_decimal and not is_enforceable_alone(branch):
                branches[index] = False  # a `$ref` may count their places


def _close(node: Schema) -> None:
    """Few schemas say `additionalProperties: false`, and nobody who lists fields wants the model to invent more."""
    listed = named_in(node, "properties")
    if listed and not {"patternProperties", "minProperties"} & node.keys():
        requires_unlisted = any(str(name) not in listed for name in list_in(node, "required"))
        node.setdefault("additionalProperties", requires_unlisted)
