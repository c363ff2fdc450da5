"""The request and the reply that every entry point speaks."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    field_validator,
    model_validator,
)

from mistral_serve.errors import InvalidRequest, first_mistake
from mistral_serve.json_text import mend_surrogates

FinishReason = Literal["stop", "length", "tool_calls"]
ToolMode = Literal["auto", "none", "required"]
Model = TypeVar("Model", bound=BaseModel)
Request = TypeVar("Request", bound="ChatRequest")


def validate(model: type[Model], data: Any) -> Model:
    """Like `model_validate`, but a mistake raises `InvalidRequest`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise first_mistake(error) from None


def sent_as(shape: Any) -> BeforeValidator:
    """For a field whose usual spelling is not the form that it is kept in. JSON Schemas then show that spelling."""
    return BeforeValidator(lambda value: value, json_schema_input_type=shape)


def explained(cause: str) -> WrapValidator:
    """For a field with several forms, where Pydantic's complaint about the first of them would mislead."""

    def validate_or_explain(value: Any, validate_field: Callable[[Any], Any]) -> Any:
        try:
            return validate_field(value)
        except ValidationError:
            raise ValueError(cause) from None

    return WrapValidator(validate_or_explain)


def _mend_text(value: Any) -> Any:
    return mend_surrogates(value) if isinstance(value, str) else value


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("input should be a number, not true or false")
    return value


Text = Annotated[str, BeforeValidator(_mend_text)]
_NOT_BOOL = BeforeValidator(_refuse_bool)
Number = Annotated[float, Field(allow_inf_nan=False), _NOT_BOOL]
Integer = Annotated[int, _NOT_BOOL]
Count = Annotated[int, Field(ge=1), _NOT_BOOL]


class Lenient(BaseModel):
    """Takes what clients really send: null for a field that is left out, and other spellings."""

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


class Part(Lenient):
    """A piece of a message: text, or a file by its http(s) or data: URL. The bytes say if it is a picture or a PDF."""

    type: Literal["text", "image"]
    text: Text = ""
    url: Text = ""
    page: int = 0  # of the file, from 1; 0 is all of them. Only a batch job sets it.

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
        if kind in ("file", "input_file", "document_url"):
            return {"type": "image", "url": _document_url(data)}
        raise ValueError(f"a part's type must be text, image_url, file or document_url, not {str(kind)[:40]!r}")


def _document_url(part: dict[str, Any]) -> Any:
    source = part.get("file") or part.get("document_url") or part
    if not isinstance(source, Mapping):
        return source
    if isinstance(content := source.get("file_data"), str) and content:
        return content if content[:100].lstrip().lower().startswith("data:") else f"data:;base64,{content}"
    if url := source.get("file_url") or source.get("url"):
        return url
    if source.get("file_id"):
        raise ValueError("`file_id` is not supported, since no files are stored here; send the content in `file_data`")
    raise ValueError("a file part needs `file_data`, and a document part a `document_url`")


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str = Field(description="A data:, http or https URL.")


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class FileContent(BaseModel):
    file_data: str = Field(description="A PDF or a picture, as a data: URL or in base64.")


class FilePart(BaseModel):
    type: Literal["file"]
    file: FileContent


class DocumentPart(BaseModel):
    type: Literal["document_url"]
    document_url: str = Field(description="A data:, http or https URL of a PDF or a picture.")


class ToolCall(Lenient):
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


class FunctionCall(BaseModel):
    id: str
    type: Literal["function"]
    function: ToolCall


class Message(Lenient):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        sent_as(Literal["system", "developer", "user", "assistant", "tool"]),
    ]
    content: Annotated[list[Part], sent_as(str | list[TextPart | ImagePart | FilePart | DocumentPart] | None)] = []
    tool_calls: Annotated[list[ToolCall], sent_as(list[FunctionCall])] = []
    tool_call_id: Text = ""

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        if isinstance(data.get("role"), str):
            role = data["role"].lower()
            data["role"] = {"developer": "system", "function": "tool"}.get(role, role)
        content = data.get("content", data.get("refusal", []))
        if isinstance(content, str | Mapping):
            content = [content]
        if isinstance(content, list | tuple):
            content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
        if "function_call" in data:
            data.setdefault("tool_calls", [data["function_call"]])
        return {**data, "content": content}

    def with_images(self, images: list[Part]) -> "Message":
        """They go before the question, which is where Mistral's own encoder puts a lone image."""
        return self.model_copy(update={"content": [*images, *self.content]})


class Tool(Lenient):
    name: Text = Field(pattern=r"^[a-zA-Z0-9_-]{1,64}$")
    description: Text = ""
    parameters: dict[str, Any] = {}

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        function = data.get("function", data)
        if data.get("type", "function") != "function" or not isinstance(function, Mapping):
            raise ValueError("only tools of type `function` are supported")
        return {key: value for key, value in function.items() if value is not None}


class FunctionTool(BaseModel):
    type: Literal["function"]
    function: Tool


class ChatRequest(Lenient):
    """A conversation and how to continue it. Messages and tools take OpenAI's shapes, and None means the default."""

    model_config = ConfigDict(extra="forbid")

    messages: list[Message] = Field(min_length=1)
    max_tokens: Count | None = Field(default=None, description="Left out, what the context has room for.")
    temperature: Number = Field(default=0.15, ge=0)
    top_p: Number = Field(default=1.0, ge=0, le=1)
    top_k: Integer = Field(default=0, ge=-1, description="0 and -1 keep every token.")
    repetition_penalty: Number = Field(default=1.0, gt=0)
    presence_penalty: Number = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: Number = Field(default=0.0, ge=-2, le=2)
    seed: Integer | None = None
    stop: list[Annotated[Text, Field(max_length=1000)]] = Field(default=[], max_length=64)
    ignore_eos: bool = Field(default=False, description="Go on to the token limit, for benchmarks.")
    logprobs: bool = False
    top_logprobs: Integer = Field(default=0, ge=0, le=20)
    json_schema: dict[str, Any] | None = None
    tools: Annotated[list[Tool], sent_as(list[FunctionTool])] = []
    tool_choice: Annotated[
        ToolMode | Tool,  # of a Tool, only the name counts
        explained("must be auto, none, required, or a function by its name"),
    ] = "auto"
    parallel_tool_calls: bool = True

    @classmethod
    def parse(cls: type[Request], data: Mapping[str, Any], *, max_parts: int | None = None) -> Request:
        """Like the constructor, but a mistake raises `InvalidRequest`."""
        if max_parts is not None:
            check_parts(data, max_parts)
        return validate(cls, data)

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _list_stop_strings(cls, stop: Any) -> Any:
        stop = [stop] if isinstance(stop, str) else stop
        return [string for string in stop if string != ""] if isinstance(stop, list | tuple) else stop

    @field_validator("json_schema", mode="before")
    @classmethod
    def _schema_of_class(cls, schema: Any) -> Any:
        return schema.model_json_schema() if isinstance(schema, type) and issubclass(schema, BaseModel) else schema

    @field_validator("tool_choice", mode="before", json_schema_input_type=ToolMode | FunctionTool)
    @classmethod
    def _take_mistrals_word(cls, choice: Any) -> Any:
        return "required" if choice == "any" else choice


def check_parts(request: ChatRequest | Mapping[str, Any], max_parts: int) -> None:
    """Each part costs far more to validate and encode than to send, so they can be counted in unparsed data too."""
    messages = _list_in(request, "messages")
    count = len(_list_in(request, "tools"))
    if count > max_parts:
        raise InvalidRequest("tools", f"the request has {count:,} tools, and the limit is {max_parts:,} (max_parts)")
    for message in messages:
        count += max(1, len(_list_in(message, "content")) + len(_list_in(message, "tool_calls")))
        if count > max_parts:
            raise InvalidRequest(
                "messages",
                f"the request has more than {max_parts:,} messages, parts of messages and tools (max_parts); "
                "send fewer, or join them",
                code="context_length_exceeded",
            )


def _list_in(value: Any, name: str) -> Sequence[Any]:
    found = value.get(name) if isinstance(value, Mapping) else getattr(value, name, None)
    return found if isinstance(found, list | tuple) else ()


def last_user_turn(messages: list[Message]) -> int | None:
    return max((index for index, message in enumerate(messages) if message.role == "user"), default=None)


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
