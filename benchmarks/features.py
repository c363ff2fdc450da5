"""The prefix cache, prompt lookup, fairness and memory growth, each beside its own absence in one run."""

import argparse
import time
from itertools import count, pairwise
from statistics import median
from typing import Any

import psutil
import torch
import transformers

from benchmarks.common import MiB, PeakMemory, hardware_name, in_new_process, print_table
from mistral_serve import LLM, ChatRequest, Settings
from mistral_serve.engine.guessing import Guessing
from mistral_serve.engine.step import Engine
from testbed import engines, models, pictures

PASSAGE = (
    "The ferry to Hartholm leaves the north pier at 7:40 on weekdays and at 9:15 on Sundays. Tickets cost 14 crowns "
    "for adults and 6 for children, and bicycles travel free. In winter the last boat returns at 16:30, so walkers "
    "should leave the lighthouse by three. Dogs must be kept on a lead near the nesting grounds."
)
COPYING = [
    {"role": "user", "content": "Repeat this text exactly:\nThe shop opens at nine and closes at six."},
    {"role": "assistant", "content": "The shop opens at nine and closes at six."},
    {"role": "user", "content": f"Repeat this text exactly:\n{PASSAGE}"},
]
OTHER = ["Describe a lighthouse.", "Why is the sky blue?", "Write a short story about a fox.", "How do I boil an egg?"]


def transplant_engine(kv_cache_tokens: int = 8192) -> Engine:
    return engines.engine_for(models.transplant(), quantization="nf4", dtype="auto", kv_cache_tokens=kv_cache_tokens)


def prefix() -> None:
    """Time to the first token of a new question after a 1,000-token prefix."""

    def first_token(prompt: list[int]) -> float:
        began = time.perf_counter()
        engines.generate(engine, [prompt], 1)
        return time.perf_counter() - began

    engine = transplant_engine()
    first_token(engines.random_ids(20))
    prefixes = [engines.random_ids(1000, seed) for seed in range(1, 4)]
    cold, warm = (
        median(first_token(shared + engines.random_ids(16, question)) for shared in prefixes) for question in (8, 9)
    )
    print_table(
        ["First token, new prefix", "Repeated prefix", "Ratio"],
        [[f"{cold:.2f} s", f"{warm:.3f} s", f"{cold / warm:.1f}"]],
    )


def lookup() -> None:
    """Whole replies with and without prompt lookup, in alternation, their prompts' time included."""
    rows = []
    with LLM(Settings(model=str(models.transplant()), kv_cache_tokens=2048, prefix_cache=False)) as llm:
        assert llm._engine.engine
        scheduler = llm._engine.engine.scheduler
        ways = {True: scheduler.guessing, False: Guessing()}

        def answers(requests: list[ChatRequest]) -> list[list[int]]:
            return [generation.result().token_ids for generation in list(map(llm.submit, requests))]

        questions = [[{"role": "user", "content": question}] for question in OTHER]
        for task, conversations, at_once, temperature in (
            ("copying", [COPYING], 1, 0),
            ("copying, sampled", [COPYING], 1, 0.15),
            ("copying, 4 at once", [COPYING], 4, 0),
            ("open questions", questions, 1, 0),
            ("open questions, 4 at once", questions[:1], 4, 0.7),
        ):
            options = {"max_tokens": 80, "temperature": temperature}
            groups = [[ChatRequest(messages=c, seed=n, **options) for n in range(at_once)] for c in conversations]
            seconds: dict[bool, list[float]] = {False: [], True: []}
            replies = {}
            for guessing in (False, True) * 3:
                scheduler.guessing = ways[guessing]
                began = time.perf_counter()
                replies[guessing] = [token_ids for group in groups for token_ids in answers(group)]
                seconds[guessing].append(time.perf_counter() - began)
            plain, guessed = (sum(map(len, replies[key])) / median(seconds[key]) for key in (False, True))
            rows.append(
                [task, f"{plain:.1f}", f"{guessed:.1f}", f"{guessed / plain:.2f}", replies[False] == replies[True]]
            )
    print_table(["Task", "Tokens/s without lookup", "With", "Ratio", "Same tokens"], rows)


def fairness() -> None:
    """The worst gap between a stream's tokens while another request's prompt is computed."""
    text = {"type": "text", "text": PASSAGE * 25}
    picture = pictures.image_part(pictures.noise(1540, 1540))
    rows = []
    for name, model, part in (("long prompt", models.transplant(), text), ("image", "demo", picture)):
        with LLM(Settings(model=str(model), kv_cache_tokens=8192)) as llm:
            llm.chat([{"role": "user", "content": [pictures.image_part(pictures.noise(28, 28))]}], max_tokens=1)
            stream = llm.stream([{"role": "user", "content": "Count."}], ignore_eos=True, temperature=1, seed=0)
            deltas = iter(stream)
            for _ in range(20):
                next(deltas)
            began = time.monotonic()
            reply = llm.chat([{"role": "user", "content": [part]}], max_tokens=1)
            took = time.monotonic() - began
            next(deltas)
            gaps = [later - earlier for earlier, later in pairwise(stream.timings.tokens)]
            stream.cancel()
        rows.append(
            [
                f"{name}, {len(reply.prompt_token_ids):,} tokens",
                *(f"{s:.3f}" for s in (took, median(gaps[:19]), max(gaps))),
            ]
        )
    print_table(["The other request", "It takes, s", "Usual gap, s", "Worst gap, s"], rows)


def crowding() -> None:
    """A document's time to its first token, alone and beside callers who keep sending questions. On the miniature."""
    engine = engines.engine_for(models.miniature(), quantization="nf4", dtype="auto", kv_cache_tokens=8192)
    seeds = count()

    def seconds_beside(callers: int) -> float:
        def ask(length: int) -> Any:
            return engines.submit(engine, engines.random_ids(length, next(seeds)), 1)[1]

        began, questions, document = time.perf_counter(), [ask(100) for _ in range(callers)], ask(2000)
        while not document.done():
            engine.step()
            questions = [ask(100) if question.done() else question for question in questions]
        seconds = time.perf_counter() - began
        engines.drain(engine)
        return seconds

    alone, beside = (median(seconds_beside(callers) for _ in range(5)) for callers in (0, 8))
    row = [f"{alone:.2f} s", f"{beside:.2f} s", f"{beside / alone:.1f}"]
    print_table(["2,000 tokens alone", "Beside 8 callers of 100 tokens", "Ratio"], [row])


def prompt_memory(length: int) -> float:
    set_up()
    engine = transplant_engine()
    engines.generate(engine, [engines.random_ids(8, seed=1)], 2)
    with PeakMemory(engine.runner.decoder.device) as idle:
        pass
    with PeakMemory(engine.runner.decoder.device) as busy:
        engines.generate(engine, [engines.random_ids(length)], 2)
    return busy.mib - idle.mib


def growth() -> None:
    """Memory that a prompt needs beyond the weights and the cache, which are fixed at start-up."""
    rows = [[f"{length:,}", f"{in_new_process(prompt_memory, length):.0f}"] for length in (500, 2500, 5000)]
    print_table(["Prompt tokens", "Extra MiB at the peak"], rows)


def flatness() -> None:
    """Resident memory over 1,000 distinct requests."""
    process, rows = psutil.Process(), []
    before = process.memory_info().rss
    engine = transplant_engine(kv_cache_tokens=2048)
    rows.append(["imports", f"{before / MiB:,.0f}"])
    for done in range(0, 1001, 20):
        if done in (0, 100, 500, 1000):
            rows.append([f"{done:,} requests", f"{process.memory_info().rss / MiB:,.0f}"])
        prompts = [engines.random_ids(8 + seed % 16, seed) for seed in range(done, min(done + 20, 1000))]
        engines.generate(engine, prompts, 4, temperature=1)
    print_table(["After", "Resident MiB"], rows)


def set_up() -> None:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)


def main() -> None:
    parts = {part.__name__: part for part in (flatness, prefix, lookup, fairness, crowding, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    names = parser.parse_args().only
    set_up()
    print(f"On {hardware_name()}, one thread\n")
    for name in names:
        print(f"{parts[name].__doc__}\n")
        parts[name]()


if __name__ == "__main__":
    main()
