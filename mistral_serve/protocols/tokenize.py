"""vLLM's `/tokenize`: the token ids of a text, or of a conversation's whole prompt."""

from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from mistral_serve.errors import InvalidRequest
from mistral_serve.llm import LLM
from mistral_serve.protocols.base import Body, WireFormat
from mistral_serve.protocols.chat import Chat
from mistral_serve.protocols.misspellings import refuse_misspellings
from mistral_serve.schemas import ChatRequest, Lenient, Text, TextRequest, validate


class TokenizeText(Lenient):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Hello"}]})

    prompt: Text
    add_special_tokens: bool = Field(default=True, description="Such as <s>, before the text.")


class Tokens(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]


class Tokenize(WireFormat):
    """The token ids of a text, or of the prompt that a chat request would get."""

    routes = {"/tokenize": "tokenize"}
    takes, gives = TokenizeText | Chat.takes, Tokens

    def parse(self, body: Body) -> list[ChatRequest]:
        if (body.get("messages") is None) == (body.get("prompt") is None):
            raise InvalidRequest("body", "it needs either `prompt`, a text, or `messages`, as in a chat request")
        if body.get("messages") is not None:
            return [Chat(body, self.settings).chat]
        refuse_misspellings(body, TokenizeText)
        return [TextRequest(**validate(TokenizeText, body).model_dump())]

    async def answer(self, llm: LLM, generate: object) -> Tokens:
        token_ids = await llm.tokenize(self.chat)
        return Tokens(count=len(token_ids), max_model_len=llm.context_length, tokens=token_ids)
