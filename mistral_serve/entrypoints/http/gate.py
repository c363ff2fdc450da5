"""What every request passes: it needs a key and a loaded model, and any error becomes an answer."""

import asyncio

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mistral_serve.entrypoints.http import operations, page
from mistral_serve.entrypoints.http.browsers import check_origin
from mistral_serve.entrypoints.http.keys import Keys
from mistral_serve.entrypoints.http.request_log import note_refusal
from mistral_serve.entrypoints.http.responses import encode, events
from mistral_serve.entrypoints.http.routes import format_at
from mistral_serve.protocols.refusals import Refusal
from mistral_serve.settings import Settings


class Gate:
    """Plain ASGI, because Starlette's `BaseHTTPMiddleware` hides a client's hang-up from the routes."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._keys = Keys(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        wire, streaming = format_at(scope["path"]), False

        async def send_answer(message: Message) -> None:
            nonlocal streaming
            streaming = True
            await send(message)

        async def refuse(refusal: Refusal) -> None:
            body = wire.error(refusal)
            if streaming:  # the 200 is out, but clients raise on this event
                await send({"type": "http.response.body", "body": events([body])})
            else:
                await Response(encode(body), refusal.status, refusal.headers, "application/json")(scope, receive, send)
            note_refusal(scope, refusal)

        try:
            if scope["path"] not in page.PATHS:  # which are the same for everyone, and there before the model is
                self._check(scope)
            await self._app(scope, receive, send_answer)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # by uvicorn, when the time to drain is over
            await refuse(Refusal(503, "the server shut down before the answer was finished (drain_seconds)"))
        except Exception as error:
            await refuse(Refusal.of(error))

    def _check(self, scope: Scope) -> None:
        if not self._keys.required and not self._settings.behind_gateway:  # either key keeps a stranger's page out
            check_origin(Request(scope), self._settings.allowed_origins or ())
        owner = self._keys.owner_of(_keys_sent(scope))
        if self._keys.required and not owner and scope["path"] not in operations.PATHS:
            message = "the API key is missing or wrong; send the header `Authorization: Bearer KEY`"
            raise Refusal(401, message, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        # A server's only key is everyone's, so it tells no callers apart.
        scope["state"]["owner"] = owner if self._settings.keys_file else None
        if scope["app"].state.service is None:
            message = "the model is still loading; try again shortly"
            raise Refusal(503, message, code="model_loading", headers={"Retry-After": "10"})


def _keys_sent(scope: Scope) -> list[bytes]:
    headers = dict(scope["headers"])
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    given = [token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")]
    return [key.strip() for key in given if key.strip()]
