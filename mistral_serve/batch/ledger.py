"""One run's bookkeeping: which rows are to do, and every answer in the rows' order.

It is a nameless SQLite file in the temporary folder, so memory stays flat however long the job, and a kill leaves
nothing behind. What must outlive the run is in the journal.
"""

import pickle
import sqlite3
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from mistral_serve.batch.answers import Answer
from mistral_serve.batch.journal import Entry
from mistral_serve.batch.prompts import Question
from mistral_serve.batch.row_identity import RowId

_TABLES = """
CREATE TABLE saved (key, row, answer);  -- from the journal, and not yet claimed by a row
CREATE INDEX saved_by_key ON saved (key, row);
CREATE TABLE asked (row INTEGER PRIMARY KEY, key, question);
CREATE TABLE answered (row INTEGER PRIMARY KEY, answer);
CREATE TABLE named (row INTEGER PRIMARY KEY, name, identity);
CREATE TABLE remembered (key PRIMARY KEY, value);
CREATE TABLE held_back (line);
"""
_TO_DO = "FROM asked WHERE NOT EXISTS (SELECT 1 FROM answered WHERE answered.row = asked.row)"


class Ledger:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_TABLES)

    def close(self) -> None:
        self._db.close()

    def name(self, row: int, identity: RowId) -> None:
        self._db.execute("INSERT INTO named VALUES (?, ?, ?)", (row, repr(identity.name), pickle.dumps(identity)))

    def identities(self) -> Iterator[RowId]:
        nth = "(count(*) OVER (PARTITION BY name) > 1) * row_number() OVER (PARTITION BY name ORDER BY row)"
        rows = self._db.execute(f"SELECT identity, {nth} FROM named ORDER BY row")
        return (pickle.loads(identity)._replace(nth=nth) for identity, nth in rows)

    def count_rows(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM named").fetchone()[0])

    def remember(self, pairs: Iterable[tuple[str, Any]]) -> None:
        """In place of a dictionary with an item for each row. The last value of a key holds."""
        values = ((key, pickle.dumps(value)) for key, value in pairs)
        self._db.executemany("INSERT OR REPLACE INTO remembered VALUES (?, ?)", values)

    def recall(self, key: str) -> Any:
        found = self._db.execute("SELECT value FROM remembered WHERE key = ?", (key,)).fetchone()
        return pickle.loads(found[0]) if found else None

    def hold_back(self, line: dict[str, Any]) -> None:
        self._db.execute("INSERT INTO held_back VALUES (?)", (pickle.dumps(line),))

    def held_back(self) -> Iterator[dict[str, Any]]:
        return (pickle.loads(line) for (line,) in self._db.execute("SELECT line FROM held_back ORDER BY rowid"))

    def ask(self, row: int, key: str, question: Question) -> None:
        self._db.execute("INSERT INTO asked VALUES (?, ?, ?)", (row, key, pickle.dumps(question)))

    def settle(self, row: int, answer: Answer) -> bool:
        """Keep a row's first answer, and say whether this was it."""
        values = (row, pickle.dumps(answer))
        return self._db.execute("INSERT OR IGNORE INTO answered VALUES (?, ?)", values).rowcount == 1

    def amend(self, row: int, answer: Answer) -> None:
        self._db.execute("UPDATE answered SET answer = ? WHERE row = ?", (pickle.dumps(answer), row))

    def answer(self, row: int) -> Answer:
        """An empty one, while the row is to do."""
        found = self._db.execute("SELECT answer FROM answered WHERE row = ?", (row,)).fetchone()
        return pickle.loads(found[0]) if found else Answer()

    def reuse(self, entries: Iterable[Entry], holds: Callable[[Entry], bool]) -> int:
        """Give saved answers to the rows that ask the same, each to one row, and count them."""
        # One that does not hold gets no key, so that no row claims it.
        saved = ((entry.key if holds(entry) else None, entry.row, pickle.dumps(entry)) for entry in entries)
        self._db.executemany("INSERT INTO saved VALUES (?, ?, ?)", saved)
        reused = 0
        # First the rows that are where they were, so that rows which ask the same keep their own samples. Then those
        # that have moved: deleting one bad row must not cost the answers below it.
        for place in ("row = :row", "row != :row"):
            query = f"SELECT rowid, answer FROM saved WHERE key = :key AND {place} ORDER BY row LIMIT 1"
            for row, key in self._db.execute(f"SELECT row, key {_TO_DO} ORDER BY row"):
                if found := self._db.execute(query, {"key": key, "row": row}).fetchone():
                    self._db.execute("DELETE FROM saved WHERE rowid = ?", found[:1])
                    reused += self.settle(row, pickle.loads(found[1]))
        return reused

    def asked(self, row: int) -> tuple[str, Question]:
        key, question = self._db.execute("SELECT key, question FROM asked WHERE row = ?", (row,)).fetchone()
        return key, pickle.loads(question)

    def questions(self, keys: Container[str]) -> Iterator[tuple[str, Question]]:
        rows = self._db.execute("SELECT key, question FROM asked ORDER BY row")
        return ((key, pickle.loads(question)) for key, question in rows if key in keys)

    def to_do(self) -> Iterator[tuple[int, Question]]:
        rows = self._db.execute(f"SELECT row, question {_TO_DO} ORDER BY row")
        return ((row, pickle.loads(question)) for row, question in rows)

    def count_to_do(self) -> int:
        return int(self._db.execute(f"SELECT count(*) {_TO_DO}").fetchone()[0])

    def count_outdated(self) -> int:
        """Of the rows to do, those in whose place an answer was saved that no row could use."""
        return int(self._db.execute(f"SELECT count(*) {_TO_DO} AND row IN (SELECT row FROM saved)").fetchone()[0])

    def answers(self) -> Iterator[Answer]:
        rows = self._db.execute("SELECT answer FROM answered ORDER BY row")
        return (pickle.loads(answer) for (answer,) in rows)
