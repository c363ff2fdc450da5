"""What a batch job costs beyond the engine, beside a plain transformers loop; and with --memory, its peak memory."""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText

from benchmarks.common import MiB, PeakMemory, hardware_name, in_new_process, print_table
from mistral_serve import LLM, ChatRequest, Settings
from mistral_serve.batch import Job, run_on
from testbed import models


def prompt(row: int) -> str:
    return f"Ticket {row}: my order has not arrived after {row % 30 + 2} days. Write a short reply."


def write_input(path: Path, rows: int, notes: str = "") -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"id": row, "prompt": prompt(row), "notes": notes}) + "\n" for row in range(rows))


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def compare_speed(settings: Settings, rows: int, tokens: int, repeats: int) -> None:
    torch.set_num_threads(1)
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    requests = [
        ChatRequest.parse({"messages": [{"role": "user", "content": prompt(row)}], **options}) for row in range(rows)
    ]
    with LLM(settings) as llm, tempfile.TemporaryDirectory() as folder:

        def engine_alone() -> None:
            # Everything is queued at once, and the one reader waits on the last, so it disturbs the engine least.
            for generation in reversed([llm.submit(request) for request in requests]):
                generation.result()

        write_input(source := Path(folder, "in.jsonl"), rows)
        warm_up = [llm.submit(request) for request in requests[: settings.max_batch_size]]
        prompts = [generation.result().prompt_token_ids for generation in warm_up][:8]
        engine_times, job_times = [], []
        for repeat in range(repeats):  # in turns, so that a change in the machine's load meets both
            engine_times.append(seconds(engine_alone))
            job_times.append(seconds(partial(run_on, Job(source, Path(folder, f"{repeat}.csv"), options=options), llm)))

    model = AutoModelForImageTextToText.from_pretrained(settings.model, dtype=torch.float32)
    generate = partial(model.generate, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
    generate(torch.tensor(prompts[:1]))
    loop_time = seconds(lambda: [generate(torch.tensor([token_ids])) for token_ids in prompts])

    rates = {
        "transformers, a row at a time": len(prompts) / loop_time,
        "the engine alone": rows / statistics.median(engine_times),
        "`batch`, from file to file": rows / statistics.median(job_times),
    }
    loop, engine, _ = rates.values()
    print(f"{hardware_name()}, 1 thread, float32; {rows} rows of {tokens} tokens, {settings.max_batch_size} at once\n")
    print_table(
        ["", "rows/s", "of the engine's own", "times the loop"],
        ([name, f"{rate:.2f}", f"{rate / engine:.0%}", f"{rate / loop:.1f}"] for name, rate in rates.items()),
    )


def peak_memory(settings: Settings, rows: int) -> tuple[float, float]:
    """The input's size and the job's peak memory, in MiB. Loading has a peak of its own, which would hide growth."""
    torch.set_num_threads(1)
    with LLM(settings) as llm, tempfile.TemporaryDirectory() as folder:
        write_input(source := Path(folder, "in.jsonl"), rows, notes="x" * 20_000)  # wide, so that holding rows shows
        with PeakMemory(torch.device("cpu")) as peak:
            summary = run_on(Job(source, Path(folder, "out.parquet"), options={"max_tokens": 2}), llm)
        assert not summary.failed, str(summary)
        return source.stat().st_size / MiB, peak.mib


def compare_memory(settings: Settings, sizes: list[int]) -> None:
    results = {rows: in_new_process(peak_memory, settings, rows) for rows in sizes}
    base = results[sizes[0]][1]
    print(f"{hardware_name()}; JSONL to Parquet\n")
    print_table(
        ["rows", "input, MiB", "peak memory, MiB", "ratio"],
        ([f"{rows:,}", f"{size:,.0f}", f"{peak:,.0f}", f"{peak / base:.2f}"] for rows, (size, peak) in results.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", action="store_true", help="measure peak memory, and not speed")
    parser.add_argument("--model", choices=["miniature", "transplant"], default="miniature")
    parser.add_argument("--rows", type=int, nargs="+", help="default: 256, or with --memory 1000 10000")
    parser.add_argument("--tokens", type=int, default=32, help="in each answer, for speed")
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    settings = Settings(
        model=str(getattr(models, args.model)()),
        device="cpu",
        dtype="float32",
        quantization="none",
        kv_cache_tokens=8192,
        max_batch_size=args.concurrency,
        prefix_cache=False,  # or a repeat would find its prompts there
    )
    if args.memory:
        compare_memory(settings, args.rows or [1_000, 10_000])
    else:
        for rows in args.rows or [256]:
            compare_speed(settings, rows, args.tokens, args.repeats)


if __name__ == "__main__":
    main()
