"""Where a JSON Schema wants a date, a time or both, as a map that a reply can be followed through.

A reader cannot know which branch of a union the reply will prove to be in. So a place stands for every node that may
apply there, and it is a date's only if none of them takes any other string or has a rule that a date could break.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mistral_serve.chat.grammar.keywords import CALENDAR
from mistral_serve.chat.grammar.walk import (
    KEYWORDS,
    Schema,
    list_in,
    named_in,
    number_in,
    referenced_by,
    subschemas,
    types_in,
)

MAX_VISITS = 200_000  # to nodes. Unions can make the places grow exponentially
STRING_RULES = ("format", "pattern", "minLength", "maxLength")
_BRANCHES = ("allOf", "anyOf", "oneOf")
_LINKS = ("$ref", *_BRANCHES)
_ANYTHING: Schema = {}


@dataclass(eq=False)
class Place:
    format: str | None = None  # of the string, if a printed value is converted here
    listed: "dict[str | int, Place]" = field(default_factory=dict)  # by key, or by index in a tuple
    others: "dict[type, Place]" = field(default_factory=dict)  # under `str` for any other key, and `int` for an index

    def within(self, step: str | int) -> "Place":
        return self.listed.get(step) or self.others.get(type(step), _NOWHERE)


_NOWHERE = Place()


class Dates(NamedTuple):
    root: Place
    nodes: list[Schema]  # those that may take a printed date, since the map leads to each place where they apply


class DatePlaces(NamedTuple):
    """The roots of those of a request's schemas that have dates."""

    answer: Place | None
    tools: dict[str, Place]
    strict_tools: set[str]


def find_dates(schema: Schema) -> Dates | None:
    nodes = list(subschemas(schema, schema))
    if not any(map(_is_date, nodes)) or not all(_can_follow(node, schema) for node in nodes):
        return None
    try:
        places = _Map(schema).places
    except _TooLarge:
        return None
    dates = {id(node): node for _, nodes in places for node in nodes if _is_date(node)}
    for _, nodes in places:
        if any(map(_is_other_string, nodes)) or len({node["format"] for node in nodes if _is_date(node)}) > 1:
            for node in nodes:
                dates.pop(id(node), None)
    for place, nodes in places:
        place.format = next((node["format"] for node in nodes if id(node) in dates), None)
    return Dates(places[0][0], list(dates.values())) if dates else None


class _TooLarge(Exception):
    pass


class _Map:
    def __init__(self, root: Schema) -> None:
        self.places: list[tuple[Place, list[Schema]]] = []  # each with the nodes that may apply there
        self._root = root
        self._by_nodes: dict[frozenset[int], Place] = {}
        self._visits = 0
        self._place([root])
        for place, nodes in self.places:  # it grows meanwhile
            steps: set[str | int] = {key for node in nodes for key in named_in(node, "properties")}
            steps.update(range(max((len(_first_items(node)) for node in nodes), default=0)))
            place.listed = {step: self._place(_parts(nodes, type(step), step)) for step in steps}
            place.others = {kind: self._place(_parts(nodes, kind)) for kind in (str, int)}

    def _place(self, starts: Iterable[Any]) -> Place:
        stack, nodes = list(starts), {}
        while stack:
            self._visits += 1
            if self._visits > MAX_VISITS:
                raise _TooLarge
            node = _ANYTHING if (found := stack.pop()) is True else found
            if isinstance(node, dict) and id(node) not in nodes:
                nodes[id(node)] = node
                stack += [referenced_by(node, self._root), *list_in(node, "anyOf"), *list_in(node, "oneOf")]
                stack += filter(_has_rules, list_in(node, "allOf"))
        if (key := frozenset(nodes)) not in self._by_nodes:
            self._by_nodes[key] = Place()
            self.places.append((self._by_nodes[key], list(nodes.values())))
        return self._by_nodes[key]


def _parts(nodes: list[Schema], kind: type, step: str | int | None = None) -> Iterator[Any]:
    """The schemas that may apply at a key or an index. With no `step`, at one that none of the nodes lists."""
    for node in nodes:
        if any(isinstance(value, dict | list) for value in _constants(node)):
            yield node  # it may dictate a string at any depth
        if kind is str:
            listed = named_in(node, "properties")
            yield listed[str(step)] if step in listed else node.get("additionalProperties", _is_open(node, "object"))
            yield from named_in(node, "patternProperties").values()
        elif isinstance(step, int) and step < len(first := _first_items(node)):
            yield first[step]
        else:
            yield from (node.get("items", _is_open(node, "array")), node.get("additionalItems"))


def _is_open(node: Schema, kind: str) -> bool:
    """Whether it takes an object or a list, and leaves its parts neither to a list of keys nor to other nodes."""
    return kind in (types_in(node) or [kind]) and not node.keys() & {"properties", "required", "const", "enum", *_LINKS}


def _has_rules(node: Any) -> bool:
    return isinstance(node, dict) and bool(node.keys() & {"$ref", *KEYWORDS})


def _can_follow(node: Schema, root: Schema) -> bool:
    """A `$ref` to an anchor, or under another `$id`, may apply a date's node at a place that the map lacks."""
    return ("$ref" not in node or referenced_by(node, root) is not None) and (node is root or "$id" not in node)


def _is_date(node: Schema) -> bool:
    """Whether every value of its format fits it, and no other string."""
    if (kind := str(node.get("format"))) not in CALENDAR:
        return False
    # A time can have any length, so a converted one could break any limit.
    bounds = number_in(node, "minLength"), number_in(node, "maxLength") if "maxLength" in node else 10
    fits = bounds[0] <= 10 <= bounds[1] if kind == "date" else not node.keys() & {"minLength", "maxLength"}
    is_plain = node.get("pattern") in (None, CALENDAR[kind]) and not node.keys() & {"const", "enum", *_LINKS}
    return _takes_strings(node) and fits and is_plain


def _is_other_string(node: Schema) -> bool:
    if constants := _constants(node):
        return any(isinstance(value, str | dict | list) for value in constants)
    if _is_date(node) or not _takes_strings(node):
        return False
    return bool(node.keys() & STRING_RULES) or not node.keys() & _LINKS


def _takes_strings(node: Schema) -> bool:
    return "string" in (types_in(node) or ["string"])


def _constants(node: Schema) -> list[Any]:
    return [node["const"]] if "const" in node else list_in(node, "enum")


def _first_items(node: Schema) -> list[Any]:
    return list_in(node, "prefixItems") or list_in(node, "items")
