"""Who answers `ask` and `chat`: an engine in this process, or an endpoint."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mistral_serve.errors import EngineError, SetupError
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import ChatRequest, Reply
from mistral_serve.settings import Settings

if TYPE_CHECKING:
    from mistral_serve.endpoint import Address

Show = Callable[[str, str], None]  # gets each new piece of the thinking, and of the answer
Respond = Callable[[ChatRequest, Show], tuple[Reply, Sequence[float]]]  # with the moments at which the pieces came


@contextmanager
def local(settings: Settings) -> Iterator[Respond]:
    from mistral_serve.llm import LLM

    def respond(request: ChatRequest, show: Show) -> tuple[Reply, Sequence[float]]:
        try:
            generation = llm.submit(request)
            try:
                for delta in generation:
                    show(delta.reasoning, delta.text)
            finally:
                generation.cancel()
            return generation.result(), generation.timings.tokens
        except EngineError as error:
            if llm.stats().alive:
                raise
            raise SetupError(str(error)) from error  # which ends a chat

    with LLM(settings) as llm:
        yield respond


@contextmanager
def remote(address: "Address", settings: Settings) -> Iterator[Respond]:
    from mistral_serve.endpoint import connect

    def respond(request: ChatRequest, show: Show) -> tuple[Reply, Sequence[float]]:
        moments = []

        def show_and_time(reasoning: str, text: str) -> None:
            moments.append(time.monotonic())
            show(reasoning, text)

        call = wait_for(endpoint.prepare(request, stream=True))
        return wait_for(endpoint.answer(call, show_and_time))[0], moments

    endpoint = wait_for(connect(address, settings))
    try:
        yield respond
    finally:
        wait_for(endpoint.close())
