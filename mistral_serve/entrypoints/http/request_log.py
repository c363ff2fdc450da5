"""Each request gets an id, is counted, and gives one line in the log. That line never holds the prompt."""

import logging
import re
import time
import uuid
from typing import Any
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mistral_serve.entrypoints.http.page import MARKDOWN_PATH, MODEL_PATH
from mistral_serve.protocols.refusals import Refusal
from mistral_serve.runtime.logs import key_values, timestamp
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

HUNG_UP = 499  # nginx's status for a client that left; it is logged, never sent
USABLE_ID = re.compile(rb"[ -~]{1,200}")
FIELD_NAME = re.compile(r"[\w.\[\]]+", re.ASCII)  # an unknown key is named too, and may be any text
# A message quotes its caller or a library only after a colon, or in any quotes or brackets. A limit's name is no quote.
QUOTING = re.compile(rf"""[:`]|(?<!\w)['"]|\((?!(?:{"|".join(Settings.model_fields)})\))""")


class RequestLog:
    """The layers within leave what they know in the request's `state`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began = time.monotonic()
        given_id = dict(scope["headers"]).get(b"x-request-id", b"")
        request_id = given_id.decode() if USABLE_ID.fullmatch(given_id) else uuid.uuid4().hex
        state = scope.setdefault("state", {})
        state["status"] = status = HUNG_UP  # until the response has been sent whole

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            elif not message.get("more_body"):
                state["status"] = status
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            # The page calls these all the time, which would drown the rest.
            if scope["path"] not in (MARKDOWN_PATH, MODEL_PATH) or state["status"] != 200:
                if service := scope["app"].state.service:
                    service.metrics.count_request(state["status"], state.get("owner"))
                _log_request(scope, request_id, began)


def note_refusal(scope: Scope, refusal: Refusal) -> None:
    """Its status counts, even if a stream has sent 200. Of its message, only our own words are kept."""
    own_words, *quoted = QUOTING.split(refusal.message.removeprefix(f"{refusal.param}: "), maxsplit=1)
    scope["state"]["status"] = refusal.status
    scope["state"]["refusal"] = {
        "code": refusal.code,
        "param": refusal.param if FIELD_NAME.fullmatch(refusal.param or "") else None,
        "cause": f"{own_words.rstrip()} ..." if quoted else own_words,
    }


def _log_request(scope: Scope, request_id: str, began: float) -> None:
    state = scope["state"]
    request = {
        "client": quote(scope["client"][0], safe=":") if scope.get("client") else "-",
        "method": scope["method"],
        # Without the query, which may hold a key, and quoted, so that a path cannot forge a line.
        "path": quote(scope["path"][:200]),
        "status": state["status"],
        "seconds": round(time.monotonic() - began, 3),
    }
    details: dict[str, Any] = {"owner": state["owner"].name} if state.get("owner") else {}
    details |= state.get("tokens", {})
    if first_token_at := state.get("first_token_at"):
        details["first_token_seconds"] = round(first_token_at - began, 3)
    details |= {"time": timestamp(time.time()), "request_id": request_id}
    details |= {name: value for name, value in state.get("refusal", {}).items() if value}

    level = logging.WARNING if "refusal" in state else logging.INFO
    log.log(level, "%s %s %s %s %.3fs %s", *request.values(), key_values(details), extra={"fields": request | details})
