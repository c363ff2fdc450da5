"""What a request gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from mistral_serve.errors import FieldPath
from mistral_serve.schemas.messages import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]
Confidence = dict[FieldPath, float]  # for each value of a JSON answer, by the keys and indices that lead to it


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before temperature, penalties and constraints."""

    token: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()
    silent: bool = False  # a control token, which adds nothing to a reply's text


@dataclass(frozen=True)
class ToolCallDelta:
    """A piece of call number `index`. Its first piece has the id and the name; the pieces of `arguments` add up."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(frozen=True)
class Delta:
    """What one token added to a reply. `text` is empty while a character or a stop string is still open."""

    text: str
    token_id: int
    tool_calls: tuple[ToolCallDelta, ...] = ()
    logprob: Logprob | None = None
    finish_reason: FinishReason | None = None
    reasoning: str = ""
    stop_string: str = ""  # on the last, if one ended the reply
    prompt_tokens: int = 0  # for a format whose stream states these two at its start
    cached_tokens: int = 0
    thinking: bool = False  # the token belongs to the thinking, or marks an end of it
    confidence: Confidence | None = None  # on the last delta
    echo: Sequence[Logprob] = ()  # on the first; see `Reply`


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: FinishReason
    token_ids: list[int]  # with the stop token, if the reply ended on one
    prompt_token_ids: list[int]
    cached_tokens: int  # of the prompt, those that came from the prefix cache
    tool_calls: list[ToolCall]
    logprobs: list[Logprob] | None
    reasoning: str = ""
    reasoning_tokens: int = 0  # of `token_ids`
    stop_string: str = ""  # the one that ended the reply, if any did
    confidence: Confidence | None = None
    echo: Sequence[Logprob] = ()  # a TextRequest's prompt. A token that was not scored, like the first, has NaN
