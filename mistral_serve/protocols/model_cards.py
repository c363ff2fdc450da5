"""The loaded model, as OpenAI's, Mistral's and vLLM's clients each expect to find it described."""

from typing import Any, Literal

from typing_extensions import TypedDict

from mistral_serve.llm import LLM
from mistral_serve.protocols.base import WireFormat
from mistral_serve.protocols.served import Served


class Capabilities(TypedDict):
    completion_chat: bool
    function_calling: bool
    reasoning: bool
    vision: bool


class ModelCard(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int  # vLLM's; the rest are Mistral's
    max_context_length: int
    type: Literal["base"]
    capabilities: Capabilities
    mistral_serve: dict[str, Any]  # for `--endpoint`


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelCard]


class Model(WireFormat):
    """The loaded model, which every name reaches."""

    routes = {"/v1/models/{name:path}": "model"}  # `path`, because a hub id has a slash
    gives = ModelCard

    @staticmethod
    def describe(llm: LLM) -> ModelCard:
        can = Capabilities(completion_chat=True, function_calling=True, reasoning=llm.reasons, vision=llm.sees)
        return ModelCard(
            id=llm.model_name,
            object="model",
            created=llm.loaded_at,
            owned_by="mistral-serve",
            max_model_len=llm.context_length,
            max_context_length=llm.context_length,
            type="base",
            capabilities=can,
            mistral_serve=Served.of(llm).model_dump(),
        )


class Models(WireFormat):
    """The one model that is loaded."""

    routes = {"/v1/models": "models"}
    gives = ModelList

    @staticmethod
    def describe(llm: LLM) -> ModelList:
        return {"object": "list", "data": [Model.describe(llm)]}
