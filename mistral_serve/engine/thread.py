"""The one thread that owns the engine: it takes in requests, steps while there is work, and shuts down."""

import atexit
import gc
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from mistral_serve.engine.sequence import Sequence
from mistral_serve.engine.step import Engine
from mistral_serve.errors import EngineError, InvalidRequest
from mistral_serve.runtime import hardware
from mistral_serve.schemas.paging import BLOCK_SIZE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stats:
    alive: bool
    running: int
    waiting: int
    blocks_used: int
    blocks_total: int
    preemptions: int
    cuda_graphs: int
    kernels: dict[str, str]  # by job, such as "attention", what does it, such as "triton" or "torch"


class EngineThread:
    """Its methods may be called from any thread."""

    def __init__(self, engine: Engine, warm_up: Callable[[Engine], None]) -> None:
        """`warm_up` runs first in the new thread, because CUDA's libraries keep state for each thread."""
        decoder = engine.runner.decoder
        self.vocabulary_size = decoder.config.vocabulary_size
        self.context_length = min(decoder.config.max_positions, engine.scheduler.pool.size * BLOCK_SIZE)
        self.engine: Engine | None = engine  # None once it is closed, which frees the model
        self._scheduler, self._device, self._kernel_names = engine.scheduler, decoder.device, decoder.kernels.names
        self._graph_count = 0

        self._lock = threading.Lock()  # over the next two
        self._inbox: list[Sequence] = []
        self._stopped: str | None = None  # why, once it has
        self._woken = threading.Event()
        if engine.pictures:
            engine.pictures.on_decoded = self._woken.set

        ready: Future[None] = Future()
        self._thread = threading.Thread(target=self._serve, args=(engine, warm_up, ready), name="engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # a thread that is inside torch when Python exits aborts the process
        try:
            ready.result()
        except BaseException:
            self.close()
            raise

    def add(self, *sequences: Sequence) -> None:
        """Queue sequences, which all reach the same step."""
        if any(sequence.prompt_length + sequence.max_tokens > self.context_length for sequence in sequences):
            raise InvalidRequest("max_tokens", f"the request needs more than {self.context_length:,} tokens of context")
        with self._lock:
            if self._stopped:
                raise EngineError(self._stopped)
            self._inbox += sequences
        self._woken.set()

    def close(self) -> None:
        self._stop("the engine has been closed")
        self._thread.join()
        atexit.unregister(self.close)
        self.engine = None
        gc.collect()
        hardware.release_memory(self._device)

    def stats(self) -> Stats:
        scheduler = self._scheduler
        return Stats(
            alive=not self._stopped,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._inbox),
            blocks_used=scheduler.pool.size - scheduler.pool.free,
            blocks_total=scheduler.pool.size,
            preemptions=scheduler.preemptions,
            cuda_graphs=self._graph_count,
            kernels=dict(self._kernel_names),
        )

    def _serve(self, engine: Engine, warm_up: Callable[[Engine], None], ready: "Future[None]") -> None:
        try:
            warm_up(engine)
            self._graph_count = len(engine.runner.graphs)
            ready.set_result(None)
            self._step_until_stopped(engine)
        except BaseException as error:
            self._stop(f"the engine has stopped after a fault ({type(error).__name__}); restart it")
            if ready.done():
                log.exception("The engine has stopped")
            else:
                ready.set_exception(error)
        self._empty_inbox()
        for sequence in [*self._scheduler.running, *self._scheduler.waiting]:
            sequence.undelivered.clear()  # a reader may be what has failed
            engine.finish(sequence, EngineError(self._stopped))
        if engine.pictures:
            engine.pictures.close()

    def _step_until_stopped(self, engine: Engine) -> None:
        while True:
            if self._woken.is_set():
                self._woken.clear()  # before looking, so that no later change is missed
                if self._stopped:
                    return
                self._empty_inbox()
            if not engine.step():
                self._woken.wait()

    def _empty_inbox(self) -> None:
        with self._lock:
            self._scheduler.waiting += self._inbox
            self._inbox = []

    def _stop(self, reason: str) -> None:
        with self._lock:
            self._stopped = self._stopped or reason
        self._woken.set()
