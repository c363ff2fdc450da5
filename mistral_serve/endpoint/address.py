"""Where an endpoint is, and the key that may go there and nowhere else."""

import ipaddress
import re
from dataclasses import dataclass, field

import httpx2

from mistral_serve.errors import InvalidRequest, SetupError
from mistral_serve.settings import Settings

KEY_VARIABLE = "MISTRAL_SERVE_API_KEY"
_WORD = 8  # a key that is shorter, such as the `x` that many a local server gets, occurs in ordinary text


@dataclass(frozen=True)
class Address:
    url: str  # a server's /v1, or a deployment's /infer
    key: str = field(repr=False)
    model: str | None  # the one that the user asked for by name
    wait_seconds: float  # for an endpoint that answers nobody

    @classmethod
    def parse(cls, url: str, settings: Settings, model: str | None, wait_seconds: float, allow_http: bool) -> "Address":
        """No refusal repeats the URL, which may hold the secret that it is refused for."""
        key = settings.api_key.get_secret_value().strip() if settings.api_key else ""
        if not key.isprintable():
            raise SetupError(f"{KEY_VARIABLE} has a line break or a control character in it")
        parsed = _parse(url)
        if parsed.userinfo or parsed.query or (len(key) >= _WORD and key in parsed.path):
            cause = f"proxies log URLs, so it may have no password, key or query; put the key in {KEY_VARIABLE}"
            raise InvalidRequest("--endpoint", cause)
        if key and parsed.scheme == "http" and not is_this_machine(parsed.host) and not allow_http:
            raise InvalidRequest(
                "--endpoint",
                f"over plain http, anyone on the way to {parsed.host} could read {KEY_VARIABLE}. Use https or an SSH "
                "tunnel, unset the key, or add --allow-http on a network that you trust",
            )
        path = parsed.raw_path.decode().rstrip("/?").removesuffix("/chat/completions") or "/v1"
        return cls(f"{parsed.scheme}://{parsed.netloc.decode()}{path}", key, model, wait_seconds)

    def quote(self, text: str) -> str:
        """What the endpoint said, fit for a log and for a cell: some servers repeat the request's headers."""
        if self.key:
            pattern = re.escape(self.key)
            text = re.sub(pattern if len(self.key) >= _WORD else rf"(?<!\w){pattern}(?!\w)", "[key]", text)
        return "".join(letter if letter.isprintable() else " " for letter in text[:1000]).strip()


def is_this_machine(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _parse(url: str) -> httpx2.URL:
    try:
        parsed = httpx2.URL(url.strip())
        if parsed.scheme in ("http", "https") and parsed.host and 0 <= (parsed.port or 0) < 65536:
            return parsed
    except (httpx2.InvalidURL, ValueError):
        pass
    raise InvalidRequest("--endpoint", "it must be a URL such as http://127.0.0.1:8000/v1 or https://.../infer")
