"""CSV as spreadsheets and people write it: any usual separator, a title above the header, empty and ragged rows."""

import csv
import logging
from collections import Counter
from collections.abc import Iterator, Set
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mistral_serve.entrypoints.batch.cells import fold
from mistral_serve.entrypoints.batch.readers import CODE_FENCE, Row, Table
from mistral_serve.errors import InvalidRequest

log = logging.getLogger(__name__)

HEADER_WITHIN = 50  # rows from the top, not counting empty ones
SEPARATORS = ",;\t|"
NO_SEPARATOR = "\udfff"  # a character that no UTF-8 file can hold


class _Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def names(self, wanted: Set[str]) -> bool:
        return any(fold(cell).strip('"') in wanted for cell in self.cells)


class CsvTable(Table):
    """Every cell stays text, so `007` and `NA` are kept. `wanted` has the folded names that mark the header."""

    def __init__(self, path: Path, wanted: Set[str]) -> None:
        super().__init__(path)
        csv.field_size_limit(2**31 - 1)  # the default of 128 KiB is less than a document or a data: URL
        self._padded = False
        samples = {mark: list(islice(self._records(mark), HEADER_WITHIN)) for mark in SEPARATORS}
        if not samples[","]:
            raise InvalidRequest("INPUT", f"{path} is empty")
        self._separator, header = _header_by_name(samples, wanted) or _header_by_shape(samples)
        titled = header.line > samples[self._separator][0].line
        if len(header.cells) == 1:
            self._separator = NO_SEPARATOR  # nobody quotes the commas in a list of prompts
        elif all(name.startswith(" ") for name in header.cells[1:]):
            self._padded = True  # typed as `id, prompt`
        self._header = next(self._records(self._separator, header.line))
        if titled:
            log.info("The header is on line %s; what is above it is left out.", header.line)

        self.columns = []
        for number, name in enumerate(self.headers, start=1):
            if fold(name) in wanted and fold(name) in map(fold, self.columns):
                raise InvalidRequest("INPUT", f"{path} has two columns named {name!r}; rename one")
            self.columns.append(f"{name} (column {number})".lstrip() if name in self.columns else name)

    @property
    def headers(self) -> list[str]:
        return self._header.cells

    def rows(self) -> Iterator[Row]:
        width = len(self.columns)
        for line, cells in islice(self._records(self._separator, self._header.line, strict=True), 1, None):
            error = None
            if any(cell.strip() for cell in cells[width:]):
                error = (
                    f"line {line}: the row has {len(cells)} cells and the header {width}; "
                    f"put quotes around text that holds {self._separator!r}"
                )
            yield Row(dict(zip(self.columns, cells + [""] * width, strict=False)), error)

    def as_meant(self, row: Row) -> dict[str, str]:
        # Saved on Windows, the line ends within a cell change too.
        return {name: text.replace("\r\n", "\n").replace("\r", "\n") for name, text in row.cells.items()}

    def _records(self, separator: str, first: int = 1, strict: bool = False) -> Iterator[_Record]:
        """The rows that are not empty, from line `first` on. Unless `strict`, stray quotes pass."""
        with self._reading(), self.path.open(encoding="utf-8-sig", newline="") as file:
            lines = islice(file, first - 1, None)
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=self._padded, strict=strict)
            line = first
            try:
                for cells in reader:
                    record = _Record(line, cells)
                    if record.filled and not (len(cells) == 1 and CODE_FENCE.fullmatch(cells[0])):
                        yield record
                    line = first + reader.line_num
            except csv.Error as error:
                # Not just this row's error: after a stray quote, nothing tells where the next row begins.
                cause = "text follows a closing quote" if "expected after" in str(error) else error
                raise InvalidRequest(
                    "INPUT",
                    f"the row on line {line} of {self.path} is not valid CSV ({cause}). A cell that "
                    'begins with a quote must end with one, and quotes within it are doubled: "say ""hi"" twice"',
                ) from None


def _header_by_name(samples: dict[str, list[_Record]], wanted: Set[str]) -> tuple[str, _Record] | None:
    """The first row that names a wanted column. csv.Sniffer is no help, as prose is full of commas."""
    naming = [(mark, record) for mark, records in samples.items() for record in records if record.names(wanted)]
    naming.sort(key=lambda found: (found[1].line, -len(found[1].cells)))
    if not naming:
        return None
    mark, first = naming[0]
    if first.filled == 1:  # it may be a title, such as `Reviews` above `id,reviews`
        following = next((record.line for record in samples[mark] if record.line > first.line), None)
        return next((found for found in naming if found[1].line == following and found[1].filled > 1), naming[0])
    return naming[0]


def _header_by_shape(samples: dict[str, list[_Record]]) -> tuple[str, _Record]:
    """With no name to go by: the separator that gives the widest usual row, and the first row that is no title."""
    widths = {
        mark: Counter(len(record.cells) for record in reversed(records)).most_common(1)[0][0]
        for mark, records in samples.items()
        if records
    }
    mark = max(widths, key=lambda mark: widths[mark])
    full = (record for record in samples[mark] if len(record.cells) == widths[mark] and record.filled > 1)
    return mark, next(full, samples[mark][0])
