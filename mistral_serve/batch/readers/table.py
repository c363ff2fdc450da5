"""INPUT as a stream of rows that can be read more than once, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mistral_serve.batch.arguments import Job
from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas import Part
from mistral_serve.settings import Settings

if TYPE_CHECKING:
    from mistral_serve.documents.workbook import Cell


@dataclass(frozen=True)
class Row:
    cells: dict[str, Any]
    error: str | None = None  # why the row could not be read
    file: Part | None = None  # in a folder, the file or page that the row stands for
    in_sheet: "dict[str, Cell]" = field(default_factory=dict)  # in a workbook, the cells with their formats


class Table(ABC):
    options: tuple[str, ...] = ()  # the fields of `Job` that are for this kind of INPUT alone
    columns: list[str]  # the keys of `Row.cells`
    naming_columns = 1  # how many of the first columns a person knows a row by
    is_for_excel = False  # a CSV made from it is likelier to be opened in a spreadsheet than read by a program
    left_out = 0  # of a folder's entries

    def __init__(self, job: Job, settings: Settings) -> None:
        self.path = job.input
        self.folder = self.path.parent  # what the paths of files are relative to
        self.headers: dict[str, str] = {}  # a column's name as the file has it, where it may be empty or doubled
        self._settings = settings
        self._opened_as = self._stamp()

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    def as_meant(self, row: Row) -> Row:
        """The row for the model, without what the file's format did to it."""
        return row

    def require_unchanged(self) -> None:
        """Answers are matched to rows by number, which holds only for the file that was first read."""
        if self._stamp() != self._opened_as:
            cause = f"{self.path} changed during the run. The answers are kept; run the same command again"
            raise InvalidRequest("INPUT", cause)

    def state(self) -> object:
        """What tells a later run whether INPUT was edited since."""
        return self._opened_as

    def _stamp(self) -> object:
        with self._reading():
            status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _reading(self, library_error: type[Exception] = OSError) -> Iterator[None]:
        try:
            yield
        except (OSError, library_error) as error:
            cause = getattr(error, "strerror", None) or error
            raise InvalidRequest("INPUT", f"cannot read {self.path}: {cause}") from None
