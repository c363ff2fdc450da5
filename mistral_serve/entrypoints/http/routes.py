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
from mistral_serve.entrypoints.http.caller import TheCaller, TheService
from mistral_serve.protocols.base import WireFormat
from mistral_serve.protocols.formats import FORMATS

# This is for the spec. `Gate` checks the key, so that no route can be left open by mistake.
KEY = HTTPBearer(scheme_name="key", description="Needed only if the server has an `api_key`.", auto_error=False)
ANY_NAME = {"in": "path", "required": True, "description": "Any name.", "schema": {"type": "string"}}
MAY_STREAM = {"description": "The answer. With `stream`, server-sent events.", "content": {"text/event-stream": {}}}


def format_at(path: str) -> type[WireFormat]:
    """For a request that has not been routed yet, or that has no route."""
    matches = (wire for wire in FORMATS for route in wire.routes if compile_path(route)[0].match(path))
    return next(matches, WireFormat)


class App(FastAPI):
    def add_formats(self) -> None:
        for wire in FORMATS:
            for path, operation_id in wire.routes.items():
                self._add(wire, path, operation_id)

    def openapi(self) -> dict[str, Any]:
        """With the classes that a body refers to moved to where its references point."""
        spec = super().openapi()
        for path in spec["paths"].values():
            if "post" in path:
                body = path["post"]["requestBody"]["content"]["application/json"]["schema"]
                spec["components"]["schemas"].update(body.pop("$defs", {}))
        return spec

    def _add(self, wire: type[WireFormat], path: str, operation_id: str) -> None:
        async def get(service: TheService) -> Response:
            return JSONResponse(wire.describe(service.llm))

        async def post(request: Request, caller: TheCaller) -> Response:
            return await unless_hung_up(request, caller.answer(wire))

        header = wire.key_header
        keys: list[Any] = [KEY, APIKeyHeader(name=header, scheme_name=header, auto_error=False)] if header else [KEY]
        answer = MAY_STREAM if wire.may_stream else {}
        parameters = [ANY_NAME | {"name": name} for name in compile_path(path)[2]]
        self.add_api_route(
            path,
            post if wire.takes else get,
            methods=["POST" if wire.takes else "GET"],
            name=operation_id,
            operation_id=operation_id,
            description=wire.__doc__,
            dependencies=[Security(key) for key in keys],
            response_model=wire.gives,
            responses={"default": {"model": wire.refuses, "description": "A refusal."}, 200: answer},
            openapi_extra={"parameters": parameters or None, "requestBody": wire.takes and _request_body(wire.takes)},
        )


def _request_body(kind: Any) -> dict[str, Any]:
    # Not `json_schema`, which writes a lone class in place. A generated client would have no name for it.
    schemas, classes = TypeAdapter.json_schemas(
        [("body", "validation", TypeAdapter(kind))], ref_template="#/components/schemas/{model}"
    )
    return {"required": True, "content": {"application/json": {"schema": schemas["body", "validation"] | classes}}}
