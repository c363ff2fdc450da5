"""What a writer is given: the input's rows, each with the cells that the job adds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mistral_serve.batch.answers import Answer
from mistral_serve.batch.readers.table import Table
from mistral_serve.batch.writers.columns import AddedColumns, Cells


@dataclass(frozen=True)
class Result:
    table: Table
    added: AddedColumns
    answers: Callable[[], Iterator[Answer]]  # row by row; with --limit, they end before the table does

    @property
    def headers(self) -> dict[str, str]:
        """What stands above each column, by its key in a row."""
        return {name: self.table.headers.get(name, name) for name in [*self.table.columns, *self.added.columns]}

    def answered(self) -> Iterator[tuple[Answer, Cells]]:
        return zip(self.answers(), (row.cells for row in self.table.rows()), strict=False)

    def rows(self) -> Iterator[Cells]:
        return (cells | self.added.cells(answer) for answer, cells in self.answered())
