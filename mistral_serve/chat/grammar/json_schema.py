"""A caller's JSON Schema, made ready for llguidance or refused with the keyword's name."""

from collections import defaultdict
from copy import deepcopy

from mistral_serve.chat.grammar.keywords import compile_fault, is_enforceable_alone, narrow, unseen_fault
from mistral_serve.chat.grammar.references import referenced_by
from mistral_serve.chat.grammar.walk import Schema, children, list_in, named_in, subschemas
from mistral_serve.errors import InvalidRequest, Where
from mistral_serve.schemas.json_text import parse_json, write_json


def check_schema(schema: Schema, field: Where, max_depth: int) -> None:
    """Refuse a schema now that a request with it would be refused for. This needs no model."""
    enforceable(parse_json(write_json(schema, field, max_depth), field), field)


def enforceable(schema: Schema, field: Where) -> Schema:
    if named_in(schema, "schema") and schema.keys() <= {"description", "name", "schema", "strict"}:
        raise InvalidRequest(
            field, "it is OpenAI's wrapper, which would allow any answer; give what its `schema` holds"
        )
    schema = {key: value for key, value in schema.items() if key != "$schema"}  # llguidance would look the dialect up
    root = deepcopy(schema)
    if cause := _narrow_all(root):
        root = deepcopy(schema)
        if not _leave_out_branches(root) or _narrow_all(root):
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
        if cause := unseen_fault(node):
            return cause
        narrow(node, root)
    return compile_fault(root)


def _leave_out_branches(root: Schema) -> bool:
    """Drop each branch of an `anyOf` that cannot be enforced. False if there is none, or that is not enough."""
    nodes = list(subschemas(root, root))
    if not any(list_in(node, "anyOf") for node in nodes):
        return False
    parents = defaultdict(list)
    for node in nodes:
        for child in children(node, root):
            parents[id(child)].append(node)

    lost = {id(node): node for node in nodes if not is_enforceable_alone(node) or _leads_nowhere(node, root)}
    unsettled = list(lost.values())
    while unsettled:
        node = unsettled.pop()
        for parent in parents[id(node)]:
            if id(parent) not in lost and not _does_without(parent, node):
                lost[id(parent)] = parent
                unsettled.append(parent)
    if not lost or id(root) in lost:
        return False
    for node in lost.values():
        node.clear()  # nothing leads to it now, but it may stand among the definitions
    return True


def _leads_nowhere(node: Schema, root: Schema) -> bool:
    return "$ref" in node and referenced_by(node, root) is None


def _does_without(parent: Schema, node: Schema) -> bool:
    """Null alone does not count as a branch that remains: the field would be empty in every answer, unnoticed."""
    branches = list_in(parent, "anyOf")
    if not any(branch is node for branch in branches):
        return False
    branches[:] = [False if branch is node else branch for branch in branches]  # a `$ref` may count their places
    return any(branch is True or (isinstance(branch, dict) and branch.get("type") != "null") for branch in branches)


def _close(node: Schema) -> None:
    """Few schemas say `additionalProperties: false`, and nobody who lists fields wants the model to invent more."""
    listed = named_in(node, "properties")
    if listed and not {"patternProperties", "minProperties"} & node.keys():
        requires_unlisted = any(str(name) not in listed for name in list_in(node, "required"))
        node.setdefault("additionalProperties", requires_unlisted)
