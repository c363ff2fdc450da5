"""Tokens/s, time to first token and peak memory: the tutorial's method, transformers at its best, and ours."""

import argparse
import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import mean, median

import torch
import transformers

from benchmarks import contenders
from benchmarks.common import PeakMemory, hardware_name, in_new_process, print_table, read_bandwidth
from benchmarks.contenders import Answer, Timing, Workload
from mistral_serve.quant import nf4
from mistral_serve.runtime import hardware

CONTENDERS: dict[str, tuple[str, Callable[[Workload], AbstractContextManager[Answer]]]] = {
    "tutorial": ("the tutorial's method", contenders.tutorial),
    "padded": ("transformers, NF4, bf16, padded batch", partial(contenders.padded, dtype=torch.bfloat16)),
    "padded32": ("transformers, NF4, float32, padded batch", partial(contenders.padded, dtype=torch.float32)),
    "continuous": ("transformers, NF4, continuous batching", contenders.continuous),
    "borrowed": ("ours, --no-custom-kernels", partial(contenders.ours, custom_kernels=False)),
    "ours": ("ours", partial(contenders.ours, custom_kernels=True)),
}


@dataclass(frozen=True)
class Result:
    rates: list[float]  # tokens/s, for each number of callers
    first_tokens: list[float]
    peak_mib: float


def measure(name: str, work: Workload, callers: list[int], rounds: int) -> Result:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    prompts = work.prompts(max(callers))
    with CONTENDERS[name][1](work) as answer:
        answer(prompts[:1])
        hardware.release_memory(work.device)
        with PeakMemory(work.device) as memory:
            if name == "tutorial":
                # It takes callers in turn, so one pass over the prompts gives the figures for every group size.
                alone = [answer([prompt]) for prompt in prompts]
                runs = [[in_turn(alone[at : at + n]) for at in range(0, len(alone) - n + 1, n)] for n in callers]
            else:
                runs = [[answer(prompts[:n]) for _ in range(rounds)] for n in callers]
    rates = [n * work.tokens / median(run.seconds for run in group) for n, group in zip(callers, runs, strict=True)]
    return Result(rates, [median(run.first_token for run in group) for group in runs], memory.mib)


def in_turn(timings: list[Timing]) -> Timing:
    *starts, end = accumulate((timing.seconds for timing in timings), initial=0.0)
    return Timing(end, mean(starts) + mean(timing.first_token for timing in timings))


def median_of(results: list[Result]) -> Result:
    return Result(
        [median(rates) for rates in zip(*(result.rates for result in results), strict=True)],
        [median(times) for times in zip(*(result.first_tokens for result in results), strict=True)],
        median(result.peak_mib for result in results),
    )


def report(results: dict[str, Result], callers: list[int]) -> None:
    def joined(values: list[float], digits: int) -> str:
        return " / ".join(f"{value:,.{digits}f}" for value in values)

    def ratios(result: Result, other: Result) -> str:
        return joined([rate / base for rate, base in zip(result.rates, other.rates, strict=True)], 2)

    bases = [name for name in ("tutorial", "padded") if name in results]
    header = [f"At {' / '.join(map(str, callers))} callers", "Tokens/s", *(f"Times {name}" for name in bases)]
    rows = [
        [
            CONTENDERS[name][0],
            joined(result.rates, 1),
            *(ratios(result, results[base]) for base in bases),
            joined(result.first_tokens, 2),
            f"{result.peak_mib:,.0f}",
        ]
        for name, result in results.items()
    ]
    print_table([*header, "First token, s", "Peak MiB"], rows)


def bandwidth_share(work: Workload, rate: float) -> str:
    """A step reads every weight once. Set one stream's rate beside the rate at which memory can be read at all."""
    config = work.config
    step = config.layers * sum(map(math.prod, config.matrix_shapes.values())) * nf4.REPACKED_BYTES_PER_WEIGHT
    step += 2 * config.vocabulary_size * config.width
    torch.set_num_threads(1)
    limit = read_bandwidth(work.device)
    return (
        f"One stream reads {step / 1e9:.2f} GB a token, so {step * rate / 1e9:.1f} GB/s: {step * rate / limit:.0%} "
        f"of the {limit / 1e9:.1f} GB/s at which a plain sum reads memory here."
    )


def plot(results: dict[str, Result], callers: list[int], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, result in reversed(results.items()):
        axes.plot(callers, result.rates, marker="o", label=CONTENDERS[name][0], linewidth=3 if name == "ours" else 1.5)
    axes.set(xscale="log", xlabel="concurrent requests", ylabel="tokens/s", ylim=(0, None), title=title)
    axes.set_xticks(callers, list(map(str, callers)))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real-shapes", action="store_true", help="the 24B model's shapes, with random weights")
    parser.add_argument("--layers", type=int, default=40, help="with --real-shapes, for a device that holds fewer")
    parser.add_argument("--callers", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--tokens", type=int, default=48, help="of each reply")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--turns", type=int, default=1, help="new processes for each contender, on a shared machine")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS)
    parser.add_argument("--plot", type=Path, metavar="FILE")
    args = parser.parse_args()

    work = Workload(args.real_shapes, args.layers, args.tokens)
    # Where bfloat16 is emulated, float32 is transformers' best. Elsewhere it is no contender.
    names = args.only or [name for name in CONTENDERS if name != "padded32" or work.dtype == torch.float32]
    turns: dict[str, list[Result]] = {}
    for name in names * args.turns:  # so that a change in the machine's load meets all alike
        print(f"Measuring {CONTENDERS[name][0]}", file=sys.stderr)
        try:
            result = in_new_process(measure, name, work, args.callers, args.rounds)
        except Exception as error:
            if name != "continuous":  # its interface changes between releases, which should not cost the other rows
                raise
            print(f"Not measured: {CONTENDERS[name][0]}: {error!r}\n")
        else:
            turns.setdefault(name, []).append(result)
    results = {name: median_of(measured) for name, measured in turns.items()}

    title = f"{f'Real shapes, {args.layers} layers' if args.real_shapes else 'Transplant'} on {hardware_name()}"
    print(
        f"{title}; torch {torch.__version__}, transformers {transformers.__version__}; {args.tokens} tokens a reply\n"
    )
    report(results, args.callers)
    if "ours" in results and args.callers[0] == 1:
        print(bandwidth_share(work, results["ours"].rates[0]))
    if args.plot:
        plot(results, args.callers, title, args.plot)


if __name__ == "__main__":
    main()
