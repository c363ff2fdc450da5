"""A server with OpenAI's chat completions. Our own takes every option and file that a local engine does."""

from functools import partial
from typing import Any

from pydantic import BaseModel

from mistral_serve.endpoint.base import Call, Endpoint, Show, encode, model_changed, read_as
from mistral_serve.endpoint.completions import Completion, read_completion
from mistral_serve.endpoint.connection import Connection
from mistral_serve.endpoint.failures import Failure
from mistral_serve.endpoint.messages import Json, Origins, write_messages
from mistral_serve.protocols.served import Served, system_fingerprint
from mistral_serve.schemas import AllowedTools, ChatRequest, Reply, ThinkingRequest, Tool
from mistral_serve.settings import Settings

ROUTE = "/chat/completions"
ORIGINS: Origins = {"response_format": ("json_schema",)}


class Card(BaseModel):
    id: str
    root: Any = None  # vLLM's: the model that is served under that name
    meta: Any = None  # llama.cpp's: its size
    mistral_serve: Served | None = None


class _Cards(BaseModel):
    data: list[Card]


async def list_models(connection: Connection) -> list[Card]:
    try:
        return read_as(_Cards, await connection.when_up(partial(connection.try_once, "/models"))).data
    except Failure:  # not every server has the list
        return []


class OwnServer(Endpoint):
    def __init__(self, connection: Connection, settings: Settings, served: Served) -> None:
        super().__init__(connection, settings)
        self.name, self.fingerprint, self.at_once = served.name, served.fingerprint, served.at_once
        self._longest_side = served.longest_side

    async def write(self, request: ChatRequest, choices: int, stream: bool) -> tuple[Json, Origins]:
        messages, origins = await write_messages(request, self.settings, self._longest_side, reads_files=True)
        return {"model": self.name, "messages": messages, **write_options(request, choices, stream)}, origins | ORIGINS

    async def send(self, call: Call, show: Show | None) -> list[Reply]:
        completion = await complete(self, call.content, show)
        expected = (None, system_fingerprint(self.fingerprint))  # a stream has none
        if completion.model != self.name or completion.system_fingerprint not in expected:
            raise model_changed()
        return completion.replies()


def short_request(model: str, content: str | list[Json] = "Hi", max_tokens: int = 1) -> bytes:
    messages = [{"role": "user", "content": content}]
    return encode({"model": model, "messages": messages, "max_tokens": max_tokens, "temperature": 0})


async def complete(server: Endpoint, content: bytes, show: Show | None = None) -> Completion:
    read = partial(read_completion, server.connection, show)
    return await server.connection.post(ROUTE, content, short_request(server.name), read)


def write_options(request: ChatRequest, choices: int, stream: bool) -> Json:
    """The temperature always, since other servers' default is near 1."""
    body = request.model_dump(exclude={"messages", "json_schema", "tools", "tool_choice"}, exclude_defaults=True)
    body["temperature"] = request.temperature
    if request.json_schema is not None:
        named = {"name": "answer", "schema": request.json_schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
    if request.tools:
        body["tools"] = list(map(_function, request.tools))
    if request.tool_choice != "auto":
        body["tool_choice"] = _tool_choice(request.tool_choice)
    if isinstance(request, ThinkingRequest):
        body["reasoning_effort"] = "medium"  # our engine thinks alike at each
    if choices > 1:
        body["n"] = choices
    return body | ({"stream": True, "stream_options": {"include_usage": True}} if stream else {})


def _function(tool: Tool) -> Json:
    return {"type": "function", "function": tool.model_dump(exclude_defaults=True)}


def _tool_choice(choice: str | AllowedTools | Tool) -> str | Json:
    if isinstance(choice, AllowedTools):
        return {"type": choice.type, choice.type: {"mode": choice.mode, "tools": list(map(_function, choice.tools))}}
    return choice if isinstance(choice, str) else _function(choice)
