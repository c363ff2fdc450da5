"""From any error to a status and a body in OpenAI's shape."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from typing_extensions import TypedDict

from mistral_serve.errors import EngineError, InvalidRequest, Overloaded

log = logging.getLogger(__name__)


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(TypedDict):
    error: ErrorDetail


@dataclass(eq=False)
class Refusal(Exception):
    """An error that knows its HTTP status."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    @classmethod
    def of(cls, error: Exception) -> "Refusal":
        # OpenAI's clients retry 429 and 5xx, so a caller's mistake must be neither.
        if isinstance(error, Refusal):
            return error
        if isinstance(error, InvalidRequest):
            return cls(400, str(error), error.field, error.code)
        if isinstance(error, Overloaded):
            return cls(429, f"{error}; try again shortly", code="rate_limit_exceeded", headers={"Retry-After": "1"})
        if isinstance(error, EngineError):
            return cls(503, str(error), code="engine_error")
        log.error("a request failed on a fault of ours", exc_info=error)
        return cls(500, "the server failed on this request; its log has the cause", code="internal_error")

    def body(self) -> ErrorBody:
        callers_own = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else callers_own
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}
