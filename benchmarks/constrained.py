"""What a grammar costs: tokens/s with and without one, for the same questions and the same number of tokens.

python -m benchmarks.constrained

A schema also adds its outline to the prompt. One contender reads that with no grammar, to tell the two costs apart.
"""

import argparse
import statistics
import time
from typing import Any

import torch

from benchmarks.common import hardware_name, print_table
from mistral_serve import LLM, Settings
from mistral_serve.chat.grammar.outline import instruction
from testbed import models

FIELDS = {
    "name": {"type": "string"},
    "country": {"type": "string", "pattern": "^[A-Z]{2}$"},
    "size": {"enum": ["small", "medium", "large"]},
    "population": {"type": "integer", "minimum": 0, "maximum": 50_000_000},
}
# So many cities that no reply ends early, and every contender keeps a full batch to the last step.
CITIES = {
    "type": "array",
    "items": {"type": "object", "properties": FIELDS, "required": list(FIELDS)},
    "minItems": 1000,
}
# The messages before the question, and the options.
CONTENDERS: dict[str, tuple[list[Any], dict[str, Any]]] = {
    "unconstrained": ([], {"ignore_eos": True}),
    "the outline alone": ([{"role": "system", "content": instruction(CITIES)}], {"ignore_eos": True}),
    "JSON Schema": ([], {"json_schema": CITIES}),
}


def tokens_per_second(llm: LLM, callers: int, tokens: int, contender: str) -> float:
    before, options = CONTENDERS[contender]
    prompts = [[*before, {"role": "user", "content": f"List {index + 20} cities as JSON."}] for index in range(callers)]
    start = time.perf_counter()
    streams = [llm.stream(prompt, max_tokens=tokens, temperature=0, **options) for prompt in prompts]
    made = sum(len(stream.result().token_ids) for stream in streams)
    assert made == callers * tokens
    return made / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id or a folder (default: the transplant)")
    parser.add_argument("--callers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=48, help="in each reply")
    parser.add_argument("--rounds", type=int, default=5, help="the contenders take turns, and the median counts")
    args = parser.parse_args()
    torch.set_num_threads(1)

    # Neither shortcut may favour one side: JSON repeats itself more than prose does.
    settings = Settings(model=args.model or str(models.transplant()), prefix_cache=False, prompt_lookup=False)
    speeds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    with LLM(settings) as llm:
        tokens_per_second(llm, args.callers, 2, "unconstrained")  # warms up the model, not the grammar
        for _ in range(args.rounds):
            for name in CONTENDERS:
                speeds[name].append(tokens_per_second(llm, args.callers, args.tokens, name))

    medians = {name: statistics.median(values) for name, values in speeds.items()}
    print(f"{hardware_name()}; {args.callers} callers, {args.tokens} tokens each, median of {args.rounds}\n")
    print_table(
        ["Replies", "Tokens/s", "Of unconstrained"],
        [[name, f"{speed:.1f}", f"{speed / medians['unconstrained']:.0%}"] for name, speed in medians.items()],
    )


if __name__ == "__main__":
    main()
