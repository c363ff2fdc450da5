"""What CSV and JSONL share: bytes that are text in one encoding or another."""

import codecs
import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import charset_normalizer

from mistral_serve.batch.readers.table import Table
from mistral_serve.errors import InvalidRequest

log = logging.getLogger(__name__)

CODE_FENCE = re.compile(r"\s*```\w*\s*")
ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # what Excel writes. Among more, a few accents cannot tell which it is
SAMPLE_BYTES = 1 << 20
_UNITS = "€£¥¢§°²×¼½¾".encode("cp1252")


class TextTable(Table):
    def __init__(self, path: Path, encoding: str | None) -> None:
        super().__init__(path)
        with self._reading(), path.open("rb") as file:
            sample = file.read(SAMPLE_BYTES)
        if len(sample) == SAMPLE_BYTES:
            sample = sample.rpartition(b"\n")[0]  # half a character would rule out the right encoding
        self._has_bom = sample.startswith(codecs.BOM_UTF8)
        try:
            encoding = encoding or self._guess_encoding(sample)
            "".encode(encoding)
        except LookupError:
            raise InvalidRequest("--encoding", f"{encoding} is not known; try utf-8, cp1252 or shift_jis") from None
        self._encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding

    def _guess_encoding(self, sample: bytes) -> str:
        # With no threshold and not `best()`, which takes about one short UTF-8 text in a hundred for cp1252.
        fitting = charset_normalizer.from_bytes(sample, cp_isolation=ENCODINGS, threshold=math.inf)
        match = min(fitting, key=lambda match: ENCODINGS.index(match.encoding), default=None)
        if match is None or (match.encoding == "cp1252" and not _looks_western(sample)):
            raise self._undecodable("UTF-8, UTF-16 or cp1252")
        if match.encoding == "cp1252":
            log.info("Reading %s as cp1252 (Western Windows). If letters look wrong, give --encoding.", self.path)
        return match.encoding

    @contextmanager
    def _opened(self, newline: str | None = None) -> Iterator[IO[str]]:
        try:
            with self._reading(), self.path.open(encoding=self._encoding, newline=newline) as file:
                yield file
        except UnicodeError:
            raise self._undecodable(self._encoding.removesuffix("-sig")) from None

    def _undecodable(self, encodings: str) -> InvalidRequest:
        return InvalidRequest(
            "INPUT",
            f"{self.path} is not text in {encodings}; name its encoding with --encoding, or save it as UTF-8 "
            '(in Excel, "CSV UTF-8")',
        )


def _looks_western(sample: bytes) -> bool:
    """Without the signs that stand beside numbers, since a ledger has so many that they look like noise."""
    return bool(charset_normalizer.from_bytes(sample.translate(None, _UNITS), cp_isolation=["cp1252"]))
