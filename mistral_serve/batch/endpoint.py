"""Answers from a server or a deployment. INPUT, its files, the journal and OUTPUT all stay on this machine."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from mistral_serve.batch.answerer import AnswerAll, Done, Outcome, Replies, Task
from mistral_serve.batch.arguments import Job, shared_request
from mistral_serve.batch.links import load
from mistral_serve.endpoint import Address, Endpoint, Unavailable, connect
from mistral_serve.endpoint.base import model_changed
from mistral_serve.errors import EngineError, MistralServeError, SetupError, errors_renamed
from mistral_serve.protocols.flags import FLAGS
from mistral_serve.runtime.many import for_each
from mistral_serve.runtime.places import Places
from mistral_serve.settings import MiB, Settings

log = logging.getLogger(__name__)

LOADERS = 8  # rows whose files are being read, fetched or drawn at once
ROOM = 512 * MiB  # for the bodies in flight, which are kept in case they must be sent again


@dataclass
class Remote:
    address: Address
    job: Job
    settings: Settings
    at_once: int | None = None  # left out, the endpoint's own choice
    _fingerprint: list[Any] = field(default_factory=list, init=False)

    def fingerprint(self) -> list[Any]:
        """The endpoint is asked even if no row is left to do, since its URL may lead to another model by now."""

        async def ask() -> None:
            async with self._connected() as endpoint:
                with errors_renamed(lambda error: error.at(FLAGS.get(error.path[0], error.field))):
                    endpoint.require(shared_request(self.job, self.settings))
                log.info("The endpoint serves %s.", self.address.quote(endpoint.name))
                self._fingerprint = endpoint.fingerprint

        asyncio.run(ask())
        return self._fingerprint

    def start(self) -> AbstractContextManager[AnswerAll]:
        return nullcontext(lambda tasks, done: asyncio.run(self._answer_all(tasks, done)))

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Endpoint]:
        endpoint = await connect(self.address, self.settings)
        try:
            yield endpoint
        finally:
            await endpoint.close()

    async def _answer_all(self, tasks: Iterable[Task], done: Done) -> None:
        loaders, room = asyncio.Semaphore(LOADERS), Places(ROOM)

        async def replies(task: Task) -> Replies:
            async with loaders:
                request, links = await load(task, self.settings)
                call = await endpoint.prepare(request, task.choices)
                del request
                await room.take(size := min(len(call.content), ROOM))
            try:
                return Replies(endpoint.name, await endpoint.answer(call), links)
            finally:
                room.give_back(size)

        async def outcome(task: Task) -> Outcome:
            try:
                return await replies(task)
            except (SetupError, Unavailable):
                raise
            except Exception as error:  # whatever one row meets, the others go on
                return error if isinstance(error, MistralServeError) else EngineError(self.address.quote(repr(error)))

        async def answer(task: Task) -> None:
            done(task.row, await outcome(task))

        async with self._connected() as endpoint:
            if endpoint.fingerprint != self._fingerprint:
                raise model_changed()
            await for_each(answer, tasks, self.at_once or endpoint.at_once)
