"""The routes that reach the model. Each parses a wire format, calls the model, and translates back."""

from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Response
from fastapi.security import HTTPBearer

from mistral_serve.entrypoints.http.caller import Caller, Stream, TheCaller, TheService
from mistral_serve.entrypoints.http.responses import event_stream, json_response
from mistral_serve.entrypoints.http.spec import takes
from mistral_serve.errors import MistralServeError, errors_renamed
from mistral_serve.protocols import chat as chat_replies
from mistral_serve.protocols import (
    chat_requests,
    completions,
    flat_fields,
    model_cards,
    responses_requests,
    tables,
    tensors,
    tokenize,
)
from mistral_serve.protocols import responses as responses_replies
from mistral_serve.protocols.chat_requests import ChatCompletionRequest
from mistral_serve.protocols.refusals import ErrorBody
from mistral_serve.runtime.workers import TEXT_WORKERS
from mistral_serve.schemas import ChatRequest
from mistral_serve.settings import Settings

# This is for the spec. `Gate` checks the key, so that no route can be left open by mistake.
KEY = HTTPBearer(scheme_name="key", description="Needed only if the server has an `api_key`.", auto_error=False)
AnyName = Annotated[str, Path(description="Any name.")]
MAY_STREAM: dict[int | str, dict[str, Any]] = {
    200: {"description": "The answer. With `stream`, server-sent events.", "content": {"text/event-stream": {}}}
}

router = APIRouter(
    dependencies=[Depends(KEY)], responses={"default": {"model": ErrorBody, "description": "A refusal."}}
)


@router.get("/v1/models", operation_id="models")
async def models(service: TheService) -> model_cards.ModelList:
    """The one model that is loaded."""
    return {"object": "list", "data": [model_cards.model_card(service.llm, service.started)]}


@router.get("/v1/models/{name:path}", operation_id="model")  # `path`, because a hub id has a slash
async def model(name: AnyName, service: TheService) -> model_cards.ModelCard:
    """The loaded model, which every name reaches."""
    return model_cards.model_card(service.llm, service.started)


@router.post(
    "/v1/chat/completions",
    operation_id="chat_completions",
    openapi_extra=takes(ChatCompletionRequest),
    response_model=chat_replies.Completion,
    responses=MAY_STREAM,
)
async def chat(caller: TheCaller) -> chat_replies.Completion | Response:
    """OpenAI's chat completions."""
    return await _answer_chat(caller, await caller.parse(chat_requests.read_request))


@router.post(
    "/v1/responses",
    operation_id="responses",
    openapi_extra=takes(responses_requests.ResponsesRequest),
    response_model=responses_replies.ResponseBody,
    responses=MAY_STREAM,
)
async def respond(caller: TheCaller) -> Response:
    """OpenAI's Responses API. Nothing is stored."""
    request = await caller.parse(responses_requests.read_request)
    writer = responses_replies.Writer(request.given, caller.llm.model_name)
    with errors_renamed(request.given.rename_error):
        if request.given.stream:
            return event_stream(_response_events(await caller.stream(request.chat, 1), writer), named=True)
        [reply] = await caller.complete(request.chat)
    return json_response(writer.whole(reply))


@router.post(
    "/v1/completions",
    operation_id="completions",
    openapi_extra=takes(completions.CompletionRequest),
    response_model=completions.TextCompletion,
    responses=MAY_STREAM,
)
async def complete(caller: TheCaller) -> Response:
    """OpenAI's completions: a prompt is continued as it stands, with no chat format around it."""
    request = await caller.parse(completions.read_request)
    writer = completions.Writer(request, caller.llm.model_name)
    if request.stream:
        return event_stream(_text_chunks(await caller.stream(request.requests[0], request.n), writer))
    prompts = await caller.complete_each(request.requests, request.rename_error, request.n)
    scores = sum(len(reply.echo) for choices in prompts for reply in choices)
    return await TEXT_WORKERS.run(100 * scores, lambda: json_response(writer.whole(prompts)))


@router.post("/tokenize", operation_id="tokenize", openapi_extra=takes(tokenize.TokenizeText | ChatCompletionRequest))
async def count_tokens(caller: TheCaller) -> tokenize.Tokens:
    """The token ids of a text, or of the prompt that a chat request would get."""
    token_ids = await caller.llm.tokenize(await caller.parse(tokenize.read_request))
    return tokenize.write_tokens(token_ids, caller.llm.context_length)


# The lower decorator's route is tried first.
@router.post("/v2/models/{name:path}/infer", operation_id="infer", openapi_extra=takes(tensors.InferRequest))
@router.post(
    "/v2/models/{name:path}/versions/1/infer", operation_id="infer_version_1", openapi_extra=takes(tensors.InferRequest)
)
async def infer(name: AnyName, caller: TheCaller) -> tensors.InferResponse:
    """Inferless's format."""
    request, request_id = await caller.parse(partial(_read_tensors, reasons=caller.llm.reasons))
    with errors_renamed(request.rename_error):
        [reply] = await caller.complete(request.chat)
    return tensors.write_outputs(request.write_reply(reply), caller.llm.model_name, request_id)


@router.post(
    "/invocations",
    operation_id="invocations",
    openapi_extra=takes(tables.TableRequest | ChatCompletionRequest),
    response_model=tables.Predictions | chat_replies.Completion,
    responses=MAY_STREAM,
)
async def invocations(caller: TheCaller) -> tables.Predictions | chat_replies.Completion | Response:
    """MLflow's format. A body with `messages` is a chat request, and can stream. Any other is a table."""
    request = await caller.parse(partial(_read_invocation, reasons=caller.llm.reasons))
    if isinstance(request, ChatCompletionRequest):
        return await _answer_chat(caller, request)
    rows = await caller.complete_each(request, tables.in_row)
    return {"predictions": [tables.write_row(index, request[index], reply) for index, [reply] in enumerate(rows)]}


def _read_tensors(body: dict[str, Any], settings: Settings, reasons: bool) -> tuple[flat_fields.FlatRequest, object]:
    fields, request_id = tensors.read_inputs(body)
    return flat_fields.read_request(fields, settings, reasons=reasons), request_id


def _read_invocation(
    body: dict[str, Any], settings: Settings, reasons: bool
) -> ChatCompletionRequest | list[ChatRequest]:
    if tables.is_chat(body):
        return chat_requests.read_request(body, settings)
    return tables.read_rows(body, settings, reasons=reasons)


async def _answer_chat(caller: Caller, request: ChatCompletionRequest) -> chat_replies.Completion | Response:
    with errors_renamed(request.rename_error):
        if request.stream:
            stream = await caller.stream(request.chat, request.n)
            return event_stream(_chunks(stream, request, caller.llm.model_name))
        return chat_replies.completion(caller.llm.model_name, await caller.complete(request.chat, request.n))


async def _chunks(stream: Stream, request: ChatCompletionRequest, model_name: str) -> AsyncIterator[list[Any]]:
    builder = chat_replies.ChunkBuilder(model_name, request.stream_options.include_usage)
    yield [builder.opening(choice) for choice in range(request.n)]
    async for batch in stream.batches():
        yield [chunk for choice, delta in batch for chunk in builder.of_delta(delta, choice)]
    with errors_renamed(request.rename_error):  # a grammar can fail part-way
        replies = await stream.replies
    yield builder.closing(replies)


async def _text_chunks(stream: Stream, writer: completions.Writer) -> AsyncIterator[list[Any]]:
    async for batch in stream.batches():
        yield [chunk for choice, delta in batch for chunk in writer.of_delta(delta, choice)]
    yield writer.closing(await stream.replies)


async def _response_events(stream: Stream, writer: responses_replies.Writer) -> AsyncIterator[list[Any]]:
    yield writer.opening()
    async for batch in stream.batches():
        yield [event for _, delta in batch for event in writer.of_delta(delta)]
    try:
        [reply] = await stream.replies
    except MistralServeError as error:
        yield writer.failing(str(error))
        raise  # for the log, and for the error event on which OpenAI's client raises
    yield writer.closing(reply)
