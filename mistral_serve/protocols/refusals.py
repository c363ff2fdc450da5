"""From any error to a status and a body in OpenAI's shape."""

import logging
from collections.abc import Mapping

from typing_extensions import NotRequired, TypedDict

from mistral_serve.errors import EngineError, InvalidRequest, Overloaded

log = logging.getLogger(__name__)

# MLflow's and Databricks' clients make their exceptions from these.
MLFLOW_CODES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    429: "REQUEST_LIMIT_EXCEEDED",
    500: "INTERNAL_ERROR",
    503: "TEMPORARILY_UNAVAILABLE",
}


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(TypedDict):
    """OpenAI's shape. On /invocations, MLflow's `error_code` and `message` stand beside it."""

    error: ErrorDetail
    error_code: NotRequired[str]
    message: NotRequired[str]


class Refusal(Exception):
    """An error that knows its HTTP status."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.headers = headers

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

    def body(self, path: str) -> ErrorBody:
        body = ErrorBody(error=ErrorDetail(message=self.message, type=self._type(), param=self.param, code=self.code))
        if path == "/invocations":
            body["error_code"] = MLFLOW_CODES.get(self.status, "INVALID_PARAMETER_VALUE")
            body["message"] = self.message
        return body

    def _type(self) -> str:
        if self.status >= 500:
            return "server_error"
        return "rate_limit_error" if self.status == 429 else "invalid_request_error"
