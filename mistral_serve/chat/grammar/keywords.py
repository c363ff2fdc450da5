"""One node of a JSON Schema, as llguidance needs it.

llguidance refuses most of what it cannot enforce. Here are the cases where it would let an invalid value through, or
refuse what does no harm. A rewrite may only narrow a schema, so that what fits the result fits the original.
"""

import json
import re
from typing import Any

from llguidance import LLMatcher

from mistral_serve.chat.grammar import patterns
from mistral_serve.chat.grammar.trial import is_safe_to_compile
from mistral_serve.chat.grammar.walk import (
    HOLD_DEFINITIONS,
    HOLD_NAMED_SCHEMAS,
    HOLD_SCHEMAS,
    Schema,
    list_in,
    named_in,
    number_in,
    referenced_by,
)

_LAYOUT = {
    # One line with single spaces, so that a reply cannot spend its tokens on white space.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # No \u: with it a key has two spellings, and a second "\u0061" could overwrite "a" with any value.
    "json_allowed_escapes": 'nrbtf\\"',
}
_EXACT = 2**53 - 1  # llguidance holds numbers as doubles

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_NEUTRAL = {"uniqueItems": False, "propertyNames": {"type": "string"}}  # zod writes the second for each record

# The standard's formats. Any other, such as "password", is a note for people.
_FORMATS = (
    r"date|time|date-time|duration|(idn-)?(email|hostname)|ipv[46]|[ui]ri(-reference)?|uri-template|uuid|regex"
    r"|(relative-)?json-pointer"
)
# llguidance takes 29 February in any year, year 0 and second 60, and parsers of dates do not.
LEAP_YEAR = r"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DATE = rf"([1-9]\d{{3}}-((0[^2]|1.)-..|02-([01].|2[0-8]))|{LEAP_YEAR}-02-29)"
CALENDAR = {"date": f"^{_DATE}$", "time": "^..:..:[0-5]", "date-time": f"^{_DATE}T..:..:[0-5]"}

# Words of llguidance's errors that do not name their keyword.
_BLAME = {
    "regex for|minimum \\(": "`minimum` and `maximum`",
    "min/maxProperties": "`minProperties` or `maxProperties`",
    "patternProperty": "`patternProperties`",
    "(?<!format: )regex": "`pattern`",
    "[Pp]ointer|Resource|[Aa]nchor|circular": "`$ref`",
    "multiple of": "`multipleOf`",
    "anyOf is empty": "`enum` or `anyOf`",
}


def json_rule(schema: Schema, *, proved: bool = False) -> str:
    """The body of a Lark rule. `proved` says that the branches of each `oneOf` are already known to be apart."""
    options = _LAYOUT | {"coerce_one_of": True} if proved else _LAYOUT
    return f"%json {json.dumps({**schema, 'x-guidance': options})}"


def compile_fault(schema: Schema) -> str | None:
    """Why llguidance refuses a schema whose nodes have been narrowed."""
    grammar = f"start: {json_rule(schema)}"
    if not is_safe_to_compile(grammar):
        return "it is too complex to compile; use fewer `properties` or `$ref`"
    failed, errors = LLMatcher.validate_grammar_with_warnings(grammar)
    return _explain(errors[0]) if failed else None


def is_enforceable_alone(node: Schema) -> bool:
    """Whether a node's own keywords are, whatever the schemas within it say."""
    alone = _alone(node)
    if unseen_fault(alone):
        return False
    narrow(alone, alone)
    return not compile_fault(alone)


def is_to_blame(node: Schema, root: Schema, cause: str) -> bool:
    """Whether `compile_fault(root)` gave that cause for this node. llguidance does not say where it failed."""
    if cause.startswith("`$ref`"):
        return str(node.get("$ref")).startswith("#/") and referenced_by(node, root) is None
    with_branches = ("oneOf" if cause.startswith("`oneOf`") else "allOf") in node
    definitions = {key: named_in(root, key) for key in HOLD_DEFINITIONS}
    own = compile_fault(definitions | node if with_branches else _alone(node)) or ""
    return own == cause or ("Unsatisfiable" in own and "Unsatisfiable" in cause)


def _alone(node: Schema) -> Schema:
    alone = {key: value for key, value in node.items() if key not in (*HOLD_SCHEMAS, *HOLD_DEFINITIONS, "$ref")}
    return alone | {key: dict.fromkeys(node[key], True) for key in HOLD_NAMED_SCHEMAS if named_in(node, key)}


def unseen_fault(node: Schema) -> str | None:
    """Why a node cannot be enforced, where llguidance would not say so."""
    if not str(node.get("$ref", "#")).startswith("#"):
        return "`$ref` leads outside the schema, and nothing is fetched; put its target in `$defs`"
    if number_in(node, "minProperties") > max(1, len(list_in(node, "required"))):
        return "`minProperties` could be met by repeating a key; list the keys in `required`"
    if patterns.asks_for_unwritable(str(node.get("pattern"))):
        return "`pattern` asks for a control character"
    for key in ("const", "enum"):
        if key in node and _would_be_altered(node[key]):
            return f"`{key}` has a control character, or an integer beyond ±{_EXACT}"
    for key, sign in (("minimum", 1), ("exclusiveMinimum", 1), ("maximum", -1), ("exclusiveMaximum", -1)):
        if number_in(node, key) * sign > _EXACT:
            return f"`{key}` allows only numbers beyond ±{_EXACT}; use a string"
    return None


def narrow(node: Schema, root: Schema) -> None:
    for key, neutral in _NEUTRAL.items():
        if node.get(key) == neutral:
            del node[key]
    for key in _COUNTS:
        if isinstance(node.get(key), float) and node[key].is_integer():
            node[key] = int(node[key])
    _narrow_keys(node, root)
    _narrow_string(node)
    _narrow_range(node)


def _narrow_keys(node: Schema, root: Schema) -> None:
    """Pydantic and zod write `propertyNames` for a dictionary. llguidance has only `patternProperties`."""
    names = named_in(node, "propertyNames")
    names = referenced_by(names, root) if names.keys() == {"$ref"} else names
    if isinstance(names, dict) and not {"properties", "patternProperties"} & node.keys():
        rules = names.keys() - {"type", "title", "description"}
        listed = [
            re.sub(r"([\\^$.|?*+()[\]{}])", r"\\\1", key) for key in list_in(names, "enum") if isinstance(key, str)
        ]
        pattern = f"^({'|'.join(listed)})$" if listed else names.get("pattern")
        if len(rules) == 1 and isinstance(pattern, str):
            del node["propertyNames"]
            node["patternProperties"] = {pattern: node.get("additionalProperties", True)}
            node["additionalProperties"] = False
            if listed:
                node.setdefault("maxProperties", len(listed))  # or the model could repeat its keys for ever
    if by_pattern := named_in(node, "patternProperties"):
        node["patternProperties"] = {patterns.in_rust(pattern): value for pattern, value in by_pattern.items()}


def _narrow_string(node: Schema) -> None:
    required = patterns.translate(node.pop("pattern")) if isinstance(node.get("pattern"), str) else []
    kind = str(node.get("format"))
    if version := re.fullmatch(r"uuid([1-8])", kind):  # Pydantic's
        node["format"] = "uuid"
        required.append(f"^.{{14}}{version[1]}.{{4}}[89ab]")
    elif not re.fullmatch(_FORMATS, kind):
        node.pop("format", None)
    elif kind in CALENDAR and not required:
        required.append(CALENDAR[kind])
    if required:
        node["pattern"] = required[0]
    if required[1:]:
        node["allOf"] = [*list_in(node, "allOf"), *({"pattern": pattern} for pattern in required[1:])]


def _narrow_range(node: Schema) -> None:
    for key in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"):
        bound = number_in(node, key)
        if abs(bound) > _EXACT:  # as in the range of an int64
            node[key] = _EXACT if bound > 0 else -_EXACT

    # 1.00000000000000000001 is above 1 only until it is parsed, and where the other bound is near, llguidance takes
    # even 1. So an exclusive bound on the side of zero moves a hair. The other would lose 0.9 and 0.99 by that.
    for key, sign in (("exclusiveMinimum", 1), ("exclusiveMaximum", -1)):
        if type(node.get(key)) in (int, float) and node[key] * sign >= 0:
            node[key] += sign * max(abs(node[key]), 1) * 1e-15


def _would_be_altered(value: Any) -> bool:
    """llguidance rounds a huge integer, and leaves out a character that only \\u can write."""
    if isinstance(value, dict):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list):
        return any(map(_would_be_altered, value))
    if isinstance(value, str):
        return bool(re.search(patterns.UNWRITABLE, value))
    return isinstance(value, int) and abs(value) > _EXACT


def _explain(error: str) -> str:
    # Without the grammar's own text, and the addresses within it.
    cause = re.split(r"\n +\d+ \| |\s+while processing ", error)[0].rpartition("JSON schema: ")[2]
    if cause.startswith("oneOf"):
        return "`oneOf` has branches that may overlap; use `anyOf`"
    if "recursion limit" in cause:
        return "it is nested too deep; move parts of it to `$defs`"
    keyword = next((f"{keyword}: " for word, keyword in _BLAME.items() if re.search(word, cause)), "")
    if "regex parse error" in cause:
        cause = cause.rpartition("error: ")[2]  # without the pattern, which is no longer as the caller wrote it
    return keyword + " ".join(cause.replace("Unimplemented keys", "unsupported keywords").split())[:300]
