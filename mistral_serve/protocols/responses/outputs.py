"""The items of a response, each written piece by piece, with the events that tell of it."""

import json
import re
import uuid
from collections.abc import Iterator
from typing import ClassVar, Literal

from mistral_serve.protocols.responses.tools import Callee
from mistral_serve.protocols.rewriting import Item, arguments_so_far

Status = Literal["in_progress", "completed", "incomplete", "failed"]
News = Iterator[tuple[str, Item]]  # for each event, its name after `response.`, and its own fields


def new_id(start: str) -> str:
    return f"{start}_{uuid.uuid4().hex}"


class Output:
    type: ClassVar[str]
    id_start: ClassVar[str]
    text_events: ClassVar[str]  # how the names of the events for its text begin

    def __init__(self) -> None:
        self.id = new_id(self.id_start)
        self.status: Status = "in_progress"
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def item(self) -> Item:
        return {"type": self.type, "id": self.id, "status": self.status}

    def open(self) -> News:
        yield from ()

    def write(self, text: str) -> News:
        self._pieces.append(text)
        yield f"{self.text_events}.delta", {"delta": text}

    def close(self) -> News:
        yield from ()


class _OnePart(Output):
    """An item whose text is in its only part."""

    part_events, part_index = "content_part", "content_index"

    def part(self) -> Item:
        return {"type": self.text_events, "text": self.text}

    def parts(self, part: Item) -> list[Item]:
        return [] if self.status == "in_progress" else [part]

    def open(self) -> News:
        yield f"{self.part_events}.added", {self.part_index: 0, "part": self.part()}

    def write(self, text: str) -> News:
        for name, fields in super().write(text):
            yield name, fields | {self.part_index: 0}

    def close(self) -> News:
        part = self.part()
        yield f"{self.text_events}.done", {self.part_index: 0} | {key: part[key] for key in part if key != "type"}
        yield f"{self.part_events}.done", {self.part_index: 0, "part": part}


class Said(_OnePart):
    type, id_start, text_events = "message", "msg", "output_text"

    def __init__(self, waiting: list[Item]) -> None:
        """`waiting` is where the log-probabilities of tokens that have shown no text yet arrive."""
        super().__init__()
        self._waiting = waiting
        self._logprobs: list[Item] = []

    def part(self) -> Item:
        return super().part() | {"annotations": [], "logprobs": [*self._logprobs]}

    def item(self) -> Item:
        return super().item() | {"role": "assistant", "content": self.parts(self.part())}

    def write(self, text: str) -> News:
        for name, fields in super().write(text):
            yield name, fields | {"logprobs": self._take_logprobs()}

    def close(self) -> News:
        self._take_logprobs()
        return super().close()

    def _take_logprobs(self) -> list[Item]:
        taken, self._waiting[:] = [*self._waiting], []
        self._logprobs += taken
        return taken


class Thoughts(_OnePart):
    type, id_start, text_events = "reasoning", "rs", "reasoning_text"

    def item(self) -> Item:
        return super().item() | {"summary": [], "content": self.parts({"type": "reasoning_text", "text": self.text})}


class Summary(Thoughts):
    """Many clients show and send back only a summary, so the thoughts are streamed as that."""

    text_events, part_events, part_index = "reasoning_summary_text", "reasoning_summary_part", "summary_index"

    def part(self) -> Item:
        return {"type": "summary_text", "text": self.text}

    def item(self) -> Item:
        return super().item() | {"summary": self.parts(self.part())}


class _Call(Output):
    def __init__(self, call_id: str, callee: Callee) -> None:
        super().__init__()
        self._call_id, self._callee = call_id, callee

    def item(self) -> Item:
        namespace = {"namespace": self._callee.namespace} if self._callee.namespace else {}
        return super().item() | {"call_id": self._call_id, "name": self._callee.name, **namespace}


class FunctionCall(_Call):
    type, id_start, text_events = "function_call", "fc", "function_call_arguments"

    def item(self) -> Item:
        return super().item() | {"arguments": self.text}

    def close(self) -> News:
        yield f"{self.text_events}.done", {"name": self._callee.name, "arguments": self.text}


class CustomCall(_Call):
    """The model writes `{"input": "..."}`, and the caller gets what is in that string."""

    type, id_start, text_events = "custom_tool_call", "ctc", "custom_tool_call_input"
    _WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]|\\.)*')  # the grammar allows no \u
    _held, _in_string = "", False

    def item(self) -> Item:
        return super().item() | {"input": self.text}

    def write(self, text: str) -> News:
        self._held += text
        if not self._in_string and (start := re.search(r': ?"', self._held)):
            self._held, self._in_string = self._held[start.end() :], True
        if self._in_string and (ready := self._WHOLE_CHARACTERS.match(self._held)) and ready[0]:
            self._held = self._held[ready.end() :]
            yield from super().write(json.loads(f'"{ready[0]}"'))

    def close(self) -> News:
        yield f"{self.text_events}.done", {"input": self.text}


class SearchCall(_Call):
    """A search for more tools, which the client runs. Its arguments have no events."""

    type, id_start = "tool_search_call", "ts"

    def item(self) -> Item:
        return super().item() | {"execution": "client", "arguments": arguments_so_far(self.text)}

    def write(self, text: str) -> News:
        self._pieces.append(text)
        yield from ()


CALLS: dict[str, type[_Call]] = {"function": FunctionCall, "custom": CustomCall, "tool_search": SearchCall}
