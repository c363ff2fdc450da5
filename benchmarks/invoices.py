"""How many of a job's wrong cells its workbook marks, by confidence alone and with sources, on 50 drawn invoices.

python -m benchmarks.invoices FOLDER

The invoices and the job's journal stay in FOLDER, so a run carries on, and a second one loads no model.
"""

import argparse
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openpyxl

from benchmarks.common import hardware_name, print_table
from benchmarks.drawn_invoices import draw_invoices
from benchmarks.fields import NUMBER, TEXT, record
from mistral_serve import Settings
from mistral_serve.batch import Engine, Job, run
from mistral_serve.batch.answerer import AnswerAll, Done, Task
from mistral_serve.batch.scoring.evaluate import evaluate
from mistral_serve.batch.writers.columns import NOT_FOUND
from mistral_serve.documents.limits import Limits
from mistral_serve.documents.reading import read_document
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import Part

PROMPT = (
    "Read this invoice. Give the vendor, its number, its date, the due date, the net amount and the total, as JSON."
)
NAME = TEXT | {"maxLength": 40}
# Of a date and an amount.
TYPES = {"printed": (TEXT | {"maxLength": 30}, TEXT | {"maxLength": 16}), "typed": (TEXT | {"format": "date"}, NUMBER)}


class TextOnly(Engine):
    """Gives the model each page's text without its picture, so that a small model with no eyes can do the job."""

    @contextmanager
    def start(self) -> Iterator[AnswerAll]:
        with super().start() as answer_all:

            def answer_texts(tasks: Iterable[Task], done: Done) -> None:
                answer_all(map(self._as_text, tasks), done)

            yield answer_texts

    def _as_text(self, task: Task) -> Task:
        [message] = task.with_files(self.settings).messages
        file, prompt = message.content
        assert file.data
        pages = wait_for(read_document(file.data, Limits(self.settings))).pages.values()
        content = [*(Part(type="text", text=page.text) for page in pages), prompt]
        messages = [message.model_copy(update={"content": content})]
        return task._replace(request=task.request.model_copy(update={"messages": messages}))


def cells_of(workbook: Path) -> dict[tuple[str, str], Any]:
    header, *rows = openpyxl.load_workbook(workbook)["results"].iter_rows()
    return {(row[0].value, name.value): cell for row in rows for name, cell in zip(header, row, strict=True)}


def share(part: set[Any], whole: set[Any]) -> str:
    return f"{len(part & whole)} of {len(whole)}" + (f" ({len(part & whole) / len(whole):.0%})" if whole else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--pictures", action="store_true", help="show the pages too, to a model that can see")
    parser.add_argument("--values", choices=TYPES, default="printed", help="as strings, or as ISO dates and numbers")
    parser.add_argument("--invoices", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    inbox, truth, output = args.folder / "invoices", args.folder / "truth.jsonl", args.folder / "ledger.xlsx"
    inbox.mkdir(parents=True, exist_ok=True)
    known = draw_invoices(inbox, args.invoices, args.seed)
    truth.write_text("".join(json.dumps(row) + "\n" for row in known))
    date, amount = TYPES[args.values]
    schema = record(vendor=NAME, number=NAME, date=date, due_date=date, net=amount, total=amount)
    options = {"json_schema": schema, "confidence": True, "temperature": 0, "max_tokens": 200}
    fields, settings = list(schema["properties"]), Settings(model=args.model)
    cells = {(row["image"], field) for row in known for field in fields}
    answerer, marked = (Engine if args.pictures else TextOnly)(settings), {}
    for name, sources in {"confidence": False, "confidence and sources": True}.items():
        run(Job(inbox, output, PROMPT, options=options, sources=sources), settings, answerer)
        shown = cells_of(output)
        marked[name] = {cell for cell in cells if shown[cell].fill.fill_type}
    marked["sources"] = {(row, field) for row, field in cells if shown[row, f"{field}_source"].value == NOT_FOUND}
    wrong = {(cell["row"], cell["field"]) for cell in evaluate([output], truth)["wrong"]}

    print(f"{args.model} on {hardware_name()}; seed {args.seed}; {share(wrong, cells)} cells are wrong\n")
    print_table(
        ["Marked by", "Of the wrong cells", "Of the right ones", "Of all"],
        ([name, share(each, wrong), share(each, cells - wrong), share(each, cells)] for name, each in marked.items()),
    )
    columns = {field: {cell for cell in cells if cell[1] == field} for field in fields}
    print_table(
        ["Field", "Wrong", *(f"Of those, marked by {name}" for name in marked)],
        (
            [field, share(wrong, own), *(share(each, wrong & own) for each in marked.values())]
            for field, own in columns.items()
        ),
    )


if __name__ == "__main__":
    main()
