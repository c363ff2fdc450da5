"""What a GPU gives at the 24B model's shapes, with prompts of real length: tokens a second, and A4 pages an hour."""

import argparse
import time
from contextlib import closing
from itertools import count
from statistics import median

import numpy as np

from benchmarks.common import hardware_name, print_table
from benchmarks.contenders import Workload
from mistral_serve import Settings
from mistral_serve.engine.start import start_engine
from mistral_serve.engine.thread import EngineThread
from mistral_serve.quant import Matrices
from mistral_serve.schemas.tokens import Prompt, PromptImage
from testbed import engines

PROMPT_TOKENS, ANSWER_TOKENS = 1000, 200
PAGE_PIXELS, PAGE_TOKENS, QUESTION_TOKENS = (3, 1540, 1092), 55 * 39, 300  # the question has a schema

_seeds = count()  # no two prompts share a prefix


def text() -> Prompt:
    return Prompt(engines.random_ids(PROMPT_TOKENS, next(_seeds)))


def page(pixels: np.ndarray) -> Prompt:
    seed = next(_seeds)
    picture = PromptImage(pixels.copy, list(range(1, 1 + PAGE_TOKENS)), b"%d" % seed)
    return Prompt(engines.random_ids(PAGE_TOKENS + QUESTION_TOKENS, seed), (picture,))


def arrivals(engine: EngineThread, prompts: list[Prompt], tokens: int = ANSWER_TOKENS) -> np.ndarray:
    """[prompts, tokens]: the seconds from sending all the prompts at once to each token of each answer."""
    times: list[list[float]] = [[] for _ in prompts]
    requests = [
        engines.request(prompt, tokens, lambda _, own=own: own.append(time.perf_counter()))
        for prompt, own in zip(prompts, times, strict=True)
    ]
    began = time.perf_counter()
    engine.add(*(sequence for sequence, _ in requests))
    for _, reply in requests:
        reply.result()
    return np.array(times) - began


def text_row(engine: EngineThread, callers: int) -> list[object]:
    times = arrivals(engine, [text() for _ in range(callers)])
    # From the last caller's first token to the first caller's last, every step has all the callers and no prompt.
    start, end = times[:, 0].max(), times[:, -1].min()
    answering = ((times > start) & (times <= end)).sum() / (end - start)
    return [callers, f"{answering:,.0f}", f"{times.size / times.max():,.0f}", f"{median(times[:, 0]):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=40, help="for a device that holds fewer")
    parser.add_argument("--callers", type=int, nargs="+", default=[1, 8, 32, 64])
    parser.add_argument("--pages", type=int, default=48)
    args = parser.parse_args()

    work = Workload(real_shapes=True, layers=args.layers, tokens=ANSWER_TOKENS)
    pixels = np.random.default_rng(0).standard_normal(PAGE_PIXELS, dtype=np.float32)
    tensors, began = work.tensors(), time.perf_counter()
    # Random weights repeat themselves, which would flatter prompt lookup.
    with closing(start_engine(Matrices(work.config, tensors), Settings(prompt_lookup=False))) as engine:
        started = time.perf_counter() - began
        arrivals(engine, [page(pixels), text()], tokens=4)
        rows = [text_row(engine, callers) for callers in args.callers]
        seconds = arrivals(engine, [page(pixels) for _ in range(args.pages)]).max()
        kernels = engine.stats().kernels

    print(f"Real shapes, {args.layers} layers, on {hardware_name()}. It started in {started:.0f} s, with {kernels}\n")
    print_table(["Callers", "Tokens/s while all answer", "With their prompts' time", "Median first token, s"], rows)
    print(f"{args.pages} A4 pages, each with its answer: {args.pages / seconds * 3600:,.0f} an hour")


if __name__ == "__main__":
    main()
