"""How a reasoning model marks its thinking: in a prompt, in a grammar, and in the reply that is read back."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mistral_serve.chat.encoders.base import Encoder
from mistral_serve.chat.markers import Markers
from mistral_serve.chat.tools.base import ANY_TEXT
from mistral_serve.chat.turns import Thought, Turn, TurnPart

SYSTEM_PROMPT_FILE = "SYSTEM_PROMPT.txt"
BEGIN_TAG, END_TAG = "<think>", "</think>"


class ThoughtReader(Protocol):
    inside: bool

    def push(self, token_id: int, text: str, last: bool) -> tuple[str, str]:
        """From a token and the characters that it completes, to thinking and other text."""
        ...


class Thinking(Protocol):
    default_prompt: Turn | None  # the system turn that tells the model to think, if its checkpoint has one

    def written(self, thought: str) -> TurnPart:
        """Earlier thinking, as the encoder takes it."""
        ...

    def rules(self) -> dict[str, str]:
        """Lark rules, of which `thought` is the first."""
        ...

    def reader(self) -> ThoughtReader: ...


def find_thinking(encoder: Encoder, folder: Path) -> Thinking | None:
    """Models that do not reason have a SYSTEM_PROMPT.txt too, with blanks to fill in. Theirs is no default."""
    path = folder / SYSTEM_PROMPT_FILE
    prompt = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    prompt = prompt or encoder.default_system_prompt  # transformers does not save that file with a fine-tune
    ids = {encoder.vocabulary.bytes_of(token_id): token_id for token_id in encoder.vocabulary.control_ids}
    if BEGIN_TAG in prompt:
        return ThinkTags(Turn("system", [prompt]))
    if not {b"[THINK]", b"[/THINK]"} <= ids.keys() or encoder.tekken_version in ("v3", "v7", "v11"):
        return None
    pieces = re.split(r"(?s)\[THINK](.*?)\[/THINK]", prompt)  # text and thoughts by turns
    parts: list[TurnPart] = [Thought(piece) if index % 2 else piece for index, piece in enumerate(pieces) if piece]
    return ThinkTokens(Turn("system", parts) if len(pieces) > 1 else None, ids[b"[THINK]"], ids[b"[/THINK]"])


@dataclass
class ThinkTokens:
    """Between the control tokens [THINK] and [/THINK], from tekken v13 on."""

    default_prompt: Turn | None
    begin_id: int
    end_id: int

    def written(self, thought: str) -> TurnPart:
        return Thought(thought)

    def rules(self) -> dict[str, str]:
        return {"thought": f"<[{self.begin_id}]> THOUGHT <[{self.end_id}]>", "THOUGHT": ANY_TEXT}

    def reader(self) -> ThoughtReader:
        return _TokenReader(self.begin_id, self.end_id)


@dataclass
class ThinkTags:
    """Between a typed <think> at the very start of a reply and </think>, as the first Magistral writes it."""

    default_prompt: Turn | None

    def written(self, thought: str) -> TurnPart:
        return BEGIN_TAG + thought + END_TAG

    def rules(self) -> dict[str, str]:
        return {"thought": "tagged /[ \\n]{1,4}/?", "tagged[lazy]": f'"{BEGIN_TAG}" {ANY_TEXT} "{END_TAG}"'}

    def reader(self) -> ThoughtReader:
        return _TagReader()


@dataclass
class _TokenReader:
    begin_id: int
    end_id: int
    inside: bool = False

    def push(self, token_id: int, text: str, last: bool) -> tuple[str, str]:
        pieces = (text, "") if self.inside else ("", text)  # a control token can complete a broken character
        if token_id in (self.begin_id, self.end_id):
            self.inside = token_id == self.begin_id
        return pieces


class _TagReader:
    def __init__(self) -> None:
        self.inside = False
        self._opening = Markers([BEGIN_TAG], only_at_start=True)
        self._closing = Markers([END_TAG])
        self._closed = self._answering = False

    def push(self, token_id: int, text: str, last: bool) -> tuple[str, str]:
        thought = ""
        if not self.inside and not self._closed:
            text, after = self._opening.push(text, flush=last)
            if after is None:
                return "", text
            self.inside, text = True, after
        if self.inside:
            thought, after = self._closing.push(text, flush=last)
            self.inside, self._closed, text = after is None, after is not None, after or ""
        if not self._answering:  # the blank lines after the tag are no part of the answer
            text = text.lstrip()
            self._answering = bool(text)
        return thought, text
