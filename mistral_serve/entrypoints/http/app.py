"""The ASGI app: which path leads where."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import TYPE_CHECKING

import yaml
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from mistral_serve import __version__
from mistral_serve.entrypoints.http import routes
from mistral_serve.entrypoints.http.call import Endpoint, Places
from mistral_serve.entrypoints.http.gate import Gate
from mistral_serve.entrypoints.http.memory import return_memory_when_quiet
from mistral_serve.entrypoints.http.metrics import Metrics
from mistral_serve.entrypoints.http.refusals import Refusal
from mistral_serve.errors import EngineError

if TYPE_CHECKING:
    from mistral_serve.llm import LLM

GENERATING = {
    "/v1/chat/completions": routes.chat_completions,
    "/v2/models/{name:path}/versions/1/infer": routes.infer,  # `path`, because a hub id has a slash
    "/v2/models/{name:path}/infer": routes.infer,
    "/invocations": routes.invocations,
}
PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
# With this the browser itself sees to it that the page loads nothing from outside and runs no script but ours.
PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-cache"}


def create_app(llm: "LLM") -> FastAPI:
    """Every route is async, so that none waits for a thread while the server is busy."""
    settings, started = llm.settings, int(time.time())
    metrics, places = Metrics(llm), Places(settings.max_in_flight)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        # Pictures wait in threads for their turn to be decoded. In asyncio's few, they would hold up text requests.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(settings.max_in_flight))
        tidying = asyncio.create_task(return_memory_when_quiet(places))
        yield
        tidying.cancel()

    app = FastAPI(title="mistral-serve", lifespan=lifespan, redoc_url=None, swagger_ui_oauth2_redirect_url=None)
    app.add_middleware(Gate, api_key=settings.api_key, open_paths={*PAGE, "/health", "/metrics"}, metrics=metrics)

    # Written out, because the wire formats are other people's and our classes describe only what they are read into.
    spec = yaml.safe_load(_read("openapi.yaml"))
    spec["info"]["version"] = __version__
    app.openapi = lambda: spec  # type: ignore[method-assign]

    for path, route in GENERATING.items():
        app.add_route(path, Endpoint(route, llm, places, metrics), methods=["POST"])  # type: ignore[arg-type]

    @app.get("/v1/models")
    async def models() -> Response:
        model = {"id": llm.model_name, "object": "model", "created": started, "owned_by": "mistral-serve"}
        return JSONResponse({"object": "list", "data": [model | {"max_model_len": llm.context_length}]})

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if not llm._stats().alive:
            raise EngineError("the engine has stopped; restart the server")
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for path, (name, media_type) in PAGE.items():
        app.add_route(path, Response(_read(f"static/{name}"), headers=PAGE_HEADERS, media_type=media_type), ["GET"])  # type: ignore[arg-type]

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        hint = "chat is POST /v1/chat/completions, and /openapi.json lists the rest"
        raise Refusal(error.status_code, f"{error.detail}; {hint}", headers=error.headers)

    return app


def _read(name: str) -> bytes:
    return (files(__package__) / name).read_bytes()
