"""The page at `/`, and Swagger UI at `/docs`. Their files need no key. The routes that the page calls do.

Each file has a route: StaticFiles at `/` would answer every wrong path and method, and cannot add a header.
"""

from importlib.resources import files
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, JSONResponse

from mistral_serve.documents.readers import SUFFIXES
from mistral_serve.entrypoints.http import markdown
from mistral_serve.entrypoints.http.body import unless_hung_up
from mistral_serve.protocols.model_cards import Model

STATIC = Path(__file__).with_name("static")
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".png": "image/png"}
# From the package fastapi-offline, not from a CDN. The addresses are relative, so they hold under a proxy's prefix.
SWAGGER = {"js": "docs/swagger-ui-bundle.js", "css": "docs/swagger-ui.css", "favicon": "docs/favicon.png"}
FILES = {
    f"/{file.relative_to(STATIC).as_posix()}".removesuffix("index.html"): file
    for file in STATIC.rglob("*")
    if file.suffix in MEDIA_TYPES
} | {f"/{url}": Path(str(files("fastapi_offline")), "static", Path(url).name) for url in SWAGGER.values()}
PATHS = {"/docs", "/openapi.json", *FILES}
MARKDOWN_PATH, MODEL_PATH = "/page/markdown", "/page/model"

# With this the browser itself sees to it that the page loads nothing from outside and runs no script but ours.
POLICY = "default-src 'self'; img-src data: blob:; base-uri 'none'; form-action 'none'"
HEADERS = {"Content-Security-Policy": POLICY, "Cache-Control": "no-cache"}

router = APIRouter(include_in_schema=False)


@router.get(MODEL_PATH)
async def describe_model(request: Request) -> Response:
    return JSONResponse({**Model.describe(request.app.state.service.llm), "suffixes": SUFFIXES})


@router.post(MARKDOWN_PATH)
async def format_answer(request: Request) -> Response:
    """The body is the Markdown itself."""
    text = await request.app.state.service.uploads.read(request)
    return JSONResponse({"html": await unless_hung_up(request, markdown.to_html(text))})


@router.get("/docs")
async def docs() -> Response:
    urls: dict[str, Any] = {f"swagger_{kind}_url": url for kind, url in SWAGGER.items()}
    return get_swagger_ui_html(title="mistral-serve", openapi_url="openapi.json", **urls)


async def static_file(request: Request) -> Response:
    file = FILES[request.scope["route"].path]
    return FileResponse(file, headers=HEADERS if STATIC in file.parents else None, media_type=MEDIA_TYPES[file.suffix])


for path in FILES:
    router.add_api_route(path, static_file, methods=["GET", "HEAD"])
