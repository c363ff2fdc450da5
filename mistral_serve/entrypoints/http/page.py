"""The page at `/`. Its files need no key. The route that formats its answers does."""

from pathlib import Path

from fastapi import APIRouter, Request, Response

from mistral_serve.entrypoints.http import markdown
from mistral_serve.entrypoints.http.caller import TheService
from mistral_serve.entrypoints.http.responses import json_response

STATIC = Path(__file__).with_name("static")
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
FILES = {
    f"/{file.relative_to(STATIC).as_posix()}".removesuffix("index.html"): file
    for file in STATIC.rglob("*")
    if file.suffix in MEDIA_TYPES
}
PATHS = set(FILES)
MARKDOWN_PATH = "/page/markdown"

# With this the browser itself sees to it that the page loads nothing from outside and runs no script but ours.
POLICY = "default-src 'self'; img-src data: blob:; base-uri 'none'; form-action 'none'"
HEADERS = {"Content-Security-Policy": POLICY, "Cache-Control": "no-cache"}

router = APIRouter(include_in_schema=False)


@router.post(MARKDOWN_PATH)
async def format_answer(request: Request, service: TheService) -> Response:
    """The body is the Markdown itself."""
    return json_response({"html": await markdown.to_html(await service.uploads.read(request))})


def _offer(path: str, file: Path) -> None:
    @router.api_route(path, methods=["GET", "HEAD"])
    async def static_file() -> Response:
        return Response(file.read_bytes(), headers=HEADERS, media_type=MEDIA_TYPES[file.suffix])


for path, file in FILES.items():
    _offer(path, file)
