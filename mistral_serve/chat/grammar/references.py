"""Following a `$ref` within one JSON Schema. Nothing is ever fetched."""

from typing import Any

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable


def referenced_by(node: dict[str, Any], root: dict[str, Any]) -> Any:
    """What the JSON Pointer in a node's `$ref` leads to, or None. A broken one is left for llguidance to refuse."""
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
