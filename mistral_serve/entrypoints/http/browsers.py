"""Keeps other sites' pages out of a server that has no key. Loopback does not, since the browser runs on this machine.

Only headers that a page cannot forge count in its favour, so `X-Forwarded-Host` does not.
"""

import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.requests import Request

from mistral_serve.protocols.refusals import Refusal

# Hosts that no stranger's DNS server has a say in.
FIXED_HOST = re.compile(r"[\d.]*|\[.*\]|(.+\.)?localhost")


def check_origin(request: Request, allowed: Collection[str]) -> None:
    headers, origin = request.headers, request.headers.get("origin")
    if origin is None and request.method == "POST":  # no browser sent this
        return
    if "*" in allowed or origin in allowed:
        return
    if _may_be_rebound(headers, allowed):
        raise _refusal(f"http://{headers['host']}")
    if origin and not _is_same_origin(headers):
        raise _refusal(origin)


def _may_be_rebound(headers: Headers, allowed: Collection[str]) -> bool:
    """In DNS rebinding a site points its own name at this machine. Over HTTPS, no certificate here would fit it."""
    name = _name(headers.get("host", ""))
    if FIXED_HOST.fullmatch(name) or name in map(_name, allowed):
        return False
    if "origin" in headers:
        return not headers["origin"].startswith("https://")
    # A page's GET names no origin. But a browser always sends a language, which probes and scrapers do not, and over
    # HTTPS it adds the mode.
    return "accept-language" in headers and "sec-fetch-mode" not in headers


def _is_same_origin(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):  # the browser's own word, which holds behind any proxy
        return site in ("same-origin", "none")  # the second is the user's own doing, as through an extension
    # Browsers leave that out over plain HTTP, where a proxy may also rewrite Host. So our page sends a header of its
    # own. Another site's page would need a preflight for it, and that is refused.
    return headers["origin"].partition("://")[2] == headers.get("host") or "x-mistral-serve-page" in headers


def _name(host_or_origin: str) -> str:
    """Without the port, which many proxies drop."""
    return re.sub(r"^.*://|:\d+$", "", host_or_origin.lower())


def _refusal(origin: str) -> Refusal:
    cause = f"this server has no key, so it takes no calls from a page at {origin[:200]!r}"
    way_out = "if that page is yours, add it to allowed_origins, or set MISTRAL_SERVE_API_KEY"
    return Refusal(403, f"{cause}; {way_out}", code="origin_not_allowed")
