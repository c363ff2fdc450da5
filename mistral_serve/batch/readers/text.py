"""What CSV and JSONL share: bytes that are text."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from mistral_serve.batch.arguments import Job
from mistral_serve.batch.readers.table import Table
from mistral_serve.documents.kinds import UTF_16_MARKS
from mistral_serve.errors import InvalidRequest
from mistral_serve.settings import Settings

CODE_FENCE = re.compile(r"\s*```\w*\s*")


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except LookupError:
        raise InvalidRequest("--encoding", f"{encoding} is not known; try utf-8, cp1252 or shift_jis") from None


class TextTable(Table):
    """No encoding is guessed: any Polish file in cp1250 is also valid cp1252, with other letters."""

    options = ("encoding",)

    def __init__(self, job: Job, settings: Settings) -> None:
        super().__init__(job, settings)
        with self._reading(), self.path.open("rb") as file:
            start = file.read(3)
        self._has_bom = start == codecs.BOM_UTF8
        encoding = job.encoding or ("utf-16" if start[:2] in UTF_16_MARKS else "utf-8")
        check_encoding(encoding)
        self._encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding

    @contextmanager
    def _opened(self, newline: str | None = None) -> Iterator[IO[str]]:
        try:
            with self._reading(), self.path.open(encoding=self._encoding, newline=newline) as file:
                yield file
        except UnicodeError:
            raise InvalidRequest(
                "INPUT",
                f"{self.path} is not text in {self._encoding.removesuffix('-sig')}. Save it as UTF-8 (in Excel, "
                '"CSV UTF-8"), or name its encoding. For a Western Excel file, give --encoding cp1252, and for a '
                "Central European one cp1250",
            ) from None
