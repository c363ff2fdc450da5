"""The file beside OUTPUT that lets a job carry on after a kill. docs/batch.md gives its format."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal, TypeVar

from filelock import lock_descriptor
from pydantic import BaseModel, ValidationError

from mistral_serve.batch.answers import Answer
from mistral_serve.checkpoint.files import sha256_of
from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas import ChatRequest

FORMAT_VERSION = 1
_HEADER = json.dumps({"format": "mistral-serve batch journal", "version": FORMAT_VERSION}).encode() + b"\n"


class Entry(Answer):
    """A row that was answered. Failures are not recorded, which is why a rerun tries them again."""

    row: int
    key: str  # a digest of all that decides the answer, apart from max_tokens
    max_tokens: int | None
    # A line may lack an answer's other fields, and a release that does not know one passes over it.
    generated_text: str
    finish_reason: str
    tokens: int

    def holds_for(self, request: ChatRequest) -> bool:
        """An answer that ended by itself stands under any limit that it fits, so raising the limit redoes little."""
        if request.confidence and self.confidence is None:
            return False
        if self.finish_reason == "length":
            return request.max_tokens == self.max_tokens
        return request.max_tokens is None or self.tokens <= request.max_tokens


class _Header(BaseModel):
    format: Literal["mistral-serve batch journal"]
    version: int


class _Written(BaseModel):
    output_sha256: str


_Line = TypeVar("_Line", Entry, _Written)


def journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.journal")


def is_a_jobs_file(path: Path) -> bool:
    """Whether some job wrote it, as its OUTPUT or its journal."""
    journal = path if path.suffix == ".journal" else journal_of(path)
    if not os.path.isfile(journal) or not os.access(journal, os.R_OK):
        return False
    with journal.open("rb") as file:
        return file.read(len(_HEADER)).startswith(_HEADER.partition(b",")[0])


class Journal:
    """Lines are only ever added, each with one write, so a kill can tear the last line and no other."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.path = journal_of(output)
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context(self.path.open("a+b"))
            self._lock()
            stack.callback(self._remove_if_empty)
            self._check_header()
            self._require_own_output()
            self.close = stack.pop_all().close

    def entries(self) -> Iterator[Entry]:
        return self._read(Entry)

    def record(self, entry: Entry) -> None:
        self._append({"row": entry.row, "key": entry.key} | entry.model_dump(exclude_defaults=True))

    def write_output(self, write: Callable[[Path], None]) -> None:
        """Have `write` fill a file that then takes OUTPUT's place at once, so that none sees half an OUTPUT."""
        partial = self.output.with_name(f".{self.output.name}.mistral-serve-partial")
        try:
            write(partial)
            self._require_own_output()  # again, since hours have passed
            # Before the rename: whichever OUTPUT a kill leaves, the journal knows it.
            self._append({"output_sha256": sha256_of(partial)})
            os.fsync(self._file.fileno())
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(self.output)
        finally:
            partial.unlink(missing_ok=True)

    def _lock(self) -> None:
        """The kernel's lock, on the journal itself. It ends with the process, however that ends."""
        with contextlib.suppress(OSError):  # some network file systems have no locks
            if not lock_descriptor(self._file.fileno(), blocking=False):
                raise InvalidRequest("OUTPUT", f"another run is writing {self.output}")

    def _remove_if_empty(self) -> None:
        if not self._file.seek(0, os.SEEK_END):
            self.path.unlink(missing_ok=True)

    def _check_header(self) -> None:
        self._file.seek(0)
        line = self._file.readline(1000)
        if line != _HEADER and _HEADER.startswith(line):  # new, or torn in its first line
            self._file.truncate(0)
            return
        try:
            version = _Header.model_validate_json(line).version
        except ValidationError:
            cause = f"{self.path} is not a batch journal; move it, or choose another OUTPUT"
            raise InvalidRequest("OUTPUT", cause) from None
        if version > FORMAT_VERSION:
            raise InvalidRequest(
                "OUTPUT",
                f"{self.path} has format version {version}, and this mistral-serve reads up to version "
                f"{FORMAT_VERSION}; upgrade it, or choose another OUTPUT",
            )

    def _require_own_output(self) -> None:
        if not self.output.exists() or self.output.stat().st_size == 0:
            return
        written = {line.output_sha256 for line in self._read(_Written)}
        if sha256_of(self.output) not in written:
            cause = (
                "was edited or replaced since this job wrote it" if written else "exists, and this job did not write it"
            )
            raise InvalidRequest("OUTPUT", f"{self.output} {cause}; move or delete it, or choose another name")

    def _read(self, kind: type[_Line]) -> Iterator[_Line]:
        self._file.seek(0)
        for line in self._file:
            with contextlib.suppress(ValidationError):  # a line of another kind, or a torn one, whose row is redone
                yield kind.model_validate_json(line)

    def _append(self, record: dict[str, Any]) -> None:
        if size := self._file.seek(0, os.SEEK_END):
            start = b"" if os.pread(self._file.fileno(), 1, size - 1) == b"\n" else b"\n"  # end a torn line
        else:
            start = _HEADER
        self._file.write(start + json.dumps(record).encode() + b"\n")
        self._file.flush()
