"""From a question to its answer on an LLM: the same code in this process and in a Ray worker."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from mistral_serve.batch.local_files import LocalFiles
from mistral_serve.batch.prompts import Question
from mistral_serve.errors import EngineError, FieldPath, InvalidRequest, MistralServeError, errors_renamed
from mistral_serve.protocols.chat import Chat, completion
from mistral_serve.protocols.flags import FLAGS
from mistral_serve.runtime.many import for_each, in_order
from mistral_serve.runtime.places import Places
from mistral_serve.schemas import ChatRequest, Reply
from mistral_serve.schemas.json_text import parse_json
from mistral_serve.settings import Settings

if TYPE_CHECKING:
    from mistral_serve.generation import Generation
    from mistral_serve.llm import LLM

LOADERS = 16  # rows whose images are being read or fetched at once: enough to hide the wait, and polite to one host


class Answer(NamedTuple):
    text: str | None = None
    finish_reason: str | None = None
    error: str | None = None
    code: str | None = None  # OpenAI's, for the error
    tokens: int = 0
    prompt_tokens: int = 0
    reasoning: str | None = None
    confidence: dict[FieldPath, float] | None = None
    completion: Any = None  # the whole response, to a request in OpenAI's format


class Task(NamedTuple):
    row: int
    question: Question


OnAnswer = Callable[[int, Answer], None]  # gets each row's number and answer, in the order in which they finish
AnswerAll = Callable[[Iterable[Task], OnAnswer], None]


@dataclass(frozen=True)
class Work:
    """What all of a job's rows share."""

    settings: Settings
    options: dict[str, Any]  # fields of ChatRequest
    folder: Path  # absolute; the paths of images are relative to it


class Answerer:
    """Safe to use from several threads, as a Ray worker does."""

    def __init__(self, llm: "LLM", work: Work) -> None:
        self._llm = llm
        self._work = work
        self._files = LocalFiles(work.folder, work.settings)
        self._loaders = Places(LOADERS)

    def answer_all(self, tasks: Iterable[Task], on_answer: OnAnswer) -> None:
        """Both `tasks` and `on_answer` are used in this thread only. An interrupt cancels the rows under way."""

        async def answer(task: Task) -> None:
            on_answer(task.row, await self._answer(task.question))

        asyncio.run(for_each(answer, tasks, self._llm.window))

    async def _answer(self, question: Question) -> Answer:
        try:
            replies = await self._replies(question)
        except InvalidRequest as error:
            return Answer(error=f"{_blame(error, question)}: {error.cause}", code=error.code)
        except Exception as error:  # whatever one row meets, the others go on
            if not self._llm.stats().alive:
                raise EngineError(f"the engine has stopped ({error})") from error
            cause = str(error) if isinstance(error, MistralServeError) else repr(error)
            return Answer(error=cause, code="engine_error")

        reply = replies[0]
        return Answer(
            reply.text,
            reply.finish_reason,
            error=None if self._work.options.get("json_schema") is None else _json_problem(reply),
            tokens=sum(len(reply.token_ids) for reply in replies),
            prompt_tokens=len(reply.prompt_token_ids),
            reasoning=reply.reasoning or None,
            confidence=reply.confidence,
            completion=None if question.body is None else completion(self._llm.model_name, replies),
        )

    async def _replies(self, question: Question) -> list[Reply]:
        await self._loaders.take()
        try:
            generations = await self._submit(question)
        finally:
            self._loaders.give_back()
        return await in_order(lambda generation: generation.result_async(), generations, len(generations))

    async def _submit(self, question: Question) -> list["Generation"]:
        messages = await asyncio.to_thread(self._files.for_model, question.messages)
        if question.body is None:
            return [await self._llm.submit_async(ChatRequest.parse({"messages": messages, **self._work.options}))]
        request = Chat({"messages": messages, **question.body}, self._work.settings)
        with errors_renamed(request.rename_error):
            return await self._llm.submit_choices(request.chat, request.choices)


def _json_problem(reply: Reply) -> str | None:
    if reply.finish_reason == "length":
        return f"the JSON was cut off after {len(reply.token_ids):,} tokens; raise --max-tokens"
    try:
        parse_json(reply.text, "generated_text")  # a grammar allows nesting and digits past what a parser takes
    except InvalidRequest as error:
        return str(error)
    return None


def _blame(error: InvalidRequest, question: Question) -> str:
    """Name what the user wrote, where the error names a field of the request that was made from it."""
    match error.path:
        case ("messages", int(index), "content", int(position)):
            part = question.messages[index].content[position]
            if part.type == "image":
                return "image" if part.url.startswith("data:") else f"image {part.url.removeprefix('./'):.200}"
    if question.body is not None:
        return error.field
    name = error.path[0]
    return question.column if name == "messages" else FLAGS.get(name, error.field)
