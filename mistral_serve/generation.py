"""The handle on one request: filled by the engine's thread, read from any thread or event loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TYPE_CHECKING

from mistral_serve.errors import EngineError
from mistral_serve.schemas import Delta, FinishReason, Logprob, Reply, ToolCall

if TYPE_CHECKING:
    from mistral_serve.chat import ReplyReader
    from mistral_serve.engine.sequence import Sequence, Token
    from mistral_serve.tokens import Vocabulary


class Generation:
    """Iterate with `for` or `async for` to get the deltas, or call `result`. Leaving a loop early cancels it."""

    def __init__(
        self, sequence: "Sequence", reader: "ReplyReader", vocabulary: "Vocabulary", on_end: Callable[[], None]
    ) -> None:
        self._sequence, self._reader, self._vocabulary, self._on_end = sequence, reader, vocabulary, on_end
        self._deltas: list[Delta] = []
        self._token_times: list[float] = []  # on time.monotonic's clock, as are the sequence's own times
        self._error: Exception | None = None
        self._ended = threading.Event()
        self._changed = threading.Condition()
        self._wakers: list[Callable[[], object]] = []

    def cancel(self) -> None:
        """Free the request's place at the engine's next step. Iteration then ends, and `result` raises."""
        self._sequence.cancelled = True

    def result(self) -> Reply:
        """Wait for the whole reply."""
        try:
            self._ended.wait()  # and not for each token, which would wake a batch's worth of threads at every step
        finally:
            self.cancel()
        deltas = list(self)
        if not deltas or not deltas[-1].finish_reason:
            raise EngineError("the request was cancelled")
        calls: dict[int, dict[str, str]] = {}
        for piece in (piece for delta in deltas for piece in delta.tool_calls):
            call = calls.setdefault(piece.index, {"id": piece.id, "name": piece.name, "arguments": ""})
            call["arguments"] += piece.arguments
        return Reply(
            text="".join(delta.text for delta in deltas),
            finish_reason=deltas[-1].finish_reason,
            token_ids=[delta.token_id for delta in deltas],
            prompt_token_ids=self._sequence.token_ids[: self._sequence.prompt_length],
            cached_tokens=self._sequence.reused,
            tool_calls=[ToolCall.model_construct(None, **call) for call in calls.values()],
            logprobs=[delta.logprob for delta in deltas if delta.logprob] or None,
        )

    def __iter__(self) -> Iterator[Delta]:
        read = 0
        try:
            while True:
                with self._changed:
                    while not self._has_news(read):
                        self._changed.wait()
                if (delta := self._delta_at(read)) is None:
                    return
                yield delta
                read += 1
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        loop, changed, read = asyncio.get_running_loop(), asyncio.Event(), 0
        self._wakers.append(lambda: loop.call_soon_threadsafe(changed.set))
        try:
            while True:
                while not self._has_news(read):
                    await changed.wait()
                    changed.clear()
                if (delta := self._delta_at(read)) is None:
                    return
                yield delta
                read += 1
        finally:
            self.cancel()

    def _has_news(self, read: int) -> bool:
        return self._ended.is_set() or read < len(self._deltas)

    def _delta_at(self, index: int) -> Delta | None:
        if index < len(self._deltas):
            return self._deltas[index]
        if self._error:
            raise self._error
        return None

    # The rest runs in the engine's thread. Reading the text there ends a request on its stop string at once,
    # however slow its reader is.

    def _on_token(self, token: "Token") -> bool:
        piece = self._reader.push(token.id, last=token.finish_reason is not None)
        reason: FinishReason | None = "stop" if piece.stopped else token.finish_reason
        if reason == "stop" and self._reader.called_tools:
            reason = "tool_calls"
        logprob = None
        if token.logprob is not None:
            top = tuple(Logprob(self._token_bytes(id_), value) for id_, value in token.top)
            logprob = Logprob(self._token_bytes(token.id), token.logprob, top)
        self._token_times.append(time.monotonic())
        self._deltas.append(Delta(piece.text, token.id, piece.tool_calls, logprob, reason))
        if reason is None:
            self._wake()
        return piece.stopped

    def _on_finish(self, error: Exception | None) -> None:
        self._on_end()
        self._error = error
        self._ended.set()
        self._wake()

    def _token_bytes(self, token_id: int) -> bytes:
        tokens = self._vocabulary.tokens
        return tokens[token_id] if token_id < len(tokens) else b""  # a head may have spare rows

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()
        for wake in self._wakers:
            with contextlib.suppress(RuntimeError):  # its event loop has closed
                wake()
