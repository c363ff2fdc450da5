"""For formats that are rewritten as a chat request, so that all answer alike."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json, to_json

from mistral_serve.errors import FieldPath, InvalidRequest
from mistral_serve.protocols.unsupported import Neutral
from mistral_serve.schemas.request import too_many_parts

Item = dict[str, Any]

# Options of chat that callers add to other formats. The first are honoured, and the second refused unless neutral.
PASSED_ON = ("chat_template_kwargs", "random_seed", "think")
CHATS_OWN: Neutral = {
    **dict.fromkeys(("json_schema", "max_completion_tokens", "response_format"), ()),
    **dict.fromkeys(("confidence", "continue_final_message", "logprobs"), (False,)),
    "n": (1,),
    "verbosity": ("medium",),
}


@dataclass
class Rewriting:
    """The chat request's messages and tools, and where the caller wrote each thing in it."""

    origins: dict[FieldPath, FieldPath]
    max_parts: int
    messages: list[Item] = field(default_factory=list)
    tools: list[Item] = field(default_factory=list)
    _parts_read: int = 0

    def parts_at(self, value: Any, *path: str | int) -> Iterator[tuple[Item, FieldPath]]:
        """Like `objects_at`, within `max_parts`. A part's origin is far larger than the part, the more so if nested."""
        parts = objects_at(value, *path)
        self._parts_read += len(value)
        if self._parts_read > self.max_parts:
            raise too_many_parts(str(path[0]), self.max_parts)
        return parts

    def add_message(self, message: Item, origin: FieldPath, within: dict[FieldPath, FieldPath] | None = None) -> None:
        """`within` has the origins of those of its fields that are not under the same name at `origin`."""
        place = ("messages", len(self.messages))
        self.messages.append(message)
        self.origins |= {place: origin} | {(*place, *path): sent for path, sent in (within or {}).items()}

    def add_tool(self, tool: Item, origin: FieldPath, schema_name: str = "parameters") -> None:
        place = ("tools", len(self.tools))
        self.tools.append(tool)
        self.origins |= {place: origin, (*place, "parameters"): (*origin, schema_name)}

    def renamed(self, error: InvalidRequest) -> InvalidRequest:
        """An error about the chat request, under the name of what the caller sent."""
        path = tuple(step for step in error.path if step != "function")
        for length in range(len(path), 0, -1):
            if origin := self.origins.get(path[:length]):
                return error.at(*origin, *path[length:])
        return error.at(*path)


def check_lengths(body: Mapping[str, Any], names: Iterable[str], max_parts: int) -> None:
    """Before validating, which copies every object of these lists."""
    for name in names:
        if isinstance(parts := body.get(name), list) and len(parts) > max_parts:
            raise too_many_parts(name, max_parts)


def objects_at(value: Any, *path: str | int) -> Iterator[tuple[Item, FieldPath]]:
    """The objects of a list that the caller sent, each with its path."""
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise InvalidRequest(path, "must be a list of objects")
    return ((each, (*path, index)) for index, each in enumerate(value))


def arguments_so_far(text: str) -> Any:
    """For a format that gives a call's arguments as an object. The token limit may have cut them off."""
    try:
        arguments = from_json(text or "{}", allow_partial=True)
    except ValueError:  # a model in a loop writes more digits or brackets than a parser takes
        return {"INVALID_JSON": text}  # the form that Anthropic advises for such input
    return from_json(to_json(arguments, inf_nan_mode="strings"))  # 1e999 is JSON, and what it parses to is not
