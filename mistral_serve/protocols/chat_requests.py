"""OpenAI's chat format on the way in. The HTTP server and MLflow's chat model share it."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from mistral_serve.errors import FieldPath, InvalidRequest, errors_renamed
from mistral_serve.protocols.unsupported import THINKING_OFF, UNSUPPORTED, refuse_unsupported, without
from mistral_serve.schemas import ChatRequest, Count, Integer, Lenient, sent_as
from mistral_serve.settings import Settings

# OpenAI's and Mistral's names for fields of ChatRequest. Where a request has both names, theirs wins.
ALIASES = {"max_tokens": "max_completion_tokens", "seed": "random_seed"}


class StreamOptions(Lenient):
    include_usage: bool = False


class NamedSchema(BaseModel):
    definition: dict[str, Any] = Field(alias="schema", description="Always enforced, whatever `strict` says.")
    description: Annotated[Any, sent_as(str)] = None

    def described(self) -> dict[str, Any]:
        texts = [text for text in (self.description, self.definition.get("description")) if text]
        return (
            self.definition | {"description": "\n".join(dict.fromkeys(map(str, texts)))} if texts else self.definition
        )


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
    """An option that would change the answer and is not built is refused by name. Other keys are ignored."""

    model_config = ConfigDict(
        extra="ignore",
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}]},
    )

    model: Annotated[Any, sent_as(str)] = Field(default=None, description="Any name reaches the loaded model.")
    max_completion_tokens: Count | None = Field(default=None, description="The newer name of `max_tokens`.")
    random_seed: Integer | None = Field(default=None, description="Mistral's name for `seed`.")
    response_format: ResponseFormat = ResponseFormat(type="text")
    n: Count = Field(default=1, description="How many answers to give. At most `max_in_flight`.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def chat(self) -> ChatRequest:
        fields = {name: getattr(self, name) for name in ChatRequest.model_fields.keys() & self.model_fields_set}
        for name, alias in ALIASES.items():
            if alias in self.model_fields_set:
                fields[name] = getattr(self, alias)
        schema = self.response_format.required_schema()
        if schema is not None:
            fields["json_schema"] = schema
        return ChatRequest.model_construct(**fields)  # each is validated already

    def rename_error(self, error: InvalidRequest) -> InvalidRequest:
        """An error that `LLM` raised for `chat`, with the field named as the client spelt it."""
        name, *rest = _inside_function(error.path)
        if name == "json_schema" and self.response_format.type != "text":
            name = "response_format"
        for own_name, alias in ALIASES.items():
            if name == own_name and alias in self.model_fields_set:
                name = alias
        return error.at(name, *rest)

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        if any(data.get(name) in values for name, values in THINKING_OFF.items()):
            data["think"] = False
        overruled = {name for name, alias in ALIASES.items() if alias in data}
        may_be_empty = ("n", "stream", "response_format", "min_p", "logit_bias", "continue_final_message", "verbosity")
        left_empty = {name for name in may_be_empty if data.get(name) in ("", [], {})}
        return {name: value for name, value in data.items() if name not in overruled and name not in left_empty}


def read_request(body: Mapping[str, Any], settings: Settings) -> ChatCompletionRequest:
    continues = body.get("continue_final_message") is True
    refuse_unsupported(body, without(UNSUPPORTED, "add_generation_prompt") if continues else UNSUPPORTED)
    with errors_renamed(lambda error: error.at(*_inside_function(error.path))):
        request = ChatCompletionRequest.parse(body, max_parts=settings.max_parts)
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequest("top_logprobs", "needs `logprobs` to be true")
    return request


def _inside_function(path: FieldPath) -> FieldPath:
    """OpenAI keeps the fields of a tool and of a call one level down, under `function`."""
    match path:
        case (*_, "tools" | "tool_calls", int(), "name" | "description" | "parameters" | "arguments"):
            return (*path[:-1], "function", path[-1])
    return path
