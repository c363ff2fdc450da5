"""The routes that need no key: health and metrics."""

from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from mistral_serve.errors import EngineError
from mistral_serve.protocols.refusals import ErrorBody

PATHS = {"/health", "/ping", "/metrics"}

router = APIRouter()


@router.api_route("/ping", methods=["GET", "HEAD"], include_in_schema=False)  # the name that SageMaker and RunPod ask
@router.head("/health", include_in_schema=False)
@router.get("/health", operation_id="health", responses={503: {"model": ErrorBody}})
async def health(request: Request) -> dict[Literal["status"], Literal["ok"]]:
    """Whether the model is ready. `/ping` is the same."""
    if not request.app.state.service.llm.stats().alive:
        raise EngineError("the engine has stopped; restart the server")
    return {"status": "ok"}


@router.get("/metrics", operation_id="metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """In Prometheus's text format. On a server with named keys, a caller who sends one gets the label `owner`."""
    text = request.app.state.service.metrics.exposition(by_owner=request.state.owner is not None)
    return Response(text, media_type=CONTENT_TYPE_LATEST)
