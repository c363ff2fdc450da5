"""Ours beside llama.cpp, the fastest peer on a CPU, on a tenth of the 24B model: speed, threads and memory."""

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import Protocol

import psutil
import torch

from benchmarks import llama_peer, tenth
from benchmarks.common import MiB, hardware_name, in_new_process, print_table
from mistral_serve import Settings
from mistral_serve.engine.start import warm_up
from mistral_serve.runtime.host import return_freed_memory
from testbed import engines

STREAMS, PROMPT_TOKENS, CACHE_TOKENS = 8, 256, 4096
CONTEXT, LONG_CACHE_TOKENS = 2000, STREAMS * 2048
OURS = "mistral-serve"
NAMES = (*llama_peer.QUANTIZATIONS, OURS)


class Contender(Protocol):
    def start(self, prompts: list[list[int]]) -> None:
        """Compute the prompts, up to each one's first token."""

    def resume(self, streams: int, context: int) -> None:
        """Give each stream so many tokens in a cache of its own. Computing them would take most of an hour."""

    def step(self) -> None:
        """One more greedy token for each."""


class Ours:
    """With no prefix cache and no prompt lookup, which would profit from the benchmark's repeats."""

    def __init__(self, threads: int, cache_tokens: int) -> None:
        torch.set_num_threads(threads)
        options = {"quantization": "nf4", "dtype": "auto", "prefix_cache": False, "prompt_lookup": False}
        self._engine = engines.engine_for(tenth.prepared(), kv_cache_tokens=cache_tokens, **options)
        warm_up(Settings(), self._engine)

    def start(self, prompts: list[list[int]]) -> None:
        for sequence in self._engine.scheduler.running:
            sequence.cancelled = True
        sequences = [engines.submit(self._engine, prompt, PROMPT_TOKENS)[0] for prompt in prompts]
        while not all(sequence.generated for sequence in sequences):
            self._engine.step()

    def resume(self, streams: int, context: int) -> None:
        for layer in self._engine.runner.cache:
            layer.normal_()
        for seed in range(streams):
            engines.submit(self._engine, engines.random_ids(context + 1, seed, tenth.VOCABULARY), PROMPT_TOKENS)
        self._engine.scheduler.plan()  # which gives them their blocks
        assert len(self._engine.scheduler.running) == streams
        for sequence in self._engine.scheduler.running:
            sequence.computed = context

    def step(self) -> None:
        self._engine.step()


def load(name: str, threads: int, cache_tokens: int) -> Contender:
    return Ours(threads, cache_tokens) if name == OURS else llama_peer.Llama(name, threads, STREAMS, cache_tokens)


def steps_per_second(contender: Contender, steps: int) -> float:
    contender.step()
    began = time.perf_counter()
    for _ in range(steps):
        contender.step()
    return steps / (time.perf_counter() - began)


def start_streams(contender: Contender, streams: int) -> None:
    contender.start([engines.random_ids(4, seed, tenth.VOCABULARY) for seed in range(streams)])


def prompt_speed(contender: Contender) -> float:
    began = time.perf_counter()
    contender.start([engines.random_ids(PROMPT_TOKENS, vocabulary=tenth.VOCABULARY)])
    return PROMPT_TOKENS / (time.perf_counter() - began)


def speeds(threads: int, rounds: int, steps: int) -> list[dict[str, float]]:
    """Each contender's tokens/s: for one stream, for STREAMS, for a prompt, and for STREAMS after CONTEXT tokens each.

    All are loaded at once and take short turns, since a shared core's speed changes within a minute.
    """

    def in_turns(speed: Callable[[Contender], float]) -> dict[str, float]:
        turns = [{name: speed(contender) for name, contender in contenders.items()} for _ in range(rounds)]
        return {name: median(turn[name] for turn in turns) for name in contenders}

    def decoding(streams: int) -> dict[str, float]:
        for contender in contenders.values():
            start_streams(contender, streams)
        return in_turns(lambda contender: streams * steps_per_second(contender, steps))

    contenders = {name: load(name, threads, CACHE_TOKENS) for name in NAMES}
    found = [decoding(1), decoding(STREAMS), in_turns(prompt_speed)]
    contenders = {name: load(name, threads, LONG_CACHE_TOKENS) for name in NAMES}
    for contender in contenders.values():
        contender.resume(STREAMS, CONTEXT)
    return [*found, in_turns(lambda contender: STREAMS * steps_per_second(contender, steps))]


def added_mib(name: str, threads: int) -> list[float]:
    """What is resident beyond what the process held before loading: after a prompt, and at rest."""
    before = psutil.Process().memory_info().rss
    contender = load(name, threads, CACHE_TOKENS)
    for streams in (1, STREAMS):
        start_streams(contender, streams)
        contender.step()
    prompt_speed(contender)
    after_prompt = psutil.Process().memory_info().rss
    return_freed_memory()  # as our server does when it is idle, which leaves the model and the cache
    return [(size - before) / MiB for size in (after_prompt, psutil.Process().memory_info().rss)]


def memory_after_start() -> list[str]:
    """Through `LLM`, tokenizer and all. The libraries are what this process holds before it loads anything."""
    import mistral_common.tokens.tokenizers.mistral  # noqa: F401

    from mistral_serve import LLM

    folder, libraries = tenth.prepared(), psutil.Process().memory_info().rss
    with LLM(Settings(model=str(folder), kv_cache_tokens=CACHE_TOKENS)) as llm:
        llm.chat([{"role": "user", "content": "Hello"}], max_tokens=2)
        resident = psutil.Process().memory_info().rss
        assert llm._engine.engine
        cache = sum(layer.nbytes for layer in llm._engine.engine.runner.cache)
    weights = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    sizes = [f"{size / MiB:,.0f}" for size in (weights, cache, libraries, resident)]
    return [*sizes, f"{resident / (weights + cache + libraries):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="the median is reported")
    parser.add_argument("--steps", type=int, default=5, help="of decoding, in each round")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()
    if CONTEXT + 1 + args.rounds * (args.steps + 1) > LONG_CACHE_TOKENS // STREAMS:
        parser.error("so many rounds and steps would outgrow the long caches")

    tenth.prepared()
    in_new_process(llama_peer.saved_context, STREAMS, CONTEXT)
    rows = []
    for threads in args.threads:
        works = in_new_process(speeds, threads, args.rounds, args.steps)
        best = [max(work[peer] for peer in llama_peer.QUANTIZATIONS) for work in works]
        for name in NAMES:
            rows.append(
                [
                    name if name == OURS else f"llama.cpp, {name}",
                    threads,
                    " / ".join(f"{work[name]:.1f}" for work in works),
                    " / ".join(f"{work[name] / other:.2f}" for work, other in zip(works, best, strict=True)),
                    " / ".join(f"{size:,.0f}" for size in in_new_process(added_mib, name, threads)),
                ]
            )
    print(f"A tenth of the 24B model on {hardware_name()}; llama-cpp-python {llama_peer.library().__version__}\n")
    work = f"Tokens/s: 1 stream / {STREAMS} streams / a prompt of {PROMPT_TOKENS} / {STREAMS} after {CONTEXT}"
    print_table(["", "Threads", work, "Over llama.cpp's best", "MiB after the prompt / at rest"], rows)
    header = ["Stored weights, MiB", "Cache", "Libraries", "Resident after start", "Over their sum"]
    print_table(header, [in_new_process(memory_after_start)])


if __name__ == "__main__":
    main()
