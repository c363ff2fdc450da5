"""The page at `/` and its files. They need no key."""

from importlib.resources import files

from fastapi import APIRouter, Request, Response

FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
# With this the browser itself sees to it that the page loads nothing from outside and runs no script but ours.
HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-cache"}
PATHS = set(FILES)

router = APIRouter()


async def page(request: Request) -> Response:
    name, media_type = FILES[request.scope["path"]]
    content = (files(__package__) / "static" / name).read_bytes()
    return Response(content, headers=HEADERS, media_type=media_type)


for path in FILES:
    router.add_api_route(path, page, methods=["GET", "HEAD"], include_in_schema=False)
