"""What went wrong with one try, and whether another may do better."""

import contextlib
import json
import time
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from mistral_serve.endpoint.address import KEY_VARIABLE, Address
from mistral_serve.errors import EngineError, SetupError

UNREACHED, BROKE_OFF = 0, 1  # in place of a status


class Unavailable(EngineError):
    """The endpoint answers nobody, so no single request is to blame."""


@dataclass(eq=False)
class Failure(Exception):
    """Its texts are free of the key."""

    status: int
    message: str = ""
    field: str | None = None
    code: str | None = None
    retry_after: float = 0

    def __str__(self) -> str:
        what = {UNREACHED: "could not be reached", BROKE_OFF: "broke the connection off"}.get(self.status)
        return f"the endpoint {what or f'answered HTTP {self.status}'}" + (self.message and f" ({self.message})")

    @property
    def is_busy(self) -> bool:
        """It has not taken the request."""
        return self.status in (UNREACHED, 429, 503) and self.code != "engine_error"

    @property
    def is_passing(self) -> bool:
        """As at a cold start, which a gateway shows as 502 or 504."""
        return self.is_busy or self.status in (BROKE_OFF, 408) or self.status >= 502

    @property
    def may_pass(self) -> bool:
        """A 500 is as often a server's way to refuse a request."""
        return self.is_passing or self.status == 500


def of_transport(error: Exception, address: Address) -> Failure | SetupError:
    cause = address.quote(str(error)) or type(error).__name__
    if "CERTIFICATE_VERIFY_FAILED" in cause or "WRONG_VERSION_NUMBER" in cause:
        way_out = "for an authority of your own, set SSL_CERT_FILE"
        return SetupError(f"--endpoint: it offers no https that can be trusted ({cause}); {way_out}")
    unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
    return Failure(UNREACHED if unsent else BROKE_OFF, cause)


def of_response(response: httpx2.Response, address: Address) -> Failure | SetupError:
    status = response.status_code
    if status == 401:  # without its text, which may show the key's two ends
        cause = f"refuses the key in {KEY_VARIABLE}" if address.key else f"needs a key; set {KEY_VARIABLE}"
        return SetupError(f"--endpoint: it {cause} (HTTP 401)")
    if response.has_redirect_location:
        target = address.quote(response.headers["Location"].partition("?")[0])
        return SetupError(f"--endpoint: it redirects to {target}, where the key is not sent; give the final URL")
    try:
        body = response.json()
    except (ValueError, RecursionError):  # a proxy's page says no more than its status, and may respell the key
        body = response.text if response.headers.get("Content-Type", "").startswith("text/plain") else ""
    failure = of_body(status, body, address)
    if status in (402, 403):
        return SetupError(f"--endpoint: {failure}; check {KEY_VARIABLE}")
    failure.retry_after = _seconds_until(response.headers.get("Retry-After", ""))
    return failure


def of_body(status: int, body: Any, address: Address) -> Failure:
    """An error in OpenAI's shape, or in Triton's, FastAPI's or Mistral's."""
    error = (body.get("error") or body.get("detail") or body) if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    message, field, code = (fields.get(name) or "" for name in ("message", "param", "code"))
    text = message if isinstance(message, str) else json.dumps(message, ensure_ascii=False)
    text = text.partition("\n\nAt:\n")[0]  # Triton's traceback
    return Failure(status, address.quote(text), address.quote(str(field)) or None, address.quote(str(code)) or None)


def _seconds_until(retry_after: str) -> float:
    """The header is a number of seconds, or a date."""
    with contextlib.suppress(ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0
