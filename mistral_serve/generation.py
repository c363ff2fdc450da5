"""The handle on one request: filled by the engine's thread, read from any thread or event loop."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mistral_serve.chat import ReplyReader
from mistral_serve.chat.confidence import Choice, field_confidence
from mistral_serve.engine import sequence as engine
from mistral_serve.errors import EngineError
from mistral_serve.schemas import Delta, FinishReason, Logprob, Reply, ToolCall
from mistral_serve.schemas.tokens import Vocabulary


@dataclass(frozen=True)
class Timings:
    """Moments on the clock of `time.monotonic`. They are the engine's own, so a slow reader does not skew them."""

    queued: float
    started: float | None  # when it first joined a batch
    tokens: Sequence[float]  # one for each delta so far


class Generation:
    """Iterate with `for` or `async for` to get the deltas, or call `result`. Leaving a loop early cancels it."""

    def __init__(
        self, sequence: engine.Sequence, reader: ReplyReader, vocabulary: Vocabulary, on_end: Callable[[], None]
    ) -> None:
        self._sequence = sequence
        self._reader = reader
        self._vocabulary = vocabulary
        self._on_end = on_end
        self._deltas: list[Delta] = []
        self._token_times: list[float] = []
        self._choices: list[Choice] = []  # of the answer's tokens, if their confidence is asked for
        self._ended: Future[Exception | None] = Future()  # with the error, if there was one
        self._ended.set_running_or_notify_cancel()  # so that no reader's cancelling can cancel it for the others
        self._wakers: list[Callable[[], object]] = []
        sequence.on_token = self._on_token
        sequence.wake_reader = self._wake
        sequence.on_finish = self._on_finish

    @property
    def prompt_tokens(self) -> int:
        return self._sequence.prompt_length

    @property
    def cached_tokens(self) -> int:
        """Of the prompt, those that came from the prefix cache. It is known by the first delta."""
        return self._sequence.reused

    @property
    def timings(self) -> Timings:
        return Timings(queued=self._sequence.arrived_at, started=self._sequence.admitted_at, tokens=self._token_times)

    def cancel(self) -> None:
        """Free the request's place at the engine's next step. Iteration then ends, and `result` raises."""
        self._sequence.cancelled = True

    def result(self) -> Reply:
        """Wait for the whole reply."""
        try:
            self._ended.result()  # and not for each token, which would wake a batch's worth of threads at every step
        finally:
            self.cancel()  # stops the request after Ctrl-C, and does nothing to one that has ended
        deltas = list(self)
        if not deltas or not deltas[-1].finish_reason:
            raise EngineError("the request was cancelled")
        return Reply(
            text="".join(delta.text for delta in deltas),
            finish_reason=deltas[-1].finish_reason,
            token_ids=[delta.token_id for delta in deltas],
            prompt_token_ids=self._sequence.prompt.token_ids,
            cached_tokens=self.cached_tokens,
            tool_calls=_whole_calls(deltas),
            logprobs=[delta.logprob for delta in deltas if delta.logprob] or None,
            reasoning="".join(delta.reasoning for delta in deltas),
            reasoning_tokens=sum(delta.thinking for delta in deltas),
            confidence=deltas[-1].confidence,
            echo=deltas[0].echo,
            stop_string=deltas[-1].stop_string,
        )

    async def result_async(self) -> Reply:
        """Like `result`, for an event loop. Cancelling it cancels the request."""
        try:
            await asyncio.wrap_future(self._ended)
        finally:
            self.cancel()
        return self.result()

    def __iter__(self) -> Iterator[Delta]:
        changed = threading.Event()
        with contextlib.closing(self._read(changed.set)) as batches:
            for deltas in batches:
                yield from deltas
                changed.wait()
                changed.clear()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        with contextlib.closing(self._read(lambda: loop.call_soon_threadsafe(changed.set))) as batches:
            for deltas in batches:
                for delta in deltas:
                    yield delta
                await changed.wait()
                changed.clear()

    def _read(self, wake: Callable[[], object]) -> Generator[list[Delta], None, None]:
        """What has come since the last batch. After each batch, a reader waits until `wake` is called."""
        self._wakers.append(wake)
        read, ended = 0, False
        try:
            while not ended:
                if ended := self._ended.done():
                    wake()  # as the engine never will again
                yield (deltas := self._deltas[read:])
                read += len(deltas)
        finally:
            self.cancel()
        if error := self._ended.result():
            raise error

    # The rest runs in the engine's thread. Reading the text there ends a request on its stop string at once,
    # however slow its reader is.

    def _on_token(self, token: engine.Token) -> bool:
        piece = self._reader.push(token.id, last=token.finish_reason is not None)
        reason: FinishReason | None = "stop" if piece.stopped else token.finish_reason
        if reason == "stop" and self._reader.called_tools:
            reason = "tool_calls"
        if piece.thinking:
            self._choices.clear()  # of the first tokens of a typed <think>
        elif token.allowed:
            self._choices.append(self._choice(token.allowed))
        delta = Delta(
            text=piece.text,
            token_id=token.id,
            tool_calls=piece.tool_calls,
            logprob=None if token.logprob is None else _logprob(token, self._vocabulary),
            finish_reason=reason,
            reasoning=piece.reasoning,
            thinking=piece.thinking,
            stop_string=self._reader.stop_string,
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            confidence=field_confidence(self._choices) if reason == "stop" and self._choices else None,
            echo=self._echo() if self._sequence.sampling.echo and not self._deltas else (),
        )
        self._token_times.append(time.monotonic())
        self._deltas.append(delta)
        return piece.stopped

    def _on_finish(self, error: Exception | None) -> None:
        self._on_end()
        self._ended.set_result(error)
        self._wake()

    def _echo(self) -> "_Echo":
        return _Echo(self._sequence.prompt.token_ids, self._sequence.shared.scores, self._vocabulary)

    def _choice(self, token: engine.Token) -> Choice:
        def spelling(token_id: int) -> bytes:
            return b"" if token_id in self._vocabulary.stop_ids else self._vocabulary.bytes_of(token_id)

        likeliest = [(spelling(token_id), math.exp(logprob)) for token_id, logprob in token.top]
        if spelling(token.id).startswith(b" ") and spelling(token.id) != b" ":  # then a lone space means a digit
            likeliest = [(b" 0" if other == b" " else other, chance) for other, chance in likeliest]
        return Choice(spelling(token.id), math.exp(token.logprob or 0), likeliest)

    def _wake(self) -> None:
        for wake in self._wakers:
            with contextlib.suppress(RuntimeError):  # its event loop has closed
                wake()


@dataclass
class _Echo(Sequence[Logprob]):
    """A prompt's tokens, spelt out only when they are read: that can take seconds, which the engine's thread lacks."""

    token_ids: list[int]
    scores: list[engine.Token]  # of the last ones
    vocabulary: Vocabulary

    def __len__(self) -> int:
        return len(self.token_ids)

    def __getitem__(self, index: Any) -> Any:
        return self._spelt[index]

    @cached_property
    def _spelt(self) -> list[Logprob]:
        unscored = map(engine.Token, self.token_ids[: len(self) - len(self.scores)])
        return [_logprob(token, self.vocabulary) for token in (*unscored, *self.scores)]


def _logprob(token: engine.Token, vocabulary: Vocabulary) -> Logprob:
    top = tuple(Logprob(vocabulary.bytes_of(token_id), value) for token_id, value in token.top)
    logprob = math.nan if token.logprob is None else token.logprob
    return Logprob(vocabulary.bytes_of(token.id), logprob, top, token.id in vocabulary.control_ids)


def _whole_calls(deltas: Iterable[Delta]) -> list[ToolCall]:
    calls: dict[int, dict[str, str]] = {}
    for delta in deltas:
        for piece in delta.tool_calls:
            call = calls.setdefault(piece.index, {"id": piece.id, "name": piece.name, "arguments": ""})
            call["arguments"] += piece.arguments
    return [ToolCall.model_construct(None, **call) for call in calls.values()]  # validating would fill in empty ones
