"""The ASGI app, put together."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from mistral_serve import __version__
from mistral_serve.entrypoints.http import operations, page, routes, spec
from mistral_serve.entrypoints.http.body import Uploads
from mistral_serve.entrypoints.http.caller import Service
from mistral_serve.entrypoints.http.gate import Gate
from mistral_serve.entrypoints.http.hang_ups import CancelOnHangUp
from mistral_serve.entrypoints.http.memory import return_memory_when_quiet
from mistral_serve.entrypoints.http.metrics import Metrics
from mistral_serve.entrypoints.http.refusals import Refusal

if TYPE_CHECKING:
    from mistral_serve.llm import LLM


def create_app(llm: "LLM") -> FastAPI:
    """Every route and dependency is async, so that none waits for a thread while the server is busy."""
    service = Service(llm, Metrics(llm), Uploads(llm.settings), started=int(time.time()))

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        tidying = asyncio.create_task(return_memory_when_quiet(service))
        yield
        tidying.cancel()

    app = spec.App(
        title="mistral-serve",
        version=__version__,
        description="One model behind OpenAI's, Inferless's and MLflow's formats. In a request, null means unset.",
        lifespan=lifespan,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        exception_handlers={HTTPException: _no_such_route},
    )
    app.state.service = service
    app.include_router(routes.router)
    app.include_router(operations.router)
    app.include_router(page.router)
    app.add_middleware(CancelOnHangUp)
    open_paths = operations.PATHS | page.PATHS
    app.add_middleware(Gate, api_key=llm.settings.api_key, open_paths=open_paths, metrics=service.metrics)
    return app


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    hint = "chat is POST /v1/chat/completions, and /openapi.json lists the rest"
    raise Refusal(error.status_code, f"{error.detail}; {hint}", headers=error.headers)
