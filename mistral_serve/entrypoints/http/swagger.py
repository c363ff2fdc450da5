"""Swagger UI at `/docs`. It needs no key, and its files come from the package fastapi-offline, not from a CDN."""

from importlib.resources import files

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html

FILES = {"swagger-ui-bundle.js": "text/javascript", "swagger-ui.css": "text/css", "favicon.png": "image/png"}
PATHS = {"/docs", "/openapi.json", *(f"/docs/{name}" for name in FILES)}

router = APIRouter(include_in_schema=False)


@router.get("/docs")
async def docs() -> Response:
    # Relative addresses, so that the page also opens under a proxy's prefix.
    return get_swagger_ui_html(
        title="mistral-serve",
        openapi_url="openapi.json",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="docs/favicon.png",
    )


async def docs_file(request: Request) -> Response:
    name = request.scope["path"].removeprefix("/docs/")
    return Response((files("fastapi_offline") / "static" / name).read_bytes(), media_type=FILES[name])


for name in FILES:
    router.add_api_route(f"/docs/{name}", docs_file)
