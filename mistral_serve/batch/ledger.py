"""One run's bookkeeping: which rows are to do, and every answer in the rows' order.

It is a nameless SQLite file in the temporary folder, so memory stays flat however long the job, and a kill leaves
nothing behind. What must outlive the run is in the journal.
"""

import pickle
import sqlite3
from collections.abc import Callable, Container, Iterable, Iterator

from mistral_serve.batch.answers import Answer
from mistral_serve.batch.journal import Entry
from mistral_serve.batch.prompts import Question

_TABLES = """
CREATE TABLE saved (key, row, answer);  -- from the journal, and not yet claimed by a row
CREATE INDEX saved_by_key ON saved (key, row);
CREATE TABLE asked (row INTEGER PRIMARY KEY, key, question);
CREATE TABLE answered (row INTEGER PRIMARY KEY, answer);
"""
_TO_DO = "FROM asked WHERE NOT EXISTS (SELECT 1 FROM answered WHERE answered.row = asked.row)"


class Ledger:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_TABLES)

    def close(self) -> None:
        self._db.close()

    def ask(self, row: int, key: str, question: Question) -> None:
        self._db.execute("INSERT INTO asked VALUES (?, ?, ?)", (row, key, pickle.dumps(question)))

    def settle(self, row: int, answer: Answer) -> bool:
        """Keep a row's first answer, and say whether this was it."""
        values = (row, pickle.dumps(answer))
        return self._db.execute("INSERT OR IGNORE INTO answered VALUES (?, ?)", values).rowcount == 1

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
