"""A folder, or one document, as a table: a row for each document or picture, or for each page of them."""

import logging
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from mistral_serve.batch.arguments import Job
from mistral_serve.batch.cells import printable
from mistral_serve.batch.journal import is_a_jobs_file, journal_of
from mistral_serve.batch.readers.table import Row, Table
from mistral_serve.documents.local_files import read_if_local
from mistral_serve.documents.readers import SUFFIXES
from mistral_serve.documents.reading import count_pages
from mistral_serve.errors import InvalidRequest
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import Part
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

# Each gets a row that fails, so that a job which leaves one unread does not pass for complete.
_UNREAD_KINDS = {
    "a text document": ".doc .docm .docx .dot .dotx .odt .pages .rtf .wpd .wps .txt .md .epub .xps .oxps .ps .djvu",
    "a spreadsheet": ".csv .numbers .ods .tsv .xls .xlsb .xlsm .xlsx",
    "a presentation": ".odp .pps .ppsx .ppt .pptx",
    "a web page or XML": ".htm .html .mht .mhtml .xml",
    "mail": ".eml .emlx .mbox .msg .p7m .pst",
    "an archive": ".7z .bz2 .gz .rar .tar .tgz .xz .zip",
    "a picture": ".cr2 .dng .emf .eps .jp2 .jxl .nef .psd .svg .wmf",
}
_UNREAD = {suffix: kind for kind, suffixes in _UNREAD_KINDS.items() for suffix in suffixes.split()}
_LITTER = ("._", ".DS_Store", "~$", ".~lock.")  # what macOS and office programs leave beside a file


class Folder(Table):
    options = ("recursive", "per_page")
    naming_columns = 2
    is_for_excel = True

    def __init__(self, job: Job, settings: Settings) -> None:
        if job.prompt is None:
            raise InvalidRequest("--prompt", 'a folder or a document needs one, such as --prompt "Describe the image"')
        super().__init__(job, settings)
        self.folder = self.path if self.path.is_dir() else self.path.parent
        self.columns = ["image", "page"] if job.per_page else ["image"]
        self._job = job
        output = job.output.parent.resolve() / job.output.name
        self._own_files = {output, journal_of(output)}  # which nobody needs to hear about
        self._pages = cache(self._count_or_error)  # counted once, so that a file which changes shifts no row
        with self._reading():
            self._names = list(self._list(self.path)) if self.path.is_dir() else [self.path.name]
        if not self._names:
            hint = "" if job.recursive else "; --recursive reads its subfolders too"
            raise InvalidRequest("INPUT", f"there are no PDF or image files in {self.path}{hint}")

    def rows(self) -> Iterator[Row]:
        for name in self._names:
            path = f"./{name}"  # as a name may begin with data:
            if kind := _UNREAD.get(suffix := Path(name).suffix.lower()):
                way_out = "unpack it" if kind == "an archive" else "save it as a PDF"
                cause = f"it is {kind} ({suffix}), which cannot be read; {way_out}, or move it out of the folder"
                yield Row(dict.fromkeys(self.columns) | {"image": name}, error=f"image {name}: {cause}")
            elif not self._job.per_page:
                yield Row({"image": name}, file=Part.file(path))
            elif isinstance(pages := self._pages(path), str):
                yield Row({"image": name, "page": None}, error=f"image {name}: {pages}")
            else:
                for page in range(1, pages + 1):
                    # A lone page is asked for as its file, so that its answer holds with and without --per-page.
                    yield Row({"image": name, "page": page}, file=Part.file(path, page=page if pages > 1 else 0))

    def _count_or_error(self, path: str) -> int | str:
        try:
            data = read_if_local(path, self._settings, self.folder, pipes=False)
            return wait_for(count_pages(data, self._settings))
        except InvalidRequest as error:
            return error.cause

    def state(self) -> object:
        files = {name: self.folder / name for name in self._names}
        return [(name, os.path.getmtime(path)) for name, path in files.items() if os.path.exists(path)]

    def _stamp(self) -> object:
        return None  # the names are listed once, so new files shift no row

    def _list(self, folder: Path) -> Iterator[str]:
        resolved = folder.resolve()
        for entry in sorted(folder.iterdir()):
            if entry.name.startswith(_LITTER) or resolved / entry.name in self._own_files or is_a_jobs_file(entry):
                continue
            name = entry.relative_to(self.path).as_posix()
            if reason := self._reason_to_leave_out(entry):
                log.info("Left out %s: %s.", printable(name), reason)
                self.left_out += 1
            elif os.path.isdir(entry):
                yield from self._list(entry)
            else:
                yield name

    def _reason_to_leave_out(self, entry: Path) -> str | None:
        if entry.name.startswith("."):
            return "it is hidden"
        if not os.path.isdir(entry):
            return None if entry.suffix.lower() in (*SUFFIXES, *_UNREAD) else "it is not named as a document"
        if not self._job.recursive:
            return "it is a folder, which --recursive would read"
        if entry.is_symlink():
            return "it is a link to a folder"  # which may lead in a circle
        return None if os.access(entry, os.R_OK | os.X_OK) else "the folder may not be read"
