"""A deadline for a request's headers, which uvicorn lacks: its keep-alive timer ends at a client's first byte."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol


class Connection(H11Protocol):
    """The time runs from the connection's start, and from the first byte that comes after an answer."""

    def __init__(self, *, header_seconds: float, **options: Any) -> None:
        super().__init__(**options)
        self._header_seconds = header_seconds
        self._header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_headers(True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # With no answer under way, this is part of a request's headers, or the rest of a body that was refused.
        self._time_headers(not self.cycle or self.cycle.response_complete)

    def connection_lost(self, exc: Exception | None) -> None:
        self._time_headers(False)
        super().connection_lost(exc)

    def _time_headers(self, awaited: bool) -> None:
        if awaited:
            self._header_timer = self._header_timer or self.loop.call_later(self._header_seconds, self.transport.close)
        elif self._header_timer:
            self._header_timer.cancel()
            self._header_timer = None
