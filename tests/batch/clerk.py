"""Jobs whose answers a test decides, and a person at a spreadsheet. Any answerer will do for what follows an answer."""

import csv
import json
from contextlib import contextmanager

import openpyxl

from mistral_serve import Reply, Settings
from mistral_serve.batch import Job, run
from mistral_serve.batch.answerer import Replies
from mistral_serve.errors import EngineError
from tests.batch.files import an_object, read_csv, read_xlsx, values

LINE = an_object(name={"type": "string"}, price={"type": "number"})
BILL = an_object(
    number={"type": "string"},
    date={"type": "string", "format": "date"},
    total={"type": ["number", "null"]},
    paid={"type": "boolean"},
    lines={"type": "array", "items": LINE},
)
SETTINGS = Settings()
GREEN, YELLOW, ORANGE = "FFC6EFCE", "FFFFEB9C", "FFFFCC99"


class Dictated:
    """`answer` gets a request with its files, and gives a value, a text, or None for a failure."""

    def __init__(self, answer, score=0.5123456789123456, meanwhile=None):
        self._answer, self._score, self._meanwhile = answer, score, meanwhile

    def fingerprint(self):
        return ["dictated"]

    @contextmanager
    def start(self):
        def answer_all(tasks, done):
            for task in tasks:
                value = self._answer(task.with_files(SETTINGS))
                text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
                scores = dict.fromkeys(paths_in(value), self._score) if task.request.confidence else None
                reply = Reply(text, "stop", [1], [1], 0, [], None, confidence=scores)
                done(task.row, EngineError("it is busy") if value is None else Replies("dictated", [reply]))

        if self._meanwhile:
            self._meanwhile()
        yield answer_all


def paths_in(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for step, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from paths_in(each, (*path, step))


def bill(n, **changes):
    lines = [{"name": "Tea", "price": 1.5}, {"name": "Café", "price": n + 0.25}]
    return {
        "number": f"00{n}",
        "date": f"2027-03-{n + 1:02}",
        "total": n + 0.375,
        "paid": True,
        "lines": lines,
    } | changes


class Office:
    """A folder of documents, each of which is the JSON that will be read from it, and the job's OUTPUT."""

    def __init__(self, folder, suffix, count=3):
        self.inbox, self.output = folder / "inbox", folder / f"ledger.{suffix}"
        self.inbox.mkdir()
        for n in range(count):
            self.put(f"{n}.png", bill(n))

    def put(self, name, value):
        (self.inbox / name).write_text(json.dumps(value))

    def run(self, prompt="Read", schema=BILL, misread=None, meanwhile=None, confidence=True, **arguments):
        def answer(request):
            value = json.loads(request.messages[0].content[0].data)
            return value and {
                name: each for name, each in (value | (misread or {})).items() if name in schema["properties"]
            }

        job = Job(
            self.inbox, self.output, prompt, options={"json_schema": schema, "confidence": confidence}, **arguments
        )
        return run(job, SETTINGS, Dictated(answer, meanwhile=meanwhile))

    def rows(self):
        return {row["image"]: row for row in rows_of(self.output)}

    def fill(self, name, column):
        return next(fill_of(row[column]) for row in read_xlsx(self.output)["results"] if row["image"].value == name)

    def type(self, name, **cells):
        with editing(self.output) as table:
            for column, value in cells.items():
                table.set(name, column, value)


def fill_of(cell):
    return cell.fill.fgColor.rgb if cell.fill.fill_type else None


def rows_of(path):
    if path.suffix == ".xlsx":
        return values(next(iter(read_xlsx(path).values())))
    header, *rows = read_csv(path)
    return [{name: cell or None for name, cell in zip(header, row, strict=True)} for row in rows]


class Grid(list):
    """Rows of values, with the header first."""

    def set(self, name, column, value):
        if column not in self[0]:
            for row in self:
                row.append(None if row is not self[0] else column)
        self.row(name)[self[0].index(column)] = value

    def row(self, name):
        return next(row for row in self if name in row[:2])

    def turn_over(self):
        self[1:] = self[:0:-1]


@contextmanager
def editing(path, sheet="results", **dialect):
    if path.suffix == ".csv":
        yield (grid := Grid(read_csv(path)))
        with path.open("w", encoding=dialect.pop("encoding", "utf-8-sig"), errors="replace", newline="") as file:
            csv.writer(file, **dialect).writerows(grid)
        return
    book = openpyxl.load_workbook(path)
    yield (grid := Grid(map(list, book[sheet].values)))
    book[sheet].delete_rows(1, book[sheet].max_row)
    for line, row in enumerate(grid, start=1):
        for place, value in enumerate(row, start=1):
            book[sheet].cell(line, place, value)
    book.save(path)
