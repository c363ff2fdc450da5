"""A request: the conversation, its tools, and the options that decide how it goes on."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator

from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas.fields import Count, Integer, Lenient, Number, Text, explained, sent_as, validate
from mistral_serve.schemas.messages import Message

ToolMode = Literal["auto", "none", "required"]
Request = TypeVar("Request", bound="ChatRequest")


class Tool(Lenient):
    name: Text = Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}$")  # wider than OpenAI's, for MCP's tools
    description: Text = ""
    parameters: dict[str, Any] = {}
    strict: bool = Field(default=False, description="Refuse `parameters` unless all of it can be enforced.")

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        function = data.get("function", data)
        if data.get("type", "function") != "function" or not isinstance(function, Mapping):
            raise ValueError("only tools of type `function` are supported")
        fields = {key: value for key, value in function.items() if value is not None}
        if not fields.get("strict") and not isinstance(fields.get("parameters", {}), Mapping):
            del fields["parameters"]  # such as the [] that PHP writes for an empty object
        return fields


class FunctionTool(BaseModel):
    type: Literal["function"]
    function: Tool


class AllowedTools(Lenient):
    """A `tool_choice` that narrows the tools, and leaves the prompt as it is."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool]  # of each, only the name counts

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        inner = data.get("allowed_tools")  # chat completions nest it, and responses do not
        return {**data, **inner} if isinstance(inner, Mapping) else data

    @field_validator("tools")
    @classmethod
    def _each_once(cls, tools: list[Tool]) -> list[Tool]:
        """So they are no more than the request's own tools, which `max_parts` limits."""
        return list({tool.name: tool for tool in tools}.values())


class Options(Lenient):
    """How tokens are drawn, and when a reply ends. A batch journal's digests depend on the order of the fields."""

    max_tokens: Count | None = Field(default=None, description="Left out, what the context has room for.")
    temperature: Number = Field(default=0.15, ge=0)
    top_p: Number = Field(default=1.0, ge=0, le=1)
    top_k: Integer = Field(default=0, ge=-1, description="0 and -1 keep every token.")
    min_p: Number = Field(default=0.0, ge=0, le=1, description="Drop tokens below this share of the likeliest.")
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[Number, Field(ge=-100, le=100)]] = {}
    repetition_penalty: Number = Field(default=1.0, gt=0)
    presence_penalty: Number = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: Number = Field(default=0.0, ge=-2, le=2)
    seed: Integer | None = None
    stop: list[Annotated[Text, Field(max_length=1000)]] = Field(default=[], max_length=64)
    ignore_eos: bool = Field(default=False, description="Go on to the token limit, for benchmarks.")
    cache_salt: Text = Field(default="", max_length=1000, description="Cached work is shared only under equal salts.")

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _list_stop_strings(cls, stop: Any) -> Any:
        stop = [stop] if isinstance(stop, str) else stop
        return [string for string in stop if string != ""] if isinstance(stop, list | tuple) else stop


class ChatRequest(Options):
    """A conversation and how to continue it. Messages and tools take OpenAI's shapes, and None means the default."""

    model_config = ConfigDict(extra="forbid")

    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: Integer = Field(default=0, ge=0, le=20)
    json_schema: dict[str, Any] | None = None
    confidence: bool = Field(default=False, description="Score each value of an answer that has a schema.")
    tools: Annotated[list[Tool], sent_as(list[FunctionTool])] = []
    tool_choice: Annotated[
        ToolMode | AllowedTools | Tool,  # of a Tool, only the name counts
        explained("must be auto, none, required, a function by its name, or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = Field(default=False, description="Go on with the last message, the assistant's.")
    think: bool = Field(default=True, description="Whether a reasoning model may think before it answers.")
    verbosity: Literal["low", "medium", "high"] = Field(default="medium", description="Put to the model in words.")

    @classmethod
    def parse(cls: type[Request], data: Mapping[str, Any], *, max_parts: int | None = None) -> Request:
        """Like the constructor, but a mistake raises `InvalidRequest`."""
        if max_parts is not None:
            check_parts(data, max_parts)
        return validate(cls, data)

    @field_validator("json_schema", mode="before")
    @classmethod
    def _schema_of_class(cls, schema: Any) -> Any:
        return schema.model_json_schema() if isinstance(schema, type) and issubclass(schema, BaseModel) else schema

    @field_validator("tool_choice", mode="before", json_schema_input_type=ToolMode | FunctionTool | AllowedTools)
    @classmethod
    def _take_mistrals_word(cls, choice: Any) -> Any:
        return "required" if choice == "any" else choice


class ThinkingRequest(ChatRequest):
    """It asks for thinking, where others only allow it. So the model's prompt for that stays beside the caller's."""


class TextRequest(ChatRequest):
    """A prompt that is continued as it stands, with no chat format around it."""

    messages: list[Message] = []
    prompt: Text | list[int]
    add_special_tokens: bool = True  # those that the tokenizer puts before a text, such as <s>
    echo: bool = False  # report the prompt's tokens, and with `logprobs` score them


def check_parts(request: ChatRequest | Mapping[str, Any], max_parts: int) -> None:
    """Each part costs far more to validate and encode than to send, so they can be counted in unparsed data too."""
    messages = _list_in(request, "messages")
    count = len(_list_in(request, "tools"))
    if count > max_parts:
        raise InvalidRequest("tools", f"the request has {count:,} tools, and the limit is {max_parts:,} (max_parts)")
    for message in messages:
        count += max(1, len(_list_in(message, "content")) + len(_list_in(message, "tool_calls")))
        if count > max_parts:
            raise too_many_parts("messages", max_parts)


def too_many_parts(field: str, max_parts: int) -> InvalidRequest:
    cause = f"the request has more than {max_parts:,} messages, parts of messages and tools (max_parts)"
    code = None if field == "tools" else "context_length_exceeded"  # at which an agent shortens its history
    return InvalidRequest(field, f"{cause}; send fewer, or join them", code)


def _list_in(value: Any, name: str) -> Sequence[Any]:
    found = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
    return found if isinstance(found, list | tuple) else ()
