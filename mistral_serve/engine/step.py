"""The engine's step: plan, run, update. It needs no thread, and nothing calls back into it."""

import logging
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from mistral_serve.engine.logprobs import score_prompt
from mistral_serve.engine.pictures import Pictures, PictureWork
from mistral_serve.engine.sampling import Draw, NotFinite, Sample
from mistral_serve.engine.scheduler import Chunk, Plan, Scheduler
from mistral_serve.engine.sequence import Sequence, Token
from mistral_serve.errors import EngineError, InvalidRequest
from mistral_serve.model.batch import Span
from mistral_serve.model.runner import Runner
from mistral_serve.runtime import hardware

log = logging.getLogger(__name__)


Result = list[Token] | Exception  # of a chunk: the token of each of its draws


class Outcome(NamedTuple):
    picture: PictureWork | None
    results: list[Result]  # for each of the plan's chunks


@dataclass
class Engine:
    scheduler: Scheduler
    runner: Runner
    pictures: Pictures | None  # if the model can see
    _to_deliver: list[Sequence] = field(default_factory=list)

    def step(self) -> bool:
        """False if nothing could be done, until a request arrives or a picture has been decoded."""
        self._drop_cancelled()
        plan = self.scheduler.plan(self.runner.can_run_ahead)
        outcome = self._run(plan)
        self._update(plan, outcome)
        return bool(outcome.picture or outcome.results)

    def finish(self, sequence: Sequence, error: Exception | None = None) -> None:
        """Its reader first gets what was drawn. If the reply ends within that, the error came too late to matter."""
        if isinstance(error, NotFinite):  # or the next request with its prefix would get its NaN
            self.scheduler.pool.withdraw(sequence.blocks)
        ended, fault = self._pass_on(sequence)
        self.scheduler.remove(sequence)
        sequence.finish(fault if ended else error)

    def _drop_cancelled(self) -> None:
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            if sequence.cancelled:
                self.finish(sequence)

    def _run(self, plan: Plan) -> Outcome:
        picture = None
        if self.pictures:
            picture = self.pictures.work_on([image for s in plan.picturing if (image := s.next_picture)])
        return Outcome(picture, self._run_chunks(plan.chunks, plan.repeats) if plan.chunks else [])

    def _run_chunks(self, chunks: list[Chunk], repeats: bool = False) -> list[Result]:
        """Run one forward pass. If it fails, halve it until only the requests that fail by themselves are left."""
        try:
            return list(self._forward_and_sample(chunks, repeats))
        except Exception as error:
            if len(chunks) == 1 and not chunks[0].guesses:
                return [[] if chunks[0].sequence.finished else self._explain(error)]
        # Outside the handler, whose traceback would keep the failed pass's tensors alive.
        if len(chunks) == 1:  # the fault may lie where only a wrong guess leads
            return self._run_chunks([chunks[0]._replace(guesses=[])])
        half = len(chunks) // 2
        return self._run_chunks(chunks[:half]) + self._run_chunks(chunks[half:])

    def _forward_and_sample(self, chunks: list[Chunk], repeats: bool) -> list[list[Token]]:
        spans = [_span_of(chunk) for chunk in chunks]
        sample = _sample(self.runner.forward(spans), chunks)
        if sample and repeats:
            self.runner.run_ahead(spans, sample.chosen)
        rows = list(pairwise(accumulate((chunk.draws for chunk in chunks), initial=0)))
        self._deliver()  # the last step's tokens, while the device is at this one
        tokens = sample.read() if sample else []
        return [tokens[start:end] for start, end in rows]

    def _update(self, plan: Plan, outcome: Outcome) -> None:
        for chunk, result in zip(plan.chunks, outcome.results, strict=True):
            if not chunk.sequence.finished:  # as it is if the last step's tokens held a stop string
                self._take(chunk, result)
        if outcome.picture:
            for sequence in plan.picturing:
                self._hand_over(outcome.picture, sequence)
        if not (self.runner.queues_work and plan.chunks):  # or else the next step's launch comes first
            self._deliver()

    def _take(self, chunk: Chunk, result: Result) -> None:
        if isinstance(result, Exception):
            self.finish(chunk.sequence, result)
            return
        try:
            ended = self.scheduler.update(chunk, result)
        except Exception as error:  # from the request's own grammar
            self.finish(chunk.sequence, self._explain(error))
        else:
            if ended:
                self.finish(chunk.sequence)
            else:
                self._to_deliver.append(chunk.sequence)

    def _deliver(self) -> None:
        """Turn tokens into text. Readers are woken last, since each takes the GIL."""
        sequences, self._to_deliver = [sequence for sequence in self._to_deliver if sequence.undelivered], []
        for sequence in sequences:
            ended, fault = self._pass_on(sequence)
            if ended:
                self.finish(sequence, fault)
        for sequence in sequences:
            if not sequence.finished:
                sequence.wake_reader()

    def _pass_on(self, sequence: Sequence) -> tuple[bool, Exception | None]:
        """Whether the reply ends with its new tokens, and the fault of its own reader, if that is why."""
        try:
            return sequence.deliver(), None
        except Exception as fault:
            return True, self._explain(fault)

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
    sequence = chunk.sequence
    if sequence.decoding:
        return Span(chunk.token_ids, chunk.start, sequence.blocks, 1 + len(chunk.guesses))
    end, images = chunk.start + chunk.length, []
    for image in sequence.images_within(chunk.start, end):
        embeddings = sequence.encoded[image]
        if len(embeddings) != len(image.positions):
            raise ValueError(f"a picture gave {len(embeddings)} embeddings for {len(image.positions)} tokens")
        within = slice(bisect_left(image.positions, chunk.start), bisect_left(image.positions, end))
        if image.positions[within]:  # a chunk can lie wholly between two of a picture's rows
            images.append((image.positions[within], embeddings[within]))
    return Span(chunk.token_ids, chunk.start, sequence.blocks, chunk.outputs, images, is_prompt=True)


def _sample(logits: Tensor, chunks: list[Chunk]) -> Sample | None:
    if any(chunk.sequence.scoring for chunk in chunks):
        logits = _after_scoring(logits, chunks)
    draws = [Draw(chunk.sequence, chunk.guesses[:taken]) for chunk in chunks for taken in range(chunk.draws)]
    return Sample(logits, draws) if draws else None


def _after_scoring(logits: Tensor, chunks: list[Chunk]) -> Tensor:
    """Score the prompts that ask for it, and return the rows that tokens are drawn from."""
    to_draw_from = []
    for chunk, rows in zip(chunks, logits.split([chunk.outputs for chunk in chunks]), strict=True):
        if chunk.sequence.scoring:
            score_prompt(rows, chunk.sequence, chunk.start)
        to_draw_from.append(rows[len(rows) - chunk.draws :])
    return torch.cat(to_draw_from)
