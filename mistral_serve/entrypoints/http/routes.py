"""The routes that reach the model, made from the table of wire formats, and the OpenAPI spec of them.

A body is not a route's parameter. FastAPI would then parse and validate it in the event loop, where a large one stops
every stream. So `Caller` does that in a worker, and the spec is told which type the format takes.
"""

from typing import Any

from fastapi import FastAPI, Request, Response, Security
from fastapi.responses import JSONResponse
from fastapi.security import APIKeyHeader, HTTPBearer
from pydantic import TypeAdapter
from starlette.routing import compile_path

from mistral_serve.entrypoints.http.body import unless_hung_up
from mistral_serve.entrypoints.http.caller import TheCaller
from mistral_serve.protocols.base import WireFormat
from mistral_serve.protocols.formats import FORMATS

# These are for the spec. `Gate` checks the key, so that no route can be left open by mistake.
KEY = HTTPBearer(scheme_name="key", description="Needed only if the server has keys.", auto_error=False)
KEY_IN_HEADER = APIKeyHeader(name="x-api-key", scheme_name="x-api-key", auto_error=False)
ANY_NAME = {"in": "path", "required": True, "description": "Any name.", "schema": {"type": "string"}}
MAY_STREAM = {"description": "The answer. With `stream`, server-sent events.", "content": {"text/event-stream": {}}}


def format_at(path: str) -> type[WireFormat]:
    """For a request that has not been routed yet, or that has no route."""
    matches = (wire for wire in FORMATS for route in wire.routes if compile_path(route)[0].match(path))
    return next(matches, WireFormat)


class App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema:
            return self.openapi_schema
        spec = super().openapi()
        kinds: list[Any] = [(wire, "validation", TypeAdapter(wire.takes)) for wire in FORMATS if wire.takes]
        bodies, classes = TypeAdapter.json_schemas(kinds, ref_template="#/components/schemas/{model}")
        spec["components"]["schemas"] |= classes["$defs"]
        for (wire, _), schema in bodies.items():
            body = {"required": True, "content": {"application/json": {"schema": schema}}}
            for path in wire.routes:
                spec["paths"][compile_path(path)[1]]["post"]["requestBody"] = body
        return spec

    def add_format(self, wire: type[WireFormat]) -> None:
        async def get() -> Response:
            return JSONResponse(wire.describe(self.state.service.llm))

        async def post(request: Request, caller: TheCaller) -> Response:
            return await unless_hung_up(request, caller.answer(wire))

        answer = MAY_STREAM if wire.may_stream else {}
        for path, operation_id in wire.routes.items():
            self.add_api_route(
                path,
                post if wire.takes else get,
                methods=["POST" if wire.takes else "GET"],
                name=operation_id,
                operation_id=operation_id,
                description=wire.__doc__,
                dependencies=[Security(KEY), Security(KEY_IN_HEADER)],
                response_model=wire.gives,
                responses={"default": {"model": wire.refuses, "description": "A refusal."}, 200: answer},
                openapi_extra={"parameters": [ANY_NAME | {"name": name} for name in compile_path(path)[2]] or None},
            )
