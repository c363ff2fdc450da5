"""INPUT as a stream of rows that can be read more than once, whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas import Part

BATCH_ROWS = 256  # read and written at a time, where a format has batches


@dataclass(frozen=True)
class Row:
    cells: dict[str, Any]
    error: str | None = None  # why the row could not be read
    file: Part | None = None  # in a folder, the file or page that the row stands for


class Table(ABC):
    columns: list[str]  # the keys of `Row.cells`
    left_out = 0  # of a folder's entries

    def __init__(self, path: Path) -> None:
        self.path = path
        self._opened_as = self._stamp()

    @abstractmethod
    def rows(self) -> Iterator[Row]: ...

    @property
    def folder(self) -> Path:
        """What the paths of images are relative to."""
        return self.path.parent

    @property
    def headers(self) -> list[str]:
        """The columns' names as the file has them, where they may be empty or doubled."""
        return self.columns

    @property
    def key_columns(self) -> list[str]:
        """Those by which a person knows a row."""
        return self.columns[:1]

    @property
    def is_for_excel(self) -> bool:
        """Whether a CSV made from it is likelier to be opened in a spreadsheet than read by a program."""
        return False

    def as_meant(self, row: Row) -> Row:
        """The row for the model, without what the file's format did to it."""
        return row

    def require_unchanged(self) -> None:
        """Answers are matched to rows by number, which holds only for the file that was first read."""
        if self._stamp() != self._opened_as:
            raise InvalidRequest(
                "INPUT", f"{self.path} changed during the run. The answers are kept; run the same command again"
            )

    def _stamp(self) -> object:
        with self._reading():
            status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            cause = getattr(error, "strerror", None) or error
            raise InvalidRequest("INPUT", f"cannot read {self.path}: {cause}") from None


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self._reading(), path.open("rb") as file:
            self.schema = pq.read_schema(file)
        self.columns = self.schema.names
        if len(set(self.columns)) < len(self.columns):
            raise InvalidRequest("INPUT", f"two columns of {path} have the same name; rename one")

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._reading(), self.path.open("rb") as file:
            # Unbuffered, it would read a whole row group at once, which may be the whole file.
            yield from pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(BATCH_ROWS)

    def rows(self) -> Iterator[Row]:
        for batch in self.batches():
            # Python's times end at microseconds.
            columns = [c.cast(pa.string()) if getattr(c.type, "unit", None) == "ns" else c for c in batch.columns]
            yield from map(Row, pa.record_batch(columns, self.columns).to_pylist())
