"""OpenAI's chat format. The HTTP server, MLflow's chat model and the lines of a batch file share it."""

import time
import uuid
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import NotRequired, TypedDict

from mistral_serve.errors import FieldPath, InvalidRequest, errors_renamed
from mistral_serve.protocols.base import Body, Event, Replies, WireFormat
from mistral_serve.protocols.misspellings import refuse_misspellings
from mistral_serve.protocols.pointers import by_pointer
from mistral_serve.protocols.served import system_fingerprint
from mistral_serve.protocols.unsupported import (
    THINKING_OFF,
    THINKING_ON,
    UNSUPPORTED,
    Effort,
    refuse_unsupported,
    without,
)
from mistral_serve.schemas import (
    ChatRequest,
    Count,
    Delta,
    FinishReason,
    Integer,
    Lenient,
    Logprob,
    Reply,
    ThinkingRequest,
    sent_as,
)
from mistral_serve.schemas.reply import Confidence, ToolCallDelta

# OpenAI's and Mistral's names for fields of ChatRequest. Where a request has both names, theirs wins.
ALIASES = {"max_tokens": "max_completion_tokens", "seed": "random_seed"}
_UNSUPPORTED = {**UNSUPPORTED, **{name: (*UNSUPPORTED[name], *values) for name, values in THINKING_ON.items()}}


class StreamOptions(Lenient):
    include_usage: bool = False


class NamedSchema(Lenient):
    definition: dict[str, Any] = Field(alias="schema", description="Always enforced, whatever `strict` says.")
    description: Annotated[Any, sent_as(str)] = None

    def described(self) -> dict[str, Any]:
        texts = [text for text in (self.description, self.definition.get("description")) if text]
        return self.definition | ({"description": "\n".join(dict.fromkeys(map(str, texts)))} if texts else {})


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")  # where llama.cpp's clients put it

    def required_schema(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        if self.json_schema:
            return self.json_schema.described()
        if self.definition is not None:
            return self.definition
        if self.type == "json_object":
            return {"type": "object"}
        raise InvalidRequest(("response_format", "json_schema"), 'is required, as {"name": ..., "schema": {...}}')


class ChatCompletionRequest(ChatRequest):
    """An option that is misspelt, or is not built and would change the answer, is refused. Other keys are ignored."""

    model_config = ConfigDict(
        extra="ignore",
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}]},
    )

    model: Annotated[Any, sent_as(str)] = Field(default=None, description="Any name reaches the loaded model.")
    max_completion_tokens: Count | None = Field(default=None, description="The newer name of `max_tokens`.")
    random_seed: Integer | None = Field(default=None, description="Mistral's name for `seed`.")
    reasoning_effort: Annotated[Any, sent_as(Literal["none", Effort])] = Field(
        default=None, description="`none` is `think` false. At any other, a reasoning model thinks under any prompt."
    )
    response_format: ResponseFormat = ResponseFormat(type="text")
    n: Count = Field(default=1, description="How many answers to give. At most `max_in_flight`.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        if any(data.get(name) in values for name, values in THINKING_OFF.items()):
            data["think"] = False
        overruled = {name for name, alias in ALIASES.items() if alias in data}
        may_be_empty = ("n", "stream", "response_format", "min_p", "logit_bias", "continue_final_message", "verbosity")
        left_empty = {name for name in may_be_empty if data.get(name) in ("", [], {})}
        return {name: value for name, value in data.items() if name not in overruled and name not in left_empty}


class CalledFunction(TypedDict):
    name: str
    arguments: str


class AnswerToolCall(TypedDict):
    id: str
    type: Literal["function"]
    function: CalledFunction


class AnswerMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    refusal: None
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[AnswerToolCall]]


class Choice(TypedDict):
    index: int
    message: AnswerMessage
    logprobs: dict[str, Any] | None
    finish_reason: FinishReason
    confidence: NotRequired[dict[str, float]]  # by JSON Pointer


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[Literal["cached_tokens"], int]
    completion_tokens_details: NotRequired[dict[Literal["reasoning_tokens"], int]]


class Completion(TypedDict):
    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[Choice]
    usage: Usage
    system_fingerprint: NotRequired[str]


class Chat(WireFormat):
    """OpenAI's chat completions."""

    routes = {"/v1/chat/completions": "chat_completions"}
    takes, gives, may_stream = ChatCompletionRequest, Completion, True

    def parse(self, body: Body) -> list[ChatRequest]:
        continues = body.get("continue_final_message") is True
        refuse_unsupported(body, without(_UNSUPPORTED, "add_generation_prompt") if continues else _UNSUPPORTED)
        refuse_misspellings(body, ChatCompletionRequest)
        with errors_renamed(lambda error: error.at(*_inside_function(error.path))):
            given = ChatCompletionRequest.parse(body, max_parts=self.settings.max_parts)
        if given.top_logprobs and not given.logprobs:
            raise InvalidRequest("top_logprobs", "needs `logprobs` to be true")
        self.choices, self.stream = given.n, given.stream
        self._head = head("chatcmpl", "chat.completion.chunk", self.model_name)
        if given.stream_options.include_usage:
            self._head["usage"] = None

        self._aliases = {name: alias for name, alias in ALIASES.items() if alias in given.model_fields_set}
        names = (ChatRequest.model_fields.keys() & given.model_fields_set) | self._aliases.keys()
        fields = {name: getattr(given, self._aliases.get(name, name)) for name in names}
        if (schema := given.response_format.required_schema()) is not None:
            fields["json_schema"] = schema
            self._aliases["json_schema"] = "response_format"
        asking = [name for name, values in THINKING_ON.items() if given.think and body.get(name) in values]
        if asking:
            self._aliases["reasoning_effort"] = asking[0]
        return [(ThinkingRequest if asking else ChatRequest).model_construct(**fields)]  # each is validated already

    def rename_error(self, error: InvalidRequest, index: int = 0) -> InvalidRequest:
        name, *rest = _inside_function(error.path)
        return error.at(self._aliases.get(str(name), name), *rest)

    def whole(self, replies: Replies) -> dict[str, Any]:
        return completion(self.model_name, replies[0])

    async def answer(self, llm: Any, generate: Any) -> dict[str, Any]:
        return await super().answer(llm, generate) | {"system_fingerprint": system_fingerprint(llm.fingerprint)}

    def opening(self) -> list[Event]:
        return [self._chunk(choice, {"role": "assistant", "content": ""}) for choice in range(self.choices)]

    def of_delta(self, delta: Delta, choice: int) -> list[Event]:
        """No chunk for a token that shows nothing yet, and one more for the token that ends the choice."""
        news: dict[str, Any] = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        if delta.text or delta.logprob:
            news["content"] = delta.text
        if delta.tool_calls:
            news["tool_calls"] = _call_pieces(delta.tool_calls)
        logprobs = _logprobs([delta.logprob] if delta.logprob else None)
        chunks = [self._chunk(choice, news, logprobs=logprobs)] if news else []
        if delta.finish_reason:
            chunks.append(self._chunk(choice, {}, finish_reason=delta.finish_reason, **_confidence(delta.confidence)))
        return chunks

    def closing(self, choices: Sequence[Reply]) -> list[Event]:
        return [self._head | {"choices": [], "usage": usage(choices)}] if "usage" in self._head else []

    def _chunk(self, index: int, delta: dict[str, Any], **more: Any) -> Event:
        choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None, **more}
        return self._head | {"choices": [choice]}


def completion(model_name: str, replies: Sequence[Reply]) -> dict[str, Any]:
    choices = [
        {"index": index, "message": _message(reply), "logprobs": _logprobs(reply.logprobs)}
        | {"finish_reason": reply.finish_reason, **_confidence(reply.confidence)}
        for index, reply in enumerate(replies)
    ]
    return head("chatcmpl", "chat.completion", model_name) | {"choices": choices, "usage": usage(replies)}


def head(id_start: str, kind: str, model_name: str) -> dict[str, Any]:
    return {"id": f"{id_start}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model_name}


def _inside_function(path: FieldPath) -> FieldPath:
    """OpenAI keeps the fields of a tool and of a call one level down, under `function`."""
    match path:
        case (*_, "tools" | "tool_calls", int(), "name" | "description" | "parameters" | "arguments"):
            return (*path[:-1], "function", path[-1])
    return path


def _confidence(confidence: Confidence | None) -> dict[str, Any]:
    return {"confidence": by_pointer(confidence)} if confidence else {}


def _message(reply: Reply) -> AnswerMessage:
    message = AnswerMessage(role="assistant", content=reply.text, refusal=None)
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.tool_calls:
        message["content"] = reply.text or None
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in reply.tool_calls
        ]
    return message


def _call_pieces(pieces: Sequence[ToolCallDelta]) -> list[dict[str, Any]]:
    # One entry for each call: clients add up a call's pieces across chunks, but not within the first one.
    # Mistral's client demands a name in every piece, and OpenAI's joins them, so the later ones are empty.
    calls: dict[int, dict[str, Any]] = {}
    for piece in pieces:
        call = calls.setdefault(piece.index, {"index": piece.index, "function": {"name": "", "arguments": ""}})
        call["function"]["arguments"] += piece.arguments
        if piece.id:
            call.update(id=piece.id, type="function")
            call["function"]["name"] = piece.name
    return list(calls.values())


def _logprobs(logprobs: Sequence[Logprob] | None) -> dict[str, Any] | None:
    return None if logprobs is None else {"content": [logprob_entry(each) for each in logprobs], "refusal": None}


def logprob_entry(logprob: Logprob) -> dict[str, Any]:
    def entry(each: Logprob) -> dict[str, Any]:
        # A token may be part of a character, which only `bytes` can show.
        return {"token": each.token.decode(errors="replace"), "logprob": finite(each), "bytes": list(each.token)}

    return entry(logprob) | {"top_logprobs": [entry(other) for other in logprob.top]}


def finite(logprob: Logprob) -> float:
    return max(logprob.logprob, -9999.0)  # JSON has no -inf, and OpenAI writes this


def usage(*prompts: Sequence[Reply]) -> Usage:
    """From the choices of each prompt."""
    replies = [reply for choices in prompts for reply in choices]
    prompt_tokens = sum(len(choices[0].prompt_token_ids) for choices in prompts)
    cached_tokens = sum(min(reply.cached_tokens for reply in choices) for choices in prompts)
    completion_tokens = sum(len(reply.token_ids) for reply in replies)
    counts = Usage(
        prompt_tokens=prompt_tokens,
        completion_tokens=completion_tokens,
        total_tokens=prompt_tokens + completion_tokens,
        prompt_tokens_details={"cached_tokens": cached_tokens},
    )
    if reasoning_tokens := sum(reply.reasoning_tokens for reply in replies):
        counts["completion_tokens_details"] = {"reasoning_tokens": reasoning_tokens}
    return counts
