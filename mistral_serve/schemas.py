"""The request and the reply that every entry point speaks."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from mistral_serve.errors import InvalidRequest, first_problem

FinishReason = Literal["stop", "length", "tool_calls"]


def parse_json(text: str | bytes, field: str, max_depth: int = 200) -> Any:
    """Read JSON that a caller sent, as a body or inside a string field."""
    try:
        text = _mend_surrogates(text) if isinstance(text, str) else text.decode("utf-8-sig")
        value = json.loads(text)
    except RecursionError:
        raise InvalidRequest(field, f"JSON is nested more than {max_depth} deep") from None
    except ValueError as error:
        raise InvalidRequest(field, f"not valid JSON ({error if text.strip() else 'it is empty'})") from None
    check_depth(value, field, max_depth)
    if re.search(r"\\u[dD][89a-fA-F]", text):  # half a pair may sit in any key or string
        value = json.loads(_mend_surrogates(json.dumps(value, ensure_ascii=False)))
    return value


def check_depth(value: Any, field: str, max_depth: int) -> None:
    level = [value]
    for _ in range(max_depth + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise InvalidRequest(field, f"JSON is nested more than {max_depth} deep")


def _mend_surrogates(value: Any) -> Any:
    # A client that cuts text by UTF-16 units sends half an emoji, which no tokenizer takes.
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("input should be a number, not true or false")
    return value


Text = Annotated[str, BeforeValidator(_mend_surrogates)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_refuse_bool)]
Integer = Annotated[int, BeforeValidator(_refuse_bool)]


class _Model(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        return cls._normalize({key: value for key, value in data.items() if value is not None})

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Rewrite the other spellings that clients use."""
        return data


class Part(_Model):
    """A piece of a message: text, or an image by its http(s) or data: URL."""

    type: Literal["text", "image"]
    text: Text = ""
    url: Text = ""

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        kind = data.get("type")
        if kind in ("text", "input_text", "output_text", "refusal"):
            if "text" not in data and "refusal" not in data:
                raise ValueError("a text part needs `text`")
            return {"type": "text", "text": data.get("text", data.get("refusal"))}
        if kind in ("image", "image_url", "input_image"):
            source = data.get("image_url") or data.get("url") or data.get("image")
            url = source.get("url") if isinstance(source, Mapping) else source
            if not url:
                raise ValueError("an image part needs a `url`")
            return {"type": "image", "url": url}
        raise ValueError(f"a part's type must be text or image_url, not {str(kind)[:40]!r}")


class ToolCall(_Model):
    """A call by the model. `arguments` is JSON text."""

    id: Text = ""
    name: Text
    arguments: Text = "{}"

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        function = data.get("function", data)
        if not isinstance(function, Mapping):
            raise ValueError("`function` must be an object")
        arguments = function.get("arguments") or "{}"
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return {"id": str(data.get("id", "")), "name": function.get("name"), "arguments": arguments}


class Message(_Model):
    role: Literal["system", "user", "assistant", "tool"]
    content: list[Part] = []
    tool_calls: list[ToolCall] = []
    tool_call_id: Text = ""

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        if isinstance(role := data.get("role"), str):
            data["role"] = {"developer": "system", "function": "tool"}.get(role.lower(), role.lower())
        content = data.get("content", data.get("refusal", []))
        if isinstance(content, str | Mapping):
            content = [content]
        if isinstance(content, list | tuple):
            content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
        if "function_call" in data:
            data.setdefault("tool_calls", [data["function_call"]])
        return {**data, "content": content}


class Tool(_Model):
    name: Text = Field(pattern=r"^[a-zA-Z0-9_-]{1,64}$")
    description: Text = ""
    parameters: dict[str, Any] = {}

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        function = data.get("function", data)
        if data.get("type", "function") != "function" or not isinstance(function, Mapping):
            raise ValueError("only tools of type `function` are supported")
        return {key: value for key, value in function.items() if value is not None}


class ChatRequest(_Model):
    """A conversation and how to continue it. Messages and tools take OpenAI's shapes, and None means the default."""

    model_config = ConfigDict(extra="forbid")

    messages: list[Message] = Field(min_length=1)
    max_tokens: Integer | None = Field(default=None, ge=1)
    temperature: Number = Field(default=0.15, ge=0)
    top_p: Number = Field(default=1.0, ge=0, le=1)
    top_k: Integer = Field(default=0, ge=-1)  # 0 and -1 keep every token
    repetition_penalty: Number = Field(default=1.0, gt=0)
    presence_penalty: Number = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: Number = Field(default=0.0, ge=-2, le=2)
    seed: Integer | None = None
    stop: list[Annotated[Text, Field(max_length=1000)]] = Field(default=[], max_length=64)
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: Integer = Field(default=0, ge=0, le=20)
    json_schema: dict[str, Any] | None = None
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"  # of a Tool, only the name counts
    parallel_tool_calls: bool = True

    @classmethod
    def parse(cls, data: Mapping[str, Any]) -> "ChatRequest":
        """Like the constructor, but a mistake raises `InvalidRequest`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InvalidRequest(*first_problem(error)) from None

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stop_strings(cls, stop: Any) -> Any:
        stop = [stop] if isinstance(stop, str) else stop
        return [string for string in stop if string != ""] if isinstance(stop, list | tuple) else stop

    @field_validator("json_schema", mode="before")
    @classmethod
    def _schema_of_class(cls, schema: Any) -> Any:
        return schema.model_json_schema() if isinstance(schema, type) and issubclass(schema, BaseModel) else schema

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _explain_tool_choice(cls, choice: Any, validate: Any) -> Any:
        try:
            return validate("required" if choice == "any" else choice)  # `any` is Mistral's word for it
        except ValidationError:
            raise ValueError("must be auto, none, required, or a function by its name") from None


@dataclass(frozen=True)
class Logprob:
    """A token's log-probability under the model, before temperature, penalties and constraints."""

    token: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()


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


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: FinishReason
    token_ids: list[int]  # with the stop token, if the reply ended on one
    prompt_token_ids: list[int]
    cached_tokens: int  # of the prompt, those that came from the prefix cache
    tool_calls: list[ToolCall]
    logprobs: list[Logprob] | None
