"""The engine's step: plan, run, update. It needs no thread, and nothing calls back into it."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mistral_serve.engine.logprobs import score_prompt
from mistral_serve.engine.pictures import Pictures, PictureWork
from mistral_serve.engine.sampling import NotFinite, sample
from mistral_serve.engine.scheduler import Chunk, Plan, Scheduler
from mistral_serve.engine.sequence import Sequence, Token
from mistral_serve.errors import EngineError, InvalidRequest
from mistral_serve.model.batch import Span
from mistral_serve.model.runner import Runner
from mistral_serve.runtime import hardware

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    picture: PictureWork | None
    tokens: list[Iterator[Token] | Exception]  # for each of the plan's chunks; see `Scheduler.update` for why lazy


@dataclass
class Engine:
    scheduler: Scheduler
    runner: Runner
    pictures: Pictures | None  # if the model can see
    _wakers: list[Callable[[], None]] = field(default_factory=list)  # of the readers who have tokens to read

    @torch.no_grad()
    def step(self) -> bool:
        """False if nothing could be done, until a request arrives or a picture has been decoded."""
        self._drop_cancelled()
        plan = self.scheduler.plan()
        outcome = self._run(plan)
        self._update(plan, outcome)
        return bool(outcome.picture or outcome.tokens)

    def finish(self, sequence: Sequence, error: Exception | None = None) -> None:
        if isinstance(error, NotFinite):  # a NaN that stayed in the cache would spoil the block's next holder
            self.runner.clear(self.scheduler.pool.withdraw(sequence.blocks))
        self.scheduler.remove(sequence)
        sequence.finish(error)

    def _drop_cancelled(self) -> None:
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            if sequence.cancelled:
                self.finish(sequence)

    def _run(self, plan: Plan) -> Outcome:
        # A woken reader takes the GIL. So where a step is launched in a moment, readers wait until it is under way.
        if not (self.runner.queues_work and plan.has_only_answers):
            self._wake_readers()
        images = [sequence.next_picture for sequence in plan.picturing if sequence.next_picture]
        picture = self.pictures.work_on(images) if self.pictures else None
        return Outcome(picture, self._run_chunks(plan.chunks) if plan.chunks else [])

    def _run_chunks(self, chunks: list[Chunk]) -> list[Iterator[Token] | Exception]:
        """Run one forward pass. If it fails, halve it until only the requests that fail by themselves are left."""
        try:
            return list(self._forward_and_sample(chunks))
        except Exception as error:
            if len(chunks) == 1:
                return [self._explain(error)]
        # Outside the handler, whose traceback would keep the failed pass's tensors alive.
        half = len(chunks) // 2
        return self._run_chunks(chunks[:half]) + self._run_chunks(chunks[half:])

    def _forward_and_sample(self, chunks: list[Chunk]) -> list[Iterator[Token]]:
        logits = self.runner.forward([_span_of(chunk) for chunk in chunks])
        self._wake_readers()
        to_draw_from: dict[Sequence, Tensor] = {}
        for chunk, rows in zip(chunks, logits.split([chunk.outputs for chunk in chunks]), strict=True):
            if chunk.sequence.scoring:
                score_prompt(rows, chunk.sequence, chunk.start)
            if chunk.draws:
                to_draw_from[chunk.sequence] = rows[-chunk.draws :]
        draws = _draw_together(to_draw_from) if to_draw_from else {}
        return [draws.get(chunk.sequence, iter([])) for chunk in chunks]

    def _update(self, plan: Plan, outcome: Outcome) -> None:
        for chunk, tokens in zip(plan.chunks, outcome.tokens, strict=True):
            if isinstance(tokens, Exception):
                self.finish(chunk.sequence, tokens)
                continue
            try:
                ended = self.scheduler.update(chunk, tokens)
            except Exception as error:  # from the request's own grammar or reader
                self.finish(chunk.sequence, self._explain(error))
            else:
                if ended:
                    self.finish(chunk.sequence)
                elif chunk.sequence.generated:
                    self._wakers.append(chunk.sequence.wake_reader)
        if outcome.picture:
            for sequence in plan.picturing:
                self._hand_over(outcome.picture, sequence)

    def _wake_readers(self) -> None:
        for wake in self._wakers:
            wake()
        self._wakers.clear()

    def _hand_over(self, work: PictureWork, sequence: Sequence) -> None:
        image = sequence.next_picture
        if not image or image.digest != work.digest or sequence not in self.scheduler.running:
            return
        if work.error:
            self.finish(sequence, self._explain(work.error))
        elif work.embeddings is not None:
            sequence.encoded[image] = work.embeddings

    def _explain(self, error: Exception) -> Exception:
        """What the caller is told. It is a new exception, since a traceback holds tensors."""
        hardware.synchronize(self.runner.decoder.device)  # if the device itself is broken, this ends the engine
        if isinstance(error, InvalidRequest):
            return InvalidRequest(*error.args)
        log.error("A request failed in the engine", exc_info=error)
        if isinstance(error, NotFinite):
            return NotFinite(*error.args)
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            return EngineError("memory ran out on this request; send less, or lower kv_cache_tokens or tokens_per_step")
        return EngineError(f"this request failed in the engine ({type(error).__name__}); the log has the details")


def _span_of(chunk: Chunk) -> Span:
    sequence, end = chunk.sequence, chunk.start + chunk.length
    images = []
    for image in sequence.images_within(chunk.start, end):
        embeddings = sequence.encoded[image]
        if len(embeddings) != len(image.positions):
            raise ValueError(f"a picture gave {len(embeddings)} embeddings for {len(image.positions)} tokens")
        within = slice(bisect_left(image.positions, chunk.start), bisect_left(image.positions, end))
        if image.positions[within]:  # a chunk can lie wholly between two of a picture's rows
            images.append((image.positions[within], embeddings[within]))
    return Span(chunk.token_ids, chunk.start, sequence.blocks, chunk.outputs, images, not sequence.decoding)


def _draw_together(logits: dict[Sequence, Tensor]) -> dict[Sequence, Iterator[Token]]:
    firsts = sample(torch.stack([rows[0] for rows in logits.values()]), list(logits))
    return {
        sequence: _draws(first, rows[1:], sequence)
        for first, (sequence, rows) in zip(firsts, logits.items(), strict=True)
    }


def _draws(first: Token, after_guesses: Tensor, sequence: Sequence) -> Iterator[Token]:
    yield first
    for logits in after_guesses.split(1):
        yield sample(logits, [sequence])[0]
