"""Lark rules for a tool's arguments, in which an object's keys may come in any order.

llguidance's own rules keep the schema's order. A model that writes a later key first can then never go back, and the
optional keys before it are lost. So objects with such keys, and the lists and choices around them, are written out
here. Every other value is left to llguidance.
"""

import json
import math

from mistral_serve.chat.grammar.keywords import json_rule
from mistral_serve.chat.grammar.walk import Schema, list_in, named_in, referenced_by, subschemas

MAX_KEYS = 63  # a rule's parameter has 64 bits: one for each key that was written, and one for any other key
MAX_ITEMS = 10_000  # a larger `maxItems` stands for no limit
MAX_NODES = 2_000  # past these two, the schema's order holds
MAX_CHARACTERS = 1_000_000

# What may stand beside `properties` or `items` is written out below. With any of these, it is not.
_OTHER_RULES = {
    "$ref", "additionalItems", "allOf", "anyOf", "const", "enum", "maxProperties", "minProperties", "patternProperties",
    "prefixItems",
}  # fmt: skip
_COMMA = "/, ?/"
_ANY_KEY = r'/"[^"\\\x00-\x1f]*":/'


def any_order_rules(root: Schema, name: str) -> dict[str, str]:
    """`name` is the first rule's, and starts the others'. `root` comes from `enforceable_part`."""
    in_order = {name: json_rule(root)}
    nodes = list(subschemas(root, root))
    if len(nodes) > MAX_NODES or not any(map(_has_free_keys, nodes)):
        return in_order
    writer = _Writer(root, name)
    return writer.rules if writer.write() else in_order


def _has_free_keys(node: Schema) -> bool:
    keys, required = named_in(node, "properties").keys(), set(list_in(node, "required"))
    return 1 < len(keys) <= MAX_KEYS and required < keys


class _Writer:
    def __init__(self, root: Schema, name: str) -> None:
        self.rules: dict[str, str] = {}
        self._root = root
        self._prefix = name
        self._names = {id(root): name}
        self._nodes = [root]  # all are kept, so that none takes another's id

    def write(self) -> bool:
        """False if the rules grow too long, as when many values each repeat a large definition."""
        characters = 0
        first_with: dict[str, str] = {}  # equal values share a rule
        for node in self._nodes:  # it grows meanwhile
            name = self._names[id(node)]
            first = first_with.setdefault(body := self._body(node, name), name)
            self.rules[name] = body if first == name else first
            characters += len(self.rules[name])
            if characters > MAX_CHARACTERS or len(self._nodes) > MAX_NODES:
                return False
        return True

    def _rule(self, node: Schema | bool) -> str:
        """The name of a node's rule, which is written in its turn."""
        if not isinstance(node, dict):
            self.rules[f"{self._prefix}_any"] = json_rule({})
            return f"{self._prefix}_any"
        if id(node) not in self._names:
            self._names[id(node)] = f"{self._prefix}_{len(self._names)}"
            self._nodes.append(node)
        return self._names[id(node)]

    def _body(self, node: Schema, name: str) -> str:
        within = list(subschemas(node, self._root))
        if any(map(_has_free_keys, within)) and (body := self._written_out(node, name)):
            return body
        needed = {each["$ref"].rpartition("/")[2] for each in within if "$ref" in each}
        return json_rule({**node, "$defs": {key: self._root["$defs"][key] for key in sorted(needed)}})

    def _written_out(self, node: Schema, name: str) -> str | None:
        others = node.keys() & _OTHER_RULES
        if others == {"$ref"}:
            return self._rule(self._merged(node, "$ref", referenced_by(node, self._root)))
        if others == {"anyOf"}:
            branches = [branch for branch in node["anyOf"] if branch is not False]
            return " | ".join(self._rule(self._merged(node, "anyOf", branch)) for branch in branches)
        kinds = set(list_in(node, "type") or [node.get("type", "object")])
        or_null = ' | "null"' if "null" in kinds else ""
        keys = named_in(node, "properties").keys()
        if others:
            return None
        if kinds - {"null"} == {"object"} and 0 < len(keys) <= MAX_KEYS and set(list_in(node, "required")) <= keys:
            return self._object(node, name) + or_null
        if kinds - {"null"} == {"array"} and isinstance(node.get("items"), dict):
            usual_length = node.get("minItems", 0) <= MAX_ITEMS and node.get("maxItems") != 0
            return self._array(node) + or_null if usual_length else None
        return None

    def _merged(self, node: Schema, keyword: str, branch: Schema | bool) -> Schema | bool:
        """A branch, with what its node says beside `keyword`. Where both set a keyword, the branch's counts."""
        common = {key: value for key, value in node.items() if key not in (keyword, "$defs")}
        branch = branch if isinstance(branch, dict) else {}
        if common.items() <= self._resolved(branch).items():
            return branch
        branch = self._resolved(branch)
        properties = {**named_in(common, "properties")}
        for key, value in named_in(branch, "properties").items():
            both = isinstance(value, dict) and isinstance(properties.get(key), dict)
            properties[key] = properties[key] | value if both else value
        required = [*dict.fromkeys([*list_in(common, "required"), *list_in(branch, "required")])]
        return common | branch | {"properties": properties, "required": required}

    def _resolved(self, node: Schema) -> Schema:
        return referenced_by(node, self._root) if node.keys() == {"$ref"} else node

    def _object(self, node: Schema, name: str) -> str:
        required = set(list_in(node, "required"))
        keys = sorted(node["properties"], key=lambda key: key not in required)  # so the required have the lowest bits
        literals = {key: json.dumps(json.dumps(key, ensure_ascii=False) + ":", ensure_ascii=False) for key in keys}

        def member(key: str, value: Schema | bool, bit: int) -> str:
            return f'{name}_comma::_ {key} " "? {self._rule(value)} {name}_keys::set_bit({bit})'

        choices = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        for bit, key in enumerate(keys):
            if node["properties"][key] is not False:
                choices.append(f"{member(literals[key], node['properties'][key], bit)} %if bit_clear({bit})")
        if (others := node.get("additionalProperties", False)) is not False:
            self.rules[f"{name.upper()}_KEY"] = f"{_ANY_KEY} & ~({' | '.join(literals.values())})"
            choices.append(member(f"{name.upper()}_KEY", others, MAX_KEYS))
        self.rules[f"{name}_keys::_"] = " | ".join(choices)
        self.rules[f"{name}_comma::_"] = f'"" %if is_zeros(_) | {_COMMA} %if ne(_, 0x0)'
        return f'"{{" {name}_keys::0x0 "}}"'

    def _array(self, node: Schema) -> str:
        item, least = self._rule(node["items"]), node.get("minItems", 0)
        most = node["maxItems"] - 1 if node.get("maxItems", math.inf) <= MAX_ITEMS else ""
        items = item if most == 0 else f"{item} ({_COMMA} {item}){{{max(least - 1, 0)},{most}}}"
        return f'"[" ({items}){"" if least else "?"} "]"'
