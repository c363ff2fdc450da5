"""Anthropic's turns and their content blocks, as chat messages."""

import re
from collections.abc import Iterator
from typing import Any

from mistral_serve.errors import FieldPath, InvalidRequest
from mistral_serve.protocols.rewriting import Item, Rewriting
from mistral_serve.protocols.unsupported import unsupported

Placed = tuple[Item, FieldPath]  # with where the caller wrote it

# Claude Code starts with this line, which is for Anthropic's accounts. It changes with every request, and so would
# the start of the prompt, by which the prefix cache finds the rest.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_KINDS = "text, image, document, search_result, thinking, an assistant's tool_use or a user's tool_result"


class History:
    def __init__(self, rewriting: Rewriting) -> None:
        self.tool_changes: dict[str, bool] = {}  # by name, whether the conversation has loaded a tool or removed it
        self._rewriting = rewriting

    def add_system(self, system: Any) -> None:
        parts = [
            (part | {"text": _BILLING.sub("", part["text"])} if part["type"] == "text" else part, path)
            for part, path in self._content(system, ("system",))
        ]
        self._add({"role": "system"}, parts, ("system",))

    def add_turn(self, role: str, content: Any, path: FieldPath) -> None:
        """A user's turn may hold tools' results, each of which is a message of its own."""
        parts: list[Placed] = []
        calls: list[Placed] = []
        blocks = self._blocks(content, (*path, "content"))
        for block, place in blocks:
            if block.get("type") == "tool_use" and role == "assistant":
                call = {"id": block.get("id"), "name": block.get("name"), "arguments": block.get("input")}
                calls.append((call, place))
            elif block.get("type") == "tool_result" and role == "user":
                failed = [_text("Error:", place)] if block.get("is_error") else []
                result = [*failed, *self._content(block.get("content") or [], (*place, "content"))]
                self._add({"role": "tool", "tool_call_id": block.get("tool_use_id")}, result, place)
            else:
                parts += self._parts(block, place)
        if parts or calls or not blocks:
            self._add({"role": role}, parts, path, calls)

    def _add(self, message: Item, parts: list[Placed], path: FieldPath, calls: list[Placed] | None = None) -> None:
        origins: dict[FieldPath, FieldPath] = {("tool_call_id",): (*path, "tool_use_id")}
        for name, values in (("content", parts), ("tool_calls", calls or [])):
            message[name] = [value for value, _ in values]
            origins |= {(name, index): place for index, (_, place) in enumerate(values)}
        self._rewriting.add_message(message, path, origins)

    def _content(self, content: Any, path: FieldPath) -> list[Placed]:
        return [part for block, place in self._blocks(content, path) for part in self._parts(block, place)]

    def _blocks(self, content: Any, path: FieldPath) -> list[Placed]:
        return [_text(content, path)] if isinstance(content, str) else [*self._rewriting.parts_at(content, *path)]

    def _parts(self, block: Item, path: FieldPath) -> Iterator[Placed]:
        if isinstance(block.get("citations"), dict) and block["citations"].get("enabled"):
            raise unsupported(*path, "citations", way_out="ask for quotations in the prompt")
        match block:
            case {"type": "text", "text": str(text)}:
                yield _text(text, path)
            case {"type": "thinking" | "redacted_thinking"}:
                yield block, path
            case {"type": "image" | "document"}:
                yield from self._file(block, path)
            case {"type": "search_result", "title": str(title), "source": str(source)}:
                yield _text(f"Search result: {title} ({source})", path)
                yield from self._content(block.get("content"), (*path, "content"))
            case {"type": "tool_reference", "tool_name": str(name)}:
                yield self._load(name, path)
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                yield self._load(name, path)
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                self.tool_changes[name] = False
            case {"type": "text"}:
                raise InvalidRequest((*path, "text"), "is required, as a string")
            case _:
                cause = f"it must be a whole block of {_KINDS}, and its type is: {block.get('type')!r:.40}"
                raise InvalidRequest(path, cause, "unsupported_value")

    def _load(self, tool_name: str, path: FieldPath) -> Placed:
        self.tool_changes[tool_name] = True
        return _text(f"{tool_name} is now among your tools.", path)

    def _file(self, block: Item, path: FieldPath) -> Iterator[Placed]:
        kind, title = "image" if block["type"] == "image" else "file", block.get("title")
        if block.get("context"):
            yield _text(f"About the document that follows: {block['context']}", path)
        match block.get("source"):
            case {"type": "base64", "data": str(data), **more}:
                url = f"data:{more.get('media_type', '')!s:.99};base64,{data}"  # text is known only by its label
                yield {"type": kind, "file_data": data and url, "filename": title}, path
            case {"type": "url", "url": str(url)}:
                yield {"type": kind, "file_url": url, "filename": title}, path
            case {"type": "text", "data": content} | {"type": "content", "content": content}:
                yield _text(f"Document: {title}" if title else "Document:", path)
                yield from self._content(content, (*path, "source", "content"))
            case _:
                cause = "must be base64 or text with `data`, url with `url`, or content; no files are stored here"
                raise InvalidRequest((*path, "source"), cause)


def _text(text: str, path: FieldPath) -> Placed:
    return {"type": "text", "text": text}, path
