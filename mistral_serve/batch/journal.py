"""The file beside OUTPUT that lets a job carry on after a kill. docs/batch.md gives its format."""

import contextlib
import json
import os
import re
import stat
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from filelock import lock_descriptor
from pydantic import BaseModel, ValidationError

from mistral_serve.batch.answers import Answer
from mistral_serve.checkpoint.files import sha256_of
from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas import ChatRequest

FORMAT_VERSION = 1
READING = 2  # goes up when the same bytes of a file give the model something else
_HEADER = json.dumps({"format": "mistral-serve batch journal", "version": FORMAT_VERSION}).encode() + b"\n"


class Entry(Answer):
    """A row that was answered. Failures are not recorded, which is why a rerun tries them again."""

    row: int
    key: str  # a digest of all that decides the answer, apart from max_tokens
    max_tokens: int | None
    reading: int = 1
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


class Source(NamedTuple):
    """The INPUT that an OUTPUT is made from."""

    path: str  # from OUTPUT's folder, so that the two may move together
    state: str  # a digest, which changes when it is edited


class _Written(BaseModel):
    output_sha256: str
    input: Source | None = None
    answers: int | None = None


_Line = TypeVar("_Line", bound=BaseModel)


def journal_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.journal")


def is_a_jobs_file(path: Path) -> bool:
    """Whether some job wrote it, as its OUTPUT, an earlier one or its journal."""
    output = path.with_name(re.sub(r"\.earlier-\d+(?=\.\w+$)|(?<=.)\.journal$", "", path.name))
    journal = journal_of(output)
    if not os.path.isfile(journal) or not os.access(journal, os.R_OK):
        return False
    with journal.open("rb") as file:
        return file.read(len(_HEADER)).startswith(_HEADER.partition(b",")[0])


def is_edited_since(output: Path) -> bool:
    """Whether it has a journal, and no run that this records wrote it as it now is."""
    if not is_a_jobs_file(output) or not os.path.isfile(journal := journal_of(output)):
        return False
    digest = sha256_of(output).encode()
    with journal.open("rb") as file:
        return not any(digest in line for line in file)


class Journal:
    """Lines are only ever added, each with one write, so a kill can tear the last line and no other."""

    def __init__(self, output: Path, editable: bool = False) -> None:
        """An `editable` OUTPUT is of a kind from which a rerun takes what a person has changed."""
        self.output = output
        self._editable = editable
        self.path = journal_of(output)
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context(self.path.open("a+b"))
            self._lock()
            stack.callback(self._remove_if_empty)
            self._check_header()
            self._require_own_output(self.output_digest())
            self._close_like_output()
            self.close = stack.pop_all().close

    def entries(self) -> Iterator[Entry]:
        return self.read(Entry, "key")

    def record(self, entry: Entry) -> None:
        self.append({"row": entry.row, "key": entry.key} | entry.model_dump(exclude_defaults=True))

    def read(self, kind: type[_Line], field: str) -> Iterator[_Line]:
        """The lines of one kind, all of which have that field. Nothing may be appended meanwhile."""
        self._file.seek(0)
        mark = json.dumps(field).encode()
        for line in self._file:
            if mark in line:
                with contextlib.suppress(ValidationError):  # a line of another kind, or a torn one
                    yield kind.model_validate_json(line)

    def append(self, record: dict[str, Any]) -> None:
        if size := self._file.seek(0, os.SEEK_END):
            start = b"" if os.pread(self._file.fileno(), 1, size - 1) == b"\n" else b"\n"  # end a torn line
        else:
            start = _HEADER
        self._file.write(start + json.dumps(record).encode() + b"\n")
        self._file.flush()

    def output_digest(self) -> str | None:
        """None if there is nothing to lose."""
        return sha256_of(self.output) if self.output.exists() and self.output.stat().st_size else None

    def is_edited(self, digest: str | None) -> bool:
        return digest is not None and digest not in self._outputs()

    def last_source(self) -> Source | None:
        return next(reversed(self._outputs().values()), _Written(output_sha256="")).input

    def has_other_results(self, source: Source, reused: int) -> bool:
        """Whether OUTPUT was made from another INPUT, or from one that has since lost most of its rows."""
        if not (written := self._require_own_output(self.output_digest())):
            return False
        before = written.input or Source(source.path, "not recorded")
        answers = len({entry.row for entry in self.entries()}) if written.answers is None else written.answers
        return bool(answers) and before != source and (before.path != source.path or 2 * reused < answers)

    def set_output_aside(self) -> Path:
        return self.output.rename(self._free_name())

    def write_output(
        self, write: Callable[[Path], None], source: Source, answers: int, seen: str | None
    ) -> Path | None:
        """Have `write` fill a file that then takes OUTPUT's place at once, so that none sees half an OUTPUT.

        `seen` is the digest of the OUTPUT whose edits the new one has. With any, it is kept under the name returned.
        """
        partial = self.output.with_name(f".{self.output.name}.mistral-serve-partial")
        try:
            partial.unlink(missing_ok=True)  # one that a kill left
            partial.touch(0o600)
            write(partial)
            self._require_own_output(seen)  # again, since hours have passed
            edited = self.is_edited(seen)
            # Before the rename: whichever OUTPUT a kill leaves, the journal knows it.
            self.append({"output_sha256": sha256_of(partial), "input": source, "answers": answers})
            os.fsync(self._file.fileno())
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            self._close_like_output()
            model = (self.output if self.output.exists() else self.path).stat()
            _set_access(partial, stat.S_IMODE(model.st_mode), model.st_gid)
            if self.output_digest() not in (seen, None):
                raise InvalidRequest("OUTPUT", f"{self.output} was saved just now; run the same command again")
            kept = self._keep_edited() if edited and self.output.exists() else None
            partial.replace(self.output)
            return kept
        finally:
            partial.unlink(missing_ok=True)

    def _keep_edited(self) -> Path:
        """By a link, so that OUTPUT is never missing, and a program that is saving into it loses nothing."""
        try:
            os.link(self.output, name := self._free_name())
        except OSError:  # some file systems have none
            return self.set_output_aside()
        return name

    def _free_name(self) -> Path:
        names = (self.output.with_stem(f"{self.output.stem}.earlier-{number}") for number in count(1))
        return next(name for name in names if not os.path.lexists(name))

    def _close_like_output(self) -> None:
        """The journal has the same answers, so it is open to nobody to whom OUTPUT is closed."""
        if self.output.exists():
            output = self.output.stat()
            _set_access(self.path, stat.S_IMODE(self.path.stat().st_mode & (output.st_mode | 0o600)), output.st_gid)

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

    def _require_own_output(self, digest: str | None) -> _Written | None:
        """The line that tells of OUTPUT, which for an edited one is taken to be the last."""
        if digest is None:
            return None
        written = self._outputs()
        if digest not in written and not (written and self._editable):
            cause = (
                "was edited or replaced since this job wrote it" if written else "exists, and this job did not write it"
            )
            raise InvalidRequest("OUTPUT", f"{self.output} {cause}; move or delete it, or choose another name")
        return written.get(digest) or next(reversed(written.values()))

    def _outputs(self) -> dict[str, _Written]:
        """By their digests, with the latest last."""
        written: dict[str, _Written] = {}
        for line in self.read(_Written, "output_sha256"):
            written.pop(line.output_sha256, None)
            written[line.output_sha256] = line
        return written


def _set_access(path: Path, mode: int, group: int) -> None:
    with contextlib.suppress(OSError):  # some file systems have no owners or modes
        os.chown(path, -1, group)
    if path.stat().st_gid != group:
        mode &= ~stat.S_IRWXG  # those rights were meant for other people
    with contextlib.suppress(OSError):
        path.chmod(mode)
