"""Which row of a CSV or a sheet is its header, when people put a title above it."""

import re
from collections import Counter
from collections.abc import Iterable, Set
from itertools import pairwise
from typing import NamedTuple

from mistral_serve.batch.cells import fold
from mistral_serve.errors import InvalidRequest

HEADER_WITHIN = 50  # rows from the top, not counting empty ones


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    @property
    def width(self) -> int:
        """Up to its last cell that is not empty."""
        return max((place for place, cell in enumerate(self.cells, start=1) if cell.strip()), default=0)

    def names(self, wanted: Set[str]) -> set[str]:
        short = (cell for cell in self.cells if 0 < len(cell) < 1000)  # a cell may hold a whole document
        return {name for cell in short if (name := fold(cell).strip('"')) in wanted}


Samples = dict[str, list[Record]]  # a table's first rows, as each possible separator splits them


def find_header(samples: Samples, wanted: Set[str]) -> tuple[str, Record]:
    """The separator and the header. `wanted` has the folded names that mark it."""
    return _by_name(samples, wanted) or _by_shape(samples)


def require_one_table(above: list[Record], header: Record, below: Iterable[Record], wanted: Set[str]) -> None:
    """Of two that were joined, the first would pass for a title, or the second be read by the wrong columns."""
    names = {fold(cell) for cell in header.cells} - {""}
    _require_titles(above, header, names, wanted)
    for record in below:
        if _is_another_header(record, header, names) and record.names(wanted):
            raise InvalidRequest(
                "INPUT",
                f"line {record.line} is a second header, with other columns than line {header.line}; put all rows "
                "under one header, or each table into a file of its own",
            )


def _require_titles(above: list[Record], header: Record, names: Set[str], wanted: Set[str]) -> None:
    def heads_a_table(record: Record) -> bool:
        if len(record.names(names)) > 1:
            return True
        alike = fold(record.cells[0]) == fold(header.cells[0]) != "" or record.names(wanted) >= header.names(wanted)
        return alike and record.filled > 1 and not re.search(r"\d", "".join(record.cells))  # unlike `Date;31 March`

    if not header.names(wanted):  # the job is refused for that
        return
    full = [record for record in above if record.filled >= header.filled > 1 and not record.cells[0].endswith(":")]
    rows = full if len(full) > 1 else [record for record in full if record.cells[0].strip().isdigit()]
    if found := [*filter(heads_a_table, above[:-1]), *rows]:
        raise InvalidRequest(
            "INPUT",
            f"the header seems to be line {header.line}, but a table begins above it, on line {found[0].line}; put "
            "all rows under one header, or delete the lines above it if they are only a title",
        )


def _is_another_header(record: Record, header: Record, names: Set[str]) -> bool:
    if len(record.names(names)) <= max(len(names) / 2, 1):
        return False
    return [*map(fold, record.cells[: record.width])] != [*map(fold, header.cells[: header.width])]


def column_names(headers: list[str], wanted: Set[str]) -> dict[str, str]:
    """Each header by a name of its own, since headers may be empty or doubled."""
    columns: dict[str, str] = {}
    for number, name in enumerate(headers, start=1):
        if fold(name) in wanted and fold(name) in map(fold, columns):
            raise InvalidRequest("INPUT", f"it has two columns named {name!r}; rename one")
        key = name
        while key in columns:
            key = f"{key} (column {number})".lstrip()
        columns[key] = name
    return columns


def _by_name(samples: Samples, wanted: Set[str]) -> tuple[str, Record] | None:
    """The first row that names a wanted column. csv.Sniffer is no help, as prose is full of commas."""
    naming = [(mark, record) for mark, records in samples.items() for record in records if record.names(wanted)]
    naming.sort(key=lambda found: (found[1].line, -len(found[1].cells)))
    if not naming:
        return None
    mark, first = naming[0]
    if first.filled == 1:  # it may be a title, such as `Reviews` above `id,reviews`
        following = next((record.line for record in samples[mark] if record.line > first.line), None)
        return next((found for found in naming if found[1].line == following and found[1].filled > 1), naming[0])
    return mark, _below_letterhead(first, samples[mark], wanted)


def _below_letterhead(first: Record, records: list[Record], wanted: Set[str]) -> Record:
    """A statement may begin with `Date;31 March`. Its header has that name too, and is wider than all above it."""
    widest = first.width
    for record, following in pairwise(record for record in records if record.line > first.line):
        if record.names(wanted) >= first.names(wanted) and record.width > widest and following.width > first.width:
            return record
        widest = max(widest, record.width)
    return first


def _by_shape(samples: Samples) -> tuple[str, Record]:
    """With no name to go by: the separator that gives the widest usual row, and the first row that is no title."""
    widths = {
        mark: Counter(len(record.cells) for record in reversed(records)).most_common(1)[0][0]
        for mark, records in samples.items()
        if records
    }
    mark = max(widths, key=lambda mark: widths[mark])
    full = (record for record in samples[mark] if len(record.cells) == widths[mark] and record.filled > 1)
    return mark, next(full, samples[mark][0])
