"""Token ids to what the caller sees: whole characters, no part of a stop string, and thinking and calls kept apart."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from mistral_serve.chat.dates.reader import ReplyDates
from mistral_serve.chat.markers import Markers
from mistral_serve.chat.thinking import ThoughtReader
from mistral_serve.chat.tools.base import CallReader
from mistral_serve.schemas import ToolCallDelta
from mistral_serve.schemas.tokens import Vocabulary


@dataclass(frozen=True)
class Piece:
    text: str = ""
    tool_calls: tuple[ToolCallDelta, ...] = ()
    stopped: bool = False  # a stop string matched, and the reply ends here
    reasoning: str = ""
    thinking: bool = False  # the token belongs to the thinking, or marks an end of it


class ReplyReader:
    """Reads one reply, a token at a time. It runs in the engine's thread, so no step looks back over the reply."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        stop: Sequence[str] = (),
        calls: CallReader | None = None,
        leading_space: bool = False,
        thoughts: ThoughtReader | None = None,
        dates: ReplyDates | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._expects_space = leading_space
        self._calls = calls
        self._thoughts = thoughts
        self._dates = dates
        self._stops = Markers(stop)

    @property
    def called_tools(self) -> bool:
        return self._calls is not None and self._calls.started

    @property
    def stop_string(self) -> str:
        """The one that has ended the reply, if any has."""
        return self._stops.found

    def push(self, token_id: int, last: bool) -> Piece:
        """Read the next token. With `last`, nothing is held back."""
        text = self._decode(token_id, last)
        reasoning, thinking = "", False
        if self._thoughts:
            thinking = self._thoughts.inside
            reasoning, text = self._thoughts.push(token_id, text, last)
            thinking |= self._thoughts.inside
        tool_calls: tuple[ToolCallDelta, ...] = ()
        if self._calls:
            text, tool_calls = self._calls.push(token_id, text, last)
        if self._dates:
            text, tool_calls = self._dates.text(text, last), self._dates.calls(tool_calls, last)
        text, after_stop = self._stops.push(text, flush=last or self.called_tools)
        return Piece(text, tool_calls, after_stop is not None, reasoning, thinking)

    def _decode(self, token_id: int, last: bool) -> str:
        """The characters that this token completes."""
        silent = token_id in self._vocabulary.control_ids or token_id in self._vocabulary.stop_ids
        text = self._decoder.decode(b"" if silent else self._vocabulary.bytes_of(token_id), final=last)
        if self._expects_space and text:
            self._expects_space = False
            return text.removeprefix(" ")
        return text
