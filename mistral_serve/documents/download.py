"""From an http or https URL to its bytes, and never from this machine's own network.

A URL may be signed or hold a password, so errors name only its host, and nothing logs it.
"""

import asyncio
import base64
import contextlib
import functools
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import httpx2
from safehttpx import is_public_ip

from mistral_serve import __version__
from mistral_serve.documents.kinds import downloaded
from mistral_serve.documents.limits import Limits, Refused
from mistral_serve.settings import Settings

T = TypeVar("T")
Reading = Callable[[httpx2.Response, str, Limits], Awaitable[T]]  # gets the last response, and its host

_HEADERS = {
    "User-Agent": f"mistral-serve/{__version__}",  # Wikimedia and others refuse a client with no name
    "Accept": "image/png,image/jpeg,image/webp,*/*;q=0.5",
}
_SECONDS_PER_ADDRESS = 3  # to connect, where the host has another address to try

# A name lookup cannot be cancelled. In the event loop's own pool, slow ones would hold up other requests' work, and
# `asyncio.run` would wait for them past the deadline.
_LOOKUPS = ThreadPoolExecutor(64, thread_name_prefix="image-lookup")


def may_connect(addresses: list[str], settings: Settings) -> bool:
    """The address rule. One private address among public ones is enough to refuse a host."""
    return settings.allow_private_image_hosts or all(map(is_public_ip, addresses))


async def download(location: str, limits: Limits) -> bytes:
    return await visit(location, limits, functools.partial(read_body, location))


async def visit(location: str, limits: Limits, read: Reading[T]) -> T:
    seconds = limits.settings.image_fetch_seconds
    try:  # httpx's own timeouts are for each read, which a host that drips bytes never meets
        return await asyncio.wait_for(_follow(_parse(location), limits, read), seconds)
    except asyncio.TimeoutError:
        raise Refused(f"the image did not arrive within {seconds:g} s (image_fetch_seconds)") from None


async def _follow(url: httpx2.URL, limits: Limits, read: Reading[T]) -> T:
    settings = limits.settings
    for _ in range(settings.max_redirects + 1):
        try:
            addresses = await _resolve(url, settings)
            async with _get(url, addresses) as response:
                if not response.has_redirect_location:
                    return await read(response, url.host, limits)
                url = _parse(response.headers["Location"], redirected_from=url)
        except (httpx2.ConnectError, ssl.SSLError) as error:
            raise Refused(f"could not connect to {url.host} for the image: {error}") from None
        except httpx2.HTTPError as error:  # its text may quote the request or the response
            raise Refused(f"the image's download from {url.host} broke off ({type(error).__name__})") from None
    raise Refused(f"the image URL redirects more than {settings.max_redirects} times (max_redirects)")


def _parse(location: str, redirected_from: httpx2.URL | None = None) -> httpx2.URL:
    with contextlib.suppress(httpx2.InvalidURL, ValueError):
        url = redirected_from.join(location) if redirected_from else httpx2.URL(location.strip())
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 65536:
            return url
    if redirected_from:
        raise Refused(f"{redirected_from.host} redirects to something that is not an http or https URL")
    raise Refused(
        "an image must be a valid http, https or data: URL; send a file or bare base64 as data:image/png;base64,..."
    )


async def _resolve(url: httpx2.URL, settings: Settings) -> list[str]:
    lookup = functools.partial(socket.getaddrinfo, url.raw_host, None, type=socket.SOCK_STREAM)
    try:
        records = await asyncio.get_running_loop().run_in_executor(_LOOKUPS, lookup)
    except OSError:
        raise Refused(f"the image's host {url.host[:253]} was not found") from None
    addresses = list(dict.fromkeys(str(record[4][0]) for record in records))
    if not may_connect(addresses, settings):
        raise Refused(
            f"the image's host {url.host} has a private or loopback address; "
            "send the image as a data: URL, or set allow_private_image_hosts"
        )
    return addresses


@contextlib.asynccontextmanager
async def _get(url: httpx2.URL, addresses: list[str]) -> AsyncIterator[httpx2.Response]:
    """Ask the addresses that were checked, and not the name, which a second lookup might send elsewhere."""
    headers = {**_HEADERS, "Host": url.netloc.decode()}
    if url.userinfo:
        headers["Authorization"] = "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    # A bare transport, because a client would log the whole URL. It also knows no proxies and keeps no cookies.
    async with httpx2.AsyncHTTPTransport(verify=_tls_context()) as transport:
        for address in addresses:
            last = address == addresses[-1]
            timeout = {"connect": None if last else _SECONDS_PER_ADDRESS}
            extensions = {"sni_hostname": url.raw_host.decode(), "timeout": timeout}
            request = httpx2.Request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
            try:
                response = await transport.handle_async_request(request)
                break
            except (httpx2.ConnectError, httpx2.ConnectTimeout):
                if last:
                    raise
        async with contextlib.aclosing(response):
            yield response


async def read_body(location: str, response: httpx2.Response, host: str, limits: Limits) -> bytes:
    if response.status_code != 200:
        status = f"{response.status_code} {httpx2.codes.get_reason_phrase(response.status_code)}".strip()
        raise Refused(f"{host} answered HTTP {status} for the image URL")
    announced = response.headers.get("Content-Length", "")
    if announced.isdecimal():
        limits.check_file(int(announced))
    data = bytearray()
    async for chunk in response.aiter_bytes():  # after any gzip, so a small body cannot unpack past the limit
        limits.check_file(len(data) + len(chunk))
        limits.add_bytes(len(chunk))
        data += chunk
    return downloaded(bytes(data), location, response.headers.get("Content-Type", ""))


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()  # reading the certificates takes tens of milliseconds
