"""Take what a person typed out of OUTPUT, and put it into the next one.

The journal records each row as it was written. What OUTPUT has beyond that was typed, and goes into the journal before
OUTPUT is replaced. So whenever a run is killed, one of the two has it.
"""

import hashlib
import logging
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from mistral_serve.batch.cells import printable
from mistral_serve.batch.corrections.finding import Finder, Found
from mistral_serve.batch.corrections.grids import read_grids, unplaced
from mistral_serve.batch.corrections.placing import place
from mistral_serve.batch.corrections.recording import record_of
from mistral_serve.batch.corrections.stored import Corrections, Record, TypedRow
from mistral_serve.batch.corrections.unrecorded import Unrecorded
from mistral_serve.batch.journal import Journal, Source
from mistral_serve.batch.ledger import Ledger
from mistral_serve.batch.row_identity import RowId, digest
from mistral_serve.batch.writers.result import Kept, Result
from mistral_serve.errors import InvalidRequest

log = logging.getLogger(__name__)


def is_editable(output: Path) -> bool:
    return output.suffix.lower() in (".csv", ".xlsx")


@dataclass
class Keeper:
    journal: Journal
    ledger: Ledger
    source: Source
    is_partial: bool  # with --limit, a row that is missing is not gone
    seen: str | None = None  # the digest of the OUTPUT that was last read
    kept: Kept | None = None
    _corrections: Corrections | None = None

    def read(self, result: Result, must_place: bool = True) -> None:
        """Raises if OUTPUT has something that would be lost, unless it need not be placed since OUTPUT is kept."""
        seen = self.journal.output_digest()
        if self._corrections and seen in (self.seen, None):
            self.seen = seen
            return
        stored, self.seen = self._corrections or self._stored(), seen
        found: list[Found] = []
        if seen and is_editable(self.journal.output) and (stored.corrections or self.journal.is_edited(seen)):
            try:
                found, stored = self._in_output(result, stored)
            except InvalidRequest:
                if must_place or (self.journal.last_source() or self.source).path == self.source.path:
                    raise
        placed, waiting = self._placed(found, stored.corrections, must_place)
        self.kept = Kept(placed, stored.headers, stored.sheets)
        self._corrections = stored.model_copy(update={"corrections": [*placed.values(), *waiting]})
        if must_place:
            _require_sheets(self.kept, result)

    def save(self) -> None:
        if self._corrections and self._corrections != self._stored():
            self.journal.append(self._corrections.model_dump(mode="json", exclude_defaults=True))

    def prepare_records(self, result: Result) -> None:
        """Those that differ from the last of their row wait in the ledger until OUTPUT is in place."""
        if not is_editable(self.journal.output):
            return
        records = self.journal.read(Record, "wrote")
        self.ledger.remember((_slot(record.wrote.id), digest(_line(record))) for record in records)
        for identity, row in zip(self.ledger.identities(), result.shown(), strict=True):
            line = _line(record_of(identity, row, result, self._has_sheets))
            if self.ledger.recall(_slot(identity)) != digest(line):
                self.ledger.hold_back(line)

    def save_records(self) -> None:
        for line in self.ledger.held_back():
            self.journal.append(line)

    @property
    def _has_sheets(self) -> bool:
        return self.journal.output.suffix.lower() == ".xlsx"

    def _stored(self) -> Corrections:
        last = deque(self.journal.read(Corrections, "corrections"), maxlen=1)
        return last[0] if last else Corrections(corrections=[])

    def _in_output(self, result: Result, stored: Corrections) -> tuple[list[Found], Corrections]:
        data = self.journal.output.read_bytes()
        self.seen = hashlib.sha256(data).hexdigest()  # of just these bytes, though it may be saved at any time
        finder = self._finder(data, result)
        if not self.journal.is_edited(self.seen):
            return finder.rows(), stored
        found, rest = finder.edits()
        return found, rest.model_copy(update={"corrections": stored.corrections})

    def _finder(self, data: bytes, result: Result) -> Finder:
        def unrecorded() -> Unrecorded:
            identities = list(self.ledger.identities())
            answers = [self.ledger.answer(number) for number in range(1, len(identities) + 1)]
            changed = self.journal.last_source() != self.source
            return Unrecorded(result, identities, self.journal.entries(), answers, changed, self._has_sheets)

        records = list(self.journal.read(Record, "wrote"))
        return Finder(read_grids(self.journal.output, data), not self._has_sheets, result, records, unrecorded)

    def _placed(
        self, found: list[Found], stored: list[TypedRow], must_place: bool
    ) -> tuple[dict[int, TypedRow], list[TypedRow]]:
        """The rows with something typed, by their numbers; and those that INPUT does not have at present."""
        if not found and not stored:
            return {}, []
        rows = list(self.ledger.identities())
        shown = {each.typed.id: each for each in found}
        apart = [row for row in stored if row.id not in shown or row.retired]
        by_id = {row.id: row for row in stored if not row.retired}
        found = [each._replace(typed=_joined(each, by_id.get(each.typed.id))) for each in found]

        places = place([each.typed for each in found], rows, {})
        placed = {places[index]: each for index, each in enumerate(found) if index in places}
        lost = [each for index, each in enumerate(found) if index not in places and each.typed.columns]
        if lost and must_place and not self.is_partial:
            others = f", as do {len(lost) - 1:,} more rows" if lost[1:] else ""
            raise unplaced(
                lost[0].label,
                f"has what you typed under {printable(', '.join(lost[0].typed.columns)):.200}{others}, but INPUT no "
                "longer has it; put it back, or delete the row",
            )
        waiting = [each.typed for each in lost]
        places = place(apart, rows, {index: each.typed.id for index, each in placed.items()})
        for index, row in enumerate(apart):
            if index not in places:
                waiting.append(row)
            elif other := placed.get(places[index]):
                placed[places[index]] = other._replace(typed=_joined(other, row))
            else:
                placed[places[index]] = Found("", row, set())
        if newly := sum(not row.retired for row in waiting):
            log.info("What you typed in %s rows that this run lacks stays in the journal, until they are back.", newly)
        typed = {
            index + 1: each.typed.model_copy(update={"id": rows[index], "retired": False})
            for index, each in sorted(placed.items())
            if each.typed.columns
        }
        return typed, [row.model_copy(update={"retired": row.retired or not self.is_partial}) for row in waiting]


def _require_sheets(kept: Kept, result: Result) -> None:
    titles = {title for row in kept.rows.values() for title in row.lists}
    if lost := (titles & kept.headers.keys()) - result.lists.keys():
        cause = "has your edits, but the schema no longer has that list; rename the sheet to keep it"
        raise unplaced(f"The sheet {lost.pop()!r}", cause)


def _joined(found: Found, stored: TypedRow | None) -> TypedRow:
    """OUTPUT's word holds, and the journal's where OUTPUT has none."""
    if stored is None:
        return found.typed
    cells = {name: cell for name, cell in stored.cells.items() if name not in found.undone} | found.typed.cells
    lists = {title: items for title, items in stored.lists.items() if title not in found.undone} | found.typed.lists
    return found.typed.model_copy(update={"cells": cells, "lists": lists})


def _slot(identity: RowId) -> str:
    return repr((identity.name, identity.nth))


def _line(record: Record) -> dict[str, object]:
    return record.model_dump(mode="json", exclude_defaults=True)
