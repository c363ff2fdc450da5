"""JSON Lines, as programs write it and as people paste it."""

import json
import logging
import re
from collections.abc import Iterator

from mistral_serve.batch.arguments import Job
from mistral_serve.batch.readers.table import Row
from mistral_serve.batch.readers.text import CODE_FENCE, TextTable
from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas.json_text import check_depth
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

# A line that is, or was once part of, a JSON value. It is a row, if a broken one, and never a title.
_LIKE_JSON = re.compile(r'[{}]|":|^["\[].*["\]],?$')


class JsonLinesTable(TextTable):
    def __init__(self, job: Job, settings: Settings) -> None:
        super().__init__(job, settings)
        self._first_line = self._find_first_line()
        self.columns = list({name: None for row in self.rows() for name in row.cells})

    def rows(self) -> Iterator[Row]:
        return (self._row(line, f"line {number}") for number, line in self._lines() if number >= self._first_line)

    def _find_first_line(self) -> int:
        title = None
        for number, line in self._lines():
            if re.match(r"\[\s*(\{|$)|\{$", line):
                raise InvalidRequest(
                    "INPUT",
                    f"{self.path} is a JSON array or indented JSON, and JSONL has one object on each line. "
                    "Convert it, for example with: jq -c 'if type == \"array\" then .[] else . end'",
                )
            if _LIKE_JSON.search(line):
                if title:
                    log.info("The rows begin on line %s; what is above is left out (%.60r).", number, title)
                return number
            title = title or line
        raise InvalidRequest("INPUT", f"{self.path} has no rows: no line holds a JSON object")

    def _lines(self) -> Iterator[tuple[int, str]]:
        with self._opened() as file:
            for number, line in enumerate(file, start=1):
                line = line.lstrip("\ufeff").strip()  # files joined by `cat` keep a BOM each
                if line and not CODE_FENCE.fullmatch(line):
                    yield number, line

    def _row(self, line: str, place: str) -> Row:
        try:
            cells = json.loads(line.removesuffix(","), strict=False)  # not strict: a typed tab is a tab
            check_depth(cells, place, self._settings.max_json_depth)
        except InvalidRequest as error:
            return Row({}, str(error))
        except RecursionError:
            return Row({}, f"{place}: JSON is nested more than {self._settings.max_json_depth} deep")
        except ValueError as error:
            return Row({}, f"{place}: not valid JSON ({str(error).replace('line 1 ', '')})")
        return Row(cells) if isinstance(cells, dict) else Row({}, f"{place}: a row must be a JSON object")
