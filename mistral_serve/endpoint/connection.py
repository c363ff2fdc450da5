"""HTTP to one origin, and how its failures are waited out.

A *busy* endpoint has not taken the request, so it is asked again for as long as the user will wait. A request that is
*lost* may itself be the cause. So it is sent again only a few times, each once the endpoint is known to answer others.
"""

import asyncio
import contextlib
import json
import logging
import math
import socket
import ssl
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import httpx2
import tenacity

from mistral_serve import __version__
from mistral_serve.endpoint.address import Address, is_this_machine
from mistral_serve.endpoint.failures import Failure, Unavailable, of_response, of_transport
from mistral_serve.errors import SetupError

log = logging.getLogger(__name__)

T = TypeVar("T")
Read = Callable[[httpx2.Response], Awaitable[Any]]
Test = Callable[[Failure], bool]

TRIES = 4  # of a request that is lost
FIRST_CONTACT_SECONDS = 10  # where nothing listens from the start, the URL is more likely wrong than the server late
# A laptop's line is narrow. If a hundred files shared it, each would arrive after the server's deadline for a body.
UPLOADS = 2
LARGE_BYTES = 1 << 16

_BACKOFF = tenacity.wait_random_exponential(multiplier=0.5, min=0.1, max=30)
# A whole answer comes at its end, after any queue. So a dead line is found by TCP's probes, which also keep NATs open.
_TIMEOUT = httpx2.Timeout(30, write=120, read=3600).as_dict()
_IDLE = getattr(socket, "TCP_KEEPIDLE", None) or socket.TCP_KEEPALIVE  # type: ignore[attr-defined]  # as macOS names it
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), (socket.IPPROTO_TCP, _IDLE, 60)]


async def read_json(response: httpx2.Response) -> Any:
    try:
        return json.loads(await response.aread())
    except (ValueError, RecursionError):  # such as the login page of a hotel's network
        raise SetupError("--endpoint: its answer is not JSON; give a server's /v1, or a deployment's /infer") from None


class Connection:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._headers = {"User-Agent": f"mistral-serve/{__version__}".encode(), "Content-Type": b"application/json"}
        if address.key:
            self._headers["Authorization"] = f"Bearer {address.key}".encode()
        # A bare transport, which follows no redirect, keeps no cookie and logs no URL.
        self._transport = httpx2.AsyncHTTPTransport(
            proxy=_proxy_for(httpx2.URL(address.url)),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=2),
            socket_options=_KEEP_ALIVE,
        )
        self._uploads = asyncio.Semaphore(UPLOADS)
        self._probing = asyncio.Lock()
        self._reached = False
        self._answered_at = self._told_at = -math.inf

    async def close(self) -> None:
        await self._transport.aclose()

    async def when_up(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """For a small request that is known to be good."""
        return await self._insist(attempt, lambda failure: failure.is_passing)

    async def post(
        self, route: str, content: bytes, probe: bytes, read: Read = read_json, is_final: Test = lambda _: False
    ) -> Any:
        """`probe` is the body of a small request that the endpoint is known to answer."""

        def is_lost(failure: Failure) -> bool:
            return failure.may_pass and not is_final(failure) and failure.retry_after <= self.address.wait_seconds

        stop, lost_at = tenacity.stop_after_attempt(TRIES), -math.inf
        async for attempt in tenacity.AsyncRetrying(retry=_retry_if(is_lost), wait=_pause, stop=stop, reraise=True):
            if self._answered_at < lost_at:
                await self._recovery(route, probe, lost_at)
            with attempt:
                return await self._insist(partial(self.try_once, route, content, read), lambda each: each.is_busy)
            lost_at = time.monotonic()

    async def try_once(self, route: str, content: bytes | None = None, read: Read = read_json) -> Any:
        try:
            async with contextlib.aclosing(await self._send(route, content)) as response:
                self._reached = True
                if response.status_code != 200:
                    await response.aread()
                    raise of_response(response, self.address)
                answer = await read(response)
        except (httpx2.RequestError, ssl.SSLError) as error:
            raise of_transport(error, self.address) from None
        self._answered_at = time.monotonic()
        return answer

    async def _send(self, route: str, content: bytes | None) -> httpx2.Response:
        async with contextlib.AsyncExitStack() as turn:

            async def pieces(content: bytes) -> AsyncIterator[bytes]:
                for start in range(0, len(content), LARGE_BYTES):
                    yield content[start : start + LARGE_BYTES]
                await turn.aclose()  # the next file goes up while this one is answered

            method, url, headers = "POST" if content else "GET", self.address.url + route, dict(self._headers)
            body: bytes | AsyncIterator[bytes] | None = content
            if content and len(content) > LARGE_BYTES:
                await turn.enter_async_context(self._uploads)
                body, headers["Content-Length"] = pieces(content), b"%d" % len(content)
            raw = [(name.encode(), value) for name, value in headers.items()]
            request = httpx2.Request(method, url, headers=raw, content=body, extensions={"timeout": _TIMEOUT})
            response = await self._transport.handle_async_request(request)
        response.request = request
        return response

    async def _recovery(self, route: str, probe: bytes, lost_at: float) -> None:
        """Wait until some request is answered. A restart loses a hundred at once, and one probe does for them all."""
        async with self._probing:
            if self._answered_at < lost_at:
                with contextlib.suppress(Failure):  # a refusal is a sign of life too
                    await self._insist(partial(self.try_once, route, probe), lambda failure: failure.may_pass)

    async def _insist(self, attempt: Callable[[], Awaitable[T]], is_worth_waiting: Test) -> T:
        def silence(state: tenacity.RetryCallState) -> float:
            return time.monotonic() - max(state.start_time, self._answered_at)

        def is_hopeless(state: tenacity.RetryCallState) -> bool:
            patience = min(self.address.wait_seconds, math.inf if self._reached else FIRST_CONTACT_SECONDS)
            return silence(state) + _failure(state).retry_after >= patience

        def tell(state: tenacity.RetryCallState) -> None:
            if time.monotonic() - max(self._told_at, self._answered_at) > 30:
                self._told_at = time.monotonic()
                log.info("Waiting, since %s.", _failure(state))

        def give_up(state: tenacity.RetryCallState) -> None:
            failure = _failure(state)
            asked = f", and asks for a pause of {failure.retry_after:,.0f} s" if failure.retry_after else ""
            way_out = "run the same command later, or raise --wait" if self._reached else "check the URL"
            raise Unavailable(f"after {silence(state):,.0f} s of trying, {failure}{asked}; {way_out}") from None

        retrying = tenacity.AsyncRetrying(
            retry=_retry_if(is_worth_waiting),
            wait=_pause,
            stop=is_hopeless,
            before_sleep=tell,
            retry_error_callback=give_up,
        )
        return await retrying(attempt)


def _retry_if(test: Test) -> tenacity.retry_if_exception:
    return tenacity.retry_if_exception(lambda error: isinstance(error, Failure) and test(error))


def _failure(state: tenacity.RetryCallState) -> Failure:
    failure = state.outcome and state.outcome.exception()
    assert isinstance(failure, Failure)
    return failure


def _pause(state: tenacity.RetryCallState) -> float:
    return max(_failure(state).retry_after, _BACKOFF(state))


def _proxy_for(url: httpx2.URL) -> str | None:
    """Only for https, which a proxy passes on unread."""
    if url.scheme != "https" or is_this_machine(url.host) or urllib.request.proxy_bypass(url.host):
        return None
    proxy = urllib.request.getproxies().get("https")
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"
