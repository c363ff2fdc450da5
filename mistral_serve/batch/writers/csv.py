"""OUTPUT as CSV, in which no cell runs as a formula."""

import csv
import re
from pathlib import Path
from typing import Any

from mistral_serve.batch.cells import as_text
from mistral_serve.batch.readers.csv import NO_SEPARATOR
from mistral_serve.batch.writers.result import Result

# A signed number as spreadsheets read it in one country or another: -3, +1.5e3, -1,234.5, -1.234,5, -5%.
_NUMBER = re.compile(r"[+-]((\d+|\d{1,3}([.,\xa0\u202f]\d{3})+)([.,]\d*)?|[.,]\d+)([eE][+-]?\d+|%)?", re.ASCII)


def write_csv(path: Path, result: Result) -> None:
    encoding = "utf-8-sig" if result.table.is_for_excel else "utf-8"  # without the mark, Excel shows é as Ã©
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, escapechar=NO_SEPARATOR)  # with none, Python 3.10 refuses to write a NUL
        headers = result.headers()
        writer.writerow(_inert(header.text) for header in headers.values())
        writer.writerows([_inert(row.get(name)) for name in headers] for row in result.rows())


def without_guard(text: str) -> str:
    """What `_inert` was given."""
    return text[1:] if text.startswith("'") and _inert(text[1:]) == text else text


def _inert(value: Any) -> str:
    """Text that a spreadsheet will show, and not run."""
    text = as_text(value)
    bare = text.lstrip()  # an import may trim a cell before it looks for a formula
    return "'" + text if bare.startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(bare) else text
