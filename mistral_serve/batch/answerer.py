"""What a job is given to answer its requests: an engine in this process, a Ray cluster, or anything else."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from mistral_serve.documents.local_files import read_if_local
from mistral_serve.errors import MistralServeError
from mistral_serve.schemas import ChatRequest, Part, Reply
from mistral_serve.settings import Settings


class Task(NamedTuple):
    """It names its local files by their paths, so that any number of tasks can wait, or travel to another node."""

    row: int
    request: ChatRequest
    choices: int
    folder: Path  # absolute; the paths are relative to it

    def with_files(self, settings: Settings) -> ChatRequest:
        """The request to answer, with the bytes of each local file."""

        def read(part: Part) -> Part:
            if part.type != "file":
                return part
            return Part.file(read_if_local(part.source, settings, self.folder), part.name, part.page)

        messages = [each.model_copy(update={"content": [*map(read, each.content)]}) for each in self.request.messages]
        return self.request.model_copy(update={"messages": messages})


class Replies(NamedTuple):
    model_name: str
    choices: list[Reply]


Outcome = Replies | MistralServeError  # an error here fails its own row. One that is raised ends the job
Done = Callable[[int, Outcome], None]  # gets each row's number and outcome, in the order in which they finish
AnswerAll = Callable[[Iterable[Task], Done], None]  # uses both in the caller's thread only


class Answerer(Protocol):
    def fingerprint(self) -> list[Any]:
        """As JSON, all that sets its answers apart from another model's. It is found without starting."""

    def start(self) -> AbstractContextManager[AnswerAll]:
        """Load the model, or whatever else takes time. A job with no row to do never starts its answerer."""
