"""What gets an amount such as 3.371,93 out of an invoice right: the schema's type, a description, or the prompt?

python -m benchmarks.amounts
"""

import argparse
import random
from typing import Any

from babel.numbers import format_decimal

from benchmarks.common import hardware_name, print_table
from benchmarks.fields import NUMBER, TEXT, parsed, record
from mistral_serve import LLM, ChatRequest, Settings

ASK = "Give the total as JSON, with the key total."
RULE = "Write it with a decimal point and no thousands separator, so 1.234,50 is 1234.50."
LABELS = {"de": "Gesamtbetrag", "fr": "Total TTC", "en": "Total"}

# The prompt, and the schema.
WAYS: dict[str, tuple[str, dict[str, Any] | None]] = {
    "no schema": (ASK, None),
    "a number": (ASK, record(total=NUMBER)),
    "a number, with a rule in its description": (ASK, record(total=NUMBER | {"description": RULE})),
    "a number, with a rule in the prompt": (f"{ASK} {RULE}", record(total=NUMBER)),
    "a number or a string": (ASK, record(total={"type": ["number", "string"]})),
    "a string": (ASK, record(total=TEXT)),
    "a string, then a number": (ASK, record(total_as_printed=TEXT, total=NUMBER)),
}


def is_right(answer: str, total: float, printed: str) -> bool:
    """As a number, or as it is printed."""
    found = (parsed(answer) or {}).get("total")
    return found == total or str(found).removesuffix("EUR").strip() in (printed, f"{total:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--amounts", type=int, default=8, help="in each language")
    parser.add_argument("--show", action="store_true", help="print the first answer of each kind")
    args = parser.parse_args()
    draw = random.Random(0)
    totals = [draw.randrange(10**5, 10**6) / 100 for _ in range(args.amounts)]

    def right(llm: LLM, prompt: str, schema: dict[str, Any] | None, language: str) -> int:
        printed = [format_decimal(total, "#,##0.00", language).replace("\u202f", " ") for total in totals]
        turns = [{"role": "user", "content": f"{LABELS[language]}: {each} EUR\n\n{prompt}"} for each in printed]
        options = {"json_schema": schema, "temperature": 0, "max_tokens": 40 if schema else 25}
        started = [llm.submit(ChatRequest.parse({"messages": [turn], **options})) for turn in turns]
        answers = [each.result().text for each in started]
        if args.show:
            print(f"{printed[0]}: {answers[0]!r}", flush=True)
        return sum(map(is_right, answers, totals, printed))

    print(f"{args.model} on {hardware_name()}; right of {args.amounts}\n")
    with LLM(Settings(model=args.model)) as llm:
        rows = ([name, *(right(llm, *way, language) for language in LABELS)] for name, way in WAYS.items())
        print_table(["The total is asked as", "3.371,93", "3 371,93", "3,371.93"], list(rows))


if __name__ == "__main__":
    main()
