"""What a person has typed into one row, or into its items: whatever differs from the record of it."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass

from mistral_serve.batch.cells import as_text
from mistral_serve.batch.corrections.grids import Cell, Row, Sheet, unplaced
from mistral_serve.batch.corrections.origins import Versions
from mistral_serve.batch.corrections.resaving import Saving
from mistral_serve.batch.corrections.stored import Record, Typed, TypedList
from mistral_serve.batch.row_identity import noted
from mistral_serve.batch.values import structured
from mistral_serve.batch.writers.columns import CORRECTED, CORRECTED_CELLS, Column

_CHECKS = ("confidence", "_source")


@dataclass(frozen=True)
class Edits:
    saving: Saving
    sheets: Mapping[str, Sheet]  # the job's, by the titles that they now have
    columns: Mapping[str, Column]  # those that the job adds
    given: list[str]  # INPUT's

    def typed(self, cell: Cell, title: str, line: int, where: str, document: str = "") -> Typed:
        formula = None
        if cell.formula:
            from mistral_serve.batch.corrections.formulas import untied  # not for a CSV job

            formula = untied(cell.formula, title, line, where, self.sheets)
        is_time = isinstance(cell.value, datetime.date | datetime.time)
        return Typed(
            value=as_text(cell.value) if is_time else cell.value,
            is_time=is_time,
            number_format=cell.number_format,
            formula=formula,
            comment=cell.comment,
            link=cell.link,
            document=document,
        )

    def in_row(self, title: str, line: int, versions: Versions) -> dict[str, Typed]:
        row, record = self.sheets[title].rows[line], versions[-1]
        note = row.get(CORRECTED_CELLS, Cell())
        if not note.is_empty and (note.is_annotated or note.formula or not isinstance(structured(note.value), dict)):
            where = f"{CORRECTED_CELLS} in row {line}"
            raise unplaced(where, "is the job's to fill; move what you typed there to a column of your own")
        # A column of the job's that was deleted comes back, and with its corrections.
        found = {name: cell for name, cell in record.wrote.cells.items() if name not in row and _has(record, name)}
        for name, cell in row.items():
            if name != CORRECTED_CELLS and (typed := self._in_cell(name, cell, title, line, versions)):
                found[name] = typed
        return found

    def in_items(self, title: str, lines: list[int], record: Record, row: Row, skipped: set[str]) -> TypedList | None:
        """`row` is the one to which the items in those `lines` belong."""
        sheet, before = self.sheets[title], record.wrote.lists.get(self.sheets[title].title)
        rows = {line: {name: cell for name, cell in sheet.rows[line].items() if name not in skipped} for line in lines}
        written = record.items.get(sheet.title, [])
        places = self._paired(rows, written)
        items = []
        for line in sorted(rows, key=lambda line: places.get(line, len(written))):
            of_job, item = written[places[line]] if line in places else {}, {}
            for name, cell in rows[line].items():
                item[name] = self.typed(cell, title, line, f"{name!r} in row {line} of the sheet {title!r}")
                is_check = name.endswith(_CHECKS) and bool(before)  # of an answer that may be gone
                item[name].changed = bool(cell.formula) or not (
                    is_check or self.saving.keeps(name, of_job.get(name, ""), cell.value)
                )
            items.append(item)
        if before:
            shown = [{name: noted(cell.value) for name, cell in item.items()} for item in before.items]
            if self._same_items(rows, shown) and all(map(_is_plain, [*items, *before.items])):
                return before
        if len(places) == len(written) == len(items) and not any(
            cell.changed or cell.is_annotated for item in items for cell in item.values()
        ):
            return None if _shows_corrections(row) else before
        return TypedList(items=items, document=(before or record.wrote.id).document)

    def _in_cell(self, name: str, cell: Cell, title: str, line: int, versions: Versions) -> Typed | None:
        record, row = versions[-1], self.sheets[title].rows[line]
        before = record.wrote.cells.get(name)
        if not before and not (cell.formula or cell.is_annotated) and self._is_the_jobs(name, cell, versions):
            return None
        now = self.typed(cell, title, line, f"{name!r} in row {line}", record.wrote.id.document)
        if before and before.changed and self._is_still(before, name, now, cell):
            now = now.model_copy(update={"document": before.document}) if now.formula else before
        elif now.formula or not self._is_the_jobs(name, cell, versions):
            now.value = self.saving.as_meant(now.value, self.columns.get(name, Column()))
        elif before and before.changed and _has(record, name) and not _shows_corrections(row):
            now = before  # nothing was undone: this is a copy from before the correction
        else:
            now = Typed(changed=False)
        now = now.model_copy(update={"comment": cell.comment, "link": cell.link})
        return now if now.changed or now.is_annotated else None

    def _is_still(self, before: Typed, name: str, now: Typed, cell: Cell) -> bool:
        if before.formula or now.formula:
            return before.formula == now.formula
        return self.saving.keeps(name, noted(before.value), cell.value)

    def _is_the_jobs(self, name: str, cell: Cell, versions: Versions) -> bool:
        if name in versions[-1].answer:
            return self.saving.keeps(name, versions[-1].answer[name], cell.value)
        written = [record.around[name] for record in reversed(versions) if name in record.around]
        if name == "confidence":  # which is the least score of what is not corrected
            written += [text for each, text in versions[-1].around.items() if each.endswith("_confidence")]
        if written and name not in self.given and _is_a_void_check(name, cell):
            return True
        return any(self.saving.keeps(name, text, cell.value) for text in written or [""])

    def _paired(self, rows: dict[int, Row], written: list[dict[str, str]]) -> dict[int, int]:
        """For each line, the place of the written item that it is most like, if it is like any."""

        def likeness(line: int, place: int) -> int:
            cells = ((name, text) for name, text in written[place].items() if name in rows[line])
            return sum(self.saving.keeps(name, text, rows[line][name].value) for name, text in cells)

        pairs = sorted((-likeness(line, place), line, place) for line in rows for place in range(len(written)))
        places: dict[int, int] = {}
        for _, line, place in pairs:
            if line not in places and place not in places.values():
                places[line] = place
        return places

    def _same_items(self, rows: dict[int, Row], shown: list[dict[str, str]]) -> bool:
        places = self._paired(rows, shown)
        return len(places) == len(rows) == len(shown) and all(
            self.saving.keeps(name, shown[place].get(name, ""), cell.value)
            for line, place in places.items()
            for name, cell in rows[line].items()
            if not _is_a_void_check(name, cell)
        )


def _is_a_void_check(name: str, cell: Cell) -> bool:
    """What the job leaves of a score or a source beside a correction."""
    return name.endswith(_CHECKS) and as_text(cell.value) in ("", CORRECTED)


def _is_plain(item: dict[str, Typed]) -> bool:
    return not any(cell.formula or cell.is_annotated for cell in item.values())


def _has(record: Record, name: str) -> bool:
    return name in record.answer or name in record.around


def _shows_corrections(row: Row) -> bool:
    return not row.get(CORRECTED_CELLS, Cell()).is_empty
