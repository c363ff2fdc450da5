"""A folder as a table: a row for each document or picture, or for each page of them."""

import logging
import os
from collections.abc import Iterator, Set
from pathlib import Path

from mistral_serve.batch.cells import printable
from mistral_serve.batch.readers.table import Row, Table
from mistral_serve.documents.local_files import read_if_local
from mistral_serve.documents.readers import SUFFIXES
from mistral_serve.documents.reading import count_pages
from mistral_serve.errors import InvalidRequest
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import Part
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)


class Folder(Table):
    """A row for each file. `own_files` are the job's, such as OUTPUT, which nobody needs to hear about."""

    def __init__(self, path: Path, recursive: bool, own_files: Set[Path]) -> None:
        super().__init__(path)
        self.columns = ["image"]
        self._recursive = recursive
        self._own_files = own_files
        self._names: list[str] = []
        with self._reading():
            self._list(path)
        if not self._names:
            hint = "" if recursive else "; --recursive reads its subfolders too"
            raise InvalidRequest("INPUT", f"there are no PDF or image files in {path}{hint}")

    @property
    def folder(self) -> Path:
        return self.path

    @property
    def key_columns(self) -> list[str]:
        return self.columns

    @property
    def is_for_excel(self) -> bool:
        return True

    def rows(self) -> Iterator[Row]:
        return (Row({"image": name}, file=_file(name)) for name in self._names)

    def _stamp(self) -> object:
        return None  # the names are listed once, so new files shift no row

    def _list(self, folder: Path) -> None:
        resolved = folder.resolve()
        for entry in sorted(folder.iterdir()):
            # macOS leaves a ._name.jpg beside each picture on a shared drive.
            if entry.name.startswith(("._", ".DS_Store")) or resolved / entry.name in self._own_files:
                continue
            name = entry.relative_to(self.path).as_posix()
            if reason := self._reason_to_leave_out(entry):
                log.info("Left out %s: %s.", printable(name), reason)
                self.left_out += 1
            elif os.path.isdir(entry):
                self._list(entry)
            else:
                self._names.append(name)

    def _reason_to_leave_out(self, entry: Path) -> str | None:
        if entry.name.startswith("."):
            return "it is hidden"
        if not os.path.isdir(entry):
            return None if entry.suffix.lower() in SUFFIXES else "it is not named as a PDF or an image"
        if not self._recursive:
            return "it is a folder, which --recursive would read"
        if entry.is_symlink():
            return "it is a link to a folder"  # which may lead in a circle
        return None if os.access(entry, os.R_OK | os.X_OK) else "the folder may not be read"


class FolderOfPages(Folder):
    def __init__(self, path: Path, recursive: bool, own_files: Set[Path], settings: Settings) -> None:
        super().__init__(path, recursive, own_files)
        self.columns = ["image", "page"]
        self._settings = settings
        self._pages: dict[str, int | str] = {}  # counted once, so that a file which changes shifts no row

    def rows(self) -> Iterator[Row]:
        for name in self._names:
            if name not in self._pages:
                self._pages[name] = self._count_or_error(name)
            pages = self._pages[name]
            if isinstance(pages, str):
                yield Row({"image": name, "page": None}, error=pages)
                continue
            for page in range(1, pages + 1):
                # A lone page is asked for as its file, so that its answer holds with and without --per-page.
                yield Row({"image": name, "page": page}, file=_file(name, page if pages > 1 else 0))

    def _count_or_error(self, name: str) -> int | str:
        try:
            return wait_for(count_pages(read_if_local(_file(name).url, self._settings, self.path), self._settings))
        except InvalidRequest as error:
            return f"image {name}: {error.cause}"


def _file(name: str, page: int = 0) -> Part:
    return Part.file(f"./{name}", page=page)  # with ./, as a name may begin with data:
