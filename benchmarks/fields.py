"""Does a schema cost right answers? The share of right fields with one and without, on the app's default settings.

python -m benchmarks.fields

Both sides get the same prompt, which names the keys. A free answer is judged kindly: its JSON may stand among other
words, and a number may be a string or the other way round.
"""

import argparse
import contextlib
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.common import hardware_name, print_table
from mistral_serve import LLM, Settings
from mistral_serve.entrypoints.inferless import answer_batch

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct", "demo"]
CUSTOMERS = ["Alder Foods", "Brandt Logistik", "Casa Verde", "Dunmore Ltd", "Eriksen Marine", "Fuji Optics"]
GOODS = ["cable", "toner", "paper", "glue", "tape", "ink", "wire", "chalk"]
TEXT, NUMBER, NULL = {"type": "string"}, {"type": "number"}, {"type": "null"}

Record = dict[str, Any]
Case = tuple[str, Record]  # a document, and what it says


def invoice(draw: random.Random) -> Case:
    number, customer, total = f"INV-{draw.randrange(1000, 9999)}", draw.choice(CUSTOMERS), draw.randrange(10**4, 10**6)
    text = f"Invoice {number}\nCustomer: {customer}\nTotal: {total / 100:.2f} EUR"
    return text, {"number": number, "customer": customer, "total": total / 100}


def bill(draw: random.Random) -> Case:
    """An amount as a model would rather quote it, and in every other bill none at all."""
    _, truth = invoice(draw)
    truth["total"] = draw.choice([truth["total"], None])
    last = f"Amount due: ${truth['total']:.2f}" if truth["total"] else "Status: draft"
    return f"Invoice number: {truth['number']}\nBill to: {truth['customer']}\n{last}", truth


def delivery(draw: random.Random) -> Case:
    date = f"{draw.randrange(2020, 2028)}-{draw.randrange(1, 13):02}-{draw.randrange(1, 29):02}"
    order, floor, carrier = draw.randrange(10**4, 10**5), draw.randrange(1, 5), draw.choice(["truck", "rail", "ship"])
    text = f"Delivery note\nOrder: {order}\nDate: {date}\nFloor: {floor}\nCarrier: {carrier}"
    return text, {"order": order, "date": date, "floor": floor, "carrier": carrier}


def packing_list(draw: random.Random) -> Case:
    items = [{"name": name, "quantity": draw.randrange(2, 99)} for name in draw.sample(GOODS, draw.randrange(2, 4))]
    return "Packing list\n" + "\n".join(f"{item['quantity']} x {item['name']}" for item in items), {"items": items}


def record(**fields: Any) -> Record:
    return {"type": "object", "properties": fields, "required": list(fields)}


@dataclass(frozen=True)
class Task:
    draw: Callable[[random.Random], Case]
    keys: str
    schemas: dict[str, Record]


TASKS = [
    Task(
        invoice,
        "number, customer and total",
        {
            "total a number": record(number=TEXT, customer=TEXT, total=NUMBER),
            "total a string": record(number=TEXT, customer=TEXT, total=TEXT),
            "total a string or null": record(number=TEXT, customer=TEXT, total={"anyOf": [TEXT, NULL]}),
            "total a number or null, first": record(total={"anyOf": [NUMBER, NULL]}, number=TEXT, customer=TEXT),
            "no key required": record(number=TEXT, customer=TEXT, total=NUMBER) | {"required": []},
        },
    ),
    Task(
        bill,
        "number, customer and total",
        {"dollars or null": record(number=TEXT, customer=TEXT, total={"type": ["number", "null"]})},
    ),
    Task(
        delivery,
        "order, date, floor and carrier",
        {
            "a date and two enums": record(
                order=TEXT,
                date=TEXT | {"format": "date"},
                floor={"enum": ["1", "2", "3", "4"]},
                carrier={"enum": ["truck", "rail", "ship"]},
            ),
            "integers or null": record(
                order={"type": ["integer", "null"]}, date=TEXT, floor={"type": ["integer", "null"]}, carrier=TEXT
            ),
        },
    ),
    Task(
        packing_list,
        "items, a list in which each item has a name and a quantity",
        {"a list": record(items={"type": "array", "items": record(name=TEXT, quantity={"type": "integer"})})},
    ),
]


def parsed(answer: str) -> Any:
    """The first JSON object in an answer, if there is one."""
    with contextlib.suppress(ValueError):
        return json.JSONDecoder().raw_decode(answer, answer.index("{"))[0]


def right_fields(found: Any, truth: Any) -> list[bool]:
    """One verdict for each value of the truth."""
    if isinstance(truth, dict):
        found = {key.lower(): value for key, value in found.items()} if isinstance(found, dict) else {}
        return [verdict for key, value in truth.items() for verdict in right_fields(found.get(key), value)]
    if isinstance(truth, list):
        found = dict(enumerate(found)) if isinstance(found, list) else {}
        return [verdict for index, value in enumerate(truth) for verdict in right_fields(found.get(index), value)]
    if truth is None:
        return [found in (None, "", "N/A")]
    if isinstance(truth, str):
        return [str(found).lower() == truth.lower()]
    with contextlib.suppress(ValueError):
        return [float(str(found).removesuffix("EUR").removeprefix("$")) == truth]
    return [False]


def score(llm: LLM, task: Task, cases: list[Case], schema: Record | None, show: bool) -> list[bool]:
    prompts = [f"{text}\n\nGive this as JSON, with the keys {task.keys}." for text, _ in cases]
    # The limit only cuts short a small model that rambles on.
    answers = answer_batch(llm, [{"prompt": prompt, "json_schema": schema, "max_tokens": 120} for prompt in prompts])
    verdicts = []
    for answer, (_, truth) in zip(answers, cases, strict=True):
        verdicts += (own := right_fields(parsed(answer["generated_text"]), truth))
        if show and not all(own):
            print(f"{answer['generated_text']!r:.200} for {truth}")
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", help="a hub id or a folder; may be repeated")
    parser.add_argument("--documents", type=int, default=16, help="of each kind")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show-wrong", action="store_true")
    args = parser.parse_args()

    print(f"{hardware_name()}; {args.documents} documents of each kind\n")
    for model in args.model or MODELS:
        rows: list[list[Any]] = []
        with LLM(Settings(model=model)) as llm:
            for task in TASKS:
                draw = random.Random(args.seed)
                cases = [task.draw(draw) for _ in range(args.documents)]
                free = score(llm, task, cases, None, args.show_wrong)
                for name, schema in task.schemas.items():
                    rows.append([name, len(free), sum(free), sum(score(llm, task, cases, schema, args.show_wrong))])
        rows.append(["all", *(sum(row[column] for row in rows) for column in (1, 2, 3))])
        print_table([model, "Fields", "Right, free", "Right, with the schema"], rows)


if __name__ == "__main__":
    main()
