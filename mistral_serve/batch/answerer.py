"""What a job is given to answer its requests: an engine in this process, a Ray cluster, or an endpoint."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from mistral_serve.documents.local_files import read_if_local
from mistral_serve.errors import InvalidRequest, MistralServeError
from mistral_serve.schemas import ChatRequest, Part, Reply
from mistral_serve.settings import Settings

Version = dict[str, str]  # of a file behind a URL: its digest, and the headers by which its host tells of a change


class Task(NamedTuple):
    """It names its local files by their paths, so that any number of tasks can wait, or travel to another node."""

    row: int
    request: ChatRequest
    choices: int
    folder: Path  # absolute; the paths are relative to it
    digests: dict[str, bytes]  # of the local files, by path

    def with_files(self, settings: Settings) -> ChatRequest:
        """The request to answer, with the bytes of each local file."""

        def read(part: Part) -> Part:
            if part.url not in self.digests:
                return part
            read_file = _read_for_pages if part.page else _read_unchanged
            return Part.file(read_file(part.url, self.digests[part.url], self.folder, settings), part.name, part.page)

        messages = [each.model_copy(update={"content": [*map(read, each.content)]}) for each in self.request.messages]
        return self.request.model_copy(update={"messages": messages})


def _read_unchanged(path: str, digest: bytes, folder: Path, settings: Settings) -> bytes:
    """An answer to other bytes would be saved under this row's key, and pass for its answer from then on."""
    data = read_if_local(path, settings, folder, pipes=False)
    if isinstance(data, str) or hashlib.sha256(data).digest() != digest:
        raise InvalidRequest("image", f"{path.removeprefix('./')} changed during the run; run the same command again")
    return data


_read_for_pages = lru_cache(2)(_read_unchanged)  # a file's pages come one after another


class Replies(NamedTuple):
    model_name: str
    choices: list[Reply]
    links: dict[str, Version] | None = None  # of the files that were downloaded, by a digest of each URL


Outcome = Replies | MistralServeError  # an error here fails its own row. One that is raised ends the job
Done = Callable[[int, Outcome], None]  # gets each row's number and outcome, in the order in which they finish
AnswerAll = Callable[[Iterable[Task], Done], None]  # uses both in the caller's thread only


class Answerer(Protocol):
    def fingerprint(self) -> list[Any]:
        """As JSON, all that sets its answers apart from another model's. It is found without starting."""

    def start(self) -> AbstractContextManager[AnswerAll]:
        """Load the model, or whatever else takes time. A job with no row to do never starts its answerer."""
