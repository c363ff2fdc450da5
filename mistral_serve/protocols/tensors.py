"""Inferless's wire format, which is KServe's: each of the flat fields travels as a named tensor of one value."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import NotRequired, TypedDict

from mistral_serve.errors import InvalidRequest
from mistral_serve.protocols.base import Body, Replies
from mistral_serve.protocols.flat_fields import FlatFields, FlatRequest
from mistral_serve.schemas import ChatRequest, Lenient, explained, sent_as, validate

EXAMPLE = '{"name": "prompt", "shape": [1], "datatype": "BYTES", "data": ["Hi"]}'
_NOT_A_TENSOR = explained(f"needs a `name` and `data`, as in {EXAMPLE}")
_EXAMPLE_INPUTS: list[Any] = [{"name": "prompt", "data": ["Hello"]}, {"name": "max_tokens", "data": [20]}]


class InputTensor(BaseModel):
    """`shape` and `datatype` are not read: Inferless's own client sends INT64 for INT32."""

    name: str = Field(json_schema_extra={"enum": list(FlatFields.model_fields)})
    data: Annotated[Any, sent_as(tuple[str | float | bool | None])]


class InferRequest(Lenient):
    model_config = ConfigDict(json_schema_extra={"examples": [{"inputs": _EXAMPLE_INPUTS}]})

    id: Annotated[Any, sent_as(str)] = Field(default=None, description="Given back with the outputs.")
    inputs: list[Annotated[InputTensor, _NOT_A_TENSOR]] = Field(fail_fast=True, max_length=100)


class OutputTensor(TypedDict):
    name: str
    shape: list[int]
    datatype: Literal["BYTES", "INT32"]
    data: list[str | int]


class InferResponse(TypedDict):
    id: NotRequired[str]
    model_name: str
    model_version: Literal["1"]
    outputs: list[OutputTensor]


class Tensors(FlatRequest):
    """Inferless's format."""

    routes = {"/v2/models/{name:path}/versions/1/infer": "infer_version_1", "/v2/models/{name:path}/infer": "infer"}
    takes, gives = InferRequest, InferResponse

    def parse(self, body: Body) -> list[ChatRequest]:
        fields, self._id = read_inputs(body)
        parameters = body["parameters"] if isinstance(body.get("parameters"), Mapping) else {}  # KServe's options
        return super().parse({"cache_salt": body.get("cache_salt") or parameters.get("cache_salt")} | fields)

    def whole(self, replies: Replies) -> InferResponse:
        return write_outputs(super().whole(replies), self.model_name, self._id)


def read_inputs(body: Body) -> tuple[dict[str, Any], object]:
    """The flat fields, and the request's id."""
    if not isinstance(body.get("inputs"), list):
        raise InvalidRequest("inputs", f"must be a list of inputs such as {EXAMPLE}")
    request = validate(InferRequest, body)
    fields: dict[str, Any] = {}
    for tensor in request.inputs:
        name = tensor.name[:80]
        if name in fields:
            raise InvalidRequest(name, "is given twice in `inputs`")
        fields[name] = _one_value(tensor.data, name)
    return fields, request.id


def write_outputs(fields: Mapping[str, str | int], model_name: str, request_id: object = None) -> InferResponse:
    outputs = [
        OutputTensor(name=name, shape=[1], datatype="BYTES" if isinstance(value, str) else "INT32", data=[value])
        for name, value in fields.items()
    ]
    response = InferResponse(model_name=model_name, model_version="1", outputs=outputs)
    return {**response, "id": request_id} if isinstance(request_id, str) else response


def _one_value(data: Any, name: str) -> Any:
    while isinstance(data, list) and len(data) == 1:  # a batched deployment's shape is [1, 1]
        data = data[0]
    if isinstance(data, list | Mapping):
        raise InvalidRequest(
            name, "`data` must hold one string, number or boolean; send lists and objects as JSON text"
        )
    return data
