"""From any order of messages that OpenAI's API takes to the stricter order that models are trained on.

Turns are merged or moved, and empty ones skipped, but no text or picture is lost. Only the first system message may
move to the start. Agents add one at every turn, and a prompt whose start changes finds nothing in the prefix cache.
"""

import hashlib
import re
from collections import deque
from dataclasses import dataclass, field
from itertools import groupby, takewhile
from typing import Any, Literal

from mistral_serve.errors import FieldPath
from mistral_serve.schemas import Message, Part, ToolCall
from mistral_serve.schemas.json_text import NotJson, parse_json

NO_RESULT = "(no result)"
IMAGE_RESULT = "(see the image that follows)"


@dataclass(frozen=True)
class Picture:
    """The place of a file, until the codec has put its pages there. Then it is the picture of one."""

    field: FieldPath = ()  # where the request has the file
    page: int = 0


@dataclass(frozen=True)
class Thought:
    text: str


TurnPart = str | Picture | Thought  # only a user has pictures, and only the system and the assistant have thoughts


@dataclass(frozen=True)
class PastCall:
    """A tool call in the history."""

    id: str
    name: str
    arguments: Any  # parsed, or the caller's text where that is not JSON


@dataclass
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    parts: list[TurnPart] = field(default_factory=list)  # no two texts are adjacent
    calls: list[PastCall] = field(default_factory=list)  # those an assistant makes, or the one that a tool answers

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


def to_turns(messages: list[Message], max_json_depth: int) -> list[Turn]:
    """Order a conversation by Mistral's rules. It has a user turn, and each call is followed by its result."""
    conversation = _Conversation(max_json_depth)
    for index, message in enumerate(messages):
        conversation.add(message, ("messages", index))
    return merge(conversation.finish(), ("user", "assistant"))


class _Conversation:
    def __init__(self, max_json_depth: int) -> None:
        self._max_json_depth = max_json_depth
        self._turns: list[Turn] = []
        self._has_system = False
        self._unanswered: dict[str, deque[PastCall]] = {}  # calls with no result yet, by the caller's ids
        self._for_next_user: list[TurnPart] = []  # what only a user turn can hold, until there is a place for one

    def add(self, message: Message, field: FieldPath) -> None:
        parts = [_read_part(part, message, (*field, "content", place)) for place, part in enumerate(message.content)]
        if message.role == "user":
            self._end_exchange()
            self._turns.append(Turn("user", parts))
            return

        texts: list[TurnPart] = [part for part in parts if part and not isinstance(part, Picture)]
        pictures = [part for part in parts if isinstance(part, Picture)]
        if message.role == "system":
            self._add_system(texts)
        elif message.role == "assistant":
            self._add_assistant(texts, message.tool_calls, field)
        else:
            self._add_result(texts, message.tool_call_id, has_pictures=bool(pictures))
        self._for_next_user += pictures

    def finish(self) -> list[Turn]:
        self._end_exchange()
        turns = self._turns
        # A model answers a user or a tool. After a system turn it would write the user's next one.
        spoken = [index for index, turn in enumerate(turns) if turn.role != "system"]
        start, end = (spoken[0], spoken[-1] + 1) if spoken else (0, 0)
        opening, body, closing = turns[:start], turns[start:end], turns[end:]
        if any(turn.role == "system" for turn in turns[:end]):
            body += [Turn("user", [_aside(turn.parts)]) for turn in closing]
        else:
            opening = closing
        before_any_user = list(takewhile(lambda turn: turn.role != "user", body))
        if len(before_any_user) == len(body) or any(turn.calls for turn in before_any_user):
            body.insert(0, Turn("user"))
        return [*opening, *body]

    @property
    def _last_role(self) -> str:
        return self._turns[-1].role if self._turns else "system"

    def _add_system(self, texts: list[TurnPart]) -> None:
        if not any(str(text).strip() for text in texts):
            return
        if self._last_role in ("system", "user"):
            self._turns.append(Turn("system", [*texts]))
        elif not self._has_system:  # Mistral allows none after an assistant or a tool
            self._turns.insert(0, Turn("system", [*texts]))
        elif self._last_role == "tool":  # a user turn would end the tool loop, and move the list of tools behind it
            self._turns[-1].parts.append(_aside(texts))
        elif self._unanswered:
            self._for_next_user.append(_aside(texts))
        else:
            self._turns.append(Turn("user", [_aside(texts)]))
        self._has_system = True

    def _add_assistant(self, texts: list[TurnPart], tool_calls: list[ToolCall], field: FieldPath) -> None:
        if not texts and not tool_calls:
            return
        if self._last_role != "assistant":
            self._end_exchange()
        turn = Turn("assistant", sorted(texts, key=lambda part: not isinstance(part, Thought)))
        for position, given in enumerate(tool_calls):
            arguments_field = (*field, "tool_calls", position, "arguments")
            arguments = _read_arguments(given.arguments, arguments_field, self._max_json_depth)
            with_same_id = self._unanswered.setdefault(given.id, deque())
            call = PastCall(_valid_id(given.id, len(with_same_id)), given.name, arguments)
            with_same_id.append(call)
            turn.calls.append(call)
        self._turns.append(turn)

    def _add_result(self, texts: list[TurnPart], call_id: str, has_pictures: bool) -> None:
        if call := self._take_call(call_id):
            texts = texts or [IMAGE_RESULT if has_pictures else ""]
            self._turns.append(Turn("tool", [*texts], [call]))
        elif texts:  # its call was trimmed from the history
            self._for_next_user += ["Result of a tool call:", *texts]

    def _take_call(self, call_id: str) -> PastCall | None:
        """The call that a result answers: the one with its id, or the first one if either has no id."""
        if call_id not in self._unanswered:
            call_id = "" if call_id else next(iter(self._unanswered), "")
        calls = self._unanswered.get(call_id)
        if not calls:
            return None
        if len(calls) == 1:
            del self._unanswered[call_id]
        return calls.popleft()

    def _end_exchange(self) -> None:
        for calls in self._unanswered.values():
            self._turns += [Turn("tool", [NO_RESULT], [call]) for call in calls]
        self._unanswered = {}
        if self._for_next_user:
            self._turns.append(Turn("user", self._for_next_user))
            self._for_next_user = []


def _read_part(part: Part, message: Message, field: FieldPath) -> TurnPart:
    if part.type == "file":
        return Picture(field)
    is_thought = part.type == "thinking" and part.text and message.role in ("system", "assistant")
    return Thought(part.text) if is_thought else part.text


def _aside(parts: list[TurnPart]) -> str:
    """A system message as text for another's turn, marked so that the model knows whose words they are."""
    text = "\n\n".join(part.text if isinstance(part, Thought) else str(part) for part in parts)
    return f"<system>\n{text}\n</system>"


def with_system_note(turns: list[Turn], note: str) -> list[Turn]:
    """It goes after the caller's own system turns."""
    place = next(index for index, turn in enumerate(turns) if turn.role != "system")
    return [*turns[:place], Turn("system", [note]), *turns[place:]]


def pictures_in(turns: list[Turn]) -> list[Picture]:
    return [part for turn in turns for part in turn.parts if isinstance(part, Picture)]


def alternate(turns: list[Turn], system_role: bool) -> list[Turn]:
    """The one order that every chat template takes: a system turn at most, then user and assistant by turns."""
    start = next((index for index, turn in enumerate(turns) if turn.role == "system"), len(turns))
    opening = list(takewhile(lambda turn: turn.role == "system", turns[start:]))
    rest = [*turns[:start], *turns[start + len(opening) :]]
    system = [Turn("system" if system_role else "user", turn.parts) for turn in opening]
    body = [Turn("user", [_aside(turn.parts)]) if turn.role == "system" else turn for turn in rest]
    return merge([*system, Turn("user"), *body], ("system", "user", "assistant"))


def merge(turns: list[Turn], roles: tuple[str, ...]) -> list[Turn]:
    """Make one turn of neighbours that share one of `roles`, and one text of neighbouring texts."""
    merged: list[Turn] = []
    for turn in turns:
        if not (merged and merged[-1].role == turn.role and turn.role in roles):
            merged.append(Turn(turn.role))
        merged[-1].parts += filter(None, turn.parts)
        merged[-1].calls += turn.calls
    for turn in merged:
        turn.parts = _join_texts(turn.parts)
    return merged


def _join_texts(parts: list[TurnPart]) -> list[TurnPart]:
    joined: list[TurnPart] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if is_text:
            joined.append("\n\n".join(map(str, run)))
        else:
            joined += run
    return joined


def _read_arguments(text: str, field: FieldPath, max_json_depth: int) -> Any:
    try:
        arguments = parse_json(text.strip() or "null", field, max_json_depth)
    except NotJson:
        return text  # such as a call that `max_tokens` cut off
    return {} if arguments is None else arguments


def _valid_id(given: str, repeat: int) -> str:
    """Mistral's ids are 9 letters or digits. Some providers give parallel calls one id, or none, hence `repeat`."""
    if re.fullmatch(r"[a-zA-Z0-9]{9}", given) and not repeat:
        return given
    return hashlib.sha256(f"{repeat} {given}".encode()).hexdigest()[:9]
