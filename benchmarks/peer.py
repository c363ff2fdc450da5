"""Ours beside llama.cpp, the fastest peer on a CPU, on a tenth of the 24B model: speed, threads and memory."""

import argparse
import time
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Result:
    rates: list[float]  # tokens/s of one stream, of STREAMS, of a prompt, and of STREAMS after CONTEXT tokens each
    added_mib: list[float]  # resident, beyond what the process held before loading: after the prompt, and at rest


def load(name: str, threads: int, cache_tokens: int) -> Contender:
    return Ours(threads, cache_tokens) if name == OURS else llama_peer.Llama(name, threads, STREAMS, cache_tokens)


def steps_per_second(contender: Contender, steps: int) -> float:
    contender.step()
    began = time.perf_counter()
    for _ in range(steps):
        contender.step()
    return steps / (time.perf_counter() - began)


def measure(name: str, threads: int, steps: int) -> Result:
    before = psutil.Process().memory_info().rss
    contender, rates = load(name, threads, CACHE_TOKENS), []
    for streams in (1, STREAMS):
        contender.start([engines.random_ids(4, seed, tenth.VOCABULARY) for seed in range(streams)])
        rates.append(streams * steps_per_second(contender, steps))
    began = time.perf_counter()
    contender.start([engines.random_ids(PROMPT_TOKENS, vocabulary=tenth.VOCABULARY)])
    rates.append(PROMPT_TOKENS / (time.perf_counter() - began))
    added = [psutil.Process().memory_info().rss - before]
    return_freed_memory()  # as our server does when it is idle, which leaves the model and the cache
    added.append(psutil.Process().memory_info().rss - before)

    del contender
    contender = load(name, threads, LONG_CACHE_TOKENS)
    contender.resume(STREAMS, CONTEXT)
    return Result([*rates, STREAMS * steps_per_second(contender, steps)], [size / MiB for size in added])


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
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--steps", type=int, default=8, help="of decoding, in each round")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    args = parser.parse_args()

    tenth.prepared()
    in_new_process(llama_peer.saved_context, STREAMS, CONTEXT)
    cases = [(name, threads) for threads in args.threads for name in (*llama_peer.QUANTIZATIONS, OURS)]
    # In turns, so that a change in the machine's load meets all alike.
    rounds = [{case: in_new_process(measure, *case, args.steps) for case in cases} for _ in range(args.rounds)]
    rates = {case: [median(results[case].rates[at] for results in rounds) for at in range(4)] for case in cases}

    rows = []
    for name, threads in cases:
        own = rates[name, threads]
        best = [max(rates[peer, threads][at] for peer in llama_peer.QUANTIZATIONS) for at in range(4)]
        rows.append(
            [
                name if name == OURS else f"llama.cpp, {name}",
                threads,
                " / ".join(f"{rate:.1f}" for rate in own),
                " / ".join(f"{rate / other:.2f}" for rate, other in zip(own, best, strict=True)),
                " / ".join(f"{median(each[name, threads].added_mib[at] for each in rounds):,.0f}" for at in range(2)),
            ]
        )
    print(f"A tenth of the 24B model on {hardware_name()}; llama-cpp-python {llama_peer.library().__version__}\n")
    work = f"Tokens/s: 1 stream / {STREAMS} streams / a prompt of {PROMPT_TOKENS} / {STREAMS} after {CONTEXT}"
    print_table(["", "Threads", work, "Over llama.cpp's best", "MiB after the prompt / at rest"], rows)
    header = ["Stored weights, MiB", "Cache", "Libraries", "Resident after start", "Over their sum"]
    print_table(header, [in_new_process(memory_after_start)])


if __name__ == "__main__":
    main()
