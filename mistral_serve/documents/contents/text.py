"""Plain text, Markdown and CSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator

import webencodings

from mistral_serve.documents.contents.sections import Section, on_one_line, seen, table
from mistral_serve.documents.kinds import stated_charset
from mistral_serve.documents.refusal import Refused


def read_text(data: bytes, charset: str) -> Iterator[Section]:
    is_xml = data.startswith(b"<?xml")
    yield Section(text=decoded(data, charset or (stated_charset(data) if is_xml else "")))


def read_csv(data: bytes, charset: str) -> Iterator[Section]:
    """Whatever its separator, it gives one table. Where none is evident, the model gets the lines as they are."""
    text = decoded(data, charset)
    splits = [_split(text, separator) for separator in "\t;|,"]
    evidence, rows = max(splits, key=lambda split: split[0])
    is_evident = [count for count, _ in splits].count(evidence) == 1
    yield Section(text=table([*map(on_one_line, row)] for row in rows) if is_evident else text)


def decoded(data: bytes, charset: str) -> str:
    """A charset means what it does to a browser or a mail program: Latin-1 has the euro sign, and a BOM decides."""
    charset = "utf-8" if charset.lower() in ("", "ascii", "us-ascii") else charset
    try:
        known = webencodings.lookup(charset)
        text = webencodings.decode(data, known, "strict")[0] if known else data.decode(charset)
    except LookupError:
        raise Refused(f"its charset is not known: {charset}") from None
    except UnicodeError:
        raise Refused(
            "it is not text in the charset that it names, or in UTF-8 if it names none; save it as UTF-8 (in Excel, "
            '"CSV UTF-8"), or in a batch job give --encoding, such as cp1252'
        ) from None
    return re.sub("\r\n?", "\n", seen(text)).strip("\n")


def _split(text: str, separator: str) -> tuple[int, list[list[str]]]:
    """The rows, and how many of them are as wide as is usual. That is 0 if this is not the separator."""
    try:
        rows = list(csv.reader(io.StringIO(text), delimiter=separator, strict=True))
    except csv.Error:
        return 0, []
    width, count = next(iter(Counter(len(row) for row in rows if len(row) > 1).most_common(1)), (0, 0))
    header = ",".join(cell.replace(",", "") for cell in next((row for row in rows if len(row) == width), []))
    is_punctuation = separator == "," and re.search(r"\d,\d|, ", header)  # of amounts or prose, in a single column
    return (0, []) if is_punctuation or 2 * count < sum(map(any, rows)) else (count, rows)
