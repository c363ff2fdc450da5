"""The record of a row that has none: an earlier release wrote it, or a person put it in for a new document."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from mistral_serve.batch.answers import Answer
from mistral_serve.batch.cells import as_text
from mistral_serve.batch.corrections.grids import Cell, Row
from mistral_serve.batch.corrections.origins import Origins, Versions, is_json
from mistral_serve.batch.corrections.recording import record_of
from mistral_serve.batch.corrections.stored import Record
from mistral_serve.batch.journal import Entry
from mistral_serve.batch.readers.table import Row as InputRow
from mistral_serve.batch.row_identity import RowId
from mistral_serve.batch.writers.result import Result


class Unrecorded:
    """Writes the row anew, from INPUT as it is now and the journal's answer that the row shows."""

    def __init__(
        self,
        result: Result,
        identities: list[RowId],
        entries: Iterable[Entry],
        answers: list[Answer],
        input_changed: bool,
        has_sheets: bool,
    ) -> None:
        self._result, self._has_sheets, self._input_changed = replace(result, kept=None), has_sheets, input_changed
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            self._entries[entry.generated_text.strip()].append(entry)
        self._rows = {
            identity: (number, row, answer)
            for number, (identity, row, answer) in enumerate(
                zip(identities, result.table.rows(), answers, strict=False), start=1
            )
        }

    def origins(self, naming: list[str], given: list[str]) -> Origins:
        return Origins(
            (self._record(identity, row, answer) for identity, (_, row, answer) in self._rows.items()), naming, given
        )

    def is_an_answer(self, row: Row) -> bool:
        text = _text(row, "generated_text")
        return is_json(text) and text in self._entries

    def versions(self, row: Row, line: int, identity: RowId | None, otherwise: RowId) -> Versions:
        """`identity` is that of INPUT's row of the same name, if there is one."""
        text = _text(row, "generated_text")
        as_shown = InputRow({name: cell.value for name, cell in row.items() if name in self._result.table.columns})
        if identity:
            number, given, answer = self._rows[identity]
        elif identity := self._renamed(text):
            (number, _, answer), given = self._rows[identity], as_shown
        else:
            identity, number, given, answer = otherwise, 0, as_shown, Answer()
        reused = isinstance(answer, Entry)
        # A plain answer may have been corrected to what another row got.
        shown: list[Answer] = [
            each
            for each in self._entries.get(text, [])
            if is_json(text) or (not reused and each.row in (number, line - 1))
        ]
        if reused and (not shown or text == as_text(answer.generated_text).strip()):
            shown.append(answer)
        elif shown and number and self._input_changed:
            identity = identity._replace(cells="", document="not recorded")
        if error := _text(row, "error") if not (shown and text in self._entries) else "":
            cut_off = _text(row, "finish_reason")
            shown = [Answer(error=error, finish_reason=cut_off or None, generated_text=text if cut_off else None)]
        if not shown and not number:
            return []
        return [self._record(identity, given, each) for each in shown or [Answer()]]

    def _renamed(self, text: str) -> RowId | None:
        """INPUT's row that has this very answer, if no other document ever got it."""
        if not is_json(text) or len({entry.key for entry in self._entries.get(text, [])}) != 1:
            return None
        return next((each for each, (*_, answer) in self._rows.items() if answer.generated_text == text), None)

    def _record(self, identity: RowId, row: InputRow, answer: Answer) -> Record:
        return record_of(identity, self._result.show(answer, row), self._result, self._has_sheets)


def _text(row: Row, name: str) -> str:
    return as_text(row.get(name, Cell()).value).strip()
