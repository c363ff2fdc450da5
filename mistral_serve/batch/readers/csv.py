"""CSV as spreadsheets and people write it: any usual separator, a title above the header, empty and ragged rows."""

import csv
import logging
from collections.abc import Iterator
from itertools import islice

from mistral_serve.batch.arguments import Job
from mistral_serve.batch.readers.headers import HEADER_WITHIN, Record, column_names, find_header, require_one_table
from mistral_serve.batch.readers.table import Row
from mistral_serve.batch.readers.text import CODE_FENCE, TextTable
from mistral_serve.errors import InvalidRequest
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
NO_SEPARATOR = "\udfff"  # a character that no text file can hold


class CsvTable(TextTable):
    """Every cell stays text, so `007` and `NA` are kept."""

    def __init__(self, job: Job, settings: Settings) -> None:
        super().__init__(job, settings)
        self.is_for_excel = self._has_bom or self._encoding != "utf-8-sig"
        csv.field_size_limit(2**31 - 1)  # the default of 128 KiB is less than a document or a data: URL
        self._padded = False
        samples = {mark: list(islice(self._records(mark), HEADER_WITHIN)) for mark in SEPARATORS}
        if not samples[","]:
            raise InvalidRequest("INPUT", f"{self.path} is empty")
        self._separator, header = find_header(samples, job.wanted_columns)
        above = [record for record in samples[self._separator] if record.line < header.line]
        if len(header.cells) == 1:
            self._separator = NO_SEPARATOR  # nobody quotes the commas in a list of prompts
        elif all(name.startswith(" ") for name in header.cells[1:]):
            self._padded = True  # typed as `id, prompt`
        records = self._records(self._separator, header.line)
        self._header = next(records)
        require_one_table(above, self._header, records, job.wanted_columns)
        if above:
            log.info("The header is on line %s; what is above it is left out.", header.line)
        self.headers = column_names(self._header.cells, job.wanted_columns)
        self.columns = list(self.headers)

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

    def as_meant(self, row: Row) -> Row:
        # Saved on Windows, the line ends within a cell change too.
        return Row({name: text.replace("\r\n", "\n").replace("\r", "\n") for name, text in row.cells.items()})

    def _records(self, separator: str, first: int = 1, strict: bool = False) -> Iterator[Record]:
        """The rows that are not empty, from line `first` on. Unless `strict`, stray quotes pass."""
        with self._opened(newline="") as file:
            lines = islice(file, first - 1, None)
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=self._padded, strict=strict)
            line = first
            try:
                for cells in reader:
                    record = Record(line, cells)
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
