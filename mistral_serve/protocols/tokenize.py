"""vLLM's `/tokenize`: the token ids of a text, or of a conversation's whole prompt."""

from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from mistral_serve.errors import InvalidRequest
from mistral_serve.protocols import chat_requests
from mistral_serve.schemas import ChatRequest, Lenient, Text, TextRequest, validate
from mistral_serve.settings import Settings


class TokenizeText(Lenient):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello"}]})

    prompt: Text
    add_special_tokens: bool = Field(default=True, description="Such as <s>, before the text.")


class Tokens(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]


def read_request(body: Mapping[str, Any], settings: Settings) -> ChatRequest:
    if (body.get("messages") is None) == (body.get("prompt") is None):
        raise InvalidRequest("body", "it needs either `prompt`, a text, or `messages`, as in a chat request")
    if body.get("messages") is not None:
        return chat_requests.read_request(body, settings).chat
    return TextRequest(**validate(TokenizeText, body).model_dump())


def write_tokens(token_ids: list[int], context_length: int) -> Tokens:
    return Tokens(count=len(token_ids), max_model_len=context_length, tokens=token_ids)
