"""The ASGI app, put together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from mistral_serve import __version__
from mistral_serve.entrypoints.http import operations, page, routes
from mistral_serve.entrypoints.http.body import Uploads
from mistral_serve.entrypoints.http.caller import Service
from mistral_serve.entrypoints.http.gate import Gate
from mistral_serve.entrypoints.http.memory import return_memory_when_quiet
from mistral_serve.entrypoints.http.metrics import Metrics
from mistral_serve.entrypoints.http.request_log import RequestLog
from mistral_serve.llm import LLM
from mistral_serve.protocols.formats import FORMATS
from mistral_serve.protocols.refusals import Refusal
from mistral_serve.settings import Settings


def create_app(llm: LLM) -> FastAPI:
    app = create_loading_app(llm.settings)
    attach_model(app, llm)
    return app


def create_loading_app(settings: Settings) -> FastAPI:
    """An app that serves its pages, and answers all else with 503 until `attach_model`.

    Every route and dependency is async, so that none waits for a thread while the server is busy.
    """
    app = routes.App(
        title="mistral-serve",
        version=__version__,
        description="One model behind OpenAI's, Inferless's and MLflow's formats. In a request, null means unset.",
        lifespan=return_memory_when_quiet,
        middleware=_middleware(settings),
        servers=[{"url": "."}],  # relative to the spec, so it holds under a proxy's prefix
        docs_url=None,
        redoc_url=None,
        exception_handlers={HTTPException: _no_such_route},
    )
    app.state.service = None
    for wire in FORMATS:
        app.add_format(wire)
    app.include_router(operations.router)
    app.include_router(page.router)
    return app


def attach_model(app: FastAPI, llm: LLM) -> None:
    """Any thread may call this, while the app runs."""
    app.state.service = Service(llm, Metrics(llm), Uploads(llm.settings))


def _middleware(settings: Settings) -> list[Middleware]:
    """Outermost first. CORS comes before the gate, so a preflight needs no key, and a page can read a refusal."""
    return [
        Middleware(RequestLog),
        Middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins or (),
            allow_methods=["*"],
            allow_headers=["*"],  # OpenAI's client for browsers sends a dozen of its own
            expose_headers=["Retry-After", "X-Request-Id"],
        ),
        Middleware(Gate, settings),
    ]


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    hint = "chat is POST /v1/chat/completions, and /openapi.json lists the rest"
    raise Refusal(error.status_code, f"{error.detail}; {hint}", headers=error.headers)
