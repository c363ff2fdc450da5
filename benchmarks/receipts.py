"""Whether confidence finds the wrong values, on drawn receipts of which some are blurred or blank."""

import argparse
import datetime
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFilter, ImageFont

from benchmarks.common import hardware_name, print_table
from mistral_serve import LLM, ChatRequest, Reply, Settings
from testbed.pictures import image_part

SCHEMA = json.loads((Path(__file__).parents[1] / "examples/receipts.schema.json").read_text())
PROMPT = "Read this receipt. Give the shop, the date, the total and how it was paid, as JSON."
FIELDS = list(SCHEMA["properties"])
CONDITIONS = ["sharp"] * 6 + ["blurred"] * 3 + ["blank"]

OWNERS = ["Corner", "Harbour", "Maple", "Station", "Golden", "Riverside", "Northgate", "Willow"]
TRADES = ["Bakery", "Books", "Cafe", "Hardware", "Market", "Pharmacy"]
GOODS = ["Bread", "Coffee", "Notebook", "Tape", "Apples", "Soap", "Batteries", "Tea"]


@dataclass(frozen=True)
class Receipt:
    condition: str
    picture: Image.Image
    values: dict[str, Any]


@dataclass(frozen=True)
class Reading:
    """Of one value, or of a whole receipt."""

    field: str
    condition: str
    wrong: bool
    confidence: float


def draw(lines: list[tuple[str, str]], paper: int) -> Image.Image:
    """Each line has a left and a right side."""
    picture = Image.new("L", (512, 512), paper)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(34)
    for row, (left, right) in enumerate(lines):
        pen.text((40, 40 + 60 * row), left, 0, font=font)
        pen.text((472, 40 + 60 * row), right, 0, font=font, anchor="ra")
    return picture


def make_receipt(condition: str, generator: random.Random) -> Receipt:
    paper = generator.randint(215, 255)
    if condition == "blank":
        return Receipt(condition, draw([], paper), dict.fromkeys(FIELDS))
    cents = {name: generator.randrange(100, 4000) for name in generator.sample(GOODS, generator.randint(1, 3))}
    shop = f"{generator.choice(OWNERS)} {generator.choice(TRADES)}"
    date = str(datetime.date(2025, 1, 1) + datetime.timedelta(generator.randrange(365)))
    total, paid_by = sum(cents.values()) / 100, generator.choice(["cash", "card"])
    items = [(name, f"{price / 100:.2f}") for name, price in cents.items()]
    picture = draw([(shop, ""), ("Date", date), *items, ("TOTAL", f"{total:.2f}"), (f"Paid by {paid_by}", "")], paper)
    if condition == "blurred":  # from soft to past reading
        picture = picture.filter(ImageFilter.GaussianBlur(generator.uniform(2, 7)))
    return Receipt(condition, picture, {"shop": shop, "date": date, "total": total, "paid_by": paid_by})


def judge(receipt: Receipt, reply: Reply) -> Iterator[Reading]:
    """A name is right in any letter case. On a blank page, only null is right."""
    assert reply.confidence, f"the reply was cut off: {reply.text}"
    answer = json.loads(reply.text)
    for field, value in receipt.values.items():
        given = answer[field]
        same = given.casefold() == value.casefold() if isinstance(given, str) and value else given == value
        yield Reading(field, receipt.condition, not same, reply.confidence[field,])


def accuracy(readings: list[Reading]) -> str:
    return f"{sum(not reading.wrong for reading in readings)} of {len(readings)}"


def ranking(readings: list[Reading]) -> list[object]:
    """Wrong values; those in the least confident fifth; as many by chance and at best; and the area under the ROC."""
    fifth = sorted(readings, key=lambda reading: reading.confidence)[: len(readings) // 5]
    wrong = [reading.confidence for reading in readings if reading.wrong]
    right = [reading.confidence for reading in readings if not reading.wrong]
    pairs = [(low < high) + (low == high) / 2 for low in wrong for high in right]
    found, by_chance = sum(reading.wrong for reading in fifth), len(wrong) * len(fifth) / len(readings)
    area = f"{sum(pairs) / len(pairs):.2f}" if pairs else ""
    return [len(wrong), found, f"{by_chance:.1f}", min(len(wrong), len(fifth)), area]


def report(by_receipt: list[list[Reading]], thresholds: list[float]) -> None:
    values = [reading for readings in by_receipt for reading in readings]
    rows = [
        Reading("", each[0].condition, any(one.wrong for one in each), min(one.confidence for one in each))
        for each in by_receipt
    ]
    groups = {f"`{field}`": [reading for reading in values if reading.field == field] for field in FIELDS}
    groups |= {"all values": values, "whole receipts": rows}
    conditions = list(dict.fromkeys(CONDITIONS))

    def accuracies(readings: list[Reading]) -> list[str]:
        subsets = [[reading for reading in readings if reading.condition == name] for name in conditions]
        return list(map(accuracy, [readings, *subsets]))

    print_table(["", "right", *conditions], ([name, *accuracies(group)] for name, group in groups.items()))
    print_table(
        ["", "wrong", "of them in the least confident fifth", "by chance", "at best", "AUROC"],
        ([name, *ranking(group)] for name, group in groups.items()),
    )
    print_table(
        ["confidence", "values right"],
        (
            [f"{low:g} to {high:g}", accuracy([one for one in values if low <= min(one.confidence, 0.999) < high])]
            for low, high in zip([0, *thresholds], [*thresholds, 1], strict=True)
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--receipts", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    generator = random.Random(args.seed)
    receipts = [make_receipt(CONDITIONS[number % len(CONDITIONS)], generator) for number in range(args.receipts)]
    options = {"json_schema": SCHEMA, "confidence": True, "temperature": 0, "max_tokens": 150}
    requests = [
        ChatRequest.parse({"messages": [{"role": "user", "content": [image_part(each.picture), PROMPT]}], **options})
        for each in receipts
    ]
    with LLM(Settings(model=args.model)) as llm:
        replies = [generation.result() for generation in [llm.submit(request) for request in requests]]
    print(f"{args.model} on {hardware_name()}; {args.receipts} receipts, seed {args.seed}\n")
    report([list(judge(*pair)) for pair in zip(receipts, replies, strict=True)], thresholds=[0.5, 0.9, 0.99])


if __name__ == "__main__":
    main()
