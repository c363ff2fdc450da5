"""A folder, or one document, as a table: a row for each document or picture, or for each page of them."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from mistral_serve.batch.arguments import Job
from mistral_serve.batch.cells import printable
from mistral_serve.batch.journal import is_a_jobs_file, journal_of
from mistral_serve.batch.readers.members import Member, members_of
from mistral_serve.batch.readers.table import Row, Table
from mistral_serve.batch.readers.text import check_encoding
from mistral_serve.documents import kinds
from mistral_serve.documents.kinds import is_litter, suffix_of
from mistral_serve.documents.local_files import read_if_local
from mistral_serve.documents.reading import count_pages
from mistral_serve.errors import InvalidRequest
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import Part
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)


class Folder(Table):
    options = ("recursive", "per_page", "encoding")
    naming_columns = 2
    is_for_excel = True

    def __init__(self, job: Job, settings: Settings) -> None:
        if job.prompt is None:
            raise InvalidRequest("--prompt", 'a folder or a document needs one, such as --prompt "Describe the image"')
        super().__init__(job, settings)
        self.folder = self.path if self.path.is_dir() else self.path.parent
        self.columns = ["image", "page"] if job.per_page else ["image"]
        self._job = job
        if job.encoding:
            check_encoding(job.encoding)
        output = job.output.parent.resolve() / job.output.name
        self._own_files = {output, journal_of(output)}  # which nobody needs to hear about
        self._pages = cache(self._count_or_error)  # counted once, so that a file which changes shifts no row
        with self._reading():
            self._files = list(self._list(self.path)) if self.path.is_dir() else [self.path.name]
            self._documents = [each for name in self._files for each in self._documents_in(name)]
        if not self._documents:
            hint = "" if job.recursive else "; --recursive reads its subfolders too"
            raise InvalidRequest("INPUT", f"there are no documents or pictures in {self.path}{hint}")

    def rows(self) -> Iterator[Row]:
        for name, error in self._documents:
            path = f"./{name}"  # as a name may begin with data:
            if cause := error or kinds.why_unread(name):
                yield Row(dict.fromkeys(self.columns) | {"image": name}, error=f"image {name}: {cause}")
            elif not self._job.per_page:
                yield Row({"image": name}, file=Part.file(path))
            elif isinstance(pages := self._pages(path), str):
                yield Row({"image": name, "page": None}, error=f"image {name}: {pages}")
            else:
                for page in range(1, pages + 1):
                    # A lone page is asked for as its file, so that its answer holds with and without --per-page.
                    yield Row({"image": name, "page": page}, file=Part.file(path, page=page if pages > 1 else 0))

    def as_meant(self, row: Row) -> Row:
        if row.file and (text := self._in_given_encoding(row.file.url)):
            return replace(row, file=Part.file(text, page=row.file.page))
        return row

    def _in_given_encoding(self, path: str) -> bytes | None:
        """--encoding is for the text files that are not UTF-8, since a folder has them from many senders."""
        kind = kinds.TEXT_KINDS.get(suffix_of(path))
        if not self._job.encoding or not kind:
            return None
        data = read_if_local(path, self._settings, self.folder, pipes=False)
        assert isinstance(data, bytes)
        charset = self._job.encoding if kind == kinds.MAIL else kinds.where_needed(data, self._job.encoding)
        return kinds.labelled(data, "", f"{kind};charset={charset}") if charset and kinds.label_of(data) else None

    def _count_or_error(self, path: str) -> int | str:
        try:
            data = self._in_given_encoding(path) or read_if_local(path, self._settings, self.folder, pipes=False)
            return wait_for(count_pages(data, self._settings))
        except InvalidRequest as error:
            return error.cause

    def state(self) -> object:
        files = {name: self.folder / name for name in self._files}
        return [(name, os.path.getmtime(path)) for name, path in files.items() if os.path.exists(path)]

    def _stamp(self) -> object:
        return None  # the names are listed once, so new files shift no row

    def _list(self, folder: Path) -> Iterator[str]:
        resolved = folder.resolve()
        for entry in sorted(folder.iterdir()):
            if is_litter(entry.name) or resolved / entry.name in self._own_files or is_a_jobs_file(entry):
                continue
            name = entry.relative_to(self.path).as_posix()
            if reason := self._reason_to_leave_out(entry):
                self._leave_out(name, reason)
            elif os.path.isdir(entry):
                yield from self._list(entry)
            else:
                yield name

    def _documents_in(self, name: str) -> list[Member]:
        """A file stands for itself, and an archive for its members."""
        if suffix_of(name) != ".zip":
            return [(name, None)]
        documents = []
        for member, error in members_of(self.folder / name, name, self._settings):
            if member != name and (reason := _reason_by_name(member.removeprefix(f"{name}/"))):
                self._leave_out(member, reason)
            else:
                documents.append((member, error))
        return documents or [(name, "the archive holds no documents")]

    def _leave_out(self, name: str, reason: str) -> None:
        log.info("Left out %s: %s.", printable(name), reason)
        self.left_out += 1

    def _reason_to_leave_out(self, entry: Path) -> str | None:
        if entry.name.startswith(".") or not os.path.isdir(entry):
            return _reason_by_name(entry.name)
        if not self._job.recursive:
            return "it is a folder, which --recursive would read"
        if entry.is_symlink():
            return "it is a link to a folder"  # which may lead in a circle
        return None if os.access(entry, os.R_OK | os.X_OK) else "the folder may not be read"


def _reason_by_name(path: str) -> str | None:
    if "/." in f"/{path}":
        return "it is hidden"
    return None if kinds.is_named_as_a_document(path) else "it is not named as a document"
