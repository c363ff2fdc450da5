"""Answers from an engine in this process, which is also how each Ray worker gives them."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mistral_serve.batch.answerer import AnswerAll, Done, Outcome, Replies, Task, Version
from mistral_serve.batch.arguments import Job
from mistral_serve.batch.fingerprint import model_fingerprint
from mistral_serve.batch.job import run
from mistral_serve.batch.links import load
from mistral_serve.batch.summary import Summary
from mistral_serve.errors import EngineError, InvalidRequest, MistralServeError
from mistral_serve.runtime.many import for_each, in_order
from mistral_serve.runtime.places import Places
from mistral_serve.settings import Settings

if TYPE_CHECKING:  # `batch` is imported also where the engine is not installed
    from mistral_serve.generation import Generation
    from mistral_serve.llm import LLM

LOADERS = 16  # rows whose files are being read or fetched at once: enough to hide the wait, and polite to one host


@dataclass
class Engine:
    settings: Settings
    llm: "LLM | None" = None  # one that is loaded already

    def fingerprint(self) -> list[Any]:
        return model_fingerprint(self.settings)

    @contextmanager
    def start(self) -> Iterator[AnswerAll]:
        from mistral_serve.llm import LLM

        with nullcontext(self.llm) if self.llm else LLM(self.settings) as llm:
            yield answering(llm)


def run_on(job: Job, llm: "LLM") -> Summary:
    return run(job, llm.settings, Engine(llm.settings, llm))


def answering(llm: "LLM") -> AnswerAll:
    """Safe to call from several threads, as a Ray worker does. An interrupt cancels the rows under way."""
    loaders = Places(LOADERS)

    async def submit(task: Task) -> tuple[list["Generation"], dict[str, Version]]:
        request, links = await load(task, llm.settings)
        return await llm.submit_choices(request, task.choices), links

    async def outcome(task: Task) -> Outcome:
        try:
            await loaders.take()
            try:
                started, links = await submit(task)
            finally:
                loaders.give_back()
            replies = await in_order(lambda each: each.result_async(), started, task.choices)
            return Replies(llm.model_name, replies, links)
        except InvalidRequest as error:
            return error
        except Exception as error:  # whatever one row meets, the others go on
            if not llm.stats().alive:
                raise EngineError(f"the engine has stopped ({error})") from error
            return error if isinstance(error, MistralServeError) else EngineError(repr(error))

    def answer_all(tasks: Iterable[Task], done: Done) -> None:
        async def answer(task: Task) -> None:
            done(task.row, await outcome(task))

        asyncio.run(for_each(answer, tasks, llm.window))

    return answer_all
