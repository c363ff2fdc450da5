"""Which of the rows that the job wrote each row of an edited OUTPUT began as."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from mistral_serve.batch.corrections.grids import Row
from mistral_serve.batch.corrections.resaving import Saving, loosely
from mistral_serve.batch.corrections.stored import Record
from mistral_serve.batch.row_identity import noted

Versions = list[Record]  # of one row, as each run that changed it wrote it, with the last being what an edit is held to

_ANY_SAVING = Saving(is_csv=True)


def _in_ascii(value: Any) -> str:
    return re.sub(r"[^ ->@-~]", "", loosely(value))  # what is left after a wrong encoding


def is_json(text: str) -> bool:
    return text.startswith(("{", "["))


class Origins:
    """Each is given out once, so that a row which was copied has none."""

    def __init__(self, records: Iterable[Record], naming: list[str], given: list[str]) -> None:
        """`given` are INPUT's columns, and `naming` those of them that a person knows a row by."""
        self._ways: list[tuple[list[str], Callable[[Any], str]]] = [
            (given, loosely),
            (naming, loosely),
            (naming, _in_ascii),
        ]
        self._versions: dict[object, list[tuple[int, Record]]] = defaultdict(list)
        self._slots: dict[object, dict[object, None]] = defaultdict(dict)
        self._taken: set[object] = set()
        for age, record in enumerate(records):
            self._versions[slot := (record.wrote.id.name, record.wrote.id.nth)].append((age, record))
            for key in self._keys(record.around):
                self._slots[key][slot] = None

    def knows(self, row: Row) -> bool:
        return any(key in self._slots for key in self._keys({name: cell.value for name, cell in row.items()})[:2])

    def take(self, row: Row) -> Versions:
        texts = {name: noted(cell.value).strip() for name, cell in row.items()}
        answer = texts.get("generated_text", "")

        def versions(slot: object) -> list[tuple[int, Record]]:
            # A workbook that was open during a run is saved with older answers. Nobody retypes a whole answer in
            # JSON, so that tells the two apart. A plain answer may well be corrected to what an earlier run gave.
            return sorted(
                self._versions[slot],
                key=lambda each: is_json(answer) and each[1].answer["generated_text"].strip() == answer,
            )

        def likeness(slot: object) -> tuple[int, int, int]:
            age, record = versions(slot)[-1]
            shown = record.answer | {
                name: noted(cell.value) for name, cell in record.wrote.cells.items() if cell.changed
            }
            around = sum(_ANY_SAVING.keeps(name, text, texts.get(name)) for name, text in record.around.items())
            return around, sum(texts.get(name) == text.strip() for name, text in shown.items()), age

        for key in self._keys({name: cell.value for name, cell in row.items()}):
            if free := [slot for slot in self._slots.get(key, ()) if slot not in self._taken]:
                self._taken.add(slot := max(free, key=likeness) if free[1:] else free[0])
                return [record for _, record in versions(slot)]
            if key in self._slots and key[0]:
                break
        return []

    def _keys(self, cells: dict[str, Any]) -> list[tuple[int, tuple[str, ...]]]:
        return [(way, tuple(spelt(cells.get(name)) for name in names)) for way, (names, spelt) in enumerate(self._ways)]
