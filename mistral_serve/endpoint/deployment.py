"""Our app on Inferless, plain or batched. The reverse of protocols/flat_fields.py and tensors.py."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from pydantic import Json as JsonText

from mistral_serve.endpoint.base import Call, Endpoint, Show, TokenCount, encode, model_changed, read_as, unknown_ids
from mistral_serve.endpoint.connection import Connection
from mistral_serve.endpoint.failures import Failure, of_body
from mistral_serve.endpoint.messages import USUAL_SIDE, Json, Origins, write_messages
from mistral_serve.errors import InvalidRequest
from mistral_serve.protocols.flat_fields import FlatFields
from mistral_serve.protocols.pointers import by_path
from mistral_serve.protocols.served import Served
from mistral_serve.schemas import ChatRequest, Reply, Text, ThinkingRequest
from mistral_serve.settings import Settings

PLAIN, BATCHED = [1], [1, 1]  # the shape of every input, which the platform fixes for each deployment
DATATYPES = {str: "BYTES", int: "INT32", float: "FP64", bool: "BOOL"}
_GREETING = {"prompt": "Hi", "max_tokens": 1}
_ALWAYS_SENT = {"temperature", "top_p", "top_k", "repetition_penalty"}  # so that no default of the app's counts


class _Tensor(BaseModel):
    name: str
    data: list[Any] = Field(min_length=1)

    @property
    def value(self) -> Any:
        first = self.data[0]
        return first[0] if isinstance(first, list) and first else first


class _Tensors(BaseModel):
    outputs: list[_Tensor]


class _Outputs(BaseModel):
    generated_text: Text = ""
    finish_reason: Literal["stop", "length", "error"]
    prompt_tokens: TokenCount
    completion_tokens: TokenCount
    reasoning: Text = ""
    confidence: Annotated[dict[str, float], JsonText] | None = None
    model: Annotated[Served, JsonText] | None = None


class Deployment(Endpoint):
    def __init__(self, connection: Connection, settings: Settings, shape: list[int], served: Served | None) -> None:
        """An app that was deployed by an earlier release does not tell what it serves."""
        super().__init__(connection, settings)
        self._shape, self._served = shape, served
        self.name = served.name if served else connection.address.url
        self.fingerprint = served.fingerprint if served else [connection.address.url]
        self.at_once = served.at_once if served else 4

    @classmethod
    async def meet(cls, connection: Connection, settings: Settings) -> "Deployment":
        async def greet(shape: list[int]) -> "Deployment":
            answer = await connection.try_once("", encode(_inputs(_GREETING, shape)))
            return cls(connection, settings, shape, _read(connection, answer).model)

        async def greet_in_either_shape() -> "Deployment":
            try:
                return await greet(PLAIN)
            except Failure as failure:
                if failure.is_passing:
                    raise
            return await greet(BATCHED)

        return await connection.when_up(greet_in_either_shape)

    def require(self, request: ChatRequest, choices: int = 1) -> None:
        others = request.model_dump(exclude=set(FlatFields.model_fields), exclude_defaults=True)
        if isinstance(request, ThinkingRequest):
            others["reasoning_effort"] = True
        for name in ["n"] if choices > 1 else others:
            raise InvalidRequest(name, "the Inferless app has no field for it", "unsupported_value")
        if request.confidence and not self._served:
            raise InvalidRequest("confidence", "the app there is of an earlier release; deploy it again")

    async def write(self, request: ChatRequest, choices: int, stream: bool) -> tuple[Json, Origins]:
        longest_side = self._served.longest_side if self._served else USUAL_SIDE
        messages, origins = await write_messages(request, self.settings, longest_side, reads_files=True)
        fields = request.model_dump(exclude={"messages", "json_schema"}, exclude_defaults=True)
        fields |= request.model_dump(include=_ALWAYS_SENT)
        fields |= {"do_sample": request.temperature > 0, "messages": json.dumps(messages)}
        if request.json_schema is not None:
            fields["json_schema"] = json.dumps(request.json_schema)
        return _inputs(fields, self._shape), origins

    async def send(self, call: Call, show: Show | None) -> list[Reply]:
        probe = encode(_inputs(_GREETING, self._shape))
        # What the app raises may come as a 500. Another try would only be paid for again.
        answer = await self.connection.post("", call.content, probe, is_final=lambda each: bool(call.mistake_in(each)))
        outputs = _read(self.connection, answer)
        if (outputs.model.fingerprint if outputs.model else [self.connection.address.url]) != self.fingerprint:
            raise model_changed()
        if show:
            show(outputs.reasoning, outputs.generated_text)
        reply = Reply(
            text=outputs.generated_text,
            finish_reason="stop" if outputs.finish_reason == "stop" else "length",
            token_ids=unknown_ids(outputs.completion_tokens),
            prompt_token_ids=unknown_ids(outputs.prompt_tokens),
            cached_tokens=0,
            tool_calls=[],
            logprobs=None,
            reasoning=outputs.reasoning,
            confidence=by_path(outputs.confidence, outputs.generated_text) if outputs.confidence else None,
        )
        return [reply]


def _inputs(fields: Json, shape: list[int]) -> Json:
    tensors = [
        {"name": name, "shape": shape, "datatype": DATATYPES[type(value)], "data": [value]}
        for name, value in fields.items()
    ]
    return {"inputs": tensors}


def _read(connection: Connection, answer: Any) -> _Outputs:
    """An empty text stands for no value, since the platform has no null."""
    tensors = read_as(_Tensors, answer).outputs
    outputs = read_as(_Outputs, {tensor.name: tensor.value for tensor in tensors if tensor.value != ""})
    if outputs.finish_reason == "error":
        raise of_body(200, outputs.generated_text, connection.address)
    return outputs
