"""What a schema costs or saves: tokens/s from the first token on, beside free text of the same length and prompt."""

import argparse
from statistics import median
from typing import Any

import torch

from benchmarks.common import hardware_name, print_table
from mistral_serve import LLM, Settings
from mistral_serve.chat.grammar.outline import instruction
from mistral_serve.engine.guessing import Guessing
from testbed import models


def record(fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": fields, "required": list(fields)}


CHECKS = [
    "is_the_invoice_already_paid", "has_a_purchase_order_number", "mentions_a_late_payment_fee",
    "is_addressed_to_a_company", "includes_value_added_tax", "lists_more_than_one_product",
    "is_signed_by_the_supplier", "needs_a_managers_approval",
]  # fmt: skip
CITY = {
    "name": {"type": "string"},
    "country": {"type": "string", "pattern": "^[A-Z]{2}$"},
    "size": {"enum": ["small", "medium", "large"]},
    "population": {"type": "integer", "minimum": 0, "maximum": 50_000_000},
}
TASKS = {
    "Eight long keys with booleans": (
        "Check invoice {}: ACME Ltd owes 120 euros with tax for two chairs.",
        record({key: {"type": "boolean"} for key in CHECKS}),
    ),
    "A list of short records": ("List {} cities as JSON.", {"type": "array", "items": record(CITY), "minItems": 1000}),
}


def answer(llm: LLM, prompts: list[list[Any]], **options: Any) -> tuple[float, list[list[int]]]:
    """Tokens/s, and the tokens. The prompts are cached first, so that the callers start together."""
    for prompt in prompts:
        llm.chat(prompt, **options | {"max_tokens": 1})
    streams = [llm.stream(prompt, temperature=0, **options) for prompt in prompts]
    replies = [stream.result().token_ids for stream in streams]
    moments = [moment for stream in streams for moment in stream.timings.tokens]
    return (len(moments) - len(prompts)) / (max(moments) - min(moments)), replies


def compare(llm: LLM, question: str, schema: dict[str, Any], callers: int, tokens: int) -> list[float]:
    """Free text, the schema with a pass for each token, and the schema as it is served."""
    assert llm._engine.engine
    scheduler, speeds, replies = llm._engine.engine.scheduler, [], []
    prompts = [[{"role": "user", "content": question.format(20 + index)}] for index in range(callers)]
    for guessing in (Guessing(), scheduler.guessing):
        scheduler.guessing = guessing
        speed, token_ids = answer(llm, prompts, json_schema=schema, max_tokens=tokens)
        speeds.append(speed)
        replies.append(token_ids)
    assert replies[0] == replies[1]
    outlined = [[{"role": "system", "content": instruction(schema)}, *prompt] for prompt in prompts]
    return [answer(llm, outlined, ignore_eos=True, max_tokens=len(replies[0][0]))[0], *speeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id or a folder (default: the transplant)")
    parser.add_argument("--callers", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=128, help="the most in a reply")
    parser.add_argument("--rounds", type=int, default=3, help="the contenders take turns, and the median counts")
    args = parser.parse_args()
    torch.set_num_threads(1)

    rows = []
    # With no prompt lookup, since JSON repeats itself more than prose does.
    with LLM(Settings(model=args.model or str(models.transplant()), prompt_lookup=False)) as llm:
        for task, (question, schema) in TASKS.items():
            for callers in args.callers:
                rounds = [compare(llm, question, schema, callers, args.tokens) for _ in range(args.rounds)]
                free, *others = map(median, zip(*rounds, strict=True))
                rows.append([task, callers, f"{free:.1f}", *(f"{speed / free:.2f}" for speed in others)])

    print(f"{hardware_name()}; the median of {args.rounds}\n")
    print_table(["Schema", "Callers", "Free text, tokens/s", "Times that, with a pass for each token", "Ours"], rows)


if __name__ == "__main__":
    main()
